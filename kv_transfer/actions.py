"""What the lease machines ask for: I/O from the transport, and attention from the step loop."""

from dataclasses import dataclass

from baton.kv_transfer.wire import Message


@dataclass(frozen=True, slots=True)
class Send:
    peer: str
    message: Message


@dataclass(frozen=True, slots=True)
class StartRead:
    """Copy the peer's `sources` into our `targets`. A lease has one read at a time."""

    lease: int
    peer: str
    sources: list[int]
    targets: list[int]


@dataclass(frozen=True, slots=True)
class Asked:
    """A peer wants cached blocks. Answer with a lease or a refusal."""

    lease: int
    peer: str
    hashes: list[bytes]


@dataclass(frozen=True, slots=True)
class LendingEnded:
    """No confirmation can follow, so the blocks may be reused."""

    lease: int
    outcome: str
    confirmed: bool


@dataclass(frozen=True, slots=True)
class Granted:
    """The first offer has come, of this many blocks. Say where to read them to."""

    lease: int
    blocks: int


@dataclass(frozen=True, slots=True)
class BorrowingEnded:
    """The blocks that were read may be used only if `confirmed`."""

    lease: int
    outcome: str
    confirmed: bool
    blocks_read: int
    read_s: float


@dataclass(frozen=True, slots=True)
class Settled:
    """The lease has ended and no read can write its targets any more."""

    lease: int


Event = Asked | LendingEnded | Granted | BorrowingEnded | Settled
Action = Send | StartRead | Event
