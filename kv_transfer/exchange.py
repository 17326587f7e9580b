"""Joins the two lease machines to a transport.

One thread owns an exchange. The step loop reaches it only by posting orders, and hears from it only
through events, so a slow step delays no heartbeat and a transfer delays no step.
"""

from collections.abc import Callable, Iterable
from typing import Protocol

from baton.kv_transfer import wire
from baton.kv_transfer.actions import Action, Asked, Event, Send, StartRead
from baton.kv_transfer.receive_leases import ReceiveLeases
from baton.kv_transfer.send_leases import SendLeases
from baton.protocol.settings.worker import WorkerSettings

_TICK_S = 0.02  # timers look at every lease, so they do not run on every turn
# A read must end well within a lease's time. Yet on a shared GPU each one interrupts the lender.
_SLICE_S = 0.05
_LEAST_SLICE_BYTES = 1 << 28


class Transport(Protocol):
    """Sends may be lost. Every read that is started is reported once, when it can write no more."""

    link_bytes_per_s: dict[str, float]  # by peer, once measured

    def connect(self, peer: str, endpoint: bytes) -> None: ...

    def disconnect(self, peer: str) -> None: ...

    def send(self, peer: str, message: bytes) -> None: ...

    def receive(self) -> list[tuple[str, bytes]]: ...

    def start_read(self, read: StartRead) -> None: ...

    def ended_reads(self) -> list[tuple[int, bool]]:
        """Each as its lease, and whether it succeeded."""


class Exchange:
    def __init__(
        self,
        transport: Transport,
        settings: WorkerSettings,
        block_bytes: int,
        clock: Callable[[], float],
    ) -> None:
        self.transport = transport
        self.refusals = 0
        self._clock = clock
        self._actions: list[Action] = []
        self._next_tick = 0.0
        self._slice_bytes, self._block_bytes = settings.transfer.slice_bytes, block_bytes
        self.sending = SendLeases(self._actions)
        self.receiving = ReceiveLeases(self._actions, settings.lease, self._slice_blocks)

    def peer_left(self, peer: str) -> None:
        self.sending.peer_lost(peer)
        self.receiving.peer_lost(peer)
        self.transport.disconnect(peer)

    def turn(self, orders: Iterable["Order"], *, stalled: bool) -> list[Event]:
        """Do all that is due. A worker whose step loop has `stalled` holds up no lender."""
        for order in orders:
            order(self, self._clock())
        for peer, data in self.transport.receive():
            self._handle(peer, wire.decode(data))
        for lease, ok in self.transport.ended_reads():
            self.receiving.read_ended(lease, ok, self._clock())
        if (now := self._clock()) >= self._next_tick:
            self._next_tick = now + _TICK_S
            if stalled:
                self.receiving.give_up()
            self.sending.reap(now)
            self.receiving.tick(now)
        events: list[Event] = []
        for action in self._actions:
            if isinstance(action, Send):
                self.transport.send(action.peer, wire.encode(action.message))
            elif isinstance(action, StartRead):
                self.transport.start_read(action)
            else:
                events.append(action)
        self._actions.clear()
        return events

    def _slice_blocks(self, peer: str) -> int:
        carried = int(self.transport.link_bytes_per_s.get(peer, 0) * _SLICE_S)
        return max(1, (self._slice_bytes or max(_LEAST_SLICE_BYTES, carried)) // self._block_bytes)

    def _handle(self, peer: str, message: wire.Message) -> None:
        now = self._clock()
        match message:
            case wire.Fetch():
                self._actions.append(Asked(message.lease, peer, message.hashes))
            case wire.Heartbeat():
                self.sending.heartbeat(peer, message, now)
            case wire.Release():
                self.sending.release(peer, message, now)
            case wire.Decline():
                self.sending.declined(peer, message.lease, now)
            case wire.Offer():
                self.receiving.offered(peer, message, now)
            case wire.Verdict():
                self.refusals += not message.held
                self.receiving.answered(peer, message.lease, message.held)


Order = Callable[[Exchange, float], None]  # run on the exchange's thread, with the time
Post = Callable[[Order], None]
