"""Turns a finished step into committed tokens. Every token, the first included, comes this way.

A draft token is accepted only if it equals what was sampled at its position, so speculation changes
no output.
"""

from baton.engine.memory import Memory
from baton.engine.plan import StepResult
from baton.engine.roster import Roster
from baton.engine.sequence import Sequence
from baton.engine.step import Step
from baton.engine.tally import Tally
from baton.protocol.job import FinishReason
from baton.protocol.messages import Finished, Prefilled


class Committer:
    def __init__(self, roster: Roster, memory: Memory, tally: Tally) -> None:
        self._roster = roster
        self._memory = memory
        self._tally = tally

    def commit(self, step: Step, result: StepResult, now: float) -> None:
        for index, scores in result.scores.items():
            step.sequences[index].prompt_logprobs += scores
        first = 0  # of the segment's samples
        for seq, (_, start, count, samples) in zip(step.sequences, step.plan.segments, strict=True):
            seq.in_flight -= 1
            if seq.live and samples:
                kept = samples
                if samples > 1:
                    kept = self._accept(
                        seq, step.drafts[seq], result.tokens[first : first + samples]
                    )
                self._emit(seq, result, range(first, first + kept), now)
            elif not samples or start + count <= len(seq.job.tokens):
                self._memory.advance(seq, start + count)  # worth caching even if the job has ended
            first += samples
        self._memory.step_read()

    def _accept(self, seq: Sequence, draft: list[int], sampled: list[int]) -> int:
        """How many samples stand: each counts only if the guesses before it were right."""
        right = next((i for i, guess in enumerate(draft) if guess != sampled[i]), len(draft))
        self._tally.drafted_tokens += len(draft)
        self._tally.accepted_tokens += right
        seq.launched = seq.stored = len(seq.tokens) + right
        return right + 1

    def _emit(self, seq: Sequence, result: StepResult, samples: range, now: float) -> None:
        job, tokens, news = seq.job, seq.tokens, self._roster.news[seq.router]
        if len(tokens) == len(job.tokens):
            news.notes.append(_prefilled(seq, now))
        reason = None
        for sample in samples:
            token = result.tokens[sample]
            if job.params.logprobs is not None:
                news.logprobs[len(news.tokens)] = result.logprobs[sample]
            news.job_ids.append(job.id)
            news.positions.append(len(tokens))
            news.tokens.append(token)
            tokens.append(token)
            self._tally.generated_tokens += 1
            if token in job.params.stop_token_ids:
                reason = FinishReason.STOP
            elif len(tokens) >= seq.end:
                reason = FinishReason.LENGTH
            if reason is not None:
                break
        self._memory.advance(seq, len(tokens) - 1)
        if reason is not None:
            self._roster.end(seq, Finished(job.id, reason))


def _prefilled(seq: Sequence, now: float) -> Prefilled:
    started = now if seq.started_s is None else seq.started_s
    scores = seq.prompt_logprobs if seq.scoring else None
    return Prefilled(seq.job.id, seq.cached_tokens, started - seq.arrived_s, now - started, scores)
