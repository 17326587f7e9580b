"""Which workers hold which blocks. It only steers placement, so an error here costs only time."""

from collections.abc import Iterable, Sequence
from itertools import groupby


class PrefixIndex:
    """Workers are numbered slots, and a set of them is a bit mask, so no lookup visits each."""

    def __init__(self, blocks_per_slot: int) -> None:
        self._blocks_per_slot = blocks_per_slot
        self._holders: dict[bytes, int] = {}
        self._held: dict[int, set[bytes]] = {}

    def __len__(self) -> int:
        return len(self._holders)

    def add(self, slot: int, hashes: Sequence[bytes]) -> None:
        held, holders, bit = self._held.setdefault(slot, set()), self._holders, 1 << slot
        for block in hashes[: self._blocks_per_slot - len(held)]:
            held.add(block)
            holders[block] = holders.get(block, 0) | bit

    def remove(self, slot: int, hashes: Iterable[bytes]) -> None:
        held, holders, bit = self._held.get(slot, set()), self._holders, 1 << slot
        for block in held.intersection(hashes):
            held.remove(block)
            if others := holders.pop(block) ^ bit:
                holders[block] = others

    def clear(self, slot: int) -> None:
        self.remove(slot, self._held.get(slot, ()))
        self._held.pop(slot, None)

    def match(self, hashes: Sequence[bytes], among: int) -> list[tuple[int, int]]:
        """(n, the slots that hold just the first n blocks), longest first, for each n above 0."""
        levels, depth = [], 0
        for holders, run in groupby(map(self._holders.get, hashes)):
            still = among & holders if holders else 0
            if still != among:
                if depth:
                    levels.append((depth, among ^ still))
                among = still
            if not among:
                break
            depth += len(list(run))
        if among and depth:
            levels.append((depth, among))
        return levels[::-1]
