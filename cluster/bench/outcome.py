"""What became of each request of a run, real or simulated, and the figures that sum the run up."""

from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from baton.cluster.bench.traffic import Arrival
from baton.protocol.errors import UserError

_LEAST_CHUNKS = 0.9  # for each token; with fewer, the gaps between chunks would hide the tokens'


class Targets(Struct, frozen=True):
    first_token_s: float
    gap_s: float  # for a request's 99th-percentile gap
    stall_s: float  # for its longest
    share: float  # of requests that must meet all three

    @classmethod
    def of(cls, first_token_s: float, gap_s: float, stall_s: float | None, share: float) -> Self:
        stall_s = max(0.1, 4 * gap_s) if stall_s is None else stall_s
        if not all(0 < limit < np.inf for limit in (first_token_s, gap_s, stall_s)):
            raise UserError("--first-token, --gap and --stall must be seconds above 0")
        if not 0 < share <= 1:
            raise UserError(f"--share must be above 0 and at most 1, such as 0.9, not {share:g}")
        return cls(first_token_s, gap_s, stall_s, share)

    def __str__(self) -> str:
        return (
            f"{self.share * 100:g}% of requests with a first token within {self.first_token_s:g} s,"
            f" a p99 gap within {self.gap_s * 1e3:g} ms and none over {self.stall_s * 1e3:g} ms"
        )


@dataclass(slots=True, eq=False)
class Outcome:
    arrival: Arrival
    sent_s: float
    chunks_s: "array[float]" = field(default_factory=lambda: array("d"))  # when each came
    ended_s: float = 0.0
    cached_tokens: int = 0
    error: str | None = None

    @property
    def first_token_s(self) -> float:
        return (self.chunks_s[0] if self.chunks_s else self.ended_s) - self.sent_s

    @property
    def gaps_s(self) -> NDArray[np.float64]:
        return np.diff(self.chunks_s)

    @property
    def p99_gap_s(self) -> float:
        return float(np.percentile(self.gaps_s, 99)) if len(self.chunks_s) > 1 else 0.0

    @property
    def is_merged(self) -> bool:
        return max(1, len(self.chunks_s)) < _LEAST_CHUNKS * self.arrival.output_tokens

    def is_smooth(self, targets: Targets) -> bool:
        return (
            not self.is_merged
            and self.gaps_s.max(initial=0) <= targets.stall_s
            and self.p99_gap_s <= targets.gap_s
        )


class Spread(Struct, frozen=True):
    p50: float
    p90: float
    p99: float
    max: float


class Summary(Struct, frozen=True, kw_only=True):
    """A failed request counts against each share, and in no other figure."""

    requests: int
    errors: dict[str, int]  # how many failed with each message
    merged: int  # how many came in too few chunks for their gaps to count as met
    seconds: float
    prompt_tokens_per_s: float
    output_tokens_per_s: float
    cached_share: float  # of prompt tokens
    first_token_ms: Spread | None
    token_ms: Spread | None  # each request's mean time a token, after the first
    gap_ms: Spread | None  # between chunks, over all requests
    prompt_share: float  # of requests that met the first-token target
    smooth_share: float  # the gap and stall targets
    good_share: float  # all of them
    met: bool


def summarize(outcomes: Sequence[Outcome], targets: Targets) -> Summary:
    done = [it for it in outcomes if it.error is None]
    seconds = max(it.ended_s for it in outcomes) - min(it.sent_s for it in outcomes) or np.inf
    prompt = np.array([it.first_token_s <= targets.first_token_s for it in done], bool)
    smooth = np.array([it.is_smooth(targets) for it in done], bool)
    good_share = float((prompt & smooth).sum() / len(outcomes))
    prompt_tokens = sum(it.arrival.prompt_tokens for it in done)
    streams = [it for it in done if len(it.chunks_s) > 1 and it.arrival.output_tokens > 1]
    return Summary(
        requests=len(outcomes),
        errors=dict(Counter(it.error for it in outcomes if it.error is not None).most_common()),
        merged=sum(it.is_merged for it in done),
        seconds=seconds,
        prompt_tokens_per_s=prompt_tokens / seconds,
        output_tokens_per_s=sum(it.arrival.output_tokens for it in done) / seconds,
        cached_share=sum(it.cached_tokens for it in done) / max(1, prompt_tokens),
        first_token_ms=_spread([it.first_token_s for it in done]),
        token_ms=_spread([it.gaps_s.sum() / (it.arrival.output_tokens - 1) for it in streams]),
        gap_ms=_spread(np.concatenate([[], *(it.gaps_s for it in streams)])),
        prompt_share=float(prompt.sum() / len(outcomes)),
        smooth_share=float(smooth.sum() / len(outcomes)),
        good_share=good_share,
        met=good_share >= targets.share,
    )


def _spread(seconds: Any) -> Spread | None:
    if not len(seconds):
        return None
    return Spread(*(np.percentile(seconds, (50, 90, 99, 100)) * 1e3).round(3).tolist())
