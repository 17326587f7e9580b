"""Guesses that a stream will repeat what followed the last time that it had the same few tokens."""

from array import array
from weakref import WeakKeyDictionary

from baton.engine.sequence import Sequence

_MATCH_LENGTHS = (4, 3, 2)
_WINDOW = 1 << 15  # tokens searched, which bounds the cost of a step
_WIDTH = array("I").itemsize


class NgramDrafter:
    def __init__(self) -> None:
        self._packed: WeakKeyDictionary[Sequence, bytearray] = WeakKeyDictionary()

    def prepare(self, streams: list[Sequence]) -> None:
        for seq in streams:
            packed = self._packed.setdefault(seq, bytearray())
            packed += array("I", seq.tokens[len(packed) // _WIDTH :])

    def guess(self, wanted: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        guesses = {}
        for seq, count in wanted.items():
            if (start := _after_last_match(self._packed[seq])) is not None:
                # A match near the end means a loop, so what follows it goes round again.
                guesses[seq] = (seq.tokens[start : start + count] * count)[:count]
        return guesses


def _after_last_match(packed: bytearray) -> int | None:
    """The position after the latest earlier occurrence of the longest suffix that has one."""
    floor, found = max(0, len(packed) - _WINDOW * _WIDTH), None
    for length in reversed(_MATCH_LENGTHS):
        suffix, end = packed[-length * _WIDTH :], len(packed) - _WIDTH
        while (at := packed.rfind(suffix, floor, end)) > 0 and at % _WIDTH:
            end = at + len(suffix) - 1
        if at < 0:
            break
        found = at // _WIDTH + length
    return found
