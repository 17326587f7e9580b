"""Reads a prefix from another worker's cache, and serves ours, under the hand-off's own leases.

A fetch never waits for the peer to compute or make room: it gets what is cached now, or nothing.
"""

from collections.abc import Callable

from baton.engine.block_pool import BlockPool
from baton.engine.memory import Memory
from baton.engine.sequence import Sequence
from baton.engine.tally import Tally
from baton.kv_transfer.actions import Asked, BorrowingEnded, Granted
from baton.kv_transfer.borrower import Borrower, Borrowing
from baton.kv_transfer.lender import Lender

_FETCH = 1 << 63  # sets a job's fetch lease apart from its hand-off lease


class PeerCache:
    def __init__(
        self, memory: Memory, host: BlockPool, lender: Lender, borrower: Borrower, tally: Tally
    ) -> None:
        self._memory = memory
        self._host = host
        self._lender = lender
        self._borrower = borrower
        self._tally = tally

    def serve(self, asked: Asked) -> None:
        if asked.lease in self._lender:
            return
        device = self._memory.pool
        near = device.match(asked.hashes)
        far = self._host.match(asked.hashes[len(near) :])
        self._lender.open(asked.lease, asked.peer, [(device, near), (self._host, far)])
        # To a peer, the host tier's blocks are numbered on from the device's.
        self._lender.offer(asked.lease, near + [device.total + b for b in far], complete=True)

    def fetch(self, seq: Sequence, reuse: int, then: Callable[[bool], None]) -> None:
        """Ask `seq.fetch_from` for the rest of the first `reuse` tokens.

        `then` learns whether the blocks of `seq` are sound. If not, a read may still write them.
        """
        memory, first, lease = self._memory, seq.published, seq.job.id | _FETCH
        missing = memory.hashes(seq, reuse)[first:]
        if seq.fetch_from is None or not missing:
            then(True)
            return

        def granted(event: Granted) -> None:
            self._borrower.read_into(lease, 0, seq.blocks[first : first + event.blocks])

        def ended(event: BorrowingEnded) -> None:
            if event.confirmed:
                self._tally.prefix_hit_tokens["peer"] += event.blocks_read * memory.block_size
                memory.filled(seq, (first + event.blocks_read) * memory.block_size)
            then(event.confirmed)

        seq.filling = True
        self._borrower.fetch(lease, seq.fetch_from, missing, Borrowing(granted, ended))

    def forget(self, seq: Sequence) -> None:
        self._borrower.abandon(seq.job.id | _FETCH)
