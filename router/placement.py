"""Which workers get a request: those that are predicted to get it going soonest.

A worker is handed only what it can start within the first-token target. The rest stays in the
router's queue, where API keys take turns and each request can go to whichever worker frees up.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice
from random import Random
from typing import NamedTuple, Protocol

from baton.protocol.messages import Role
from baton.protocol.settings import Settings
from baton.router.fleet import Fleet, Group, Pool, Worker
from baton.router.request import Request

_MIN_STARTING, _MAX_STARTING = 8, 256  # jobs on one worker that have yet to get going
_WHOLE_POOL = 8  # a larger pool is sampled, so placement costs the same at any size
_SAMPLED, _SAMPLED_HOLDERS = 5, 3
_UNMEASURED_BYTES_PER_S = 2e9
_READ_OVERHEAD_S = 0.005  # a lease's round trips
_WORK_WEIGHT = 4  # time spent computing also delays the requests that come after


@dataclass(frozen=True, slots=True)
class Demand:
    request: Request
    tokens: int  # the prompt and the output so far
    remaining: int  # most tokens still to come
    now: float
    resumed: bool = False  # it has had its turn in the queue
    local: bool = False  # it must move no KV
    suspicion: float = 0.0  # a worker takes at most 1 in all


class Route(NamedTuple):
    prefill: Worker
    decode: Worker  # the same worker, for a whole job
    uncached: int  # tokens that `prefill` is expected to compute
    fetch_from: Worker | None = None


class Placement(Protocol):
    def place(self, demand: Demand, fleet: Fleet) -> Route | None:
        """A route through ready workers of one group, or None to leave the request waiting."""


class RoundRobin:
    """Takes each pool's workers in turn, whatever they hold. A baseline to compare with."""

    def __init__(self) -> None:
        self._turns = count()

    def place(self, demand: Demand, fleet: Fleet) -> Route | None:
        group, turn = fleet.groups[0], next(self._turns)
        pools = [pool.workers for pool in (group.prefill, group.decode) if pool.workers]
        prefill, decode = (pool[turn % len(pool)] for pool in (pools[0], pools[-1]))
        if demand.local or Role.PREFILL in decode.load.roles:
            prefill = decode
        return Route(prefill, prefill if demand.remaining == 1 else decode, demand.tokens)


class Soonest:
    """Weighs each candidate's cached prefix, queued work and links, at its own measured rates."""

    def __init__(self, settings: Settings, random: Random) -> None:
        self._settings = settings
        self._random = random

    def place(self, demand: Demand, fleet: Fleet) -> Route | None:
        options = [
            option
            for group in fleet.groups
            for option in _Search(demand, fleet, group, self._settings, self._random).options()
        ]
        return min(options, key=_cost).route if options else None


class _Option(NamedTuple):
    cost_s: float
    route: Route


def _cost(option: _Option) -> float:
    return option.cost_s


class _Search:
    """The routes that one group offers one demand."""

    def __init__(
        self, demand: Demand, fleet: Fleet, group: Group, settings: Settings, random: Random
    ) -> None:
        self._demand, self._fleet, self._group, self._random = demand, fleet, group, random
        self._routing, self._targets = settings.routing, settings.targets
        self._block_size = group.greeting.block_size
        self._token_bytes = group.greeting.block_bytes / self._block_size
        hashes = demand.request.hashes(group.greeting) if len(fleet.workers) > 1 else []
        self._levels = fleet.index.match(hashes, group.lenders)
        self._lender = None
        if self._levels and not demand.local:
            self._lender = next(self._members(self._levels[0][1]))
        # The worker that is computing the longest part of this prompt now will soon hold it.
        self._soon: Worker | None = None
        self._soon_blocks = len(hashes)
        for block in reversed(hashes):
            if block in fleet.computing:
                self._soon = fleet.computing[block]
                break
            self._soon_blocks -= 1

    def options(self) -> list[_Option]:
        demand, group = self._demand, self._group
        if not group.decode.workers:
            return [self._whole(worker) for worker in self._candidates(group.prefill)]
        if not group.prefill.workers or demand.local:
            return [self._whole(worker) for worker in self._candidates(group.decode)]
        prefill = min(map(self._prefill, self._candidates(group.prefill)), key=_cost, default=None)
        options = []
        for worker in self._candidates(group.decode):
            missing = demand.tokens - self._held(worker)
            if self._stays(worker, missing, prefill):
                options.append(self._whole(worker))
            elif prefill and demand.remaining > 1:
                read_s = self._read_s(worker, prefill.route.prefill, missing)
                source, _, uncached, lender = prefill.route
                route = Route(source, worker, uncached, lender)
                options.append(_Option(prefill.cost_s + read_s + self._crowding_s(worker), route))
        if prefill and demand.remaining == 1:  # there is nothing to hand off
            options.append(prefill)
        return options

    def _stays(self, worker: Worker, missing: int, prefill: _Option | None) -> bool:
        """Whether a decode worker should do its own prefill."""
        if Role.PREFILL in worker.load.roles:
            return True
        if self._routing.disaggregate == "always":
            return False
        if worker.backlog_tokens + missing <= max(worker.load.spare_tokens, self._block_size):
            return True
        if prefill is None:
            return worker.job_count == 0  # every prefill worker is busy, and it disturbs no one
        link = worker.load.link_bytes_per_s.get(prefill.route.prefill.id)
        return link is not None and link < self._token_bytes * self._fleet.tokens_per_s(worker)

    def _whole(self, worker: Worker) -> _Option:
        cost_s, route = self._prefill(worker)
        return _Option(cost_s + self._crowding_s(worker), route)

    def _prefill(self, worker: Worker) -> _Option:
        rate, held = self._fleet.tokens_per_s(worker), self._held(worker)
        lender, read_s = None, 0.0
        if self._lender is not None:
            gain = self._levels[0][0] * self._block_size - held
            if gain >= self._routing.fetch_tokens:
                fetch_s = self._read_s(worker, self._lender, gain)
                if fetch_s < gain / rate:
                    lender, read_s, held = self._lender, fetch_s, held + gain
        uncached = self._demand.tokens - held
        cost_s = (worker.backlog_tokens + uncached) / rate + _WORK_WEIGHT * read_s
        # Computing also delays later requests and evicts their prefixes. Priced by the worker's own
        # rate, all of it would go to the fastest worker, and the other caches would stand empty.
        work_s = uncached / self._fleet.usual_tokens_per_s
        cost_s += _WORK_WEIGHT * work_s * (1 + self._fleet.churn(worker)) / 2
        cost_s += worker.suspicion * self._targets.first_token_s * _WORK_WEIGHT
        return _Option(cost_s, Route(worker, worker, uncached, lender))

    def _read_s(self, reader: Worker, source: Worker, tokens: int) -> float:
        link = reader.load.link_bytes_per_s.get(source.id) or _UNMEASURED_BYTES_PER_S
        return _READ_OVERHEAD_S + tokens * self._token_bytes / link

    def _crowding_s(self, worker: Worker) -> float:
        """What it costs to decode there: a step for each stream, and a wait if blocks are short."""
        blocks = worker.load.blocks
        room = (blocks.free + blocks.cached) * self._block_size
        waits = (room < self._demand.tokens) + worker.suspicion
        return worker.job_count * self._targets.gap_s + waits * self._targets.first_token_s

    def _held(self, worker: Worker) -> int:
        blocks = self._soon_blocks if worker is self._soon else 0
        bit = 1 << worker.slot
        for depth, holders in self._levels:
            if holders & bit:
                return max(depth, blocks) * self._block_size
        return blocks * self._block_size

    def _candidates(self, pool: Pool) -> list[Worker]:
        workers = pool.workers
        if len(workers) <= _WHOLE_POOL:
            first = self._random.randrange(len(workers))  # ties fall on each worker alike
            return list(filter(self._has_room, workers[first:] + workers[:first]))
        holders = (w for _, mask in self._levels for w in self._members(mask & pool.mask))
        found = [*islice(holders, _SAMPLED_HOLDERS), *self._random.choices(workers, k=_SAMPLED)]
        if self._soon and self._fleet.by_slot.get(self._soon.slot) is self._soon:
            found += self._members(pool.mask & 1 << self._soon.slot)
        return list(filter(self._has_room, found))

    def _members(self, mask: int) -> Iterator[Worker]:
        """The workers in a mask, from a random one on."""
        turn = self._random.randrange(mask.bit_length()) if mask else 0
        for part in (mask & (1 << turn + 1) - 1, mask >> turn + 1 << turn + 1):
            while part:
                slot = part.bit_length() - 1
                part ^= 1 << slot
                yield self._fleet.by_slot[slot]

    def _has_room(self, worker: Worker) -> bool:
        demand, starting = self._demand, len(worker.starting)
        if demand.now < worker.shunned_until or worker.job_count >= worker.greeting.max_jobs:
            return False
        if demand.resumed or starting < _MIN_STARTING:
            return worker.suspicion + demand.suspicion <= 1
        window_tokens = self._fleet.tokens_per_s(worker) * self._targets.first_token_s
        return starting < _MAX_STARTING and worker.starting_tokens < window_tokens
