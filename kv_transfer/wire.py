"""What two workers say to each other about leases.

Any message may be late, lost or repeated. Only durations cross hosts, never times.
"""

from msgspec import Struct, msgpack


class _Message(Struct, frozen=True, tag=True, array_like=True):
    pass


class Fetch(_Message, frozen=True):
    """Reader: lend me the longest run of these blocks that you have cached, now or not at all."""

    lease: int
    hashes: list[bytes]


class Offer(_Message, frozen=True):
    """Lender: these blocks are ready. Each offer repeats those before it, in token order."""

    lease: int
    grant: int  # tells this opening of the lease from one that a repeated request might cause
    blocks: list[int]
    complete: bool


class Heartbeat(_Message, frozen=True):
    """Reader: keep these leases for `ttl_s` more."""

    leases: list[int]
    ttl_s: float


class Release(_Message, frozen=True):
    """Reader: my last read has ended. Did you hold the blocks all along?"""

    lease: int
    grant: int


class Verdict(_Message, frozen=True):
    """Lender: the answer to a release. An unasked no tells of a reap."""

    lease: int
    held: bool


class Decline(_Message, frozen=True):
    """Reader: I will take no further part in this lease."""

    lease: int


Message = Fetch | Offer | Heartbeat | Release | Verdict | Decline

encode = msgpack.encode
decode = msgpack.Decoder(Message).decode
