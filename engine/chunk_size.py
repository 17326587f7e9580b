"""How much prompt a step can take on without making the streams in it miss the gap target.

Prefill and decode share a step, so the weights are read once for both. The chunk is the largest
that the runner's measured costs fit within the target. The limit is lifted when holding to it would
not help: with no stream to protect, when the smallest useful chunk misses the target anyway, and
when more prompt is queued than the whole device could finish by the first-token target.
"""

from bisect import bisect_right

from baton.engine.plan import StepCosts, attended_pairs
from baton.engine.step import Step
from baton.protocol.settings.worker import TargetSettings

_GAP_SHARE = 0.8  # the rest is for error in the prediction, and a slow host's jitter on the way out
_LEAST_EFFICIENCY = 0.2  # of the full prefill rate; smaller chunks would starve the queue
_SHORT_TOKENS = 2048
_SHORT_EFFICIENCY = 0.9  # of the full prefill rate; short steps below it are wasteful
_SMOOTHING = 0.1


class ChunkSizer:
    def __init__(self, costs: StepCosts, targets: TargetSettings, step_tokens: int) -> None:
        self._costs = costs
        self._targets = targets
        self.step_tokens = step_tokens
        self._correction = 1.0  # measured over predicted, for steps that hold prompt tokens
        self._full_rate = step_tokens / costs.seconds(step_tokens)
        short_rate = _SHORT_TOKENS / costs.seconds(_SHORT_TOKENS)
        self._short_is_wasteful = short_rate < _SHORT_EFFICIENCY * self._full_rate
        self._least = min(
            size
            for size in (step_tokens, *(size for size, _ in costs.by_tokens))
            if size / costs.seconds(size) >= _LEAST_EFFICIENCY * self._full_rate
        )

    @property
    def tokens_per_s(self) -> float:
        return self._full_rate / self._correction

    def budget(self, prompts: int, backlog_tokens: int) -> int:
        """The most prompt tokens in a step.

        A short queue takes short steps, which a newcomer can get between. Where those are wasteful,
        as when each reads every expert, only the last few of a long prompt are short.
        """
        steps = prompts
        if self._short_is_wasteful:
            steps = max(prompts, backlog_tokens // 2 // _SHORT_TOKENS)
        return min(self.step_tokens, steps * _SHORT_TOKENS)

    def predict_s(self, step: Step, start: int = 0, count: int = 0) -> float:
        """The time for `step` with a chunk of `count` more tokens from position `start`."""
        pairs = step.pairs + attended_pairs(start, count)
        return self._correction * self._costs.seconds(
            step.tokens + count, step.context_tokens, pairs
        )

    def observe(self, step: Step, device_s: float) -> None:
        if len(step.sequences) > step.streams:
            ratio = min(device_s / self.predict_s(step), 2.0)  # one hiccup must not starve prefill
            self._correction *= 1 + _SMOOTHING * (ratio - 1)

    def protects(self, step: Step, backlog_tokens: int) -> bool:
        """Whether to hold `step`, which so far has only its streams, to the gap target."""
        return (
            step.streams > 0
            and self.predict_s(step, 0, self._least_chunk(step)) <= self._targets.gap_s
            and backlog_tokens <= self.tokens_per_s * self._targets.first_token_s
        )

    def room(self, step: Step, start: int, wanted: int) -> int:
        """How many of `wanted` tokens from `start` can join `step` within the gap target."""
        return bisect_right(
            range(1, wanted + 1),
            _GAP_SHARE * self._targets.gap_s,
            key=lambda count: self.predict_s(step, start, count),
        )

    def fit(self, step: Step, start: int, wanted: int) -> int:
        """Like `room`, but a step's first chunk is always worth running."""
        count = self.room(step, start, wanted)
        if len(step.sequences) == step.streams:
            return max(count, min(wanted, self._least_chunk(step)))
        return count

    def _least_chunk(self, step: Step) -> int:
        return max(self._least - step.tokens, self._least // 4, 1)
