"""Pool sizes from load, with no I/O and no clock of its own.

Each pool is sized by its own signal: prefill by the prompt work in hand, decode by the time between
tokens and by KV memory. Needs are totals over all workers, so they do not swing when a pool is
resized. A pool grows within a window, and shrinks only to what it has needed in a long while.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, linear_regression

from baton.protocol.messages import Load, Role
from baton.protocol.settings.cluster import AutoscaleSettings
from baton.protocol.settings.worker import TargetSettings

Pools = tuple[int, int]  # prefill, decode

_PREFILL_BUSY = 0.93  # prompts arrive in bursts, so a pool that is always busy has long queues
_GAP_USED = 0.93
_MEMORY_USED = 0.8
_TREND_WINDOWS = 10
_JUMP = 0.9  # a sudden need is met at once, less what may be noise
# Workers kept beyond the need, so that one that hovers at a whole number does not flip the size.
_MARGIN, _WARY_MARGIN = 0.3, 1.0
_REGRET, _WARY = 3, 15  # in units of `shrink_after_s`


@dataclass(frozen=True)
class Reading:
    loads: Sequence[Load]  # of the workers that serve
    queued_tokens: int  # prompts that routers still hold
    lone_step_s: float  # a step for a single short stream, which no number of workers shortens


class _Pool:
    """Turns one pool's noisy need into a size."""

    def __init__(self, settings: AutoscaleSettings) -> None:
        self.samples: list[float] = []  # of this window, in workers
        self.need = 0.0
        self._settings = settings
        self._means: deque[float] = deque(maxlen=_TREND_WINDOWS)
        self._needs: deque[float] = deque(
            maxlen=math.ceil(settings.shrink_after_s / settings.window_s)
        )
        self._shrunk_at = self._wary_until = -math.inf

    def end_window(self, now: float, size: int) -> tuple[int, int]:
        """The size that it wants, and the size that it keeps if the other pool is short."""
        self._means.append(fmean(self.samples))
        self.samples.clear()
        self.need = self._forecast()
        self._needs.append(self.need)
        margin = _WARY_MARGIN if now < self._wary_until else _MARGIN
        wanted = max(size, math.ceil(self.need))
        if wanted > size and now - self._shrunk_at < _REGRET * self._settings.shrink_after_s:
            self._wary_until = now + _WARY * self._settings.shrink_after_s
        if len(self._needs) == self._needs.maxlen and _enough(max(self._needs), margin) < size:
            wanted, self._shrunk_at = _enough(max(self._needs), margin), now
        return wanted, min(wanted, size, _enough(self.need, _MARGIN))

    def _forecast(self) -> float:
        """The need without its noise, and if it is rising, by the time that a new worker serves."""
        means = list(self._means)
        if len(means) < _TREND_WINDOWS or not means[-1]:
            return means[-1]
        slope, level = linear_regression(range(1 - len(means), 1), means)
        rise = slope * self._settings.lead_s / self._settings.window_s
        return max(level + min(max(0.0, rise), max(1.0, level / 3)), means[-1] * _JUMP)


class Autoscaler:
    def __init__(self, settings: AutoscaleSettings, targets: TargetSettings) -> None:
        self._settings = settings
        self._targets = targets
        self._prefill, self._decode = _Pool(settings), _Pool(settings)
        self._window_end: float | None = None

    def advise(self, now: float, pools: Pools, reading: Reading) -> Pools:
        if reading.loads:
            self._prefill.samples.append(self._prefill_need(reading))
            self._decode.samples.append(self._decode_need(reading))
            self._window_end = self._window_end or now + self._settings.window_s
        if self._window_end is None or now < self._window_end:
            return self._within_bounds(pools, pools)
        self._window_end = None
        asks = self._prefill.end_window(now, pools[0]), self._decode.end_window(now, pools[1])
        return self._within_bounds(*zip(*asks, strict=True))

    def _prefill_need(self, reading: Reading) -> float:
        """The workers that are reading prompts, and enough more to clear what is running late."""
        pool = [load for load in reading.loads if Role.PREFILL in load.roles] or reading.loads
        busy = sum(load.prefill_backlog_tokens > 0 and not _awaits_readers(load) for load in pool)
        tokens = reading.queued_tokens + sum(load.prefill_backlog_tokens for load in reading.loads)
        backlog_s = tokens / fmean(load.prefill_tokens_per_s for load in pool)
        late_s = max(0.0, backlog_s - len(pool) * self._targets.first_token_s / 2)
        # A backlog grows for as long as new workers load, which is no reason to start yet more.
        return busy / _PREFILL_BUSY + min(late_s / self._settings.window_s, busy / 2)

    def _decode_need(self, reading: Reading) -> float:
        """The share of a step that its streams add is the work that more workers can spread."""
        pool = [load for load in reading.loads if Role.DECODE in load.roles]
        lone_s = reading.lone_step_s
        aim_s = max(self._targets.gap_s * _GAP_USED, 1.5 * lone_s)
        work = sum(1 - lone_s / load.step_s for load in pool if load.step_s > lone_s)
        by_memory = sum(load.blocks.in_use / load.blocks.total for load in pool) / _MEMORY_USED
        streams = sum(load.decode_jobs for load in pool)
        return min(max(work / (1 - lone_s / aim_s), by_memory), streams)

    def _within_bounds(self, wanted: Sequence[int], kept: Sequence[int]) -> Pools:
        """Each pool keeps what it uses. The rest of the budget goes to the shorter one first."""
        least = self._settings.min_prefill, self._settings.min_decode
        need, budget = (self._prefill.need, self._decode.need), self._settings.max_workers
        sizes = [max(pair) for pair in zip(kept, least, strict=True)]
        while sum(sizes) > budget:
            sizes[max((0, 1), key=lambda pool: sizes[pool] - least[pool])] -= 1
        while sum(sizes) < budget and (short := [p for p in (0, 1) if sizes[p] < wanted[p]]):
            sizes[max(short, key=lambda pool: need[pool] - sizes[pool])] += 1
        return sizes[0], sizes[1]


def _enough(need: float, margin: float) -> int:
    return math.ceil(need + margin) if need else 0


def _awaits_readers(load: Load) -> bool:
    """Its pool is full of finished prompts, so it is the decode pool that holds it up."""
    return load.leases > load.prefill_jobs and load.blocks.leased > load.blocks.total / 2
