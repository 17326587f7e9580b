"""A router: both fronts, the request path and the links to workers, on one asyncio loop."""

import asyncio
import gc
import logging
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from prometheus_client import generate_latest

from baton.protocol.addresses import with_port
from baton.protocol.errors import UserError
from baton.protocol.messages import Inspection, Load, WorkerRecord
from baton.protocol.model import ModelSpec
from baton.protocol.settings import Settings
from baton.protocol.v1.inference_pb2_grpc import add_InferenceServicer_to_server
from baton.router.access import check_access
from baton.router.dispatch import TICK_S
from baton.router.grpc_front import AdminGuard, GrpcFront
from baton.router.http_front import HttpFront
from baton.router.http_server import HttpServer
from baton.router.listening import listen, tls_context
from baton.router.metrics import merge
from baton.router.service import Service

_log = logging.getLogger(__name__)

_INFERENCE, _ADMIN = "baton.v1.Inference", "baton.v1.Admin"
_SCRAPE_S = 2.0
_TICKS_PER_S = round(1 / TICK_S)
_GRACE_S = 1


class _Health(health.aio.HealthServicer):  # type: ignore[misc]
    def __init__(self, service: Service) -> None:
        super().__init__()
        self._service = service

    async def refresh(self) -> None:
        statuses = health_pb2.HealthCheckResponse
        for name in ("", _INFERENCE):
            await self.set(name, statuses.SERVING if self._service.ready else statuses.NOT_SERVING)

    async def Check(self, request: Any, context: Any) -> Any:
        await self.refresh()
        return await super().Check(request, context)


class Router:
    def __init__(self, spec: ModelSpec, settings: Settings, *, secret: str) -> None:
        self._settings = settings
        self._access = check_access(settings)
        self._service = Service(spec, settings, secret)
        self._health = _Health(self._service)
        self.registry = self._service.metrics.registry
        self.http_port, self.grpc_port = settings.http_port, settings.grpc_port
        self._grpc: grpc.aio.Server | None = None
        self._http: HttpServer | None = None
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def ready(self) -> bool:
        return self._http is not None and self._service.ready

    @property
    def queued_tokens(self) -> int:
        """Prompt tokens that wait here, and so are in no worker's `Load`."""
        return self._service.dispatcher.queue.tokens

    async def start(self, add_services: Callable[[grpc.aio.Server], object] | None = None) -> None:
        listener = listen(self._settings, "HTTP", self.http_port)
        try:
            self.http_port = listener.getsockname()[1]
            # gRPC would report a busy port with a log line and no cause.
            listen(self._settings, "gRPC", self.grpc_port).close()
            await asyncio.to_thread(self._service.load_tokenizer)
            await self._start_grpc(listener.getsockname()[0], add_services)
        except BaseException:
            listener.close()
            raise
        front = HttpFront(self._service, self._access, self._metrics_page)
        self._http = HttpServer(front, tls_context(self._settings.access), _GRACE_S)
        self._tasks = [
            asyncio.create_task(job) for job in (self._http.serve([listener]), self._tick())
        ]
        while not self._http.started and not self._tasks[0].done():
            await asyncio.sleep(0.001)
        # A full collection over all that the imports made would pause every stream, as would a
        # thread that keeps the GIL for the default 5 ms.
        gc.freeze()
        gc.set_threshold(20_000, 10, 20)
        sys.setswitchinterval(0.0005)

    def set_workers(self, records: Sequence[WorkerRecord]) -> None:
        """The store's current list. Call it on the router's loop."""
        self._service.set_workers(records)

    def loads(self) -> dict[str, Load]:
        """As last heard, from each linked worker that has not fallen silent."""
        workers = self._service.dispatcher.fleet.workers.values()
        return {worker.id: worker.load for worker in workers if not worker.silent}

    async def inspect(self, timeout_s: float = 0.3) -> dict[str, Inspection | None]:
        """A fresh look at each listed worker; None if it does not answer in time."""
        links = dict(self._service.links)
        found = await asyncio.gather(*(link.inspect(timeout_s) for link in links.values()))
        return dict(zip(links, found, strict=True))

    async def drain(self, timeout_s: float) -> None:
        """Take no more connections, and serve those that are open until their clients have left.

        A load balancer steers only new connections, so refusing a request here would lose it.
        """
        self._service.draining = True
        if self._http is None or self._grpc is None:
            return
        await self._health.refresh()
        for listening in self._http.servers:
            listening.close()
        self._tasks.append(asyncio.create_task(self._grpc.stop(timeout_s + _GRACE_S)))
        http, quiet_s = self._http.server_state, 0.0
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while True:
                    await asyncio.sleep(TICK_S)
                    quiet_s = 0 if self._service.open_requests or http.tasks else quiet_s + TICK_S
                    if quiet_s > (_GRACE_S if http.connections else 0):
                        return

    async def close(self) -> None:
        self._service.stop_serving()
        if self._http is not None:
            self._http.should_exit = True
            self._tasks[1].cancel()
        if self._grpc is not None:
            await self._grpc.stop(_GRACE_S)
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._service.close()

    async def _start_grpc(
        self, host: str, add_services: Callable[[grpc.aio.Server], object] | None
    ) -> None:
        options = [
            ("grpc.so_reuseport", 0),
            ("grpc.max_receive_message_length", self._settings.limits.body_bytes),
            ("grpc.keepalive_time_ms", 30_000),  # finds clients that vanished without a word
            # gRPC would cancel part of a burst unanswered; admission refuses it with a hint.
            ("grpc.server.max_pending_requests", 1 << 15),
            ("grpc.server.max_pending_requests_hard_limit", 1 << 16),
        ]
        server = grpc.aio.server(interceptors=[AdminGuard(self._access)], options=options)
        add_InferenceServicer_to_server(GrpcFront(self._service, self._access), server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        names = [_INFERENCE, health.SERVICE_NAME, reflection.SERVICE_NAME]
        if add_services is not None:
            add_services(server)
            names.append(_ADMIN)
        reflection.enable_server_reflection(names, server)
        address = with_port(host, self.grpc_port)
        cert, key = self._settings.access.tls_cert_file, self._settings.access.tls_key_file
        try:
            if cert and key:
                credentials = grpc.ssl_server_credentials([(key.read_bytes(), cert.read_bytes())])
                self.grpc_port = server.add_secure_port(address, credentials)
            else:
                self.grpc_port = server.add_insecure_port(address)
        except RuntimeError:
            raise UserError(f"cannot listen for gRPC on {address}") from None
        await self._health.refresh()
        await server.start()
        self._grpc = server

    async def _tick(self) -> None:
        for tick in count():
            try:
                self._service.tick()
                await self._health.refresh()
                if tick % _TICKS_PER_S == 0:
                    self._access.refresh()
                    self._service.drop_stalled_clients(1.0)
            except Exception:  # without ticks, a frozen worker would never be noticed
                _log.exception("the router's tick failed")
            await asyncio.sleep(TICK_S)

    async def _metrics_page(self) -> bytes:
        own = generate_latest(self.registry)
        if self._settings.redis_url:  # Prometheus scrapes each worker itself
            return own
        texts = [found.metrics for found in (await self.inspect(_SCRAPE_S)).values() if found]
        return await asyncio.to_thread(merge, [own.decode(), *texts])
