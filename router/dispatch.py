"""The router's core: attempts, the relay of first tokens, and failover.

It has no I/O and no clock. Requests, updates, lost links and the time go in; `take_commands` and
`take_events` give what came of them. Whatever workers do, each token of a choice comes out once
and in order, and the choice ends by its own tokens, by a `Failure` or by `cancel`.
"""

from collections import defaultdict, deque
from collections.abc import Collection
from dataclasses import dataclass
from random import Random

from msgspec.structs import replace

from baton.protocol.job import FinishReason, Job
from baton.protocol.messages import (
    Cancel,
    Command,
    Ending,
    Failed,
    Greeting,
    Load,
    Note,
    PeerCard,
    PeerJoined,
    PeerLeft,
    Received,
    Relay,
    Returned,
    ReturnReason,
    Submit,
    Update,
)
from baton.protocol.settings import Settings
from baton.router.errors import Fault, RequestError
from baton.router.fair_queue import FairQueue
from baton.router.fleet import Fleet, Worker
from baton.router.placement import Demand, Placement, Route, Soonest
from baton.router.request import Cause, Choice, Event, Failover, Failure, Request, Token

TICK_S = 0.1
_PAUSE_S = 1.0  # ticks this far apart mean that the router itself was not running
_SHUN_S = 0.1
_SETTLE_S = 0.6  # workers that are lost together are all noticed within this time
_PROGRESS_TOKENS = 16  # a request that gets this far is not what killed its last worker
_SUSPECTS_TOGETHER = 8


@dataclass(slots=True)
class _Attempt:
    id: int
    choice: Choice
    decode: Worker
    prefill: Worker | None  # the other half, for as long as it is needed
    speaker: Worker  # whose token comes next
    start: int  # the position of its first token
    end: int  # the position of its last token, at the latest
    suspicion: float
    computing: list[bytes]


class Dispatcher:
    def __init__(
        self, settings: Settings, random: Random, placement: Placement | None = None
    ) -> None:
        self.fleet = Fleet(settings.routing.index_blocks)
        self.queue = FairQueue()
        self._failover = settings.failover
        self._random = random
        self._placement = placement or Soonest(settings, random)
        self._attempts: dict[int, _Attempt] = {}
        self._resuming: dict[Choice, None] = {}
        self._cards: dict[str, PeerCard] = {}
        self._departed: deque[str] = deque(maxlen=256)
        self._commands: defaultdict[str, list[Command]] = defaultdict(list)
        self._events: list[Event] = []
        self._ticked_at: float | None = None
        self._served_at = float("-inf")

    @property
    def ready(self) -> bool:
        return bool(self.fleet.groups)

    @property
    def running(self) -> int:
        return len(self._attempts) + len(self._resuming)

    def take_commands(self) -> dict[str, list[Command]]:
        commands, self._commands = self._commands, defaultdict(list)
        return commands

    def take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def submit(self, request: Request, now: float) -> list[Choice]:
        choices = [Choice(request, params, now) for params in request.params]
        self.queue.push(request, list(choices))
        self._place(now)
        return choices

    def cancel(self, choice: Choice) -> None:
        """Valid at any time. No further event is made for the choice."""
        choice.done = True
        self.queue.discard(choice)
        self._resuming.pop(choice, None)
        if choice.job_id is not None:
            self._withdraw(self._attempts[choice.job_id])

    def set_workers(self, worker_ids: Collection[str], now: float) -> None:
        """The store's list. Any other worker is gone for good."""
        listed = set(worker_ids)
        for worker_id in [known for known in self._cards if known not in listed]:
            del self._cards[worker_id]
            self._departed.append(worker_id)
            self._unlink(worker_id, now)
            for other in self.fleet.workers:
                self._commands[other].append(PeerLeft(worker_id))
        self._place(now)

    def link_down(self, worker_id: str, now: float) -> None:
        """The link is up again when an update brings a greeting."""
        self._unlink(worker_id, now)
        self._place(now)

    def tick(self, now: float) -> None:
        """Call every `TICK_S`."""
        gap_s = 0.0 if self._ticked_at is None else now - self._ticked_at
        self._ticked_at = now
        for worker in self.fleet.workers.values():
            if gap_s > _PAUSE_S:  # its beats may be lying unread
                worker.heard_at = min(now, worker.heard_at + gap_s)
            elif not worker.silent and now - worker.heard_at >= self._failover.silence_s:
                self.fleet.set_silent(worker, True)
                self._evacuate(worker, Cause.SILENT, now)
        if self.ready:
            self._served_at = now
            self._place(now)
        elif now - self._served_at >= (wait_s := self._failover.wait_s):
            for choice in [*self._resuming, *self.queue]:
                if now - choice.queued_at >= wait_s:
                    message = f"no worker has been ready for {wait_s:g} s"
                    self._fail(choice, RequestError(message, Fault.UNAVAILABLE, retry_after_s=5))

    def receive(self, worker_id: str, update: Update, now: float) -> None:
        if update.greeting is not None and update.load is not None:
            self._greet(worker_id, update.greeting, update.load, now)
        worker = self.fleet.workers.get(worker_id)
        if worker is None:
            return
        worker.heard_at = now
        if worker.silent:
            self.fleet.set_silent(worker, False)
        for note in update.notes:
            if note.job_id in worker.jobs:
                self._note(self._attempts[note.job_id], note)
        self._commit(worker, update, now)
        for ending in update.endings:
            if ending.job_id in worker.jobs:
                self._ended(self._attempts[ending.job_id], worker, ending, now)
        if update.evicted:
            self.fleet.index.remove(worker.slot, update.evicted)
        if update.cached:
            self.fleet.index.add(worker.slot, update.cached)
        if update.load is not None:
            self.fleet.set_load(worker, update.load)
            if not worker.alive:
                self._evacuate(worker, Cause.STALLED, now)
        if update.notes or update.endings or update.load is not None:  # there may be room now
            self._place(now)

    def _greet(self, worker_id: str, greeting: Greeting, load: Load, now: float) -> None:
        self._unlink(worker_id, now)
        card, commands = greeting.card, self._commands[worker_id]
        self._cards[worker_id] = card
        commands += [PeerLeft(gone) for gone in self._departed if gone not in self._cards]
        joined = PeerJoined(card)
        for other_id, other in self._cards.items():
            if other_id != worker_id and other.fingerprint == card.fingerprint:
                commands.append(PeerJoined(other))
                if other_id in self.fleet.workers:
                    self._commands[other_id].append(joined)
        self.fleet.add(worker_id, greeting, load, now)

    def _unlink(self, worker_id: str, now: float) -> None:
        if (worker := self.fleet.workers.get(worker_id)) is not None:
            self._evacuate(worker, Cause.LOST, now)
            self.fleet.remove(worker)
            self._commands.pop(worker_id, None)

    def _note(self, attempt: _Attempt, note: Note) -> None:
        choice, timing = attempt.choice, attempt.choice.timing
        if isinstance(note, Received):
            timing.transfer_s += note.transfer_s
            timing.transfer_bytes += note.size_bytes
            if attempt.speaker is attempt.decode:  # else the first token is still on its way
                self._handed_off(attempt)
            return
        timing.queue_s += note.queue_s
        timing.prefill_s += note.prefill_s
        if not choice.output:
            choice.cached_tokens = note.cached_tokens
        if choice.request.prompt_logprobs is None:
            choice.request.prompt_logprobs = note.prompt_logprobs

    def _commit(self, worker: Worker, update: Update, now: float) -> None:
        """The one path that every token takes."""
        attempts, emit, logprobs = self._attempts, self._events.append, update.logprobs
        for index, (job_id, position, token) in enumerate(
            zip(update.job_ids, update.positions, update.tokens, strict=True)
        ):
            attempt = attempts.get(job_id)
            if attempt is None or attempt.speaker is not worker:
                continue
            choice = attempt.choice
            expected = len(choice.request.prompt) + len(choice.output)
            if position != expected:
                if position > expected:
                    self._resume(attempt, worker, Cause.GAP, now)
                continue
            choice.output.append(token)
            finish = None
            if token in choice.params.stop_token_ids:
                finish = FinishReason.STOP
            elif position == attempt.end:
                finish = FinishReason.LENGTH
            emit(Token(choice, token, logprobs.get(index), finish))
            if finish is not None:
                choice.done = True
                # A decode worker ends the job by the same rules, so it needs no word.
                self._withdraw(attempt, cancel=worker is not attempt.decode)
            elif position - attempt.start < _PROGRESS_TOKENS:
                self._early_token(attempt, position, token)

    def _early_token(self, attempt: _Attempt, position: int, token: int) -> None:
        if position == attempt.start:
            self._prefilled(attempt)
            if attempt.speaker is not attempt.decode:
                attempt.speaker = attempt.decode
                self._commands[attempt.decode.id].append(Relay(attempt.id, token))
        elif attempt.prefill is not None:
            self._handed_off(attempt)
        if position - attempt.start == _PROGRESS_TOKENS - 1:
            attempt.choice.crashes = 0
            attempt.decode.suspicion -= attempt.suspicion
            attempt.suspicion = 0.0

    def _prefilled(self, attempt: _Attempt) -> None:
        attempt.speaker.started(attempt.id)
        for block in attempt.computing:
            self.fleet.computing.pop(block, None)
        attempt.computing = []

    def _handed_off(self, attempt: _Attempt) -> None:
        if attempt.prefill is not None:
            attempt.decode.started(attempt.id)
            attempt.prefill.release(attempt.id)
            attempt.prefill.suspicion -= attempt.suspicion
            attempt.prefill = None

    def _ended(self, attempt: _Attempt, worker: Worker, ending: Ending, now: float) -> None:
        if isinstance(ending, Failed):
            self._fail(attempt.choice, RequestError(ending.message))
        elif isinstance(ending, Returned):
            if ending.reason is ReturnReason.HANDOFF:
                attempt.choice.local = True
            else:
                worker.shunned_until = now + _SHUN_S
            self._resume(attempt, worker, Cause(ending.reason), now)
        elif worker is attempt.speaker:  # it has finished, but its last token never came
            self._resume(attempt, worker, Cause.GAP, now)

    def _withdraw(self, attempt: _Attempt, *, cancel: bool = True) -> None:
        self._prefilled(attempt)
        del self._attempts[attempt.id]
        attempt.choice.job_id = None
        for worker in (attempt.prefill, attempt.decode):
            if worker is not None:
                worker.release(attempt.id)
                worker.suspicion -= attempt.suspicion
                if cancel:
                    self._commands[worker.id].append(Cancel(attempt.id))

    def _fail(self, choice: Choice, error: RequestError) -> None:
        self.cancel(choice)
        self._events.append(Failure(choice, error))

    def _evacuate(self, worker: Worker, cause: Cause, now: float) -> None:
        for job_id in list(worker.jobs):
            self._resume(self._attempts[job_id], worker, cause, now)

    def _resume(self, attempt: _Attempt, worker: Worker, cause: Cause, now: float) -> None:
        choice = attempt.choice
        self._withdraw(attempt)
        fruitless = len(choice.request.prompt) + len(choice.output) == attempt.start
        if cause in (Cause.LOST, Cause.SILENT, Cause.STALLED) or (cause is Cause.GAP and fruitless):
            choice.crashes += 1
            if choice.crashes >= self._failover.max_crashes:
                message = f"{choice.crashes} workers in a row were lost while running this request"
                self._fail(choice, RequestError(message, Fault.INTERNAL))
                return
            if choice.crashes > 1:
                choice.not_before = now + _SETTLE_S
        choice.queued_at = now
        self._resuming[choice] = None
        self._events.append(Failover(choice, worker.id, cause))

    def _suspicion(self, choice: Choice) -> float:
        """Suspects run in small groups, and alone on their last try, so bystanders get clear."""
        if choice.crashes and choice.crashes == self._failover.max_crashes - 1:
            return 1.0
        return 1 / _SUSPECTS_TOGETHER if choice.crashes > 1 else 0.0

    def _place(self, now: float) -> None:
        if not (self._resuming or self.queue) or not self.ready:
            return
        no_room_for = float("inf")  # this much suspicion, or more
        for choice in list(self._resuming):
            suspicion = self._suspicion(choice)
            scoring = choice.after and not (choice.after.output or choice.after.done)
            if scoring or choice.not_before > now or suspicion >= no_room_for:
                continue
            if route := self._route(choice, now):
                del self._resuming[choice]
                self._start(choice, route, now)
            else:
                no_room_for = suspicion
        while self.queue and (route := self._route((choices := self.queue.peek())[0], now)):
            self.queue.serve(choices[0].request)
            self._start(choices[0], route, now)
            for choice in choices[1:]:  # they share the first one's prefill
                if choice.params.prompt_logprobs is None:
                    self._start(choice, route._replace(uncached=0), now)
                else:
                    choice.after, self._resuming[choice] = choices[0], None

    def _route(self, choice: Choice, now: float) -> Route | None:
        demand = Demand(
            choice.request,
            tokens=len(choice.request.prompt) + len(choice.output),
            remaining=choice.params.max_tokens - len(choice.output),
            now=now,
            resumed=choice.timing.attempts > 0 or choice.after is not None,
            local=choice.local,
            suspicion=self._suspicion(choice),
        )
        return self._placement.place(demand, self.fleet)

    def _start(self, choice: Choice, route: Route, now: float) -> None:
        request, params, (prefill, decode, uncached, lender) = choice.request, choice.params, route
        tokens = request.prompt + choice.output
        limit = min(prefill.greeting.max_job_tokens, decode.greeting.max_job_tokens)
        if len(tokens) >= limit:
            message = f"a worker holds at most {limit} tokens, and this request has {len(tokens)}"
            self._fail(choice, RequestError(message, Fault.TOO_LONG))
            return
        if params.max_tokens > (fits := limit - len(request.prompt)):
            params = replace(params, max_tokens=fits, min_tokens=min(params.min_tokens, fits))
        if request.prompt_logprobs is not None:
            params = replace(params, prompt_logprobs=None)
        job = Job(
            id=self._random.getrandbits(63),
            request_id=request.id,
            tokens=tokens,
            prompt_len=len(request.prompt),
            params=params,
            cache_scope=request.cache_scope,
            priority=max(-1, min(request.priority, 1)),  # workers do not know tenants apart
        )
        split, suspicion = prefill is not decode, self._suspicion(choice)
        computing = request.hashes(prefill.greeting) if len(self.fleet.workers) > 1 else []
        if lender is None:  # else even what counts as cached has yet to arrive
            computing = computing[(len(tokens) - uncached) // prefill.greeting.block_size :]
        self.fleet.computing.update(dict.fromkeys(computing, prefill))
        end = job.prompt_len + params.max_tokens - 1
        other_half = prefill if split else None
        self._attempts[job.id] = _Attempt(
            job.id, choice, decode, other_half, prefill, len(tokens), end, suspicion, computing
        )
        prefill.give(job.id, uncached)
        self.fleet.add_churn(prefill, uncached)
        prefill.suspicion += suspicion
        decode_on, fetch_from = decode.id if split else None, lender.id if lender else None
        self._commands[prefill.id].append(Submit(job, decode_on=decode_on, fetch_from=fetch_from))
        if split:
            decode.give(job.id, 0)
            decode.suspicion += suspicion
            self._commands[decode.id].append(Submit(job, prefill_on=prefill.id))
        choice.job_id = job.id
        choice.timing.prefill_worker, choice.timing.decode_worker = prefill.id, decode.id
        choice.timing.attempts += 1
        choice.timing.queue_s += now - choice.queued_at
