"""Copies KV blocks between a device and pinned host memory, on threads and streams of its own."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from baton.engine.block_pool import block_runs
from baton.engine.plan import KvRegion


class HostCopier:
    def __init__(self, kv: torch.Tensor, blocks: int, wake: Callable[[], None]) -> None:
        """`kv` is the device's pool as bytes: [blocks, block_bytes]."""
        self.blocks = blocks
        self._device = kv
        self._host = torch.empty((blocks, kv.shape[1]), dtype=kv.dtype, device="cpu")
        if kv.is_cuda:  # torch's own pinned allocator would round the size up to a power of two
            registered = torch.cuda.cudart().cudaHostRegister(
                self._host.data_ptr(), self._host.nbytes, 0
            )
            torch.cuda.check_error(registered)
        self.region = KvRegion(self._host.data_ptr(), blocks, kv.shape[1], None)
        # A lane each way, so a request never waits behind blocks that are only being saved.
        self._out, self._in = _Lane(kv.device, wake), _Lane(kv.device, wake)

    def to_host(self, device_blocks: list[int], host_blocks: list[int]) -> Future[None]:
        return self._out.copy(self._device, device_blocks, self._host, host_blocks)

    def to_device(self, device_blocks: list[int], host_blocks: list[int]) -> Future[None]:
        return self._in.copy(self._host, host_blocks, self._device, device_blocks)


class _Lane:
    def __init__(self, device: torch.device, wake: Callable[[], None]) -> None:
        self._thread = ThreadPoolExecutor(1, "baton-copy")
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._wake = wake

    def copy(
        self, source: torch.Tensor, sources: list[int], target: torch.Tensor, targets: list[int]
    ) -> Future[None]:
        def run() -> None:
            with torch.inference_mode(), torch.cuda.stream(self._stream):
                for start, to, count in block_runs(zip(sources, targets, strict=True)):
                    target[to : to + count].copy_(source[start : start + count], non_blocking=True)
            if self._stream is not None:
                self._stream.synchronize()

        future = self._thread.submit(run)
        future.add_done_callback(lambda _: self._wake())
        return future
