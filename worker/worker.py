"""A worker process: a core on a real device, with its step thread, transfer thread and link.

Only the step thread touches the core. Everything else reaches it through one inbox. If either
thread fails, the process exits, because its blocks can no longer be trusted.
"""

import gc
import logging
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue

import torch
from llguidance import LLTokenizer
from msgspec import json
from msgspec.structs import replace
from prometheus_client import CollectorRegistry, generate_latest, start_http_server

from baton.engine.compute.load import load_compute
from baton.engine.host_copier import HostCopier
from baton.engine.plan import Hardware, KvRegion
from baton.kv_transfer.nixl_transport import NixlTransport
from baton.kv_transfer.thread import TransferLoop
from baton.protocol.addresses import is_loopback
from baton.protocol.messages import (
    Command,
    Inspection,
    Load,
    PeerCard,
    Role,
    Update,
    WorkerRecord,
    WorkerState,
)
from baton.protocol.model import ModelSpec
from baton.protocol.settings import Settings
from baton.worker.core import Parts, WorkerCore
from baton.worker.link_server import LinkServer
from baton.worker.metrics import Reading, WorkerMetrics

log = logging.getLogger(__name__)

_PROBE_BYTES = {"cpu": 1 << 23, "cuda": 1 << 27}  # enough to measure a link, not its latency
_GIL_SWITCH_S = 0.0005  # the default would let one thread hold up a step by 5 ms
_DRAIN_POLL_S = 0.02


class Worker:
    def __init__(
        self,
        spec: ModelSpec,
        settings: Settings,
        *,
        roles: tuple[Role, ...],
        host: str,
        secret: str,
        name: str,
        gpu_share: float = 1.0,
        ranks: int = 1,
        progress: Callable[[str], None] = lambda _: None,
    ) -> None:
        """`name` is never reused. Its part before the last "-" is, and labels the metrics."""
        if is_loopback(host):
            os.environ.setdefault("UCX_NET_DEVICES", "lo")  # or UCX listens on every interface
        self._stall_s = settings.engine.stall_s
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._turn_began_s: float | None = None
        self._closed = False
        # Building this holds the GIL for half a second, so it cannot wait for the first grammar.
        compiler = ThreadPoolExecutor(2, "baton-grammar")
        tokenizer = compiler.submit(_grammar_tokenizer, spec)
        compute = load_compute(spec, settings, gpu_share=gpu_share, progress=progress, ranks=ranks)
        shards, self._close_compute = compute.shards, compute.close
        block_bytes = sum(region.block_bytes for region, _ in shards)
        copier = None
        if host_blocks := settings.kv.host_bytes // block_bytes:
            copier = HostCopier(shards, host_blocks, self._wake)
        self._transfers = TransferLoop(
            partial(self._open_transport, name, settings, shards, copier),
            settings,
            block_bytes,
            lambda event: self._inbox.put(lambda: self._core.transfer_event(event)),
            self._step_stalled,
        )
        self._threads = [_start("baton-transfer", self._transfers.run)]
        self._transport, self._exchange = self._transfers.opened.result()
        self._link = LinkServer(self, name, host, secret)
        card = PeerCard(
            worker_id=name, fingerprint=compute.fingerprint, endpoint=self._transport.endpoint
        )
        self._hardware = Hardware(
            costs=compute.costs,
            blocks=compute.blocks,
            block_size=compute.block_size,
            block_bytes=block_bytes,
            rows=compute.rows,
            step_tokens=compute.step_tokens,
            context_len=compute.context_len,
            overlap=compute.overlap,
            host_blocks=host_blocks,
        )
        parts = Parts(
            card=card,
            runner=compute.runner,
            hardware=self._hardware,
            draft=compute.draft,
            copier=copier,
            tokenizer=tokenizer.result,
            compiler=compiler,
            clock=time.monotonic,
            post=self._transfers.post,
            deliver=self._deliver,
            wake=self._wake,
        )
        self._core: WorkerCore = WorkerCore(parts, settings, roles)
        self._registry = CollectorRegistry()
        self._registry.register(WorkerMetrics(name.rsplit("-", 1)[0], self._reading))
        self.record = WorkerRecord(
            id=name, address=self._link.address, pid=os.getpid(), node=socket.gethostname()
        )
        wait([tokenizer])  # if it failed, only requests with a grammar do
        sys.setswitchinterval(_GIL_SWITCH_S)
        gc.freeze()  # a full collection over torch's objects would stall every stream
        self._threads.append(_start("baton-step", self._run))
        self._link.start()

    def load(self) -> Load:
        return self._completed(self._core.load)

    def inspect(self) -> Inspection:
        metrics = generate_latest(self._registry).decode()
        return Inspection(self.load(), metrics, json.encode(self._hardware).decode())

    def serve_metrics(self, host: str, port: int) -> None:
        start_http_server(port, host, self._registry)

    def assume(self, roles: tuple[Role, ...]) -> None:
        """Ask routers for other work from now on. The jobs that it has carry on."""
        self._core.roles = roles
        self._wake()

    def drain(self, timeout_s: float) -> bool:
        """Return every job to its router, and wait until no lease is left."""
        self._inbox.put(self._core.drain)
        deadline = time.monotonic() + timeout_s
        while not (self._core.load.state is WorkerState.DRAINING and self._core.idle):
            if time.monotonic() >= deadline:
                return False
            time.sleep(_DRAIN_POLL_S)
        return True

    def close(self) -> None:
        self._link.stop()
        self._closed = True
        self._wake()
        self._transfers.stop()
        for thread in self._threads:
            thread.join(self._stall_s)
        self._close_compute()
        gc.unfreeze()

    def attach(self, router: int) -> None:
        self._inbox.put(partial(self._core.attach, router))

    def detach(self, router: int) -> None:
        self._inbox.put(partial(self._core.detach, router))

    def command(self, router: int, commands: list[Command]) -> None:
        for command in commands:
            self._inbox.put(partial(self._core.command, router, command))

    def _run(self) -> None:
        busy = False
        while not self._closed:
            with suppress(Empty):
                self._inbox.get(block=not busy)()
                while True:
                    self._inbox.get_nowait()()
            self._turn_began_s = time.monotonic()
            busy = self._core.turn()
            self._turn_began_s = None

    def _wake(self) -> None:
        self._inbox.put(lambda: None)

    def _step_stalled(self) -> bool:
        began = self._turn_began_s
        return began is not None and time.monotonic() - began > self._stall_s

    def _completed(self, load: Load) -> Load:
        """Add what the step thread cannot know."""
        if self._step_stalled() or time.monotonic() - self._transfers.progress_s > self._stall_s:
            load = replace(load, state=WorkerState.STALLED)
        return replace(load, link_bytes_per_s=self._transport.link_bytes_per_s)

    def _deliver(self, router: int, update: Update) -> None:
        if update.load is not None:
            update.load = self._completed(update.load)
        self._link.deliver(router, update)

    def _reading(self) -> Reading:
        core = self._core
        return Reading(self.load(), core.tally, core.host.pool.counts(), self._exchange.refusals)

    def _open_transport(
        self,
        worker_id: str,
        settings: Settings,
        shards: list[tuple[KvRegion, torch.Tensor]],
        copier: HostCopier | None,
    ) -> NixlTransport:
        region, kv = shards[0]
        if kv.is_cuda:
            torch.cuda.set_device(kv.device)  # with no context on its thread, UCX takes a slow path
        self._scratch = kv.new_zeros(_PROBE_BYTES[kv.device.type])
        scratch = KvRegion(self._scratch.data_ptr(), 1, self._scratch.nbytes, region.gpu)
        tiers = [[region for region, _ in shards]] + ([copier.regions] if copier else [])
        return NixlTransport(worker_id, settings.transfer.backend, tiers, scratch)


def _grammar_tokenizer(spec: ModelSpec) -> LLTokenizer:
    source = (spec.folder(weights=False) / "tokenizer.json").read_text("utf-8-sig")
    return LLTokenizer(source, n_vocab=spec.vocab_size, eos_token=list(spec.stop_token_ids))


def _start(name: str, loop: Callable[[], None]) -> threading.Thread:
    def run() -> None:
        try:
            loop()
        except BaseException:
            log.critical("%s failed, so the worker exits", name, exc_info=True)
            os._exit(1)

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    return thread
