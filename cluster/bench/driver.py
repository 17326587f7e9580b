"""Sends traffic to an endpoint on time, and searches for the most that it can take."""

import asyncio
import math
import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from time import perf_counter

from baton.cluster.bench.endpoints import Endpoint
from baton.cluster.bench.outcome import Outcome
from baton.cluster.bench.traffic import Arrival, Traffic
from baton.protocol.errors import UserError

_WARM_UP = Traffic([Arrival(0, 32, 4, (part,)) for part in range(4)])
_PRECISION = 1.05
_MOST_DOUBLINGS, _MOST_HALVINGS = 10, 4


@dataclass(frozen=True)
class Driver:
    endpoint: Endpoint
    vocab_size: int
    timeout_s: float

    async def warm_up(self) -> None:
        """Connect, and stop now if no request can succeed."""
        for outcome in await self.run(_WARM_UP):
            if outcome.error is not None:
                hint = " (see --vocab-size)" if "token id" in outcome.error.lower() else ""
                raise UserError(f"a first request failed: {outcome.error}{hint}")

    async def run(
        self, traffic: Traffic, advance: Callable[[], None] = lambda: None
    ) -> list[Outcome]:
        """The outcomes, in the order of the arrivals. `advance` is called as each one ends."""
        salt = os.urandom(16)  # what earlier runs left in the caches must not help this one
        clients = asyncio.Semaphore(traffic.clients or len(traffic.arrivals))
        outcomes = []

        async def send(outcome: Outcome) -> None:
            try:
                prompt = traffic.prompt(outcome.arrival, self.vocab_size, salt)
                async with asyncio.timeout(self.timeout_s):
                    await self.endpoint.stream(prompt, outcome)
            except UserError as error:
                outcome.error = str(error)
            except TimeoutError:
                outcome.error = f"the reply took longer than --timeout, {self.timeout_s:g} s"
            outcome.ended_s = perf_counter()
            clients.release()
            advance()

        began_s = perf_counter()
        async with asyncio.TaskGroup() as requests:
            for arrival in traffic.arrivals:
                await asyncio.sleep(began_s + arrival.at_s - perf_counter())
                await clients.acquire()
                outcomes.append(outcome := Outcome(arrival, perf_counter()))
                requests.create_task(send(outcome))
        return outcomes


async def search(meets: Callable[[float], Awaitable[bool]]) -> None:
    """Try multiples of a load until one that meets the targets is within 5% of one that fails."""
    good, bad, factor = 0.0, math.inf, 1.0
    while bad > good * _PRECISION and 2**-_MOST_HALVINGS <= factor <= 2**_MOST_DOUBLINGS:
        if await meets(factor):
            good = factor
        else:
            bad = factor
        factor = 2 * good if bad == math.inf else math.sqrt(good * bad) or bad / 2
