"""Decides when to guess tokens ahead, and stops guessing while it does not pay.

A step with drafts must be read before the next is planned, so it costs more than its extra tokens.
The measure is therefore the clock: the time that such a step took, against the time that plain
steps would have needed for the same tokens.
"""

from collections.abc import Callable
from typing import Protocol

from baton.engine.memory import Memory
from baton.engine.sequence import Sequence
from baton.engine.step import Step

_SMOOTHING = 0.2
_PAUSES = (4, 512)  # in steps: the first, and the longest that doubling reaches
_REMEASURE = 64  # one step in this many is plain, to keep its time current


class Drafter(Protocol):
    def prepare(self, streams: list[Sequence]) -> None:
        """Do any work that is needed once for each stream."""

    def guess(self, wanted: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """For each stream, up to that many tokens to follow its committed ones."""


class Speculation:
    def __init__(
        self, drafter: Drafter, memory: Memory, tokens: int, clock: Callable[[], float]
    ) -> None:
        self._drafter = drafter
        self._memory = memory
        self._tokens = tokens
        self._clock = clock
        self._plain_s: float | None = None
        self._gain = 0.0  # recent time saved by a step with drafts, in plain steps
        self._pause, self._paused_for = _PAUSES[0], 0
        self._since_plain = 0
        self._began_s = 0.0

    def propose(self, streams: list[Sequence]) -> dict[Sequence, list[int]]:
        """Drafts to follow each stream's next input, with blocks reserved for them."""
        self._paused_for -= bool(streams and self._paused_for)
        if self._paused_for or self._plain_s is None or self._since_plain >= _REMEASURE:
            return {}
        self._drafter.prepare(streams)
        self._began_s = self._clock()
        wanted = {}
        for seq in streams:
            room = min(self._tokens, seq.end - seq.launched - 2)
            if room > 0 and self._memory.grow(seq, seq.launched + 1 + room):
                wanted[seq] = _unread(seq) + room
        guesses = self._drafter.guess(wanted)
        return {seq: draft for seq in guesses if (draft := guesses[seq][_unread(seq) :])}

    def observe(self, step: Step, device_s: float, accepted: int) -> None:
        if len(step.sequences) > step.streams:
            return  # its time says more about the prompt chunks in it
        if not step.drafts:
            self._since_plain = 0
            known = self._plain_s or device_s
            self._plain_s = known + _SMOOTHING * (device_s - known)
        elif self._plain_s:
            self._since_plain += 1
            gain = 1 + accepted / step.streams - (self._clock() - self._began_s) / self._plain_s
            self._gain += _SMOOTHING * (gain - self._gain)
            if self._gain < 0 and gain < 0:
                self._gain, self._paused_for = 0.0, self._pause
                self._pause = min(2 * self._pause, _PAUSES[1])
            elif gain > 0:
                self._pause = max(self._pause // 2, _PAUSES[0])


def _unread(seq: Sequence) -> int:
    """1 if the stream's next input is still being sampled. The guess at it is then of no use."""
    return seq.launched + 1 - len(seq.tokens)
