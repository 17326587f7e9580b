"""The requests of one run: when each is sent, how long it is, and which share a prefix."""

from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import shake_128

import numpy as np

MAX_REQUESTS = 1_000_000
MAX_TOKENS = 1 << 22
FIRST_TOKEN_ID = 100  # tokenizers keep special tokens below it


@dataclass(frozen=True, slots=True)
class Arrival:
    at_s: float
    prompt_tokens: int
    output_tokens: int
    parts: Sequence[int]  # an id for each `part_tokens` of the prompt; equal ids are equal text


@dataclass(frozen=True, slots=True)
class Traffic:
    arrivals: list[Arrival]  # in order of time
    seconds: float = 0  # over which they are spread
    part_tokens: int = MAX_TOKENS
    clients: int | None = None  # most requests open at once

    @property
    def rate(self) -> float | None:
        return len(self.arrivals) / self.seconds if self.seconds else None

    def prompt(self, arrival: Arrival, vocab_size: int, salt: bytes = b"") -> list[int]:
        """Random token ids. Runs with different salts share no prefix."""
        size = 4 * min(self.part_tokens, arrival.prompt_tokens)
        noise = b"".join(shake_128(b"%b %d" % (salt, part)).digest(size) for part in arrival.parts)
        draws = np.frombuffer(noise, np.uint32, arrival.prompt_tokens)
        tokens: list[int] = (draws % (vocab_size - FIRST_TOKEN_ID) + FIRST_TOKEN_ID).tolist()
        return tokens
