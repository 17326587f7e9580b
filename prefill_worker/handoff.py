"""Lends a prompt's KV to its decode worker, chunk by chunk.

Only blocks whose step has finished are offered, since a read ignores the order of GPU work. After
its first token a job holds nothing but its lease, and it ends when that does.
"""

from baton.engine.memory import Memory
from baton.engine.roster import Roster
from baton.engine.sequence import Sequence
from baton.engine.step import Step
from baton.kv_transfer.lender import Lender
from baton.protocol.messages import ReturnReason


class HandoffSender:
    def __init__(self, roster: Roster, memory: Memory, lender: Lender) -> None:
        self._roster = roster
        self._memory = memory
        self._lender = lender
        self.open = 0  # hand-offs whose blocks are lent

    def begin(self, seq: Sequence) -> None:
        """Open the lease. The first offer, even if empty, lets the reader reserve its blocks."""
        if seq.decode_on is None:
            return

        def ended(confirmed: bool) -> None:
            self.open -= 1
            if confirmed:
                self._roster.end(seq)
            else:
                self._roster.give_back(seq, ReturnReason.HANDOFF)

        self.open += 1
        self._lender.open(seq.job.id, seq.decode_on, [(self._memory.pool, seq.blocks)], ended)
        self._offer(seq)

    def step_read(self, step: Step) -> None:
        for seq in step.sequences[step.streams :]:
            if seq.live and seq.decode_on is not None:
                self._offer(seq)

    def forget(self, seq: Sequence) -> None:
        self._lender.revoke(seq.job.id)

    def _offer(self, seq: Sequence) -> None:
        if seq.has_emitted:
            self._lender.offer(seq.job.id, seq.blocks, complete=True)
            self._memory.release(seq)
        else:
            self._lender.offer(seq.job.id, seq.blocks[: seq.published], complete=False)
