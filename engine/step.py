"""One step as the schedulers build it: the runner's plan, and whose each segment is."""

from dataclasses import dataclass, field

from baton.engine.plan import RowSetup, RowWrite, Segment, StepPlan, attended_pairs
from baton.engine.sequence import Sequence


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
        """Compute the next `count` tokens of `seq`, sending its row only what that lacks."""
        row, start, plan = seq.row, seq.launched, self.plan
        if row is None:
            raise RuntimeError(f"job {seq.job.id} was scheduled without blocks")
        if not seq.stored:
            plan.setups.append(RowSetup(row, seq.job.prompt_len, seq.job.params))
        if seq.stored < len(seq.tokens):
            plan.token_writes.append(RowWrite(row, seq.stored, seq.tokens[seq.stored :]))
            seq.stored = len(seq.tokens)
        if seq.stored_blocks < len(seq.blocks):
            added = seq.blocks[seq.stored_blocks :]
            plan.block_writes.append(RowWrite(row, seq.stored_blocks, added))
            seq.stored_blocks = len(seq.blocks)
        plan.segments.append(Segment(row, start, count, samples))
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
