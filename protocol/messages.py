"""What a router and a worker say to each other.

Each pair shares one stream. The router sends lists of commands. The worker sends lists of updates:
a greeting, then one update per step, and at least one every `BEAT_S` seconds. When the stream ends,
the worker cancels all of that router's jobs.
"""

from enum import StrEnum

from msgspec import Struct, field

from baton.protocol.job import FinishReason, Job, TokenLogprobs

BEAT_S = 0.5


class Role(StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"


class WorkerState(StrEnum):
    READY = "ready"
    DRAINING = "draining"  # takes no jobs, and has returned those that it can
    STALLED = "stalled"  # alive, but its step loop or its transfers make no progress


class WorkerRecord(Struct, frozen=True, kw_only=True):
    """How to reach a worker that has loaded its model."""

    id: str  # of this incarnation; never reused
    address: str  # host:port of its link
    pid: int
    node: str


class PeerCard(Struct, frozen=True, kw_only=True):
    """What another worker needs to read this one's KV. Routers pass it on unread."""

    worker_id: str
    fingerprint: str
    endpoint: bytes


class _Message(Struct, frozen=True, tag=True):
    pass


class Submit(_Message, frozen=True):
    """Start a job. With neither peer named, this worker does all of it."""

    job: Job
    decode_on: str | None = None  # prefill here, emit one token, and lend the KV to that worker
    prefill_on: str | None = None  # read the KV from that worker, await a Relay, and decode
    fetch_from: str | None = None  # before prefilling, try that worker's cache for the prefix


class Relay(_Message, frozen=True):
    """The token that the prefill worker sampled, for the decode worker to go on from."""

    job_id: int
    token: int


class Cancel(_Message, frozen=True):
    """Valid in every phase, and for jobs that the worker does not know. It gets no answer."""

    job_id: int


class PeerJoined(_Message, frozen=True):
    card: PeerCard


class PeerLeft(_Message, frozen=True):
    """The worker has left the store's list for good. A lost link alone does not mean this."""

    worker_id: str


Command = Submit | Relay | Cancel | PeerJoined | PeerLeft


class Prefilled(_Message, frozen=True):
    """Comes with the first token of an attempt, from the worker that computed the prompt."""

    job_id: int
    cached_tokens: int
    queue_s: float
    prefill_s: float
    prompt_logprobs: list[TokenLogprobs] | None = None  # for the prompt from its second token on


class Received(_Message, frozen=True):
    """The decode worker holds the job's KV, confirmed, and needs the prefill worker no more."""

    job_id: int
    size_bytes: int
    transfer_s: float


class Finished(_Message, frozen=True):
    job_id: int
    reason: FinishReason


class Failed(_Message, frozen=True):
    """The job itself is at fault, so another attempt would fail too."""

    job_id: int
    message: str


class ReturnReason(StrEnum):
    DRAINING = "draining"
    FULL = "full"
    HANDOFF = "handoff"  # the lease broke or the read failed, so next time prefill locally


class Returned(_Message, frozen=True):
    """The worker has dropped the job. Cancel its other half and submit it again."""

    job_id: int
    reason: ReturnReason


Note = Prefilled | Received
Ending = Finished | Failed | Returned


class BlockCounts(Struct, frozen=True):
    total: int
    free: int
    cached: int
    in_use: int
    leased: int


class Load(Struct, frozen=True, kw_only=True):
    """A worker's condition, over all routers' jobs."""

    state: WorkerState
    roles: tuple[Role, ...]  # any worker can do either job; these are the ones to give it
    blocks: BlockCounts
    leases: int
    prefill_jobs: int  # queued or being prefilled
    prefill_backlog_tokens: int
    decode_jobs: int  # awaiting KV or decoding
    prefill_tokens_per_s: float  # with the device to itself
    step_s: float  # recent time between the tokens of a stream; 0 when none runs
    spare_tokens: int  # prompt tokens that fit in a step without missing the gap target
    link_bytes_per_s: dict[str, float]  # by peer id, as measured when reading from it


class Greeting(Struct, frozen=True, kw_only=True):
    card: PeerCard
    block_size: int
    block_bytes: int
    max_job_tokens: int  # prompt + output: the lesser of the model's context and the pool
    max_jobs: int  # past this many, over all routers, jobs are returned as FULL


class Update(Struct, kw_only=True, omit_defaults=True):
    """One step's news for one router. Apply the fields in the order they are listed."""

    greeting: Greeting | None = None
    notes: list[Note] = field(default_factory=list)
    # Three parallel lists, a token each. A position indexes prompt + output.
    job_ids: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    logprobs: dict[int, TokenLogprobs] = field(default_factory=dict)  # by index into `tokens`
    endings: list[Ending] = field(default_factory=list)
    # Block hashes that entered or left the worker's caches. The greeting's update lists them all.
    evicted: list[bytes] = field(default_factory=list)
    cached: list[bytes] = field(default_factory=list)
    load: Load | None = None  # with the greeting, with each beat, and soon after a change


class Inspection(Struct, frozen=True):
    """A fresh look at a worker, for `status` and `/metrics`."""

    load: Load
    metrics: str  # in Prometheus's text format, already labelled with the worker
    profile: str = ""  # its `Hardware` as JSON, for the capacity planner
