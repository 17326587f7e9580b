"""Chooses the prompt chunks of each step.

Prompts go in the order of a deadline: their arrival, plus a multiple of the time that their
remaining tokens need. So a short prompt passes a long one, but only those that arrive soon after
the long one can, and nothing starves.
"""

from collections.abc import Callable

from baton.engine.chunk_size import ChunkSizer
from baton.engine.host_tier import HostTier
from baton.engine.memory import Memory
from baton.engine.roster import Roster
from baton.engine.sequence import Sequence
from baton.engine.step import Step
from baton.engine.tally import Tally
from baton.kv_transfer.peer_cache import PeerCache
from baton.prefill_worker.handoff import HandoffSender

_PATIENCE = 8.0


class PrefillScheduler:
    def __init__(
        self,
        roster: Roster,
        memory: Memory,
        host: HostTier,
        peers: PeerCache,
        sender: HandoffSender,
        sizer: ChunkSizer,
        tally: Tally,
        decode_here: Callable[[Sequence], None],
    ) -> None:
        self._roster = roster
        self._memory = memory
        self._host = host
        self._peers = peers
        self._sender = sender
        self._sizer = sizer
        self._tally = tally
        self._decode_here = decode_here
        self._queue: list[Sequence] = []

    def __len__(self) -> int:
        return sum(seq.live for seq in self._queue)

    @property
    def backlog_tokens(self) -> int:
        return sum(len(seq.tokens) - seq.launched for seq in self._queue if seq.live)

    def add(self, seq: Sequence) -> None:
        self._queue.append(seq)

    def schedule(self, step: Step, now: float) -> None:
        if not self._queue:
            return
        token_s = _PATIENCE / self._sizer.tokens_per_s
        self._queue.sort(key=lambda seq: seq.rank + token_s * (len(seq.tokens) - seq.launched))
        backlog = self.backlog_tokens
        budget = self._sizer.budget(len(self._queue), backlog)
        protect = self._sizer.protects(step, backlog)
        for seq in self._queue:
            if protect and not self._sizer.fit(step, 0, 1):
                break
            if not self._runnable(seq):
                continue
            count = min(len(seq.tokens) - seq.launched, budget)
            if protect:
                count = self._sizer.fit(step, seq.launched, count)
            if count:
                self._add_chunk(step, seq, count, now)
            budget -= count
            if not budget or seq.launched < len(seq.tokens):
                break  # what room is left would only let later prompts take blocks early
        self._queue = [seq for seq in self._queue if seq.live and seq.launched < len(seq.tokens)]

    def _runnable(self, seq: Sequence) -> bool:
        if not seq.live or seq.blocked:
            return False
        if seq.row is None:
            # The last token is always computed, for its logits.
            reuse = 0 if seq.scoring else len(seq.tokens) - 1
            if not self._memory.admit(seq, reuse=reuse):
                return False
            self._tally.prefix_query_tokens += len(seq.tokens)
            self._tally.prefix_hit_tokens["device"] += seq.computed
            self._host.load(seq, reuse, lambda _: self._fetch(seq, reuse))
        return seq.live and not seq.filling

    def _fetch(self, seq: Sequence, reuse: int) -> None:
        def fetched(sound: bool) -> None:
            if not sound:
                self.add(self._roster.restart(seq))

        self._peers.fetch(seq, reuse, fetched)

    def _add_chunk(self, step: Step, seq: Sequence, count: int, now: float) -> None:
        if seq.started_s is None:
            seq.started_s, seq.cached_tokens = now, seq.launched
            self._sender.begin(seq)
        if seq.scoring and (scored := min(count, seq.job.prompt_len - 1 - seq.launched)) > 0:
            step.plan.scored[len(step.sequences)] = scored
        last = seq.launched + count == len(seq.tokens)
        step.add(seq, count, samples=int(last))
        self._tally.prefill_tokens += count
        if last and seq.decode_on is None:
            self._decode_here(seq)
