"""Sizes pools for a workload, or predicts how given pools would fare, and reports."""

from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from msgspec.structs import asdict

from baton.cluster.bench import report
from baton.cluster.bench.outcome import Targets
from baton.cluster.bench.traffic import Traffic
from baton.cluster.bench.workload import parse_workload
from baton.cluster.plan.demand import Demand
from baton.cluster.plan.profile import Profile
from baton.cluster.plan.replay import Pools, with_block_size
from baton.cluster.plan.sizing import Sizing, Trial
from baton.engine.plan import Hardware
from baton.protocol.errors import UserError
from baton.protocol.settings import Settings
from baton.protocol.settings.worker import SpeculationSettings
from baton.simulation.network import Network

_BLOCKS_A_PROMPT = 32  # simulated blocks are as large as leaves the mean prompt this many


class Plan:
    def __init__(
        self,
        words: list[str],
        profile: Profile,
        settings: Settings,
        targets: Targets,
        window_s: float,
    ) -> None:
        self._words, self._profile, self._targets = words, profile, targets
        self._notes: list[str] = []
        hardware = _as_set(profile.hardware, settings)
        traffic = self._fitting(parse_workload(words).traffic(), hardware)
        self._demand = Demand(traffic, hardware)
        self._stretches = self._demand.peaks(window_s)
        if self._stretches[0].end - self._stretches[0].first < len(traffic.arrivals):
            starts = [(traffic.arrivals[it.first].at_s, it.seconds) for it in self._stretches]
            spans = " and ".join(f"{at_s:.0f} to {at_s + long_s:.0f} s" for at_s, long_s in starts)
            self._notes.append(f"The figures are for the busiest part of the workload: {spans}.")
        if settings.speculation.method != "off":
            self._notes.append("Speculation is left out, since its gain depends on the text.")
        aims = {"first_token_s": targets.first_token_s, "gap_s": targets.gap_s}
        changes = {"targets": settings.targets.model_copy(update=aims)}
        settings = settings.model_copy(update=changes | {"speculation": SpeculationSettings()})
        # With no link to go by, workers are taken to share nothing.
        network = Network(kv_bytes_per_s=profile.link_bytes_per_s or 1)
        self._sizing = Sizing(
            self._demand, self._stretches, targets, _coarse(hardware, traffic), network, settings
        )

    def run(self, pools: Pools | None, most: int, plot: Path | None, *, as_json: bool) -> bool:
        """Try `pools`, or search up to `most` workers. False if a search finds nothing."""
        report.check_plot_path(plot)
        linked, sizing = self._profile.link_bytes_per_s is not None, self._sizing
        if not linked and not (pools and sum(pools) == 1):
            unlinked = (
                "The profile has no link_bytes_per_s, so workers can move no KV between them."
                " Take it from a cluster of two workers, or write the rate in."
            )
            if pools and pools.prefill:
                raise UserError(unlinked)
            self._notes.append(unlinked)
        if pools:
            sizing.attempt(pools)
        else:
            self._check_reachable()
            sizing.search(most, separate=linked)
        trials = sorted(
            sizing.trials.values(), key=lambda it: (it.pools.prefill > 0, sum(it.pools))
        )
        best = None if pools else sizing.best
        if as_json:
            report.print_json(
                {
                    "workload": " ".join(self._words),
                    "targets": self._targets,
                    "recommended": best and best.pools._asdict(),
                    "trials": [it.pools._asdict() | asdict(it.summary) for it in trials],
                    "notes": self._notes,
                }
            )
        else:
            report.print_table("workers", {str(it.pools): it.summary for it in trials})
            print(f"Simulated {self._profile.model} on {self._profile.device}.")
            print(f"Targets: {self._targets}.", *self._notes, sep="\n")
            if best:
                flags = f"--prefill {best.pools.prefill} --decode {best.pools.decode}"
                print(f"Recommended: {best.pools} (clusterctl scale {flags})")
            elif not pools:
                print(f"No pools of up to {most} workers meet the targets.")
        if plot:
            self._plot(trials, best or max(trials, key=lambda it: it.summary.good_share), plot)
        return bool(pools or best)

    def _fitting(self, traffic: Traffic, hardware: Hardware) -> Traffic:
        limit = min(hardware.context_len, hardware.blocks * hardware.block_size)
        kept = [it for it in traffic.arrivals if it.prompt_tokens + it.output_tokens <= limit]
        if not kept:
            raise UserError(
                f"every request is longer than the {limit:,} tokens that a worker holds"
            )
        if refused := len(traffic.arrivals) - len(kept):
            self._notes.append(
                f"{refused:,} of {len(traffic.arrivals):,} requests are left out: a worker would"
                f" refuse them, as it holds at most {limit:,} tokens."
            )
        return replace(traffic, arrivals=kept)

    def _check_reachable(self) -> None:
        for stretch in self._stretches:
            prompt, smooth, both = self._demand.ceilings(stretch, self._targets)
            if both < self._targets.share:
                raise UserError(
                    f"No number of workers can give {self._targets}. Even with a worker each,"
                    f" only {prompt:.1%} would meet --first-token and {smooth:.1%} --gap."
                )

    def _plot(self, trials: list[Trial], shown: Trial, path: Path) -> None:
        from baton.cluster.bench.plots import Plot

        title = f"{' '.join(self._words)} (simulated)"
        plot = Plot(title, self._targets, search=len(trials) > 1)
        if len(trials) > 1:
            ranked = sorted(trials, key=lambda it: it.summary.good_share)
            shared = {sum(it.pools): it for it in ranked if not it.pools.prefill}
            separate = {sum(it.pools): it for it in ranked if it.pools.prefill}  # the best split
            axes = plot.search_panel("workers")
            for label, kind in (("shared roles", shared), ("prefill + decode", separate)):
                counts = sorted(kind)
                axes.plot(counts, [kind[n].summary.good_share for n in counts], "o-", label=label)
            for count, it in separate.items():
                name = f"  {it.pools.prefill}+{it.pools.decode}"
                axes.annotate(name, (count, it.summary.good_share), fontsize=8, va="top")
            axes.locator_params(axis="x", integer=True)
            axes.margins(x=0.12)
            axes.legend(loc="lower right")
        plot.draw_requests(str(shown.pools), shown.outcomes)
        plot.save(path)


def _as_set(hardware: Hardware, settings: Settings) -> Hardware:
    """Settings that size a worker take the place of what was measured."""
    sizes = {
        "blocks": settings.kv.blocks,
        "rows": settings.scheduler.max_sequences,
        "step_tokens": settings.scheduler.step_tokens,
        "context_len": settings.engine.context_len,
    }
    if "host_bytes" in settings.kv.model_fields_set:
        sizes["host_blocks"] = settings.kv.host_bytes // hardware.block_bytes
    given: dict[str, Any] = {name: size for name, size in sizes.items() if size is not None}
    return replace(hardware, **given)


def _coarse(hardware: Hardware, traffic: Traffic) -> Hardware:
    most = fmean(it.prompt_tokens for it in traffic.arrivals) / _BLOCKS_A_PROMPT
    block_size = hardware.block_size
    while 2 * block_size <= min(most, traffic.part_tokens):
        block_size *= 2
    return with_block_size(hardware, block_size)
