"""Holds jobs to their grammars, with a mask of allowed tokens for each sample.

A grammar's state follows from a job's committed output alone, so it is rebuilt wherever the job is
submitted again. Grammars compile off the step loop, and one that fails ends only its own job.
"""

from collections.abc import Callable
from concurrent.futures import Executor, Future
from dataclasses import dataclass

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask, fill_next_token_bitmask_par

from baton.engine.plan import TokenMask
from baton.engine.roster import Roster
from baton.engine.sequence import Sequence
from baton.engine.step import Step
from baton.protocol.messages import Failed

_LIMITS = LLParserLimits(verbose_errors=False)  # the defaults bound the work; errors quote no text


@dataclass(slots=True)
class _State:
    matcher: LLMatcher
    consumed: int  # the length of the job's tokens that it has seen
    mask_words: int


class Grammars:
    def __init__(
        self,
        roster: Roster,
        tokenizer: Callable[[], LLTokenizer],
        compiler: Executor,
        wake: Callable[[], None],
    ) -> None:
        """`tokenizer` is called on the compiler's threads, and must be as wide as the logits."""
        self._roster = roster
        self._tokenizer = tokenizer
        self._compiler = compiler
        self._wake = wake
        self._threads: LLExecutor | None = None
        self._compiling: dict[int, Future[_State]] = {}
        self._states: dict[int, _State] = {}

    def begin(self, seq: Sequence) -> None:
        job = seq.job
        if (grammar := job.params.grammar) is None:
            return

        def build() -> _State:
            tokenizer = self._tokenizer()
            matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)
            matcher.consume_tokens(job.tokens[job.prompt_len :])
            return _State(matcher, len(job.tokens), -(-tokenizer.vocab_size // 32))

        seq.blocked = True
        self._compiling[job.id] = future = self._compiler.submit(build)
        future.add_done_callback(lambda _: self._wake())

    def poll(self) -> None:
        for job_id in [key for key, future in self._compiling.items() if future.done()]:
            future, seq = self._compiling.pop(job_id), self._roster.jobs[job_id]
            if (error := future.exception()) is not None:
                self._fail(seq, str(error))
            elif (state := future.result()).matcher.is_error():
                self._fail(seq, state.matcher.get_error())
            else:
                self._states[job_id], seq.blocked = state, False

    def forget(self, seq: Sequence) -> None:
        self._states.pop(seq.job.id, None)
        if (future := self._compiling.pop(seq.job.id, None)) is not None:
            future.cancel()

    def constrain(self, step: Step) -> bool:
        """Whether sampling `step` needs masks, and so must wait for the step before to be read."""
        return bool(self._states) and any(seq.job.id in self._states for seq in step.sequences)

    def masks(self, step: Step) -> dict[int, TokenMask]:
        constrained, first = [], 0
        for seq, segment in zip(step.sequences, step.plan.segments, strict=True):
            if segment.samples and seq.live and (state := self._states.get(seq.job.id)):
                state.matcher.consume_tokens(seq.tokens[state.consumed :])
                state.consumed = len(seq.tokens)
                constrained.append((seq, state, first))
            first += segment.samples
        if not constrained:
            return {}
        self._threads = self._threads or LLExecutor()
        table = np.empty((first, constrained[0][1].mask_words), np.int32)
        fill_next_token_bitmask_par(
            self._threads, [(s.matcher, i) for _, s, i in constrained], table
        )
        masks: dict[int, TokenMask] = {}
        for seq, state, first in constrained:
            count = 1 + _mask_draft(state.matcher, step.drafts.get(seq, []), table, first + 1)
            if state.matcher.is_error():
                self._fail(seq, state.matcher.get_error())
            else:
                masks |= {index: table[index] for index in range(first, first + count)}
        return masks

    def _fail(self, seq: Sequence, why: str) -> None:
        why = "no text can match it" if why.startswith("NoExtension") else why.partition("\n")[0]
        self._roster.end(seq, Failed(seq.job.id, f"the grammar cannot be used: {why}"))


def _mask_draft(matcher: LLMatcher, draft: list[int], table: TokenMask, first: int) -> int:
    """Fill the masks that follow each allowed draft token, and count them.

    A token that is not allowed cannot be sampled, so the draft is rejected there at the latest, and
    the samples after it need no mask.
    """
    if not draft:
        return 0
    ahead = matcher.deep_copy()
    for count, token in enumerate(draft):
        # The mask itself decides: `validate_tokens` refuses some tokens that masks allow.
        if not table[first + count - 1, token // 32] >> (token % 32) & 1:
            return count
        ahead.consume_token(token)
        fill_next_token_bitmask(ahead, table, first + count)
    return len(draft)
