"""One seeded run of a small cluster under every fault, and what must hold after it.

python -m tests.simulation.chaos FIRST_SEED COUNT
"""

import sys
from collections import Counter
from functools import partial
from random import Random

from baton.engine.plan import Hardware, StepCosts
from baton.protocol.job import SamplingParams
from baton.protocol.messages import Role
from baton.protocol.settings import Settings
from baton.router.dispatch import Dispatcher
from baton.router.request import Failover, Failure, Request, Token
from baton.simulation.cluster import SimCluster
from baton.simulation.network import Network
from baton.simulation.timeline import Timeline
from tests.simulation.toy_model import VOCABULARY, ToyDevice, reference

STORM_S = 12.0  # requests and faults come until then
LIMIT_S = 300.0
TTL_S = 0.5
ROLES = [(Role.PREFILL,), (Role.DECODE,), (Role.PREFILL, Role.DECODE)]


class Violation(AssertionError):
    pass


class FaultyNetwork(Network):
    def __init__(self, random, timeline):
        super().__init__(0.001, 1e6)
        self.random, self.timeline = random, timeline
        self.faults = random.choice([0.0, 0.02, 0.1, 0.25])
        self.slowest_read_s = random.choice([0.01, 0.05, TTL_S / 2])
        self.cut_until = {}  # between two workers, lease messages are lost until then

    def _unlucky(self):
        return self.timeline.now < STORM_S and self.random.random() < self.faults

    def _delay(self, longest_s):
        return self.random.uniform(0, longest_s if self._unlucky() else 0.004)

    def _cut_for(self, one, other):
        return max(0, self.cut_until.get(frozenset((one, other)), 0) - self.timeline.now)

    def link_delays(self):
        stalled = self._unlucky() and self.random.random() < 0.1
        return [self._delay(0.05) + stalled * 3 * TTL_S, 0.0][: 1 + self._unlucky()]

    def lease_delays(self, sender, receiver):
        if self._unlucky() or self._cut_for(sender, receiver):
            return []
        return [self._delay(3 * TTL_S) for _ in range(1 + self._unlucky())]

    def read(self, reader, lender, size_bytes):
        if self._unlucky() and self.random.random() < 0.3:  # reads go on, but heartbeats are lost
            self.cut_until[frozenset((reader, lender))] = self.timeline.now + 6 * TTL_S
        if self._cut_for(reader, lender):
            return 0.9 * TTL_S, True
        read_s = self._delay(4 * TTL_S) + self.random.random() * self.slowest_read_s
        return read_s, not (self._unlucky() and self._unlucky())


class Run:
    def __init__(self, seed):
        self.random = random = Random(seed)
        self.timeline = timeline = Timeline()
        self.network = FaultyNetwork(random, timeline)
        block_size = random.choice([1, 2, 4])
        self.settings = Settings(
            lease={"ttl_s": TTL_S, "wait_s": 5},
            transfer={"slice_bytes": random.choice([1, 3, 100])},
            speculation={"method": random.choice(["off", "ngram"])},
            routing={
                "disaggregate": random.choice(["always", "always", "auto"]),
                "fetch_tokens": 4,
            },
            targets={"gap_s": random.choice([0.01, 0.05])},
            failover={"max_crashes": 50},
        )
        self.hardware = Hardware(
            costs=StepCosts(((1, 0.02), (4, 0.022), (32, 0.1)), random.random() < 0.5, 1e-5, 1e-5),
            blocks=random.choice([56, 80, 200]) // block_size,
            block_size=block_size,
            block_bytes=1,
            rows=random.choice([2, 4, 16]),
            step_tokens=random.choice([3, 8, 32]),
            context_len=56,
            overlap=random.random() < 0.7,
            host_blocks=random.choice([0, 40, 200]) // block_size,
            host_bytes_per_s=random.choice([100, 1e6]),
        )
        self.cluster = SimCluster(timeline, self.settings, self.network)
        self.seen = Counter()
        self.open = {}  # choice -> the tokens that its client has yet to get
        self.prefixes = [self._tokens(24) for _ in range(3)]
        for roles in [*ROLES[:2], *random.choices(ROLES, k=random.randrange(3))]:
            self._add_worker(roles)
        for _ in range(random.randint(1, 2)):
            self.cluster.add_router(Dispatcher(self.settings, random), self._on_event)
        bursts = [random.uniform(0, STORM_S - 2) for _ in range(5)]
        for _ in range(random.randint(10, 40)):
            timeline.at(random.choice(bursts) + random.expovariate(2), self._submit)
        faults = [self._pause, self._pause, self._kill, self._drain, self._switch, self._cut]
        for fault in random.choices([*faults, self._break_link], k=random.randrange(10)):
            timeline.at(random.choice(bursts) + random.random() * 2, partial(self._strike, fault))

    def check(self):
        """Run to the end, raise on any broken rule, and return counts of what happened."""
        self.timeline.run(STORM_S + 10)
        if not self.timeline.run(LIMIT_S, lambda: not self.open):
            raise Violation(f"{len(self.open)} requests are stuck")
        self.timeline.run(self.timeline.now + 12)
        for worker in self.cluster.workers:
            for counts in (worker.core.pool.counts(), worker.core.host.pool.counts()):
                if counts.free + counts.cached != counts.total or not worker.core.idle:
                    raise Violation(f"{worker.id} leaked: {counts}")
        for worker in self.cluster.everyone.values():
            tally = worker.core.tally
            self.seen.update({f"lent {key}": n for key, n in tally.lent.items()})
            self.seen.update({f"borrowed {key}": n for key, n in tally.borrowed.items()})
            self.seen.update({f"{key} hit": n for key, n in tally.prefix_hit_tokens.items()})
            self.seen.update(preempted=tally.preemptions, accepted=tally.accepted_tokens)
        return self.seen

    def _tokens(self, count):
        return self.random.choices(range(VOCABULARY), k=count)

    def _add_worker(self, roles):
        worker = self.cluster.add_worker(roles, ToyDevice(self.timeline, self.hardware))
        reap = worker.exchange.sending.reap

        def checked_reap(now):
            reap(now)
            if any(now >= lease.expiry for lease in worker.exchange.sending._leases.values()):
                raise Violation(f"{worker.id} kept an expired lease")

        worker.exchange.sending.reap = checked_reap

    def _submit(self):
        random = self.random
        prompt = random.choice(self.prefixes)[: random.randrange(25)]
        prompt += self._tokens(random.randint(0 if prompt else 1, 8))
        params = [
            SamplingParams(
                max_tokens=random.choice([1, 2, random.randint(1, 24), 24]),
                stop_token_ids=random.choice([(), (), (0,)]),
                seed=random.getrandbits(32),
            )
            for _ in range(random.choice([1, 1, 1, 3]))
        ]
        router = random.choice(self.cluster.routers)
        request = Request(
            "r", prompt, params, random.choice([b"", b"", b"x"]), random.randint(0, 1)
        )
        for choice in router.submit(request):
            self.open[choice] = reference(prompt, choice.params)
            if random.random() < 0.15:
                self.timeline.after(random.expovariate(3), partial(self._cancel, router, choice))

    def _cancel(self, router, choice):
        router.cancel(choice)
        self.open.pop(choice, None)

    def _on_event(self, event):
        match event:
            case Token(choice, token, _, finish):
                expected = self.open[choice]
                if token != expected.pop(0) or (finish is None) != bool(expected):
                    raise Violation(f"wrong token at {self.timeline.now:.3f} s")
                if finish is not None:
                    del self.open[choice]
                    self.seen["finished"] += 1
            case Failure(_, error):
                raise Violation(f"a request failed: {error}")
            case Failover(_, _, cause):
                self.seen[f"failover {cause}"] += 1

    def _strike(self, fault):
        if alive := [worker for worker in self.cluster.workers if worker.alive]:
            fault(self.random.choice(alive))

    def _pause(self, worker):
        worker.pause(self.random.choice([0.3, 1, 2, 6]))

    def _kill(self, worker):
        worker.alive = False
        self.timeline.after(self.random.random() * 2, partial(self._replace, worker))

    def _replace(self, worker):
        if worker in self.cluster.workers:
            self.cluster.remove_worker(worker)
            self.timeline.after(self.random.random(), partial(self._add_worker, worker.core.roles))

    def _drain(self, worker):
        worker.submit(worker.core.drain)
        self.timeline.after(self.random.random() * 3, partial(self._replace, worker))

    def _switch(self, worker):
        worker.core.roles = self.random.choice(ROLES)
        worker.submit(lambda: None)

    def _cut(self, worker):
        pair = frozenset((worker.id, self.random.choice(self.cluster.workers).id))
        self.network.cut_until[pair] = self.timeline.now + self.random.random() * 3

    def _break_link(self, worker):
        self.random.choice(self.cluster.routers).break_link(worker.id)


def sweep(seeds):
    seen = Counter()
    for seed in seeds:
        try:
            seen.update(Run(seed).check())
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    return seen


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    for name, times in sorted(sweep(range(first, first + count)).items()):
        print(f"{times:>9,} {name}")
    print(f"{count:,} seeds passed")
