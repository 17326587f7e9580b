"""The store, where operators, routers and the controller meet. Serving never waits for it.

The rules live here once, over a backend that can only read keys and write one conditionally.
"""

import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol, TypeVar

import msgspec
from msgspec.structs import replace

from baton.cluster.state import FORMAT_VERSION, Desired, Roster
from baton.protocol.errors import UserError

_T = TypeVar("_T")
_Queues = dict[str, tuple[int, float]]  # router -> prompt tokens waiting, and the time of day
_QUEUE_TTL_S = 3


class StoreUnavailable(UserError):
    """Worth another try later."""


class Backend(Protocol):
    def read(self, *keys: str) -> list[bytes | None]: ...

    def write(
        self, key: str, value: bytes, *, given: Mapping[str, bytes | None], ttl_s: float | None
    ) -> bool:
        """Write only if each key in `given` has that value, in one atomic step."""


class EmbeddedBackend:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.RLock()
        self._entries: dict[str, tuple[bytes | None, float]] = {}  # value, expiry

    def read(self, *keys: str) -> list[bytes | None]:
        with self._lock:
            entries = [self._entries.get(key, (None, 0)) for key in keys]
            return [value if self._clock() < expiry else None for value, expiry in entries]

    def write(
        self, key: str, value: bytes, *, given: Mapping[str, bytes | None], ttl_s: float | None
    ) -> bool:
        with self._lock:
            if self.read(*given) != list(given.values()):
                return False
            self._entries[key] = value, self._clock() + (ttl_s or float("inf"))
            return True


@dataclass(frozen=True)
class Snapshot:
    desired: Desired | None
    roster: Roster | None
    leader: str | None  # the acting controller

    @property
    def current(self) -> bool:
        """The roster is being kept up to date."""
        return self.roster is not None and self.roster.controller == self.leader


class _Envelope(msgspec.Struct):
    format: int
    value: msgspec.Raw


class Store:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def snapshot(self) -> Snapshot:
        desired, roster, leader = self._backend.read("desired", "roster", "leader")
        return Snapshot(
            _decode(desired, Desired), _decode(roster, Roster), leader.decode() if leader else None
        )

    def change(self, edit: Callable[[Desired | None], Desired]) -> Desired:
        """Edit the desired state. `edit` runs again if someone else's change came between."""
        while True:
            [stored] = self._backend.read("desired")
            old = _decode(stored, Desired)
            new = edit(old)
            if new == old:
                return new
            new = replace(new, revision=new.revision + 1)
            if self._backend.write("desired", _encode(new), given={"desired": stored}, ttl_s=None):
                return new

    def post_queue(self, router: str, tokens: int) -> None:
        """Tell the autoscaler what waits in a router. A post that loses a race is skipped."""
        [stored] = self._backend.read("queues")
        queues = _fresh(stored) | {router: (tokens, time.time())}
        self._backend.write("queues", _encode(queues), given={"queues": stored}, ttl_s=_QUEUE_TTL_S)

    def queued_tokens(self) -> int:
        return sum(tokens for tokens, _ in _fresh(*self._backend.read("queues")).values())

    def lead(self, controller: str, ttl_s: float) -> bool:
        """Take or renew the right to act, unless another controller has it."""
        name = controller.encode()
        return any(
            self._backend.write("leader", name, given={"leader": holder}, ttl_s=ttl_s)
            for holder in (name, None)
        )

    def resign(self, controller: str) -> None:
        self._backend.write("leader", b"", given={"leader": controller.encode()}, ttl_s=0.001)

    def publish(self, roster: Roster) -> bool:
        """Refused once the roster's controller has lost the lead."""
        given = {"leader": roster.controller.encode()}
        return self._backend.write("roster", _encode(roster), given=given, ttl_s=None)


def _fresh(data: bytes | None) -> _Queues:
    queues, since = _decode(data, _Queues) or {}, time.time() - _QUEUE_TTL_S
    return {router: (tokens, at) for router, (tokens, at) in queues.items() if at > since}


def _encode(value: Desired | Roster | _Queues) -> bytes:
    return msgspec.json.encode({"format": FORMAT_VERSION, "value": value})


def _decode(data: bytes | None, kind: type[_T]) -> _T | None:
    if data is None:
        return None
    try:
        envelope = msgspec.json.decode(data, type=_Envelope)
        if envelope.format == FORMAT_VERSION:
            return msgspec.json.decode(envelope.value, type=kind)
        found = f"format {envelope.format}"
    except msgspec.DecodeError as error:
        found = f"something else ({error})"
    raise UserError(
        f"This version of Baton reads store format {FORMAT_VERSION}, but the store holds {found}. "
        "Run the version that wrote it, or choose another cluster_name."
    )
