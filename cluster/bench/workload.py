"""Workloads as people write them: a kind, then NAME=VALUE words."""

import math
from pathlib import Path
from typing import Annotated, Self

import numpy as np
from pydantic import Field, PositiveFloat, ValidationError, model_validator

from baton.cluster.bench.trace import read_trace
from baton.cluster.bench.traffic import MAX_REQUESTS, MAX_TOKENS, Arrival, Traffic
from baton.protocol.errors import UserError
from baton.protocol.settings.section import Section

_Tokens = Annotated[int, Field(ge=1, le=MAX_TOKENS)]
_Count = Annotated[int, Field(ge=1, le=MAX_REQUESTS)]


class Lengths(Section):
    """Written as N, or as lognormal:MEDIAN:SIGMA:MIN:MAX."""

    median: _Tokens
    sigma: Annotated[float, Field(ge=0, le=10)] = 0
    min: _Tokens = 1
    max: _Tokens = MAX_TOKENS

    @model_validator(mode="before")
    @classmethod
    def _split(cls, text: object) -> dict[str, str]:
        match str(text).split(":"):
            case [tokens]:
                return {"median": tokens}
            case ["lognormal", median, sigma, least, most]:
                return {"median": median, "sigma": sigma, "min": least, "max": most}
        raise ValueError("must be a number of tokens, or lognormal:MEDIAN:SIGMA:MIN:MAX")

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if not self.min <= self.median <= self.max:
            raise ValueError("must have MIN <= MEDIAN <= MAX")
        return self

    def draw(self, random: np.random.Generator, count: int) -> list[int]:
        lengths = self.median * random.lognormal(0, self.sigma, count)
        drawn: list[int] = lengths.clip(self.min, self.max).astype(int).tolist()
        return drawn


class _Synthetic(Section):
    """No two of its prompts share a prefix."""

    prompt: Lengths = Lengths.model_validate(1024)
    output: Lengths = Lengths.model_validate(256)
    seed: Annotated[int, Field(ge=0)] = 0

    def _arrivals(self, count: int, seconds: float) -> list[Arrival]:
        # A generator for each, so that a higher rate keeps the lower rate's requests.
        clock, prompts, outputs = np.random.default_rng(self.seed).spawn(3)
        times = clock.uniform(0, seconds, count).tolist()
        rows = zip(
            times, self.prompt.draw(prompts, count), self.output.draw(outputs, count), strict=True
        )
        return [Arrival(*row, parts=(index,)) for index, row in enumerate(sorted(rows))]


class Fixed(_Synthetic):
    """Each client sends its next request when its last has ended."""

    clients: _Count = 1
    requests: _Count | None = None  # by default, four for each client

    def traffic(self) -> Traffic:
        count = self.requests or min(4 * self.clients, MAX_REQUESTS)
        return Traffic(self._arrivals(count, 0), clients=self.clients)


class Poisson(_Synthetic):
    """Exactly `rate` x `seconds` requests at random times, however the server keeps up."""

    rate: PositiveFloat
    seconds: PositiveFloat = 60  # a slight overload takes this long to show as a queue

    @model_validator(mode="after")
    def _bounded(self) -> Self:
        if self.rate * self.seconds > MAX_REQUESTS:
            raise ValueError(f"rate x seconds must be at most {MAX_REQUESTS:,} requests")
        return self

    def traffic(self, factor: float = 1) -> Traffic:
        count = min(max(1, round(factor * self.rate * self.seconds)), MAX_REQUESTS)
        return Traffic(self._arrivals(count, self.seconds), self.seconds)


class Trace(Section):
    path: Path
    speed: Annotated[float, Field(ge=1e-6)] = 1
    seconds: PositiveFloat | None = None  # of the trace, from its start
    shrink: _Tokens = 1  # every length is divided by this, for a smaller cluster
    block: _Tokens = 512  # the tokens that a hash id stands for

    @model_validator(mode="after")
    def _whole_blocks(self) -> Self:
        if self.block % self.shrink:
            raise ValueError(f"shrink must divide the block of {self.block} tokens")
        return self

    def traffic(self, factor: float = 1) -> Traffic:
        arrivals = [
            Arrival(
                it.at_s / (self.speed * factor),
                math.ceil(it.prompt_tokens / self.shrink),
                math.ceil(it.output_tokens / self.shrink),
                it.parts,
            )
            for it in read_trace(self.path.expanduser(), self.block)
            if it.at_s < (self.seconds or math.inf)
        ]
        return Traffic(arrivals, arrivals[-1].at_s, self.block // self.shrink)


Workload = Fixed | Poisson | Trace
_KINDS: dict[str, type[Workload]] = {"fixed": Fixed, "poisson": Poisson, "trace": Trace}


def parse_workload(words: list[str]) -> Workload:
    name, *options = words
    if name not in _KINDS:
        raise UserError(f"a workload starts with fixed, poisson or trace, not {name!r}")
    kind, given = _KINDS[name], dict[str, str]()
    for option in options:
        key, equals, value = option.partition("=")
        if not equals or key not in kind.model_fields or key in given:
            known = ", ".join(f"{field}=" for field in kind.model_fields)
            raise UserError(f"{option!r} does not fit: {name} takes {known}, each at most once")
        given[key] = value
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        key = str(first["loc"][0]) if first["loc"] else ""
        subject = f"{name} {key}={given.get(key, '')}" if key else name
        raise UserError(f"{subject}: {first['msg'].removeprefix('Value error, ')}") from None
