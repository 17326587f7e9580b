"""The KV blocks of one memory, and the prefix cache over them.

Every block is in exactly one state: free, cached (hashed, and held by no one), in use (held by
sequences alone) or leased (a transfer may touch it). Only free and cached blocks are handed out.
"""

import heapq
from collections import OrderedDict
from collections.abc import Iterable, Sequence

from baton.protocol.messages import BlockCounts


class BlockPool:
    def __init__(self, total: int) -> None:
        self.total = total
        self.changed: set[bytes] = set()  # hashes that came or went; the reader clears it
        self._holders = [0] * total  # sequences and leases together
        self._leases: dict[int, int] = {}
        self._hashes: list[bytes | None] = [None] * total
        self._evictions = [0] * total
        self._by_hash: dict[bytes, int] = {}
        self._free = list(range(total))  # a heap: lowest first makes runs, which transfer as one
        # Cached blocks, least recently used first. `cool` moves them from warm to cold.
        self._cold: OrderedDict[int, None] = OrderedDict()
        self._warm: OrderedDict[int, None] = OrderedDict()

    @property
    def available(self) -> int:
        return len(self._free) + len(self._cold) + len(self._warm)

    def counts(self) -> BlockCounts:
        free, leased = len(self._free), len(self._leases)
        in_use = self.total - self.available - leased
        return BlockCounts(self.total, free, self.available - free, in_use, leased)

    def hashes(self) -> Iterable[bytes]:
        return self._by_hash.keys()

    def __contains__(self, block_hash: bytes) -> bool:
        return block_hash in self._by_hash

    def match(self, hashes: Iterable[bytes]) -> list[int]:
        """The blocks of the longest leading run of `hashes` that is here. It holds none of them."""
        blocks = []
        for block_hash in hashes:
            if (block := self._by_hash.get(block_hash)) is None:
                break
            blocks.append(block)
        return blocks

    def unheld(self, blocks: Iterable[int]) -> int:
        """How many fewer blocks would be available if these were held."""
        return sum(not self._holders[block] for block in blocks)

    def allocate(self, count: int) -> list[int]:
        """Hold `count` empty blocks, evicting cached ones if too few are free."""
        if count > self.available:
            raise RuntimeError(f"asked for {count} blocks with {self.available} available")
        blocks = sorted(
            heapq.heappop(self._free) if self._free else self._evict() for _ in range(count)
        )
        for block in blocks:
            self._holders[block] = 1
        return blocks

    def hold(self, blocks: Iterable[int]) -> None:
        """Add a holder to blocks that are cached or already held."""
        for block in blocks:
            if not self._holders[block]:
                del (self._cold if block in self._cold else self._warm)[block]
            self._holders[block] += 1

    def release(self, blocks: Sequence[int]) -> None:
        """Drop a holder. The last block goes first, so a prefix outlasts what follows it."""
        for block in reversed(blocks):
            if not self._holders[block]:
                raise RuntimeError(f"block {block} was released with no holder")
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if self._hashes[block] is None:
                heapq.heappush(self._free, block)
            else:
                self._warm[block] = None

    def lease(self, blocks: Sequence[int]) -> None:
        """Hold blocks for a transfer, whatever becomes of the sequences that hold them."""
        self.hold(blocks)
        for block in blocks:
            self._leases[block] = self._leases.get(block, 0) + 1

    def unlease(self, blocks: Sequence[int]) -> None:
        for block in blocks:
            self._leases[block] -= 1
            if not self._leases[block]:
                del self._leases[block]
        self.release(blocks)

    def publish(self, block: int, block_hash: bytes) -> None:
        """Name a held block whose KV is final. If another has the name, this one stays private."""
        if block_hash not in self._by_hash:
            self._by_hash[block_hash] = block
            self._hashes[block] = block_hash
            self.changed.add(block_hash)

    def cool(self, reserve: int) -> list[tuple[int, bytes]]:
        """Name, once each, the cached blocks that the next `reserve` allocations would evict."""
        cooled = []
        while self._warm and len(self._free) + len(self._cold) < reserve:
            block, _ = self._warm.popitem(last=False)
            self._cold[block] = None
            if (block_hash := self._hashes[block]) is not None:
                cooled.append((block, block_hash))
        return cooled

    def evictions(self, block: int) -> int:
        """While this number stays the same, a cached block's contents have too."""
        return self._evictions[block]

    def _evict(self) -> int:
        block, _ = (self._cold or self._warm).popitem(last=False)
        if (block_hash := self._hashes[block]) is not None:
            del self._by_hash[block_hash]
            self.changed.add(block_hash)
        self._hashes[block] = None
        self._evictions[block] += 1
        return block


def block_runs(pairs: Iterable[tuple[int, int]]) -> list[tuple[int, int, int]]:
    """Merge (source, target) blocks into as few (source, target, length) copies as will do."""
    runs: list[tuple[int, int, int]] = []
    for source, target in sorted(pairs):
        if runs and source - runs[-1][0] == target - runs[-1][1] == runs[-1][2]:
            runs[-1] = (runs[-1][0], runs[-1][1], runs[-1][2] + 1)
        else:
            runs.append((source, target, 1))
    return runs
