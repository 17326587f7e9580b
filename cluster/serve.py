"""The life of a server process, which runs a router, a controller, or both.

The slow parts of a start overlap: Ray and the workers' imports in their own processes, the
controller and the model's resolving in threads, and the router's tokenizer while workers load.
"""

import asyncio
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any, TypeVar

import uvloop
from msgspec.structs import replace

from baton.cluster import checks, logs
from baton.cluster.display import Progress
from baton.cluster.embedded_ray import OFFLINE, EmbeddedRay
from baton.cluster.front import POLL_S, Front, await_roster
from baton.cluster.remote import Remote
from baton.cluster.state import Desired
from baton.cluster.store import EmbeddedBackend, Store, StoreUnavailable
from baton.protocol.addresses import with_port
from baton.protocol.errors import UserError
from baton.protocol.model import ModelSpec
from baton.protocol.settings import Settings
from baton.router.access import read_keys

log = logging.getLogger(__name__)

_T = TypeVar("_T")


class Server:
    def __init__(self, settings: Settings, *, router: bool, controller: bool) -> None:
        self._settings = settings
        self._routes, self._controls = router, controller
        self._cleanup = AsyncExitStack()
        self._ended = asyncio.Event()
        self._error: BaseException | None = None
        self._tasks: set[asyncio.Future[Any]] = set()
        source = "serve" if router and controller else "router" if router else "controller"
        logs.configure(settings.logs, source)
        if source != "serve" and not settings.redis_url:
            raise UserError(f"A {source} that runs alone needs --redis-url to find the others.")
        if controller:
            checks.check_platform()
        for holder in checks.reserve_fronts(settings) if router else ():
            self._cleanup.enter_context(holder)
        if controller and settings.ray_address:
            checks.check_ray_address(settings.ray_address)
        self._store = _open_store(settings)
        if source == "serve":
            self._store.snapshot()  # a part that runs alone waits for Redis instead

    def run(self, demo: str | None = None) -> None:
        """Serve until SIGINT or SIGTERM, then drain. A second signal ends it at once."""
        uvloop.run(self._run(demo))
        if self._error:
            raise self._error

    async def _run(self, demo: str | None) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)
        async with self._cleanup:
            start = self._watch(self._start(demo))
            await self._ended.wait()
            start.cancel()
            await asyncio.wait([start])

    def _on_signal(self, number: int) -> None:
        if self._ended.is_set():
            os._exit(128 + number)
        log.info("Stopping")
        self._ended.set()

    def _watch(self, work: Coroutine[Any, Any, Any] | asyncio.Future[Any]) -> asyncio.Future[Any]:
        """Run `work` beside the rest. If it fails, the process ends with its error."""

        def finished(task: asyncio.Future[Any]) -> None:
            if not task.cancelled() and task.exception() and not self._ended.is_set():
                self._error = task.exception()
                self._ended.set()

        task = asyncio.ensure_future(work)
        task.add_done_callback(finished)
        self._tasks.add(task)
        return task

    async def _start(self, demo: str | None) -> None:
        settings = self._settings
        with Progress(as_log=logs.wants_json(settings.logs)) as progress:
            if self._controls:
                await self._start_controller(progress)
            if not self._routes:
                return
            progress.step("Waiting for the controller")
            snapshot = await await_roster(self._store, current=self._controls)
            if self._controls and snapshot.roster:
                snapshot.roster.deployment.check_serves(settings)
            progress.step("Loading the tokenizer")
            front = Front(settings, self._store, snapshot)
            self._cleanup.push_async_callback(front.router.close)
            self._cleanup.callback(self._watch(front.follow()).cancel)
            await front.start()
            self._cleanup.push_async_callback(front.router.drain, settings.health.drain_s)
            while self._controls and not (status := front.status()).settled:
                if status.stuck:
                    raise UserError(status.problem)
                progress.show("Starting workers", status)
                await asyncio.sleep(POLL_S / 4)
        scheme = "https" if settings.access.tls_cert_file else "http"
        grpc = with_port(settings.host, front.router.grpc_port)
        http = with_port(settings.host, front.router.http_port)
        log.info("Serving on %s://%s/v1 and gRPC %s", scheme, http, grpc)
        if demo:
            await _in_thread(lambda: _demonstrate(grpc, settings, demo))

    async def _start_controller(self, progress: Progress) -> None:
        os.environ.update(OFFLINE)
        settings, embedded = self._settings, None
        if not settings.ray_address:
            embedded = EmbeddedRay()
            self._cleanup.callback(embedded.close)
            output = _relay_output(embedded.home, logs.wants_json(settings.logs))
            node = settings.node.model_copy(update={"log_path": output})
            settings = settings.model_copy(update={"node": node})
        # Ray's handler would answer SIGTERM with a stack dump.
        os.environ["RAY_DISABLE_FAILURE_SIGNAL_HANDLER"] = "1"
        if self._routes:
            self._store.change(lambda stored: _with_given_pools(stored, settings))
        spec: Future[ModelSpec] = Future()
        stop = threading.Event()
        controlling = self._watch(_in_thread(lambda: self._control(settings, embedded, spec, stop)))

        async def stop_controller() -> None:
            stop.set()
            # Ray's calls have no deadline while its head is down.
            await asyncio.wait([controlling], timeout=settings.health.drain_s + 5)

        self._cleanup.push_async_callback(stop_controller)
        progress.step(f"Resolving {settings.model}")
        resolved = await _in_thread(lambda: _resolve(settings))
        if embedded and resolved.revision:
            await _download(resolved, progress)
        spec.set_result(resolved)

    def _control(
        self,
        settings: Settings,
        embedded: EmbeddedRay | None,
        spec: Future[ModelSpec],
        stop: threading.Event,
    ) -> None:
        from baton.cluster.controller import Controller
        from baton.cluster.fleet import Fleet

        fleet = Fleet(settings, embedded.address() if embedded else str(settings.ray_address))
        controller = Controller(settings, self._store, fleet, spec)
        try:
            controller.run(stop)
            # An embedded Ray takes its workers along. With Redis, a later controller adopts them.
            if not embedded and not settings.redis_url:
                controller.dismiss_workers()
        finally:
            with suppress(StoreUnavailable):
                controller.resign()
            fleet.close()


def _open_store(settings: Settings) -> Store:
    if settings.redis_url is None:
        return Store(EmbeddedBackend())
    from baton.cluster.redis_backend import RedisBackend

    url = settings.redis_url.get_secret_value()
    password = settings.redis_password.get_secret_value() if settings.redis_password else None
    return Store(RedisBackend(url, settings.cluster_name, password))


def _with_given_pools(stored: Desired | None, settings: Settings) -> Desired:
    """Sizes that `serve` was given outrank those left in Redis; its defaults do not."""
    if stored is None or not stored.decode:
        stored = replace(stored or Desired(prefill=0, decode=0), prefill=1, decode=1)
    given = settings.model_fields_set & {"prefill", "decode"}
    return replace(stored, **{pool: getattr(settings, pool) for pool in given})


def _resolve(settings: Settings) -> ModelSpec:
    from baton.engine.models.resolve import resolve_draft, resolve_model
    from baton.engine.models.sharding import check_ranks

    spec = resolve_model(settings.model, random_weights=settings.random_weights)
    for ranks in (settings.placement.prefill_ranks, settings.placement.decode_ranks):
        check_ranks(spec, ranks, expert_parallel=settings.engine.expert_parallel)
    if settings.speculation.method == "draft":
        resolve_draft(str(settings.speculation.draft_model), spec)
    return spec


async def _download(spec: ModelSpec, progress: Progress) -> None:
    """Once, for all the workers of this host."""
    blobs = (await _in_thread(lambda: spec.folder(weights=False))).parents[1] / "blobs"
    downloading = _in_thread(lambda: spec.folder(weights=True))
    while not (await asyncio.wait([downloading], timeout=1))[0]:
        with suppress(FileNotFoundError):  # a file is renamed when it is complete
            size_bytes = sum(blob.stat().st_size for blob in blobs.iterdir())
            progress.step(f"Downloading {spec.name}: {size_bytes / 1e6:,.0f} MB")
    await downloading


def _demonstrate(address: str, settings: Settings, prompt: str) -> None:
    keys = read_keys(settings.access.api_keys_file)
    environment = {"BATON_API_KEY": keys[0]} if keys else os.environ
    remote = Remote(address, settings.access.tls_cert_file, environment)
    print(f"\n> {prompt}", flush=True)
    try:
        timing = remote.generate(prompt, max_tokens=64, temperature=0, chat=True)
    except UserError as error:
        log.warning("The demo failed: %s", error)
        return
    if timing.transfer_bytes:
        route = f"from {timing.prefill_worker} to {timing.decode_worker}"
        print(f"\n{timing.transfer_bytes:,} bytes of KV crossed NIXL, {route}.")
    print("Still serving. Ctrl-C stops it.", flush=True)


def _relay_output(folder: Path, as_json: bool) -> str:
    """A path for workers to write to. Their lines come out on this process's stderr."""
    path = folder / "output"
    os.mkfifo(path)
    lines = os.fdopen(os.open(path, os.O_RDWR), errors="replace")  # never at its end

    def relay() -> None:
        for line in lines:
            if as_json and not line.startswith("{"):  # from a native library
                log.warning("%s", line.rstrip(), extra={"source": "worker"})
                continue
            with suppress(OSError):  # a closed stderr must not leave workers stuck on a full pipe
                sys.stderr.write(line)

    threading.Thread(target=relay, name="worker output", daemon=True).start()
    return str(path)


def _in_thread(work: Callable[[], _T]) -> asyncio.Future[_T]:
    """Unlike an executor's thread, this one does not hold up the exit."""
    future: Future[_T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(future)
