"""The one thread that owns a worker's NIXL agent and drives its exchange.

NIXL has no call that waits, so the thread polls: hard while bytes or answers are due, and seldom
when no lease is open.
"""

import time
from collections.abc import Callable
from concurrent.futures import Future
from queue import Empty, SimpleQueue

from baton.kv_transfer.actions import Event
from baton.kv_transfer.exchange import Exchange, Order
from baton.kv_transfer.nixl_transport import NixlTransport
from baton.protocol.settings.worker import WorkerSettings

_BUSY_POLL_S = 0.0001
_LEASED_POLL_S = 0.001
_IDLE_POLL_S = 0.02
_BUSY_FOR_S = 0.1  # after a message or a read


class TransferLoop:
    def __init__(
        self,
        open_transport: Callable[[], NixlTransport],
        settings: WorkerSettings,
        block_bytes: int,
        notify: Callable[[Event], None],
        stalled: Callable[[], bool],
    ) -> None:
        self.opened: Future[tuple[NixlTransport, Exchange]] = Future()
        self.progress_s = time.monotonic()  # when it last had nothing overdue
        self._open_transport = open_transport
        self._settings = settings
        self._block_bytes = block_bytes
        self._notify = notify
        self._stalled = stalled
        self._orders: SimpleQueue[Order | None] = SimpleQueue()

    def post(self, order: Order) -> None:
        self._orders.put(order)

    def stop(self) -> None:
        self._orders.put(None)

    def run(self) -> None:
        try:
            transport = self._open_transport()
        except Exception as error:
            self.opened.set_exception(error)
            return
        exchange = Exchange(transport, self._settings, self._block_bytes, time.monotonic)
        self.opened.set_result((transport, exchange))
        wait_s = 0.0
        while (orders := self._take_orders(wait_s)) is not None:
            for event in exchange.turn(orders, stalled=self._stalled()):
                self._notify(event)
            now = time.monotonic()
            self.progress_s = now - exchange.receiving.oldest_read_s(now)
            if now - transport.last_traffic_s < _BUSY_FOR_S:
                wait_s = _BUSY_POLL_S
            elif exchange.sending or exchange.receiving or transport.reading:
                wait_s = _LEASED_POLL_S
            else:
                wait_s = _IDLE_POLL_S

    def _take_orders(self, wait_s: float) -> list[Order] | None:
        orders: list[Order] = []
        try:
            while (order := self._orders.get(block=not orders, timeout=wait_s)) is not None:
                orders.append(order)
        except Empty:
            return orders
        return None
