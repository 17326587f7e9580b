"""Runs traffic through the real dispatcher, schedulers and leases, on simulated workers."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from random import Random
from typing import NamedTuple

from baton.cluster.bench.outcome import Outcome
from baton.cluster.bench.traffic import Arrival, Traffic
from baton.engine.plan import Hardware
from baton.protocol.job import SamplingParams
from baton.protocol.messages import Role
from baton.protocol.settings import Settings
from baton.router.dispatch import TICK_S, Dispatcher
from baton.router.placement import Placement
from baton.router.request import Choice, Event, Failure, Request, Token
from baton.simulation.cluster import SimCluster
from baton.simulation.device import Device
from baton.simulation.network import Network
from baton.simulation.timeline import Timeline

_VOCAB_SIZE = 256  # Python keeps these ints ready made
_START_S = 5 * TICK_S  # by then the workers have met the router and each other


class Pools(NamedTuple):
    prefill: int  # with none, each decode worker has both roles
    decode: int

    def __str__(self) -> str:
        if self.prefill:
            return f"{self.prefill} prefill + {self.decode} decode"
        return f"{self.decode} shared"


def with_block_size(hardware: Hardware, block_size: int) -> Hardware:
    """The same memory in larger blocks, which are fewer to simulate."""
    factor = block_size // hardware.block_size
    return replace(
        hardware,
        block_size=hardware.block_size * factor,
        block_bytes=hardware.block_bytes * factor,
        blocks=hardware.blocks // factor,
        host_blocks=hardware.host_blocks // factor,
    )


class Replay:
    def __init__(
        self,
        pools: Pools,
        hardware: Hardware,
        network: Network,
        settings: Settings,
        placement: Placement | None = None,
    ) -> None:
        self._timeline = timeline = Timeline()
        self.cluster = cluster = SimCluster(timeline, settings, network)
        for role in [Role.PREFILL] * pools.prefill + [Role.DECODE] * pools.decode:
            cluster.add_worker((role,), Device(timeline, hardware))
        self._router = cluster.add_router(Dispatcher(settings, Random(0), placement), self._hear)
        self._open: dict[Choice, Outcome] = {}
        self._ended: Callable[[], None] = lambda: None
        timeline.run(_START_S)

    def run(self, traffic: Traffic, advance: Callable[[], None] = lambda: None) -> list[Outcome]:
        """The outcomes, in the order of the arrivals. `advance` is called as each one ends."""
        timeline, outcomes = self._timeline, list[Outcome]()
        offset_s = timeline.now - traffic.arrivals[0].at_s
        unsent, unfinished = iter(traffic.arrivals), len(traffic.arrivals)

        def send(arrival: Arrival) -> None:
            params = SamplingParams(max_tokens=arrival.output_tokens)
            request = Request("", traffic.prompt(arrival, _VOCAB_SIZE), [params])
            outcomes.append(outcome := Outcome(arrival, timeline.now))
            self._open[self._router.submit(request)[0]] = outcome

        def free_client() -> None:
            if (arrival := next(unsent, None)) is not None:
                timeline.at(offset_s + arrival.at_s, partial(send, arrival))

        def ended() -> None:
            nonlocal unfinished
            unfinished -= 1
            free_client()
            advance()

        self._ended = ended
        for _ in range(traffic.clients or unfinished):
            free_client()
        timeline.run(float("inf"), lambda: not unfinished)
        return outcomes

    def _hear(self, event: Event) -> None:
        if isinstance(event, Token):
            self._open[event.choice].chunks_s.append(self._timeline.now)
            if event.finish is not None:
                self._end(event.choice, None)
        elif isinstance(event, Failure):  # it can come before `submit` has returned the choice
            self._timeline.after(0, partial(self._end, event.choice, str(event.error)))

    def _end(self, choice: Choice, error: str | None) -> None:
        outcome = self._open.pop(choice)
        outcome.ended_s, outcome.error = self._timeline.now, error
        outcome.cached_tokens = choice.cached_tokens
        self._ended()
