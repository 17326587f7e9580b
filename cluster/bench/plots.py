"""A picture of a run: each request's latencies over time, beside the search that led to it."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, PercentFormatter

from baton.cluster.bench.outcome import Outcome, Summary, Targets
from baton.protocol.errors import UserError


class Plot:
    def __init__(self, title: str, targets: Targets, *, search: bool) -> None:
        self._targets = targets
        self._figure = Figure(figsize=(14 if search else 10, 4.2), layout="constrained")
        self._figure.suptitle(title, parse_math=False)
        self._panels: list[Axes] = list(self._figure.subplots(1, 2 + search))

    def search_panel(self, label: str) -> Axes:
        axes = self._panels[0]
        axes.axhline(self._targets.share, color="gray", linestyle="--", label="target")
        axes.set(ylim=(0, 1.04), xlabel=label, title="Requests within targets")
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        return axes

    def draw_rates(self, summaries: Mapping[float, Summary]) -> None:
        axes = self.search_panel("requests a second")
        rates, rows = zip(*sorted(summaries.items()), strict=True)
        axes.plot(rates, [it.good_share for it in rows], "o-", label="all targets")
        axes.plot(rates, [it.prompt_share for it in rows], ".:", label="first token")
        axes.plot(rates, [it.smooth_share for it in rows], ".:", label="gaps")
        axes.legend()

    def draw_requests(self, name: str, outcomes: Sequence[Outcome]) -> None:
        first_axes, gap_axes = self._panels[-2:]
        began_s, targets = min(it.sent_s for it in outcomes), self._targets
        done = [it for it in outcomes if it.error is None]
        failed_s = [it.sent_s - began_s for it in outcomes if it.error is not None]
        firsts = [(it.sent_s - began_s, it.first_token_s) for it in done]
        gaps = [(it.sent_s - began_s, it.p99_gap_s) for it in done if it.p99_gap_s]
        for axes, title, points, target_s in (
            (first_axes, "First token", firsts, targets.first_token_s),
            (gap_axes, "99th-percentile gap", gaps, targets.gap_s),
        ):
            sent_s, seconds = np.reshape(points, (-1, 2)).T
            axes.plot(sent_s, seconds * 1e3, ".", markersize=4, alpha=0.6, label="a request")
            axes.axhline(target_s * 1e3, color="gray", linestyle="--", label="target")
            if failed_s:
                axes.plot(failed_s, np.full(len(failed_s), target_s * 1e3), "rx", label="failed")
            axes.set(title=f"{title}, {name}", xlabel="sent at, s", ylabel="ms", yscale="log")
            low, high = axes.get_ylim()
            axes.set_ylim(low / 1.5, high * 1.5)
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axes.yaxis.set_major_formatter("{x:,g}")
            axes.yaxis.set_minor_formatter(NullFormatter())
        first_axes.legend()

    def save(self, path: Path) -> None:
        try:
            self._figure.savefig(path, dpi=110)
        except OSError as error:
            raise UserError(f"cannot write the plot {path}: {error.strerror}") from None
