"""All of a worker's logic, with its clock, its runner and its I/O passed in.

Every worker can do both jobs over its one pool. Its roles only tell routers which to give it, so a
role changes in place, and a job that stays here changes schedulers without moving a block.
"""

from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from itertools import chain

from llguidance import LLTokenizer
from msgspec.structs import replace

from baton.decode_worker.handoff import HandoffReceiver
from baton.decode_worker.model_drafter import ModelDrafter
from baton.decode_worker.ngram_drafter import NgramDrafter
from baton.decode_worker.scheduler import DecodeScheduler
from baton.decode_worker.speculation import Speculation
from baton.engine.block_pool import BlockPool
from baton.engine.chunk_size import ChunkSizer
from baton.engine.commit import Committer
from baton.engine.grammars import Grammars
from baton.engine.host_tier import Copier, HostTier
from baton.engine.memory import Memory
from baton.engine.plan import Hardware, PendingStep, Runner
from baton.engine.roster import Roster
from baton.engine.sequence import Sequence
from baton.engine.step import Step
from baton.engine.tally import Tally
from baton.kv_transfer.actions import Asked, Event, LendingEnded
from baton.kv_transfer.borrower import Borrower
from baton.kv_transfer.exchange import Post
from baton.kv_transfer.lender import Lender
from baton.kv_transfer.peer_cache import PeerCache
from baton.prefill_worker.handoff import HandoffSender
from baton.prefill_worker.scheduler import PrefillScheduler
from baton.protocol import messages
from baton.protocol.messages import Command, Load, ReturnReason, Role, Update, WorkerState
from baton.protocol.settings.worker import WorkerSettings

_REPORT_S = 0.02  # load and cache news go out at most this often while steps run


@dataclass(frozen=True, slots=True, kw_only=True)
class Parts:
    """What a core runs on: a real device and threads, or a simulation's."""

    card: messages.PeerCard
    runner: Runner
    hardware: Hardware
    draft: Runner | None = None
    copier: Copier | None = None
    tokenizer: Callable[[], LLTokenizer]
    compiler: Executor
    clock: Callable[[], float]
    post: Post  # to the exchange
    deliver: Callable[[int, Update], None]  # to an attached router
    wake: Callable[[], None]  # asks for a `turn`, from any thread


class WorkerCore:
    def __init__(self, parts: Parts, settings: WorkerSettings, roles: tuple[Role, ...]) -> None:
        self.roles = roles
        self.draining = False
        hardware = parts.hardware
        self.tally = tally = Tally()
        self.pool = pool = BlockPool(hardware.blocks)
        memory = Memory(
            pool,
            block_size=hardware.block_size,
            rows=hardware.rows,
            fingerprint=parts.card.fingerprint,
        )
        self.host = host = HostTier(memory, parts.copier, tally)
        self.greeting = messages.Greeting(
            card=parts.card,
            block_size=hardware.block_size,
            block_bytes=hardware.block_bytes,
            max_job_tokens=min(hardware.context_len, hardware.blocks * hardware.block_size),
            max_jobs=hardware.rows + settings.scheduler.max_queued,
        )
        self._parts = parts
        self._routers: set[int] = set()
        self._roster = roster = Roster(memory)
        self._committer = Committer(roster, memory, tally)
        self._grammars = Grammars(roster, parts.tokenizer, parts.compiler, parts.wake)
        self._sizer = ChunkSizer(hardware.costs, settings.targets, hardware.step_tokens)
        self._lender = Lender(parts.post, settings.lease.ttl_s, tally)
        self._borrower = Borrower(parts.post, pool, hardware.block_bytes, tally)
        self._peers = PeerCache(memory, host.pool, self._lender, self._borrower, tally)
        self._speculation = _speculation(parts, settings, memory)
        self._decode: DecodeScheduler = DecodeScheduler(
            roster, memory, self._speculation, tally, lambda seq: self._prefill.add(seq)
        )
        self._sender = HandoffSender(roster, memory, self._lender)
        self._receiver = HandoffReceiver(roster, memory, host, self._borrower, self._decode.add)
        self._prefill: PrefillScheduler = PrefillScheduler(
            roster, memory, host, self._peers, self._sender, self._sizer, tally, self._decode.add
        )
        roster.on_end += [
            part.forget for part in (self._grammars, self._peers, self._sender, self._receiver)
        ]
        self._in_flight: tuple[Step, PendingStep] | None = None
        self._streams = Step()  # the decoding part of the last step, as far as its cost goes
        self._step_s = 0.0
        self._next_report_s = 0.0
        self.load = self._measure_load()  # replaced whole, for other threads to read

    @property
    def idle(self) -> bool:
        """It has no job and no lease."""
        return not (self._roster.jobs or self._lender or self._borrower)

    def attach(self, router: int) -> None:
        self._routers.add(router)
        cached = list(set(chain(self.pool.hashes(), self.host.pool.hashes())))
        self._parts.deliver(router, Update(greeting=self.greeting, cached=cached, load=self.load))

    def detach(self, router: int) -> None:
        self._routers.discard(router)
        for seq in [seq for seq in self._roster.jobs.values() if seq.router == router]:
            self._roster.end(seq)

    def command(self, router: int, command: Command) -> None:
        match command:
            case messages.Submit():
                self._submit(router, command)
            case messages.Relay(job_id, token):
                self._receiver.relay(job_id, token)
            case messages.Cancel(job_id) if job_id in self._roster.jobs:
                self._roster.end(self._roster.jobs[job_id])
            case messages.PeerJoined(card) if self._pairs_with(card):
                self._parts.post(lambda it, _: it.transport.connect(card.worker_id, card.endpoint))
            case messages.PeerLeft(worker_id):
                self._parts.post(lambda it, _: it.peer_left(worker_id))

    def transfer_event(self, event: Event) -> None:
        if isinstance(event, Asked):
            self._peers.serve(event)
        elif isinstance(event, LendingEnded):
            self._lender.handle(event)
        else:
            self._borrower.handle(event)

    def drain(self) -> None:
        """Take no more jobs, and return all but those that only await their reader."""
        self.draining = True
        for seq in list(self._roster.jobs.values()):
            if not (seq.decode_on and seq.has_emitted):
                self._roster.give_back(seq, ReturnReason.DRAINING)

    def turn(self) -> bool:
        """Launch a step and read the one before. False means that only an input can bring work."""
        runner, step = self._parts.runner, self._plan()
        if not step.sequences:
            busy = self._read_step()
            self._report(fully=not busy)
            return busy
        runner.forward(step.plan)
        masks = {}
        if self._grammars.constrain(step):
            self._read_step()
            masks = self._grammars.masks(step)
        pending = runner.sample(masks)
        self._read_step()
        self._in_flight = step, pending
        if step.drafts or not self._parts.hardware.overlap:
            self._read_step()
        return True

    def _submit(self, router: int, submit: messages.Submit) -> None:
        job, roster = submit.job, self._roster
        if job.id in roster.jobs or router not in self._routers:
            return
        seq = Sequence(job, router, self._parts.clock(), list(job.tokens))
        seq.decode_on, seq.fetch_from = submit.decode_on, submit.fetch_from
        roster.jobs[job.id] = seq
        if self.draining:
            roster.give_back(seq, ReturnReason.DRAINING)
        elif len(roster.jobs) > self.greeting.max_jobs:
            roster.give_back(seq, ReturnReason.FULL)
        elif not 0 < len(job.tokens) < seq.end <= (limit := self.greeting.max_job_tokens):
            why = f"the prompt and max_tokens come to {seq.end} tokens, and the limit is {limit}"
            roster.end(seq, messages.Failed(job.id, why))
        else:
            self._grammars.begin(seq)
            if submit.prefill_on is None:
                self._prefill.add(seq)
            else:
                self._receiver.add(seq, submit.prefill_on)

    def _pairs_with(self, card: messages.PeerCard) -> bool:
        own = self._parts.card
        return card.fingerprint == own.fingerprint and card.worker_id != own.worker_id

    def _plan(self) -> Step:
        self._grammars.poll()
        self.host.poll()
        step = Step()
        self._decode.schedule(step)
        self._streams = Step(tokens=step.tokens, context_tokens=step.context_tokens)
        self._receiver.admit(may_wait=not self._sender.open)
        self._prefill.schedule(step, self._parts.clock())
        self.host.offload()
        return step

    def _read_step(self) -> bool:
        if self._in_flight is None:
            return False
        (step, pending), self._in_flight = self._in_flight, None
        if self._parts.clock() >= self._next_report_s:
            self._report(fully=True)  # while the device works, and not in the way of its tokens
        result, tally = pending.result(), self.tally
        accepted = tally.accepted_tokens
        self._committer.commit(step, result, self._parts.clock())
        self._sender.step_read(step)
        self._sizer.observe(step, result.device_s)
        if self._speculation is not None:
            self._speculation.observe(step, result.device_s, tally.accepted_tokens - accepted)
        if step.streams:
            self._step_s += (
                0.1 * (result.device_s - self._step_s) if self._step_s else result.device_s
            )
        tally.steps += 1
        tally.step_s += result.device_s
        self._report(fully=False)
        return True

    def _report(self, *, fully: bool) -> None:
        """Send each router its jobs' news. A full report adds the load and the caches' changes."""
        news = self._roster.news
        if fully:
            self._next_report_s = self._parts.clock() + _REPORT_S
            load, pools = self._measure_load(), (self.pool, self.host.pool)
            changed = sorted(self.pool.changed | self.host.pool.changed)
            cached = [key for key in changed if any(key in pool for pool in pools)]
            evicted = sorted(set(changed).difference(cached))
            for pool in pools:
                pool.changed.clear()
            if changed or load != self.load:
                for router in sorted(self._routers):
                    news[router] = replace(news[router], load=load, cached=cached, evicted=evicted)
            self.load = load
        for router, update in news.items():
            if router in self._routers:
                self._parts.deliver(router, update)
        news.clear()

    def _measure_load(self) -> Load:
        if not self._decode:
            self._step_s = 0.0
        return Load(
            state=WorkerState.DRAINING if self.draining else WorkerState.READY,
            roles=self.roles,
            blocks=self.pool.counts(),
            leases=len(self._lender) + len(self._borrower),
            prefill_jobs=len(self._prefill),
            prefill_backlog_tokens=self._prefill.backlog_tokens,
            decode_jobs=len(self._receiver) + len(self._decode),
            prefill_tokens_per_s=self._sizer.tokens_per_s,
            step_s=self._step_s,
            spare_tokens=self._sizer.room(self._streams, 0, self._sizer.step_tokens),
            link_bytes_per_s={},  # the transport's to fill in
        )


def _speculation(parts: Parts, settings: WorkerSettings, memory: Memory) -> Speculation | None:
    if settings.speculation.method == "off":
        return None
    drafter = (
        ModelDrafter(parts.draft, parts.hardware.step_tokens) if parts.draft else NgramDrafter()
    )
    return Speculation(drafter, memory, settings.speculation.tokens, parts.clock)
