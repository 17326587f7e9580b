"""Guesses with a smaller model.

It uses each stream's own row and block numbers in a runner and a KV pool of its own, which never
moves between workers. It samples with the stream's seed, so it meets the same noise as the served
model and agrees with it as often as their distributions allow.
"""

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from baton.engine.plan import PendingStep, Runner, Segment, StepPlan
from baton.engine.sequence import Sequence
from baton.engine.step import fill_row
from baton.protocol.job import SamplingParams

_NEAR = 2  # a stream with no more tokens than this left to compute is ready to guess from


@dataclass(slots=True)
class _Shadow:
    """What the draft runner has of a stream."""

    params: SamplingParams
    computed: int = 0  # committed tokens whose KV it holds
    guessed: list[int] = field(default_factory=list)  # tokens after those, with KV, yet unchecked
    stored: int = 0
    stored_blocks: int = 0


class ModelDrafter:
    def __init__(self, runner: Runner, step_tokens: int) -> None:
        self._runner = runner
        self._step_tokens = step_tokens
        self._shadows: WeakKeyDictionary[Sequence, _Shadow] = WeakKeyDictionary()

    def prepare(self, streams: list[Sequence]) -> None:
        """Keep the KV of right guesses, and spend up to one chunk on streams that are behind."""
        plan, budget = StepPlan(), self._step_tokens
        for seq in streams:
            if (shadow := self._shadows.get(seq)) is None:
                params = replace(seq.job.params, logprobs=None, prompt_logprobs=None, grammar=None)
                shadow = self._shadows[seq] = _Shadow(params)
            for guess, token in zip(shadow.guessed, seq.tokens[shadow.computed : -1], strict=False):
                if guess != token:
                    break
                shadow.computed += 1
            shadow.guessed = []
            behind = len(seq.tokens) - shadow.computed
            if behind > _NEAR and budget:
                count = min(behind - 1, budget)
                self._add(plan, seq, count, samples=0)
                budget -= count
        if plan.segments:
            self._launch(plan).result()

    def guess(self, wanted: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        plan = StepPlan()
        ready = [seq for seq in wanted if len(seq.tokens) - self._shadows[seq].computed <= _NEAR]
        for seq in ready:
            self._add(plan, seq, len(seq.tokens) - self._shadows[seq].computed, samples=1)
        rows = {seq: segment.row for seq, segment in zip(ready, plan.segments, strict=True)}
        guesses: dict[Sequence, list[int]] = {seq: [] for seq in ready}
        pending, depth = self._launch(plan) if ready else None, 0
        while pending is not None:
            # The next round is launched before this one is read.
            depth += 1
            deeper = [seq for seq in ready if wanted[seq] > depth]
            segments = [Segment(rows[seq], len(seq.tokens) + depth - 1, 1, 1) for seq in deeper]
            following = self._launch(StepPlan(segments=segments)) if deeper else None
            for seq, token in zip(ready, pending.result().tokens, strict=True):
                guesses[seq].append(token)
            pending, ready = following, deeper
        for seq, guess in guesses.items():
            self._shadows[seq].guessed = guess[:-1]
        return guesses

    def _add(self, plan: StepPlan, seq: Sequence, count: int, samples: int) -> None:
        shadow = self._shadows[seq]
        row = fill_row(plan, seq, shadow.computed, shadow, shadow.params)
        plan.segments.append(Segment(row, shadow.computed, count, samples))
        shadow.computed += count

    def _launch(self, plan: StepPlan) -> PendingStep:
        self._runner.forward(plan)
        return self._runner.sample({})
