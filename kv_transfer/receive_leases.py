"""The reader's side of a lease, with no I/O and no clock: events and the time in, actions out.

Blocks count only after the lender's yes. A read cannot be aborted, so a lease that ends with one in
flight is not `Settled`, and its targets stay held, until that read ends or fails.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum, auto

from baton.kv_transfer import wire
from baton.kv_transfer.actions import Action, BorrowingEnded, Granted, Send, Settled, StartRead
from baton.protocol.settings.worker import LeaseSettings

_BEATS_PER_TTL = 4


class State(StrEnum):
    AWAITING = auto()
    GRANTED = auto()
    READING = auto()
    CONFIRMING = auto()
    CONFIRMED = auto()
    REFUSED = auto()
    FAILED = auto()
    TIMED_OUT = auto()
    ABANDONED = auto()


class Cause(StrEnum):
    FIRST_OFFER = auto()
    BLOCKS_RESERVED = auto()
    LAST_READ = auto()
    YES = auto()
    NO = auto()
    LENDER_GONE = auto()
    TIMEOUT = auto()
    CANCEL = auto()


_ALWAYS = {
    Cause.NO: State.REFUSED,
    Cause.LENDER_GONE: State.FAILED,
    Cause.TIMEOUT: State.TIMED_OUT,
    Cause.CANCEL: State.ABANDONED,
}
# A state with no row is final. A cause that a row lacks changes nothing.
TRANSITIONS = {
    State.AWAITING: {Cause.FIRST_OFFER: State.GRANTED, **_ALWAYS},
    State.GRANTED: {Cause.BLOCKS_RESERVED: State.READING, **_ALWAYS},
    State.READING: {Cause.LAST_READ: State.CONFIRMING, **_ALWAYS},
    State.CONFIRMING: {Cause.YES: State.CONFIRMED, **_ALWAYS},
}


@dataclass(slots=True)
class _Lease:
    peer: str
    deadline: float
    state: State = State.AWAITING
    offer: wire.Offer | None = None  # the longest so far
    targets: dict[int, int] = field(default_factory=dict)  # still to read, by index in the offer
    blocks_read: int = 0
    read_s: float = 0.0


@dataclass(frozen=True, slots=True)
class _Read:
    blocks: int
    started_s: float


class ReceiveLeases:
    def __init__(
        self, actions: list[Action], settings: LeaseSettings, slice_blocks: Callable[[str], int]
    ) -> None:
        """`slice_blocks` gives the most that one read from a peer may take."""
        self._actions = actions
        self._settings = settings
        self._slice_blocks = slice_blocks
        self._leases: dict[int, _Lease] = {}
        self._reads: dict[int, _Read] = {}  # in flight, also for leases that have ended
        self._early: dict[int, tuple[str, wire.Offer, float]] = {}  # came before their submission
        self._next_beat = 0.0

    def __len__(self) -> int:
        return len(self._leases.keys() | self._reads.keys())

    def oldest_read_s(self, now: float) -> float:
        return max((now - read.started_s for read in self._reads.values()), default=0.0)

    def expect(self, lease_id: int, peer: str, now: float) -> None:
        """Await a hand-off, which may be queued for a long time at the lender."""
        self._leases[lease_id] = _Lease(peer, now + self._settings.wait_s)
        if (early := self._early.pop(lease_id, None)) is not None:
            self.offered(early[0], early[1], now)

    def fetch(self, lease_id: int, peer: str, hashes: list[bytes], now: float) -> None:
        self._leases[lease_id] = _Lease(peer, now + self._settings.ttl_s)
        self._actions.append(Send(peer, wire.Fetch(lease_id, hashes)))

    def read_into(self, lease_id: int, first: int, targets: list[int], now: float) -> None:
        """Read the offered blocks from index `first` on into `targets`, as they become ready."""
        if self._apply(lease_id, Cause.BLOCKS_RESERVED):
            lease = self._leases[lease_id]
            lease.targets = dict(enumerate(targets, first))
            lease.deadline = now + self._settings.wait_s
            self._proceed(lease.peer, now)

    def abandon(self, lease_id: int) -> None:
        self._apply(lease_id, Cause.CANCEL)

    def offered(self, peer: str, offer: wire.Offer, now: float) -> None:
        lease = self._leases.get(offer.lease)
        if lease is None:
            if offer.lease not in self._early or _extends(offer, self._early[offer.lease][1]):
                self._early[offer.lease] = (peer, offer, now + self._settings.ttl_s)
            return
        if lease.peer != peer or (lease.offer and not _extends(offer, lease.offer)):
            return
        lease.offer = offer
        if offer.lease not in self._reads:
            lease.deadline = now + self._settings.wait_s
        if self._apply(offer.lease, Cause.FIRST_OFFER):
            self._actions.append(Granted(offer.lease, len(offer.blocks)))
        self._proceed(peer, now)

    def answered(self, peer: str, lease_id: int, held: bool) -> None:
        if (lease := self._leases.get(lease_id)) is not None and lease.peer == peer:
            self._apply(lease_id, Cause.YES if held else Cause.NO)

    def read_ended(self, lease_id: int, ok: bool, now: float) -> None:
        read = self._reads.pop(lease_id)
        if (lease := self._leases.get(lease_id)) is None:
            self._actions.append(Settled(lease_id))
            return
        if ok:
            lease.blocks_read += read.blocks
            lease.read_s += now - read.started_s
            lease.deadline = now + self._settings.wait_s
        else:
            self._apply(lease_id, Cause.LENDER_GONE)
        self._proceed(lease.peer, now)

    def peer_lost(self, peer: str) -> None:
        for lease_id in [key for key, lease in self._leases.items() if lease.peer == peer]:
            self._apply(lease_id, Cause.LENDER_GONE)

    def give_up(self) -> None:
        for lease_id in list(self._leases):
            self._apply(lease_id, Cause.TIMEOUT)

    def tick(self, now: float) -> None:
        """Give up overdue leases, and renew the rest, queued ones too, in one message a peer."""
        self._early = {key: early for key, early in self._early.items() if now < early[2]}
        by_peer = defaultdict(list)
        for lease_id, lease in list(self._leases.items()):
            if now >= lease.deadline:
                self._apply(lease_id, Cause.TIMEOUT)
            else:
                by_peer[lease.peer].append(lease_id)
        beat = now >= self._next_beat
        if beat:
            self._next_beat = now + self._settings.ttl_s / _BEATS_PER_TTL
        for peer, lease_ids in by_peer.items():
            if beat:
                self._actions.append(Send(peer, wire.Heartbeat(lease_ids, self._settings.ttl_s)))
            self._proceed(peer, now)

    def _proceed(self, peer: str, now: float) -> None:
        """Release the peer's leases that are fully read. Keep one slice in flight, oldest first."""
        leases = [(key, lease) for key, lease in self._leases.items() if lease.peer == peer]
        busy = any(lease_id in self._reads for lease_id, _ in leases)
        for lease_id, lease in leases:
            offer = lease.offer
            if lease.state is not State.READING or offer is None or lease_id in self._reads:
                continue
            first = next(iter(lease.targets), len(offer.blocks))
            ready = range(first, min(len(offer.blocks), first + len(lease.targets)))
            if ready and not busy:
                busy, ready = True, ready[: self._slice_blocks(peer)]
                targets = [lease.targets.pop(index) for index in ready]
                sources = offer.blocks[ready.start : ready.stop]
                self._reads[lease_id] = _Read(len(ready), now)
                self._actions.append(StartRead(lease_id, peer, sources, targets))
            elif offer.complete and not lease.targets:
                self._apply(lease_id, Cause.LAST_READ)
                self._actions.append(Send(peer, wire.Release(lease_id, offer.grant)))
            else:
                continue
            lease.deadline = now + self._settings.ttl_s

    def _apply(self, lease_id: int, cause: Cause) -> bool:
        lease = self._leases.get(lease_id)
        if lease is None or cause not in TRANSITIONS[lease.state]:
            return False
        lease.state = state = TRANSITIONS[lease.state][cause]
        if state not in TRANSITIONS:
            del self._leases[lease_id]
            if cause not in (Cause.YES, Cause.NO):
                self._actions.append(Send(lease.peer, wire.Decline(lease_id)))
            confirmed = state is State.CONFIRMED
            self._actions.append(
                BorrowingEnded(lease_id, state.value, confirmed, lease.blocks_read, lease.read_s)
            )
            if lease_id not in self._reads:
                self._actions.append(Settled(lease_id))
        return True


def _extends(offer: wire.Offer, known: wire.Offer) -> bool:
    longer = (len(offer.blocks), offer.complete) > (len(known.blocks), known.complete)
    return offer.grant == known.grant and longer
