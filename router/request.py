"""What goes into the dispatcher and what comes out of it. All of it is in token ids."""

from dataclasses import dataclass, field
from enum import StrEnum

from msgspec import Struct

from baton.protocol.hashing import block_hashes, root_hash
from baton.protocol.job import FinishReason, SamplingParams, TokenLogprobs
from baton.protocol.messages import Greeting
from baton.router.errors import RequestError


@dataclass(slots=True, eq=False)
class Request:
    """One prompt, to be continued once for each of `params`."""

    id: str
    prompt: list[int]
    params: list[SamplingParams]
    cache_scope: bytes = b""
    priority: int = 0
    tenant: bytes = b""  # names the API key; tenants take turns
    prompt_logprobs: list[TokenLogprobs] | None = None  # set before the first token, if asked for
    _hashes: dict[str, list[bytes]] = field(default_factory=dict)

    def hashes(self, greeting: Greeting) -> list[bytes]:
        """The prompt's reusable blocks, as that worker names them. Its last token is computed."""
        fingerprint = greeting.card.fingerprint
        if fingerprint not in self._hashes:
            root = root_hash(fingerprint, self.cache_scope)
            self._hashes[fingerprint] = block_hashes(root, self.prompt[:-1], greeting.block_size)
        return self._hashes[fingerprint]


class Timing(Struct):
    """Where a choice ran last, and where its time went over all attempts."""

    prefill_worker: str = ""
    decode_worker: str = ""
    attempts: int = 0
    queue_s: float = 0.0
    prefill_s: float = 0.0
    transfer_s: float = 0.0
    transfer_bytes: int = 0


@dataclass(slots=True, eq=False)
class Choice:
    """One continuation of a request. Only the dispatcher changes it."""

    request: Request
    params: SamplingParams
    queued_at: float
    output: list[int] = field(default_factory=list)
    done: bool = False
    cached_tokens: int = 0  # of the prompt, in the attempt that gave the first token
    timing: Timing = field(default_factory=Timing)
    job_id: int | None = None  # of the attempt under way
    crashes: int = 0  # workers lost under it since it last made real progress
    not_before: float = 0.0
    after: "Choice | None" = None  # it starts once that one has scored the prompt for both
    local: bool = False  # a hand-off has failed, so it moves no more KV


class Token(Struct, frozen=True, gc=False):
    """A choice's next token. Each comes out exactly once, in order, and the last has `finish`."""

    choice: Choice
    id: int
    logprobs: TokenLogprobs | None
    finish: FinishReason | None


class Failure(Struct, frozen=True):
    """The choice has ended without finishing."""

    choice: Choice
    error: RequestError


class Cause(StrEnum):
    LOST = "lost"
    SILENT = "silent"
    STALLED = "stalled"
    GAP = "gap"  # a token went missing
    DRAINING = "draining"
    FULL = "full"
    HANDOFF = "handoff"


class Failover(Struct, frozen=True):
    """The choice will be submitted again. Its client sees only a pause."""

    choice: Choice
    worker_id: str
    cause: Cause


Event = Token | Failure | Failover
