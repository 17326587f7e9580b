"""uvicorn, set up to run inside a router and to bound what a client can make it hold."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from ssl import SSLContext

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from baton.router.http_front import HttpFront
from baton.router.listening import BACKLOG

_IDLE_S = 75  # longer than clients keep a connection, so they never send on a closing one
_MAX_HEAD_BYTES = 1 << 20


class _BoundedProtocol(HttpToolsProtocol):
    """uvicorn's own would wait for a request's headers for ever, and keep any amount of them."""

    _head_bytes = 0
    _deadline: asyncio.TimerHandle

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._deadline = self.loop.call_later(_IDLE_S, transport.abort)

    def connection_lost(self, exc: Exception | None) -> None:
        self._deadline.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > _MAX_HEAD_BYTES:
            self.transport.abort()

    def on_message_begin(self) -> None:
        self._deadline.cancel()
        self._deadline = self.loop.call_later(_IDLE_S, self.transport.abort)
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._deadline.cancel()
        self._head_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)


class HttpServer(uvicorn.Server):
    def __init__(self, front: HttpFront, tls: SSLContext | None, grace_s: int) -> None:
        config = uvicorn.Config(
            front,
            http=_BoundedProtocol,
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=BACKLOG,
            timeout_keep_alive=_IDLE_S,
            timeout_graceful_shutdown=grace_s,
        )
        config.load()
        config.ssl = tls
        super().__init__(config)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # signals belong to whoever runs the router
