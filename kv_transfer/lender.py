"""The step loop's side of lending: blocks stay leased in their pool until the lease has ended."""

from collections.abc import Callable
from dataclasses import dataclass

from baton.engine.block_pool import BlockPool
from baton.engine.tally import Tally
from baton.kv_transfer.actions import LendingEnded
from baton.kv_transfer.exchange import Post


@dataclass(frozen=True, slots=True)
class _Loan:
    blocks: list[tuple[BlockPool, list[int]]]
    ended: Callable[[bool], None] | None


class Lender:
    def __init__(self, post: Post, ttl_s: float, tally: Tally) -> None:
        self._post = post
        self._ttl_s = ttl_s
        self._tally = tally
        self._loans: dict[int, _Loan] = {}

    def __len__(self) -> int:
        return len(self._loans)

    def __contains__(self, lease: int) -> bool:
        return lease in self._loans

    def open(
        self,
        lease: int,
        peer: str,
        blocks: list[tuple[BlockPool, list[int]]],
        ended: Callable[[bool], None] | None = None,
    ) -> None:
        """`ended` is told whether the reader got its confirmation."""
        for pool, held in blocks:
            pool.lease(held)
        self._loans[lease] = _Loan(blocks, ended)
        self._post(lambda exchange, now: exchange.sending.open(lease, peer, self._ttl_s, now))

    def offer(self, lease: int, blocks: list[int], *, complete: bool) -> None:
        self._post(lambda exchange, _: exchange.sending.offer(lease, blocks, complete))

    def revoke(self, lease: int) -> None:
        if lease in self._loans:
            self._post(lambda exchange, _: exchange.sending.revoke(lease))

    def handle(self, event: LendingEnded) -> None:
        loan = self._loans.pop(event.lease)
        self._tally.lent[event.outcome] += 1
        for pool, held in loan.blocks:
            pool.unlease(held)
        if loan.ended is not None:
            loan.ended(event.confirmed)
