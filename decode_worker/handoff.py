"""Receives a prompt's KV from its prefill worker.

After the first offer a job reserves its blocks and reads those that this worker lacks. It decodes
once it has both the lender's confirmation and the first token, in either order. Until the
confirmation, nothing that it read is used or cached.
"""

from collections.abc import Callable
from dataclasses import dataclass

from baton.engine.host_tier import HostTier
from baton.engine.memory import Memory
from baton.engine.roster import Roster
from baton.engine.sequence import Sequence
from baton.kv_transfer.actions import BorrowingEnded, Granted
from baton.kv_transfer.borrower import Borrower, Borrowing
from baton.protocol.messages import Received, ReturnReason


@dataclass(slots=True)
class _Arrival:
    seq: Sequence
    granted: bool = False
    confirmed: bool = False


class HandoffReceiver:
    def __init__(
        self,
        roster: Roster,
        memory: Memory,
        host: HostTier,
        borrower: Borrower,
        decode: Callable[[Sequence], None],
    ) -> None:
        self._roster = roster
        self._memory = memory
        self._host = host
        self._borrower = borrower
        self._decode = decode
        self._arrivals: dict[int, _Arrival] = {}

    def __len__(self) -> int:
        return len(self._arrivals)

    def add(self, seq: Sequence, peer: str) -> None:
        self._arrivals[seq.job.id] = _Arrival(seq)
        self._borrower.expect(seq.job.id, peer, Borrowing(self._granted, self._ended))

    def relay(self, job_id: int, token: int) -> None:
        if (arrival := self._arrivals.get(job_id)) is not None and not arrival.seq.has_emitted:
            arrival.seq.tokens.append(token)
            self._start_if_whole(arrival)

    def admit(self, *, may_wait: bool) -> None:
        """A worker that is lending may not wait for room, or two could wait on each other."""
        for arrival in list(self._arrivals.values()):
            seq, reuse = arrival.seq, len(arrival.seq.job.tokens)
            if not arrival.granted or seq.row is not None:
                continue
            if self._memory.admit(seq, reuse=reuse, all_at_once=True):
                self._host.load(seq, reuse, self._read)
            elif not may_wait:
                self._roster.give_back(seq, ReturnReason.HANDOFF)

    def forget(self, seq: Sequence) -> None:
        if self._arrivals.pop(seq.job.id, None) is not None:
            self._borrower.abandon(seq.job.id)

    def _granted(self, event: Granted) -> None:
        self._arrivals[event.lease].granted = True

    def _read(self, seq: Sequence) -> None:
        lacking = seq.blocks[seq.published : self._memory.blocks_for(len(seq.job.tokens))]
        self._borrower.read_into(seq.job.id, seq.published, lacking)

    def _ended(self, event: BorrowingEnded) -> None:
        arrival = self._arrivals[event.lease]
        seq = arrival.seq
        if not event.confirmed:
            self._roster.give_back(seq, ReturnReason.HANDOFF)
            return
        arrival.confirmed = True
        self._memory.filled(seq, len(seq.job.tokens))
        size_bytes = event.blocks_read * self._borrower.block_bytes
        self._roster.news[seq.router].notes.append(Received(seq.job.id, size_bytes, event.read_s))
        self._start_if_whole(arrival)

    def _start_if_whole(self, arrival: _Arrival) -> None:
        if arrival.confirmed and arrival.seq.has_emitted:
            del self._arrivals[arrival.seq.job.id]
            self._decode(arrival.seq)
