"""The seam between scheduling and computing: plain data goes to a runner and plain data comes back.

A runner keeps each running sequence in a fixed *row*: its tokens, its block table and its sampling
parameters. A plan holds the changes to rows, then the *segments* to compute. Steps take effect in
the order they are launched, and a sampled token is stored in its row, so a step can be launched
before the one that samples its input has been read.
"""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from baton.protocol.job import SamplingParams, TokenLogprobs

# Bit `i % 32` of word `i // 32` is set if token `i` is allowed. Shape [ceil(vocab_size / 32)].
TokenMask = NDArray[np.int32]


class RowSetup(NamedTuple):
    row: int
    prompt_len: int
    params: SamplingParams


class RowWrite(NamedTuple):
    """`table[row, start : start + len(values)] = values`. A plan's writes never overlap."""

    row: int
    start: int
    values: list[int]


class Segment(NamedTuple):
    """Compute KV for a row's tokens `start` to `start + count - 1`. A row has one in a plan.

    The last `samples` positions each sample the token that follows them, seeing the row's tokens up
    to their own as history: 0 in mid-prompt, 1 to decode, more to check drafts. The last sample is
    stored in the row at `start + count`.
    """

    row: int
    start: int
    count: int  # type: ignore[assignment]  # shadows tuple.count
    samples: int


@dataclass(slots=True)
class StepPlan:
    setups: list[RowSetup] = field(default_factory=list)
    token_writes: list[RowWrite] = field(default_factory=list)
    block_writes: list[RowWrite] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)  # never empty; decoding rows come first
    # Segment index -> n: its first n positions report the logprobs of the row's following token.
    scored: dict[int, int] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class StepResult:
    tokens: list[int]  # one for each sample, in the order of the segments
    logprobs: dict[int, TokenLogprobs]  # by index into `tokens`, for rows that asked
    scores: dict[int, list[TokenLogprobs]]  # by segment index, as in `StepPlan.scored`
    device_s: float  # how long the step kept the device busy


class PendingStep(Protocol):
    def result(self) -> StepResult:
        """Wait, without the GIL, until the step has finished and all its KV is written."""


class Runner(Protocol):
    """Calls alternate: forward, sample, forward, sample. At most two steps are unread."""

    def forward(self, plan: StepPlan) -> None:
        """Apply the plan's writes and launch the model."""

    def sample(self, masks: Mapping[int, TokenMask]) -> PendingStep:
        """Launch sampling for the last `forward`. `masks` is keyed like `StepResult.logprobs`."""


@dataclass(frozen=True, slots=True)
class StepCosts:
    """A runner's measured speed. A step costs its tokens, plus its two kinds of attention."""

    # (size, seconds), ascending, for steps with next to no context. A step costs as much as the
    # first size that holds it if `padded`, and otherwise lies on the line between two sizes.
    by_tokens: tuple[tuple[int, float], ...]
    padded: bool
    context_token_s: float  # for each token of KV that a one-token segment reads
    pair_s: float  # for each (query, key) pair of a longer segment
    # Steps of up to this many tokens attend with another kernel, at its own cost.
    small_tokens: int = 0
    small_pair_s: float = 0.0

    def seconds(self, tokens: int, context_tokens: int = 0, pairs: int = 0) -> float:
        index = bisect_left(self.by_tokens, (tokens,))
        size, seconds = self.by_tokens[min(index, len(self.by_tokens) - 1)]
        if tokens > size:
            seconds *= tokens / size
        elif index and not self.padded:
            below, below_s = self.by_tokens[index - 1]
            seconds = below_s + (seconds - below_s) * (tokens - below) / (size - below)
        pair_s = self.small_pair_s if tokens <= self.small_tokens else self.pair_s
        return seconds + self.context_token_s * context_tokens + pair_s * pairs


@dataclass(frozen=True, slots=True, kw_only=True)
class Hardware:
    """A worker's size and measured speed: all that scheduling, real or simulated, knows of it."""

    costs: StepCosts
    blocks: int
    block_size: int
    block_bytes: int
    rows: int
    step_tokens: int
    context_len: int
    overlap: bool = True
    host_blocks: int = 0
    host_bytes_per_s: float = 50e9  # a PCIe 5 link's; only simulations use it


def attended_pairs(start: int, count: int) -> int:
    return count * start + count * (count + 1) // 2


@dataclass(frozen=True, slots=True)
class KvRegion:
    """Memory that holds KV blocks. Block `i` starts at `address + i * block_bytes`."""

    address: int
    blocks: int
    block_bytes: int
    gpu: int | None  # the CUDA device's index; None for host memory
    # The KV heads that it holds, each an equal, contiguous part of a block. A rank has one region.
    first_head: int = 0
    heads: int = 1
