"""Gives every running stream its next token in each step.

Streams are served in order of rank. When one needs a block and none is left, the last in rank is
preempted: it goes back to be prefilled, here and in chunks, from the tokens it has committed.
"""

from bisect import insort
from collections.abc import Callable

from baton.decode_worker.speculation import Speculation
from baton.engine.memory import Memory
from baton.engine.roster import Roster
from baton.engine.sequence import Sequence
from baton.engine.step import Step
from baton.engine.tally import Tally


class DecodeScheduler:
    def __init__(
        self,
        roster: Roster,
        memory: Memory,
        speculation: Speculation | None,
        tally: Tally,
        prefill_here: Callable[[Sequence], None],
    ) -> None:
        self._roster = roster
        self._memory = memory
        self._speculation = speculation
        self._tally = tally
        self._prefill_here = prefill_here
        self._running: list[Sequence] = []

    def __len__(self) -> int:
        return len(self._running)

    def add(self, seq: Sequence) -> None:
        """Take a sequence that has all but its last token launched."""
        insort(self._running, seq, key=lambda seq: seq.rank)

    def schedule(self, step: Step) -> None:
        self._running = [seq for seq in self._running if seq.live]
        size = self._memory.block_size
        streams = [
            seq
            for seq in self._running
            if seq.live
            and not seq.blocked
            and seq.launched + 1 < seq.end  # else its last token is already being sampled
            and (seq.launched < len(seq.blocks) * size or self._make_room(seq))
        ]
        drafts = self._speculation.propose(streams) if self._speculation else {}
        for seq in streams:
            if seq not in drafts:
                step.add(seq, 1, 1)
        for seq, draft in drafts.items():
            step.add_draft(seq, draft)
        step.streams = len(streams)

    def _make_room(self, seq: Sequence) -> bool:
        while not self._memory.grow(seq, seq.launched + 1):
            victim = next(other for other in reversed(self._running) if other.live)
            if victim is seq or self._memory.releasing:
                return False  # it sits this step out
            self._tally.preemptions += 1
            self._prefill_here(self._roster.restart(victim))
        return True
