"""Copies KV blocks between a device and pinned host memory, on threads and streams of its own."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

import torch
from torch import Tensor

from baton.engine.block_pool import block_runs
from baton.engine.plan import KvRegion

# A step's own small copies queue behind ours on the GPU's copy engines, so ours must be short.
_PIECE_BYTES = 20 << 20


class HostCopier:
    def __init__(
        self, shards: list[tuple[KvRegion, Tensor]], blocks: int, wake: Callable[[], None]
    ) -> None:
        """Each shard is a rank's pool, also as bytes: [blocks, block_bytes]."""
        self.blocks = blocks
        device = [kv for _, kv in shards]
        host = [_host_pool(kv, blocks) for kv in device]
        self.regions = [
            replace(region, address=pool.data_ptr(), blocks=blocks, gpu=None)
            for (region, _), pool in zip(shards, host, strict=True)
        ]
        # A lane each way, so a request never waits behind blocks that are only being saved.
        self._out, self._in = _Lane(device, host, wake), _Lane(host, device, wake)

    def to_host(self, device_blocks: list[int], host_blocks: list[int]) -> Future[None]:
        return self._out.copy(device_blocks, host_blocks)

    def to_device(self, device_blocks: list[int], host_blocks: list[int]) -> Future[None]:
        return self._in.copy(host_blocks, device_blocks)


def _host_pool(kv: Tensor, blocks: int) -> Tensor:
    pool = torch.empty((blocks, kv.shape[1]), dtype=kv.dtype, device="cpu")
    if kv.is_cuda:  # torch's own pinned allocator would round the size up to a power of two
        portable = 1
        runtime = torch.cuda.cudart()
        torch.cuda.check_error(runtime.cudaHostRegister(pool.data_ptr(), pool.nbytes, portable))
    return pool


class _Lane:
    def __init__(
        self, sources: list[Tensor], targets: list[Tensor], wake: Callable[[], None]
    ) -> None:
        self._thread = ThreadPoolExecutor(1, "baton-copy")
        self._wake = wake
        self._ranks = [
            (
                source,
                target,
                next((torch.cuda.Stream(t.device) for t in (source, target) if t.is_cuda), None),
            )
            for source, target in zip(sources, targets, strict=True)
        ]

    def copy(self, sources: list[int], targets: list[int]) -> Future[None]:
        future = self._thread.submit(self._run, sources, targets)
        future.add_done_callback(lambda _: self._wake())
        return future

    def _run(self, sources: list[int], targets: list[int]) -> None:
        runs = block_runs(zip(sources, targets, strict=True))
        for source, target, stream in self._ranks:
            most = max(1, _PIECE_BYTES // source.shape[1])
            with torch.inference_mode(), torch.cuda.stream(stream):
                for start, to, count in runs:
                    pieces = (
                        pool[first : first + count].split(most)
                        for pool, first in ((source, start), (target, to))
                    )
                    for piece, place in zip(*pieces, strict=True):
                        place.copy_(piece)  # it waits, without the GIL
