"""The lender's side of a lease, with no I/O and no clock: events and the time in, actions out.

It answers yes to a release only if the lease has been open without a break since its first offer.
The blocks are reused only after `LendingEnded`, so a yes means that every read saw the right bytes.
"""

from dataclasses import dataclass
from enum import StrEnum, auto
from itertools import count

from baton.kv_transfer import wire
from baton.kv_transfer.actions import Action, LendingEnded, Send


class State(StrEnum):
    FILLING = auto()
    OFFERED = auto()
    CONFIRMED = auto()
    REAPED = auto()
    REVOKED = auto()
    DECLINED = auto()


class Cause(StrEnum):
    LAST_OFFER = auto()
    RELEASE = auto()
    EXPIRY = auto()
    CANCEL = auto()
    READER_GONE = auto()


_ALWAYS = {
    Cause.EXPIRY: State.REAPED,
    Cause.CANCEL: State.REVOKED,
    Cause.READER_GONE: State.DECLINED,
}
# A state with no row is final. A cause that a row lacks changes nothing.
TRANSITIONS = {
    State.FILLING: {Cause.LAST_OFFER: State.OFFERED, **_ALWAYS},
    State.OFFERED: {Cause.RELEASE: State.CONFIRMED, **_ALWAYS},
}


@dataclass(slots=True)
class _Lease:
    peer: str
    grant: int
    expiry: float
    state: State = State.FILLING


class SendLeases:
    def __init__(self, actions: list[Action]) -> None:
        self._actions = actions
        self._leases: dict[int, _Lease] = {}
        self._grants = count()

    def __len__(self) -> int:
        return len(self._leases)

    def open(self, lease_id: int, peer: str, ttl_s: float, now: float) -> None:
        self._leases[lease_id] = _Lease(peer, next(self._grants), now + ttl_s)

    def offer(self, lease_id: int, blocks: list[int], complete: bool) -> None:
        if (lease := self._leases.get(lease_id)) is not None:
            offer = wire.Offer(lease_id, lease.grant, blocks, complete)
            self._actions.append(Send(lease.peer, offer))
            if complete:
                self._apply(lease_id, Cause.LAST_OFFER)

    def revoke(self, lease_id: int) -> None:
        self._apply(lease_id, Cause.CANCEL)

    def heartbeat(self, peer: str, message: wire.Heartbeat, now: float) -> None:
        for lease_id in message.leases:
            if (lease := self._held(lease_id, peer, now)) is not None:
                lease.expiry = max(lease.expiry, now + message.ttl_s)

    def release(self, peer: str, message: wire.Release, now: float) -> None:
        lease = self._held(message.lease, peer, now)
        held = (
            lease is not None
            and lease.grant == message.grant
            and self._apply(message.lease, Cause.RELEASE) is State.CONFIRMED
        )
        self._actions.append(Send(peer, wire.Verdict(message.lease, held)))

    def declined(self, peer: str, lease_id: int, now: float) -> None:
        if self._held(lease_id, peer, now) is not None:
            self._apply(lease_id, Cause.READER_GONE)

    def peer_lost(self, peer: str) -> None:
        for lease_id in [key for key, lease in self._leases.items() if lease.peer == peer]:
            self._apply(lease_id, Cause.READER_GONE)

    def reap(self, now: float) -> None:
        """End every lease whose expiry has come. Renewals leave them in no order."""
        for lease_id, lease in list(self._leases.items()):
            self._held(lease_id, lease.peer, now)

    def _held(self, lease_id: int, peer: str, now: float) -> _Lease | None:
        """That peer's lease, unless it is unknown or due, in which case it is reaped here."""
        lease = self._leases.get(lease_id)
        if lease is None or lease.peer != peer:
            return None
        if now < lease.expiry:
            return lease
        self._actions.append(Send(peer, wire.Verdict(lease_id, held=False)))
        self._apply(lease_id, Cause.EXPIRY)
        return None

    def _apply(self, lease_id: int, cause: Cause) -> State | None:
        if (lease := self._leases.get(lease_id)) is None:
            return None
        lease.state = state = TRANSITIONS[lease.state].get(cause, lease.state)
        if state not in TRANSITIONS:
            del self._leases[lease_id]
            self._actions.append(LendingEnded(lease_id, state.value, state is State.CONFIRMED))
        return state
