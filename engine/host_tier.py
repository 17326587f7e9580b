"""A second, larger prefix cache in host memory.

Cached blocks are copied out shortly before the device would evict them, so the two tiers hold
mostly different blocks and a pool under no pressure copies nothing. A copy out does not hold its
source: if that block was evicted meanwhile, the copy is thrown away.
"""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Protocol

from baton.engine.block_pool import BlockPool
from baton.engine.memory import Memory
from baton.engine.sequence import Sequence
from baton.engine.tally import Tally

_RESERVE_SHARE = 0.25  # of the device's pool is kept free or already copied


class Copier(Protocol):
    """Moves blocks between the two memories, off the step loop."""

    @property
    def blocks(self) -> int: ...

    def to_host(self, device_blocks: list[int], host_blocks: list[int]) -> Future[None]: ...

    def to_device(self, device_blocks: list[int], host_blocks: list[int]) -> Future[None]: ...


class HostTier:
    def __init__(self, memory: Memory, copier: Copier | None, tally: Tally) -> None:
        self.pool = BlockPool(copier.blocks if copier else 0)
        self._memory = memory
        self._copier = copier
        self._tally = tally
        self._copies: list[tuple[Future[None], Callable[[], None]]] = []

    def load(self, seq: Sequence, reuse: int, then: Callable[[Sequence], None]) -> None:
        """Bring in what is here of the first `reuse` tokens. Call `then` if `seq` still lives."""
        memory, first = self._memory, seq.published
        sources = self.pool.match(memory.hashes(seq, reuse)[first:])
        if self._copier is None or not sources:
            then(seq)
            return
        targets = seq.blocks[first : first + len(sources)]
        self.pool.lease(sources)
        memory.pool.lease(targets)
        seq.filling = True

        def loaded() -> None:
            self.pool.unlease(sources)
            memory.pool.unlease(targets)
            if seq.live:
                self._tally.prefix_hit_tokens["host"] += len(sources) * memory.block_size
                memory.filled(seq, (first + len(sources)) * memory.block_size)
                then(seq)

        self._copies.append((self._copier.to_device(targets, sources), loaded))

    def poll(self) -> None:
        """Finish the copies that have ended."""
        for copy in [copy for copy in self._copies if copy[0].done()]:
            self._copies.remove(copy)
            future, finish = copy
            future.result()
            finish()

    def offload(self) -> None:
        """Start copying the blocks next to be evicted. Call it as soon as blocks were allocated."""
        if (copier := self._copier) is None:
            return
        device = self._memory.pool
        cooled = []
        for block, block_hash in device.cool(int(device.total * _RESERVE_SHARE) + 1):
            if held := self.pool.match([block_hash]):  # already here: it only becomes recent again
                self.pool.hold(held)
                self.pool.release(held)
            else:
                cooled.append((block, block_hash, device.evictions(block)))
        # Coldest come first, which puts a prefix after its continuations. Keep the prefixes.
        cooled = cooled[::-1][: self.pool.available]
        if not cooled:
            return
        targets = self.pool.allocate(len(cooled))

        def stored() -> None:
            for target, (block, block_hash, evictions) in zip(targets, cooled, strict=True):
                if device.evictions(block) == evictions:
                    self.pool.publish(target, block_hash)
                    self._tally.offloaded_blocks += 1
            self.pool.release(targets)

        self._copies.append((copier.to_host([block for block, _, _ in cooled], targets), stored))
