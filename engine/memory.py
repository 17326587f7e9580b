"""Gives sequences their rows and blocks, and takes them back.

Admission leaves a spare block for every sequence that holds some, so those can always step. A
sequence that does not fit keeps later ones out until it does. Nothing that a launched step can
still write is released.
"""

from baton.engine.block_pool import BlockPool
from baton.engine.sequence import Sequence
from baton.protocol.hashing import block_hashes, root_hash


class Memory:
    def __init__(self, pool: BlockPool, *, block_size: int, rows: int, fingerprint: str) -> None:
        self.pool = pool
        self.block_size = block_size
        self._fingerprint = fingerprint
        self._rows = rows
        self._free_rows = list(reversed(range(rows)))
        self._releasing: set[Sequence] = set()  # released, with a step still in flight
        self._coming: dict[bytes, Sequence] = {}  # hashes that an admitted sequence will publish
        self._claimant: Sequence | None = None  # the first in rank of those that did not fit

    @property
    def releasing(self) -> bool:
        """Blocks will come back as soon as the step in flight is read."""
        return bool(self._releasing)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def admit(self, seq: Sequence, *, reuse: int, all_at_once: bool = False) -> bool:
        """Reserve all the blocks that `seq` needs to sample, with up to `reuse` tokens from cache.

        It declines while another sequence is bringing in a block that `seq` could reuse. One whose
        blocks will count `all_at_once`, at its end, holds up only those that need them all.
        """
        claimant = self._claimant
        if claimant is not None and claimant.live and claimant.rank < seq.rank:
            return False
        wanted = self.hashes(seq, reuse)
        hits = self.pool.match(wanted)
        if not self._coming.keys().isdisjoint(wanted[len(hits) :]):
            return False
        # One that will decode here also needs room for the token after its last.
        tokens = len(seq.tokens) if seq.decode_on else min(len(seq.tokens) + 1, seq.end)
        fresh = self.blocks_for(tokens) - len(hits)
        spare = self._rows - len(self._free_rows)
        if not self._free_rows or fresh + self.pool.unheld(hits) + spare > self.pool.available:
            self._claimant = seq
            return False
        if seq is claimant:
            self._claimant = None
        self.pool.hold(hits)
        seq.row, seq.blocks = self._free_rows.pop(), hits + self.pool.allocate(fresh)
        seq.published = len(hits)
        seq.computed = seq.launched = len(hits) * self.block_size
        coming = (
            wanted[len(hits) :][-1:]
            if all_at_once
            else self.hashes(seq, len(seq.tokens))[len(hits) :]
        )
        for block_hash in coming:
            self._coming.setdefault(block_hash, seq)
        return True

    def hashes(self, seq: Sequence, tokens: int) -> list[bytes]:
        """The hashes of the whole blocks among the first `tokens` of `seq`."""
        count = tokens // self.block_size
        self._hash_up_to(seq, count)
        return seq.hashes[:count]

    def grow(self, seq: Sequence, tokens: int) -> bool:
        """Give `seq` blocks for that many tokens, or none."""
        missing = self.blocks_for(tokens) - len(seq.blocks)
        if missing > self.pool.available:
            return False
        if missing > 0:
            seq.blocks += self.pool.allocate(missing)
        return True

    def advance(self, seq: Sequence, computed: int) -> None:
        """Record that KV is written for this many committed tokens, and cache the whole blocks."""
        seq.computed = computed
        whole = computed // self.block_size
        if whole > seq.published:
            self._hash_up_to(seq, whole)
            for index in range(seq.published, whole):
                self.pool.publish(seq.blocks[index], seq.hashes[index])
                self._coming.pop(seq.hashes[index], None)
            seq.published = whole

    def filled(self, seq: Sequence, computed: int) -> None:
        """A copy or a confirmed read has brought in the KV up to here."""
        self.advance(seq, computed)
        seq.launched, seq.filling = computed, False

    def release(self, seq: Sequence) -> None:
        """Take back the row and blocks, now or in `step_read`. Repeating it does nothing."""
        if seq.row is None:
            return
        for block_hash in seq.hashes[seq.published :]:
            if self._coming.get(block_hash) is seq:
                del self._coming[block_hash]
        if seq.in_flight:
            self._releasing.add(seq)
            return
        self._releasing.discard(seq)
        self.pool.release(seq.blocks)
        self._free_rows.append(seq.row)
        seq.row, seq.blocks = None, []

    def step_read(self) -> None:
        for seq in sorted(self._releasing, key=lambda seq: seq.job.id):
            self.release(seq)

    def _hash_up_to(self, seq: Sequence, count: int) -> None:
        known, size = len(seq.hashes), self.block_size
        if known < count:
            parent = seq.hashes[-1] if known else root_hash(self._fingerprint, seq.job.cache_scope)
            seq.hashes += block_hashes(parent, seq.tokens[known * size : count * size], size)
