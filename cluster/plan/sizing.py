"""Finds the fewest workers that meet the targets, with shared roles and with separate pools."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from baton.cluster.bench.outcome import Outcome, Summary, Targets, summarize
from baton.cluster.bench.report import progress_bar
from baton.cluster.plan.demand import Demand, Stretch
from baton.cluster.plan.replay import Pools, Replay
from baton.engine.plan import Hardware
from baton.protocol.settings import Settings
from baton.simulation.network import Network

_GROWTH = 0.25
_SEPARATE_AT_MOST = 1.5  # times the shared workers that suffice; past that, no one would choose it


@dataclass(frozen=True)
class Trial:
    """How pools fared in the worst stretch that they were tried on."""

    pools: Pools
    stretch: Stretch
    outcomes: list[Outcome]
    summary: Summary


class Sizing:
    def __init__(
        self,
        demand: Demand,
        stretches: list[Stretch],
        targets: Targets,
        hardware: Hardware,
        network: Network,
        settings: Settings,
    ) -> None:
        self.trials: dict[Pools, Trial] = {}
        self._demand, self._stretches, self._targets = demand, stretches, targets
        self._hardware, self._network, self._settings = hardware, network, settings

    @property
    def best(self) -> Trial | None:
        met = [trial for trial in self.trials.values() if trial.summary.met]
        return min(met, key=lambda it: (sum(it.pools), -it.summary.good_share), default=None)

    def search(self, most: int, *, separate: bool) -> None:
        prefill, decode = map(
            max, zip(*map(self._demand.busy_workers, self._stretches), strict=True)
        )
        shared = fewest(lambda n: self._meets(Pools(0, n)), math.ceil(prefill + decode), most)
        if separate:
            start = Pools(max(1, math.ceil(prefill)), max(1, math.ceil(decode)))
            self._separate(start, min(most, math.ceil(_SEPARATE_AT_MOST * (shared or most))))

    def attempt(self, pools: Pools) -> Trial:
        if pools not in self.trials:
            trials: list[Trial] = []
            for stretch in self._stretches:
                if all(trial.summary.met for trial in trials):
                    trials.append(self._simulate(pools, stretch))
            self.trials[pools] = min(trials, key=lambda trial: trial.summary.good_share)
        return self.trials[pools]

    def _meets(self, pools: Pools) -> bool:
        return self.attempt(pools).summary.met

    def _separate(self, start: Pools, most: int) -> None:
        """Grow the pool that causes more misses until the targets are met, then trim each.

        No size cures some misses, so a pool's misses count for less each time that it grows.
        """
        (prefill, decode), prefill_turns, decode_turns = start, 1, 1
        if prefill + decode > most:
            return
        while not (trial := self.attempt(Pools(prefill, decode))).summary.met:
            if not (room := most - prefill - decode):
                return
            prompt, smooth, _ = self._demand.ceilings(trial.stretch, self._targets)
            late, rough = prompt - trial.summary.prompt_share, smooth - trial.summary.smooth_share
            if late / prefill_turns > rough / decode_turns:
                prefill += min(room, math.ceil(_GROWTH * prefill))
                prefill_turns += 1
            else:
                decode += min(room, math.ceil(_GROWTH * decode))
                decode_turns += 1
        prefill = fewest(lambda n: self._meets(Pools(n, decode)), prefill, prefill) or prefill
        fewest(lambda n: self._meets(Pools(prefill, n)), decode, decode)

    def _simulate(self, pools: Pools, stretch: Stretch) -> Trial:
        it = self._hardware
        cache_tokens = sum(pools) * (it.blocks + it.host_blocks) * it.block_size
        traffic = self._demand.leading_to(stretch, cache_tokens)
        with progress_bar(str(pools), len(traffic.arrivals)) as advance:
            outcomes = Replay(pools, it, self._network, self._settings).run(traffic, advance)
        outcomes = outcomes[stretch.first - stretch.end :]
        return Trial(pools, stretch, outcomes, summarize(outcomes, self._targets))


def fewest(enough: Callable[[int], bool], guess: int, most: int) -> int | None:
    """The least number up to `most` that is enough, if any is. A near guess takes few calls."""
    short, ample, stride = 0, most + 1, 1
    count = min(max(1, guess), most)
    while ample - short > 1:
        if enough(count):
            ample, count = count, max(count - stride, (short + count) // 2)
        else:
            short, count = count, min(count + stride, (count + ample + 1) // 2)
        stride *= 2
    return ample if ample <= most else None
