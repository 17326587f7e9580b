"""The step loop's side of reading: a read's targets stay leased until nothing can write them."""

from collections.abc import Callable
from dataclasses import dataclass, field

from baton.engine.block_pool import BlockPool
from baton.engine.tally import Tally
from baton.kv_transfer.actions import BorrowingEnded, Granted, Settled
from baton.kv_transfer.exchange import Post


@dataclass(slots=True)
class Borrowing:
    granted: Callable[[Granted], None]  # the owner answers with `read_into`, when it has blocks
    ended: Callable[[BorrowingEnded], None]
    open: bool = True
    targets: list[int] = field(default_factory=list)


class Borrower:
    def __init__(self, post: Post, pool: BlockPool, block_bytes: int, tally: Tally) -> None:
        self.block_bytes = block_bytes
        self._post = post
        self._pool = pool
        self._tally = tally
        self._borrowings: dict[int, Borrowing] = {}

    def __len__(self) -> int:
        return len(self._borrowings)

    def expect(self, lease: int, peer: str, borrowing: Borrowing) -> None:
        self._borrowings[lease] = borrowing
        self._post(lambda exchange, now: exchange.receiving.expect(lease, peer, now))

    def fetch(self, lease: int, peer: str, hashes: list[bytes], borrowing: Borrowing) -> None:
        self._borrowings[lease] = borrowing
        self._post(lambda exchange, now: exchange.receiving.fetch(lease, peer, hashes, now))

    def read_into(self, lease: int, first: int, targets: list[int]) -> None:
        self._pool.lease(targets)
        self._borrowings[lease].targets = targets
        self._post(lambda exchange, now: exchange.receiving.read_into(lease, first, targets, now))

    def abandon(self, lease: int) -> None:
        """The owner hears no more of this lease."""
        if (borrowing := self._borrowings.get(lease)) is not None and borrowing.open:
            borrowing.open = False
            self._post(lambda exchange, _: exchange.receiving.abandon(lease))

    def handle(self, event: Granted | BorrowingEnded | Settled) -> None:
        borrowing = self._borrowings[event.lease]
        match event:
            case Granted() if borrowing.open:
                borrowing.granted(event)
            case BorrowingEnded():
                self._tally.borrowed[event.outcome] += 1
                self._tally.transfers += event.blocks_read > 0
                self._tally.transfer_bytes += event.blocks_read * self.block_bytes
                self._tally.transfer_s += event.read_s
                if borrowing.open:
                    borrowing.open = False
                    borrowing.ended(event)
            case Settled():
                self._pool.unlease(self._borrowings.pop(event.lease).targets)
