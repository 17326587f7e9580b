"""Runs a workload once, or searches its rates, and reports."""

import gc
import resource
import sys
import time
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path

import uvloop
from msgspec.structs import asdict

from baton.cluster.bench import report
from baton.cluster.bench.driver import Driver, search
from baton.cluster.bench.endpoints import Endpoint
from baton.cluster.bench.outcome import Outcome, Summary, Targets, summarize
from baton.cluster.bench.traffic import Traffic
from baton.cluster.bench.workload import Fixed, parse_workload
from baton.protocol.errors import UserError

_BUSY_SHARE = 0.85


@dataclass(frozen=True)
class _Run:
    name: str
    rate: float | None  # requests a second, as sent; a closed loop has none
    outcomes: list[Outcome]
    summary: Summary
    client_cpu: float  # the share of a core that this process used


@dataclass
class Bench:
    words: list[str]
    targets: Targets
    vocab_size: int
    timeout_s: float
    searching: bool
    _runs: list[_Run] = field(default_factory=list)

    def run(
        self, opening: AbstractAsyncContextManager[Endpoint], plot: Path | None, *, as_json: bool
    ) -> bool:
        """Whether no request failed or, in a search, whether any rate met the targets."""
        report.check_plot_path(plot)
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # a socket a stream
        uvloop.run(self._drive(opening))
        runs = sorted(self._runs, key=lambda run: run.rate or 0)
        best = next((run for run in reversed(runs) if run.summary.met), None)
        if as_json:
            rows = [{"rate": r.rate, **asdict(r.summary), "client_cpu": r.client_cpu} for r in runs]
            found = {"best_rate": best and best.rate, "runs": rows} if self.searching else rows[0]
            report.print_json({"workload": " ".join(self.words), "targets": self.targets} | found)
        else:
            report.print_table("load", {run.name: run.summary for run in runs})
            print(f"Targets: {self.targets}.")
            if self.searching:
                print(f"The highest rate that met them: {best.name if best else 'none'}.")
        if max(run.client_cpu for run in runs) > _BUSY_SHARE:
            print("warning: this client was busy enough to limit the result", file=sys.stderr)
        if plot:
            self._plot(best or runs[0], plot)
        return best is not None if self.searching else not runs[0].summary.errors

    async def _drive(self, opening: AbstractAsyncContextManager[Endpoint]) -> None:
        workload = parse_workload(self.words)
        traffic = workload.traffic()
        if self.searching and not traffic.rate:
            raise UserError("--search varies a rate, so it needs requests that are spread in time")
        async with opening as endpoint:
            driver = Driver(endpoint, self.vocab_size, self.timeout_s)
            await driver.warm_up()
            gc.freeze()  # a full collection would show as a gap in every stream
            if self.searching and not isinstance(workload, Fixed):
                await search(lambda factor: self._measure(driver, workload.traffic(factor)))
            else:
                await self._measure(driver, traffic)

    async def _measure(self, driver: Driver, traffic: Traffic) -> bool:
        for run in self._runs:
            if run.rate == traffic.rate:  # a short run has few rates, since requests are whole
                return run.summary.met
        at_once = traffic.clients or len(traffic.arrivals)
        name = f"{traffic.rate:.4g} req/s" if traffic.rate else f"{at_once} at once"
        with report.progress_bar(name, len(traffic.arrivals)) as advance:
            began_s, began_cpu_s = time.perf_counter(), time.process_time()
            outcomes = await driver.run(traffic, advance)
            cpu = (time.process_time() - began_cpu_s) / (time.perf_counter() - began_s)
        summary = summarize(outcomes, self.targets)
        self._runs.append(_Run(name, traffic.rate, outcomes, summary, cpu))
        return summary.met

    def _plot(self, shown: _Run, path: Path) -> None:
        from baton.cluster.bench.plots import Plot

        plot = Plot(" ".join(self.words), self.targets, search=self.searching)
        if self.searching:
            plot.draw_rates({run.rate or 0: run.summary for run in self._runs})
        plot.draw_requests(shown.name, shown.outcomes)
        plot.save(path)
