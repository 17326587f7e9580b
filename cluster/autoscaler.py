"""Pool sizes from load, with no I/O and no clock of its own.

Each pool is sized by its own signal: prefill by the prompt work in hand, decode by the time between
tokens and by KV memory. Needs are totals over all workers, so they do not swing when a pool is
resized. A pool grows within a window, and shrinks only to what it has needed in a long while.
"""

import math
from collections import deque
from collections.abc import Sequence
from statistics import fmean

from baton.protocol.messages import Load, Role
from baton.protocol.settings.cluster import AutoscaleSettings
from baton.protocol.settings.worker import TargetSettings

Pools = tuple[int, int]  # prefill, decode

_PREFILL_BUSY = 0.8  # prompts arrive in bursts, so a pool that is always busy has long queues
_GAP_USED = 0.85
_MEMORY_USED = 0.8
_SHRINK_MARGIN = 1.1  # a need that hovers at a whole number must not flip the size


class Autoscaler:
    def __init__(self, settings: AutoscaleSettings, targets: TargetSettings) -> None:
        self._settings = settings
        self._targets = targets
        self._lone_step_s = 0.0  # a step for a single stream, which no number of workers shortens
        self._window: list[tuple[float, float]] = []  # needs, in workers
        self._window_end: float | None = None
        self._history: deque[tuple[float, ...]] = deque(
            maxlen=math.ceil(settings.shrink_after_s / settings.window_s)
        )

    def advise(self, now: float, pools: Pools, loads: Sequence[Load], queued_tokens: int) -> Pools:
        """`loads` are the serving workers'. `queued_tokens` are the prompts that routers hold."""
        if not loads:
            return self._within_bounds(pools, pools)
        self._window.append((self._prefill_need(loads, queued_tokens), self._decode_need(loads)))
        self._window_end = self._window_end or now + self._settings.window_s
        if now < self._window_end:
            return pools
        need = tuple(fmean(samples) for samples in zip(*self._window, strict=True))
        self._window, self._window_end = [], None
        self._history.append(need)
        sizes = []
        for pool, size in enumerate(pools):
            if len(self._history) == self._history.maxlen:
                peak = max(past[pool] for past in self._history)
                size = min(size, math.ceil(peak * _SHRINK_MARGIN))
            sizes.append(max(size, math.ceil(need[pool])))
        return self._within_bounds(sizes, need)

    def _prefill_need(self, loads: Sequence[Load], queued_tokens: int) -> float:
        """Workers that are reading prompts, and enough more to clear what is running late."""
        pool = [load for load in loads if Role.PREFILL in load.roles] or loads
        busy = sum(load.prefill_backlog_tokens > 0 for load in pool)
        tokens_per_s = fmean(load.prefill_tokens_per_s for load in pool)
        backlog_s = (queued_tokens + sum(x.prefill_backlog_tokens for x in loads)) / tokens_per_s
        late_s = max(0.0, backlog_s - len(pool) * self._targets.first_token_s / 2)
        # A backlog grows for as long as new workers load, which is no reason to start yet more.
        return busy / _PREFILL_BUSY + min(late_s / self._settings.window_s, len(pool))

    def _decode_need(self, loads: Sequence[Load]) -> float:
        """Each stream lengthens its worker's step, so the streams' share can be spread out."""
        pool = [load for load in loads if Role.DECODE in load.roles]
        for load in pool:
            if load.decode_jobs == 1 and load.step_s and not load.prefill_jobs:
                self._lone_step_s = min(self._lone_step_s or math.inf, load.step_s)
        lone_s = self._lone_step_s
        room_s = max(self._targets.gap_s * _GAP_USED - lone_s, lone_s / 2)
        by_gap = sum(max(0.0, load.step_s - lone_s) for load in pool) / room_s
        by_memory = sum(load.blocks.in_use / load.blocks.total for load in pool) / _MEMORY_USED
        return min(max(by_gap, by_memory), sum(load.decode_jobs for load in pool))

    def _within_bounds(self, sizes: Sequence[int], need: Sequence[float]) -> Pools:
        """Over the budget, the pool that is under less pressure gives way, a worker at a time."""
        least = self._settings.min_prefill, self._settings.min_decode
        sizes = [max(size, floor) for size, floor in zip(sizes, least, strict=True)]
        while sum(sizes) > self._settings.max_workers:
            able = [pool for pool in (0, 1) if sizes[pool] > least[pool]]
            sizes[min(able, key=lambda pool: need[pool] / (sizes[pool] - 0.5))] -= 1
        return sizes[0], sizes[1]
