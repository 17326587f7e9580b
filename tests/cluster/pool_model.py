"""A queueing model of the two pools, coarse enough to run half an hour of traffic in a moment.

Its speeds are those of an 8B model on an H100. Workers are paid for while they load, a change of
role is instant, and the streams of a worker that leaves its pool are prefilled again.
"""

import heapq
import itertools
import math
from collections import deque
from dataclasses import dataclass, field
from random import Random

from baton.cluster.autoscaler import Reading
from baton.protocol.messages import BlockCounts, Load, Role, WorkerState
from baton.protocol.settings.worker import TargetSettings

TARGETS = TargetSettings(first_token_s=2, gap_s=0.015)
TICK_S = 0.25
LOAD_S = 20
PREFILL_TOKENS_PER_S = 40_000
LONE_STEP_S, STREAM_S, CONTEXT_TOKEN_S = 0.0065, 1e-5, 5e-8
KV_TOKENS = 400_000


def swinging_traffic(seed, *, sharpness=1, period_s=1800, length_s=1800, rate=20):
    """Poisson (arrival, prompt, output), whose mix swings from long answers to long prompts."""
    random, now, traffic = Random(seed), 0.0, []
    while (now := now + random.expovariate(rate)) < length_s:
        share = 0.5 - 0.5 * sharpness * math.cos(2 * math.pi * now / period_s)
        prompt, output = (12_000, 50) if random.random() < share else (300, 2000)
        traffic.append((now, prompt * random.uniform(0.5, 1.5), output * random.uniform(0.5, 1.5)))
    return traffic


@dataclass
class Worker:
    role: Role
    ready_at: float
    busy_until: float = 0.0
    steps: float = 0.0
    slow_steps: float = 0.0
    context_at_step_0: float = 0.0
    streams: list = field(default_factory=list)  # a heap, by the step at which each ends

    @property
    def context(self):
        return self.context_at_step_0 + self.steps * len(self.streams)

    @property
    def step_s(self):
        return LONE_STEP_S + STREAM_S * len(self.streams) + CONTEXT_TOKEN_S * self.context

    def load(self, now):
        used = min(KV_TOKENS, round(self.context)) if self.streams else 0
        backlog = max(0, math.ceil((self.busy_until - now) * PREFILL_TOKENS_PER_S))
        return Load(
            state=WorkerState.READY,
            roles=(self.role,),
            blocks=BlockCounts(KV_TOKENS, KV_TOKENS - used, 0, used, 0),
            leases=0,
            prefill_jobs=int(backlog > 0),
            prefill_backlog_tokens=backlog,
            decode_jobs=len(self.streams),
            prefill_tokens_per_s=PREFILL_TOKENS_PER_S,
            step_s=self.step_s if self.streams else 0,
            spare_tokens=0,
            link_bytes_per_s={},
        )


class PoolModel:
    def __init__(self, pools, autoscaler=None):
        self.workers = [
            Worker(role, 0) for role, n in zip(Role, pools, strict=True) for _ in range(n)
        ]
        self.autoscaler = autoscaler
        self.sizes = [pools]
        self.gpu_s = 0.0
        self.missed = set()
        self._waiting = deque()
        self._prefilled = []

    def run(self, traffic):
        """Sets `met`, the share of requests that had their first token and 99% of gaps in time."""
        arrivals = deque((at, id, *lengths) for id, (at, *lengths) in enumerate(traffic))
        for tick in itertools.count(1):
            now = tick * TICK_S
            while arrivals and arrivals[0][0] < now:
                self._waiting.append(arrivals.popleft())
            ready = [worker for worker in self.workers if worker.ready_at <= now]
            self._prefill(now, [worker for worker in ready if worker.role is Role.PREFILL])
            self._decode(now, [worker for worker in ready if worker.role is Role.DECODE])
            if arrivals:
                self.gpu_s += len(self.workers) * TICK_S
            elif not (self._waiting or self._prefilled or any(w.streams for w in ready)):
                break
            if self.autoscaler and arrivals and tick % 2:
                queued = round(sum(prompt for _, _, prompt, _ in self._waiting))
                reading = Reading([worker.load(now) for worker in ready], queued, LONE_STEP_S)
                self._resize(now, self.autoscaler.advise(now, self.sizes[-1], reading))
        self.met = 1 - len(self.missed) / len(traffic)
        return self

    def _prefill(self, now, pool):
        while self._waiting and pool:
            worker = min(pool, key=lambda worker: worker.busy_until)
            if worker.busy_until > now + TARGETS.first_token_s:
                return
            at, id, prompt, output = self._waiting.popleft()
            worker.busy_until = max(worker.busy_until, at, now - TICK_S)
            worker.busy_until += prompt / PREFILL_TOKENS_PER_S
            if worker.busy_until - at > TARGETS.first_token_s:
                self.missed.add(id)
            heapq.heappush(self._prefilled, (worker.busy_until, id, prompt, output))

    def _decode(self, now, pool):
        while pool and self._prefilled and self._prefilled[0][0] <= now:
            _, id, prompt, output = heapq.heappop(self._prefilled)
            worker = min(pool, key=lambda worker: worker.step_s)
            offset = prompt - worker.steps
            stream = worker.steps + output, id, offset, worker.slow_steps + output / 100
            heapq.heappush(worker.streams, stream)
            worker.context_at_step_0 += offset
        for worker in pool:
            steps = TICK_S / worker.step_s
            worker.slow_steps += steps * (worker.step_s > TARGETS.gap_s)
            worker.steps += steps
            while worker.streams and worker.streams[0][0] <= worker.steps:
                _, id, offset, slow_limit = heapq.heappop(worker.streams)
                worker.context_at_step_0 -= offset
                if worker.slow_steps > slow_limit:
                    self.missed.add(id)

    def _resize(self, now, pools):
        if pools == self.sizes[-1]:
            return
        self.sizes.append(pools)
        kept, spare, missing = [], [], []
        for role, size in zip(Role, pools, strict=True):
            pool = sorted((w for w in self.workers if w.role is role), key=lambda w: w.ready_at)
            kept, spare = kept + pool[:size], spare + pool[size:]
            missing += [role] * (size - len(pool))
        for worker in spare:
            for end, id, offset, slow_limit in worker.streams:
                self._waiting.appendleft((now, id, offset + worker.steps, end - worker.steps))
                if worker.slow_steps > slow_limit:
                    self.missed.add(id)
        for role in missing:
            kept.append(Worker(role, spare.pop().ready_at if spare else now + LOAD_S))
        self.workers = kept
