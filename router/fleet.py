"""What a router knows of its workers: their health, their load and their caches."""

from dataclasses import dataclass, field
from itertools import count
from math import exp

from baton.protocol.messages import Greeting, Load, Role, WorkerState
from baton.router.prefix_index import PrefixIndex

_UNMEASURED_TOKENS_PER_S = 1000.0


@dataclass(slots=True, eq=False)
class Worker:
    """One linked worker. A new link makes a new one of these."""

    id: str
    slot: int
    greeting: Greeting
    load: Load
    heard_at: float
    silent: bool = False
    shunned_until: float = 0.0  # it has just returned a job
    jobs: dict[int, None] = field(default_factory=dict)  # this router's, in order
    # This router's jobs that have yet to get going there, with the tokens that each must compute.
    starting: dict[int, int] = field(default_factory=dict)
    starting_tokens: int = 0
    # Submitted since `load` was heard.
    unreported_jobs: int = 0
    unreported_tokens: int = 0
    suspicion: float = 0.0  # the sum over its jobs that may be killing workers
    churn: float = 0.0  # as of `churned_at`, on the fleet's clock of turnovers
    churned_at: float = 0.0

    @property
    def alive(self) -> bool:
        return not self.silent and self.load.state is not WorkerState.STALLED

    @property
    def backlog_tokens(self) -> int:
        # A load can be older than a job that was submitted before it was heard.
        return max(self.load.prefill_backlog_tokens + self.unreported_tokens, self.starting_tokens)

    @property
    def job_count(self) -> int:
        reported = self.load.prefill_jobs + self.load.decode_jobs
        return max(reported + self.unreported_jobs, len(self.jobs))

    def give(self, job_id: int, tokens: int) -> None:
        self.jobs[job_id] = None
        self.starting[job_id] = tokens
        self.starting_tokens += tokens
        self.unreported_jobs += 1
        self.unreported_tokens += tokens

    def started(self, job_id: int) -> None:
        self.starting_tokens -= self.starting.pop(job_id, 0)

    def release(self, job_id: int) -> None:
        self.started(job_id)
        self.jobs.pop(job_id, None)


@dataclass(slots=True)
class Pool:
    """The ready workers with one role. A worker that has both counts as a decode worker."""

    workers: list[Worker] = field(default_factory=list)
    mask: int = 0


@dataclass(slots=True)
class Group:
    """Workers with one fingerprint, which can read each other's KV."""

    greeting: Greeting
    prefill: Pool = field(default_factory=Pool)
    decode: Pool = field(default_factory=Pool)
    lenders: int = 0  # a mask of all that can lend their cache, the draining ones too


class Fleet:
    def __init__(self, index_blocks: int) -> None:
        self.workers: dict[str, Worker] = {}
        self.by_slot: dict[int, Worker] = {}
        self.index = PrefixIndex(index_blocks)
        self.computing: dict[bytes, Worker] = {}  # blocks of the prompts being prefilled
        self.max_job_tokens: int | None = None  # what every worker takes; kept while none is linked
        self.usual_tokens_per_s = _UNMEASURED_TOKENS_PER_S
        self._groups: list[Group] | None = None
        self._turnovers = 0.0  # how many times prefills have filled the average pool

    def add(self, worker_id: str, greeting: Greeting, load: Load, now: float) -> Worker:
        slot = next(slot for slot in count() if slot not in self.by_slot)
        worker = Worker(worker_id, slot, greeting, load, now)
        self.workers[worker_id] = self.by_slot[slot] = worker
        self._members_changed()
        return worker

    def remove(self, worker: Worker) -> None:
        del self.workers[worker.id], self.by_slot[worker.slot]
        self.index.clear(worker.slot)
        self._members_changed()

    def _members_changed(self) -> None:
        self._groups = None
        limits = (worker.greeting.max_job_tokens for worker in self.workers.values())
        self.max_job_tokens = min(limits, default=self.max_job_tokens)

    def set_load(self, worker: Worker, load: Load) -> None:
        if (load.state, load.roles) != (worker.load.state, worker.load.roles):
            self._groups = None
        worker.load = load
        worker.unreported_jobs = worker.unreported_tokens = 0
        self.usual_tokens_per_s = load.prefill_tokens_per_s or self.usual_tokens_per_s

    def set_silent(self, worker: Worker, silent: bool) -> None:
        worker.silent = silent
        self._groups = None

    def tokens_per_s(self, worker: Worker) -> float:
        """Its prefill rate. Until it has measured that, it is taken to be like the others."""
        return worker.load.prefill_tokens_per_s or self.usual_tokens_per_s

    def churn(self, worker: Worker) -> float:
        """How fast new prefixes have lately gone through its cache. A fair share is about 1."""
        return worker.churn * exp(worker.churned_at - self._turnovers)

    def add_churn(self, worker: Worker, tokens: int) -> None:
        pools = tokens / (worker.load.blocks.total * worker.greeting.block_size)
        self._turnovers += pools / len(self.workers)
        worker.churn, worker.churned_at = self.churn(worker) + pools, self._turnovers

    @property
    def groups(self) -> list[Group]:
        """Those with a ready worker."""
        if self._groups is None:
            groups: dict[str, Group] = {}
            for worker in self.workers.values():
                if not worker.alive:
                    continue
                group = groups.setdefault(worker.greeting.card.fingerprint, Group(worker.greeting))
                group.lenders |= 1 << worker.slot
                if worker.load.state is WorkerState.READY:
                    pool = group.decode if Role.DECODE in worker.load.roles else group.prefill
                    pool.workers.append(worker)
                    pool.mask |= 1 << worker.slot
            self._groups = [g for g in groups.values() if g.prefill.workers or g.decode.workers]
        return self._groups
