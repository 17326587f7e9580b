"""One job's state inside a worker.

Three marks run along its tokens: `computed <= launched`, and `stored`. Steps are scheduled from
`launched`, so a step can start before the last one is read; only `computed` KV is cached or lent.
"""

from dataclasses import dataclass, field
from typing import Self

from baton.protocol.job import Job, TokenLogprobs

PRIORITY_S = 10.0  # a level of priority is worth this much waiting, so nothing starves


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sequence:
    job: Job
    router: int  # the attached router that gets its tokens
    arrived_s: float
    tokens: list[int]  # committed: the prompt and the output
    hashes: list[bytes] = field(default_factory=list)  # of its whole blocks, as far as needed
    decode_on: str | None = None  # the worker that will read its KV
    fetch_from: str | None = None  # a worker that may have its prefix cached
    blocked: bool = False  # its grammar is still compiling

    live: bool = True  # once false, it is never scheduled and its samples are dropped
    row: int | None = None  # set while it holds blocks
    blocks: list[int] = field(default_factory=list)
    filling: bool = False  # a copy or a read is writing its next blocks
    computed: int = 0  # tokens whose KV is written
    launched: int = 0  # tokens whose KV will be, once the steps in flight end
    in_flight: int = 0  # steps launched and not yet read
    published: int = 0  # blocks offered to the prefix cache
    stored: int = 0  # tokens that the runner's row has, or will have sampled
    stored_blocks: int = 0

    started_s: float | None = None  # when its first chunk was launched
    cached_tokens: int = 0
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)

    rank: float = field(init=False)  # lower goes first, and is preempted last
    end: int = field(init=False)  # the length at which it has max_tokens of output

    def __post_init__(self) -> None:
        self.rank = self.arrived_s - PRIORITY_S * self.job.priority
        self.end = self.job.prompt_len + self.job.params.max_tokens

    @property
    def has_emitted(self) -> bool:
        return len(self.tokens) > len(self.job.tokens)

    @property
    def scoring(self) -> bool:
        """It must compute its whole prompt, cached or not, to report the prompt's logprobs."""
        return self.job.params.prompt_logprobs is not None and not self.has_emitted

    def again(self) -> Self:
        """The same job with the tokens committed so far, holding nothing."""
        return type(self)(
            self.job,
            self.router,
            self.arrived_s,
            self.tokens,
            self.hashes,
            decode_on=self.decode_on,
            blocked=self.blocked,
        )
