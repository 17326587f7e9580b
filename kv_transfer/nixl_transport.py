"""The transport, on one NIXL agent: notifications carry lease messages, and READs carry blocks.

Only the thread that made it may use it. A peer is never unloaded while a read from it is in flight,
because NIXL would then report the read as failed though it could still write.
"""

import logging
import os
import time
from dataclasses import dataclass
from itertools import chain, count
from typing import Any

from msgspec import Struct, msgpack

from baton.engine.plan import KvRegion
from baton.kv_transfer.actions import StartRead
from baton.kv_transfer.layout import Copy, Tier, copies
from baton.protocol.errors import UserError

log = logging.getLogger(__name__)

_PROBE_ROUNDS = 3  # the first pays for connecting, so the best one counts
_WAKE = b"\0"  # some links move data only while the lender polls, which this prompts it to do
_ENVIRONMENT = {
    "NIXL_LOG_LEVEL": "ERROR",
    "UCX_WARN_UNUSED_ENV_VARS": "n",
    "UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on",  # without it, reads between GPUs are 500 times slower
    "UCX_TCP_CONN_NB": "y",  # connecting to an unreachable peer must not block heartbeats
}


class _Endpoint(Struct, frozen=True):
    metadata: bytes
    tiers: list[Tier]


@dataclass(slots=True)
class _Read:
    peer: str
    size_bytes: int
    started_s: float
    handles: list[Any]
    ok: bool = True
    probes_left: int | None = None  # None for a read of KV


class NixlTransport:
    def __init__(self, name: str, backend: str, tiers: list[Tier], scratch: KvRegion) -> None:
        """Reads land in `tiers[0]`. Links are measured by reading into `scratch`."""
        for variable, value in _ENVIRONMENT.items():
            os.environ.setdefault(variable, value)
        import nixl

        self._errors = tuple(
            error
            for error in vars(nixl).values()
            if isinstance(error, type) and issubclass(error, Exception)
        )
        # NIXL's own progress thread would spin a whole core, so we poll instead.
        config = nixl.nixl_agent_config(enable_prog_thread=False, backends=[backend])
        self._agent = nixl.nixl_agent(name, config)
        if backend not in self._agent.backends:
            known = ", ".join(self._agent.get_plugin_list())
            raise UserError(f"transfer.backend is {backend!r}, but NIXL has only {known} here")
        for region in (*chain(*tiers), scratch):
            span = (region.address, region.blocks * region.block_bytes, region.gpu or 0, "")
            self._agent.register_memory([span], _memory_kind(region))
        self.endpoint = msgpack.encode(_Endpoint(self._agent.get_agent_metadata(), tiers))
        self.link_bytes_per_s: dict[str, float] = {}  # replaced whole, for other threads to read
        self.last_traffic_s = 0.0
        self._pool, self._scratch = tiers[0], scratch
        self._peers: dict[str, _Endpoint] = {}
        self._loaded: set[str] = set()
        self._reads: dict[int, _Read] = {}
        self._probe_ids = count(-1, -1)

    def connect(self, peer: str, endpoint: bytes) -> None:
        if peer not in self._peers:
            self._peers[peer] = msgpack.decode(endpoint, type=_Endpoint)
            self._probe(peer, _PROBE_ROUNDS)

    def disconnect(self, peer: str) -> None:
        self._peers.pop(peer, None)
        self.link_bytes_per_s = {k: v for k, v in self.link_bytes_per_s.items() if k != peer}
        self._unload(peer)

    def send(self, peer: str, message: bytes) -> None:
        self.last_traffic_s = time.monotonic()
        try:
            if self._load(peer):
                self._agent.send_notif(peer, message)
        except self._errors as error:
            log.warning("cannot reach %s: %s", peer, error)
            self._unload(peer)

    def receive(self) -> list[tuple[str, bytes]]:
        notifications = self._agent.get_new_notifs()
        if notifications:
            self.last_traffic_s = time.monotonic()
        return [(peer, m) for peer, inbox in notifications.items() for m in inbox if m != _WAKE]

    def start_read(self, read: StartRead) -> None:
        endpoint = self._peers.get(read.peer)
        parts = list(copies(endpoint.tiers, self._pool, read)) if endpoint else []
        self._start(read.lease, read.peer, parts)

    def ended_reads(self) -> list[tuple[int, bool]]:
        ended = []
        for key, read in list(self._reads.items()):
            read.handles = [handle for handle in read.handles if self._running(read, handle)]
            if read.handles:
                continue
            del self._reads[key]
            self.last_traffic_s = time.monotonic()
            if read.ok and read.peer in self._peers:
                self._measured(read)
            else:
                self._unload(read.peer)
            if read.probes_left is None:
                ended.append((key, read.ok))
            elif read.probes_left and read.ok:
                self._probe(read.peer, read.probes_left)
        return ended

    @property
    def reading(self) -> bool:
        return bool(self._reads)

    def _start(self, key: int, peer: str, parts: list[Copy]) -> None:
        size = sum(span[1] for part in parts for span in part.sources)
        self._reads[key] = read = _Read(peer, size, time.monotonic(), [])
        try:
            read.ok = self._load(peer)
            for part in parts:
                local = self._agent.get_xfer_descs(part.targets, _memory_kind(part.target))
                remote = self._agent.get_xfer_descs(part.sources, _memory_kind(part.source))
                handle = self._agent.initialize_xfer("READ", local, remote, peer)
                self._agent.transfer(handle)
                read.handles.append(handle)
        except self._errors as error:
            log.warning("cannot read from %s: %s", peer, error)
            read.ok = False

    def _running(self, read: _Read, handle: Any) -> bool:
        try:
            state = self._agent.check_xfer_state(handle)
        except self._errors as error:
            log.warning("a read from %s failed: %s", read.peer, error)
            state = "ERR"
        if state == "PROC":
            return True
        read.ok &= state == "DONE"
        handle.release()
        return False

    def _probe(self, peer: str, rounds: int) -> None:
        if (endpoint := self._peers.get(peer)) is None:
            return
        there, here = endpoint.tiers[0][0], self._scratch
        size = min(there.blocks * there.block_bytes, here.blocks * here.block_bytes)
        source, target = (there.address, size, there.gpu or 0), (here.address, size, here.gpu or 0)
        self.send(peer, _WAKE)
        self._start(key := next(self._probe_ids), peer, [Copy(there, here, [source], [target])])
        self._reads[key].probes_left = rounds - 1

    def _measured(self, read: _Read) -> None:
        rate = read.size_bytes / (time.monotonic() - read.started_s)
        known = self.link_bytes_per_s.get(read.peer, rate)
        if read.probes_left == _PROBE_ROUNDS - 1:
            return
        if read.probes_left is not None:
            rate = max(rate, known)
        elif read.size_bytes >= self._scratch.block_bytes:
            rate = 0.8 * known + 0.2 * rate
        else:
            return  # a small read measures latency, not the link
        self.link_bytes_per_s = self.link_bytes_per_s | {read.peer: rate}

    def _load(self, peer: str) -> bool:
        """Connect if need be: after a failure, the next use of a peer tries afresh."""
        if (endpoint := self._peers.get(peer)) is None:
            return False
        if peer not in self._loaded:
            self._agent.add_remote_agent(endpoint.metadata)
            self._loaded.add(peer)
        return True

    def _unload(self, peer: str) -> None:
        if peer in self._loaded and all(read.peer != peer for read in self._reads.values()):
            self._loaded.remove(peer)
            try:
                self._agent.remove_remote_agent(peer)
            except self._errors as error:  # NIXL drops a disconnected peer by itself
                log.debug("%s was already unloaded: %s", peer, error)


def _memory_kind(region: KvRegion) -> str:
    return "DRAM" if region.gpu is None else "VRAM"
