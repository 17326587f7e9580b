"""Serves the routers' links. It answers only callers that hold the cluster's secret.

Beats come from the link's own thread, so a long step does not look like a frozen worker. A router
that stops reading is dropped before its updates can pile up.
"""

import hmac
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from queue import Empty, SimpleQueue
from typing import Protocol

import grpc

from baton.protocol import link
from baton.protocol.addresses import with_port
from baton.protocol.messages import BEAT_S, Command, Inspection, Load, Update

_MAX_CALLS = 256
_MAX_UNSENT = 20_000  # updates
_KEEPALIVE = [
    ("grpc.keepalive_time_ms", 5_000),
    ("grpc.keepalive_timeout_ms", 15_000),
    ("grpc.http2.ping_timeout_ms", 15_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.max_ping_strikes", 0),
]


class Linked(Protocol):
    """What a link needs of its worker. Any thread may call these."""

    def attach(self, router: int) -> None: ...

    def detach(self, router: int) -> None: ...

    def command(self, router: int, commands: list[Command]) -> None: ...

    def load(self) -> Load: ...

    def inspect(self) -> Inspection: ...


@dataclass(frozen=True, slots=True)
class _Link:
    cancel: Callable[[], object]
    unsent: SimpleQueue[Update | None] = field(default_factory=SimpleQueue)


class LinkServer:
    def __init__(self, worker: Linked, worker_id: str, host: str, secret: str) -> None:
        self._worker = worker
        self._credentials = {link.SECRET_KEY: secret, link.WORKER_ID_KEY: worker_id}
        self._links: dict[int, _Link] = {}
        self._router_ids = count()
        methods: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
            link.ATTACH: grpc.stream_stream_rpc_method_handler(self._attach),
            link.INSPECT: grpc.unary_unary_rpc_method_handler(self._inspect),
        }
        self._server = grpc.server(
            ThreadPoolExecutor(_MAX_CALLS, "baton-link"),
            [grpc.method_handlers_generic_handler(link.SERVICE, methods)],
            options=link.CHANNEL_OPTIONS + _KEEPALIVE,
            maximum_concurrent_rpcs=_MAX_CALLS,
        )
        self.address = with_port(host, self._server.add_insecure_port(with_port(host, 0)))

    def start(self) -> None:
        self._server.start()

    def stop(self) -> None:
        for attached in list(self._links.values()):
            attached.unsent.put(None)
        self._server.stop(grace=1).wait()

    def deliver(self, router: int, update: Update) -> None:
        if (attached := self._links.get(router)) is None:
            return
        if attached.unsent.qsize() < _MAX_UNSENT:
            attached.unsent.put(update)
        else:
            self._links.pop(router, None)  # nothing may follow a lost update
            attached.cancel()

    def _attach(self, requests: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        self._authorize(context)
        router = next(self._router_ids)
        self._links[router] = attached = _Link(context.cancel)
        self._worker.attach(router)
        threading.Thread(
            target=self._read, args=(router, attached, requests), name="baton-link-in", daemon=True
        ).start()
        while True:
            updates: list[Update] = []
            try:
                while (update := attached.unsent.get(not updates, BEAT_S)) is not None:
                    updates.append(update)
            except Empty:
                yield link.encode(updates or [Update(load=self._worker.load())])
            else:
                yield link.encode(updates)
                return

    def _read(self, router: int, attached: _Link, requests: Iterator[bytes]) -> None:
        try:
            with suppress(grpc.RpcError):
                for data in requests:
                    self._worker.command(router, link.decode_commands(data))
        finally:
            self._links.pop(router, None)
            self._worker.detach(router)
            attached.unsent.put(None)

    def _inspect(self, _: bytes, context: grpc.ServicerContext) -> bytes:
        self._authorize(context)
        return link.encode(self._worker.inspect())

    def _authorize(self, context: grpc.ServicerContext) -> None:
        given = dict(context.invocation_metadata())
        for key, expected in self._credentials.items():
            if not hmac.compare_digest(str(given.get(key, "")).encode(), expected.encode()):
                context.abort(grpc.StatusCode.UNAUTHENTICATED, f"the call has the wrong {key}")
