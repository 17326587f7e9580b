"""One step as the schedulers build it: the runner's plan, and whose each segment is."""

from dataclasses import dataclass, field
from typing import Protocol

from baton.engine.plan import RowSetup, RowWrite, Segment, StepPlan, attended_pairs
from baton.engine.sequence import Sequence
from baton.protocol.job import SamplingParams


class RowContents(Protocol):
    """How many of a sequence's tokens and blocks a runner's row holds."""

    stored: int
    stored_blocks: int


def fill_row(
    plan: StepPlan, seq: Sequence, start: int, held: RowContents, params: SamplingParams
) -> int:
    """Send the sequence's row what it lacks to compute from `start`, and return the row."""
    if (row := seq.row) is None:
        raise RuntimeError(f"job {seq.job.id} was scheduled without blocks")
    if not held.stored:
        plan.setups.append(RowSetup(row, seq.job.prompt_len, params))
        if params.repetition_penalty == 1:  # nothing else reads prompt tokens that have their KV
            held.stored = min(start, seq.job.prompt_len)
    if held.stored < len(seq.tokens):
        plan.token_writes.append(RowWrite(row, held.stored, seq.tokens[held.stored :]))
        held.stored = len(seq.tokens)
    if held.stored_blocks < len(seq.blocks):
        plan.block_writes.append(
            RowWrite(row, held.stored_blocks, seq.blocks[held.stored_blocks :])
        )
        held.stored_blocks = len(seq.blocks)
    return row


@dataclass(slots=True)
class Step:
    plan: StepPlan = field(default_factory=StepPlan)
    sequences: list[Sequence] = field(default_factory=list)  # one for each segment
    drafts: dict[Sequence, list[int]] = field(default_factory=dict)
    streams: int = 0  # the leading segments, which decode
    # What its cost depends on.
    tokens: int = 0
    context_tokens: int = 0  # read by one-token segments
    pairs: int = 0  # attended by longer ones

    def add(self, seq: Sequence, count: int, samples: int) -> None:
        """Compute the next `count` tokens of `seq`."""
        start = seq.launched
        row = fill_row(self.plan, seq, start, seq, seq.job.params)
        self.plan.segments.append(Segment(row, start, count, samples))
        self.sequences.append(seq)
        seq.launched += count
        seq.in_flight += 1
        if samples:
            seq.stored = seq.launched + 1
        self.tokens += count
        if count == 1:
            self.context_tokens += seq.launched
        else:
            self.pairs += attended_pairs(start, count)

    def add_draft(self, seq: Sequence, draft: list[int]) -> None:
        """Decode a token, and check guesses at those that follow it."""
        self.add(seq, 1 + len(draft), 1 + len(draft))
        segment = self.plan.segments[-1]
        self.plan.token_writes.append(RowWrite(segment.row, segment.start + 1, draft))
        self.drafts[seq] = draft
