"""How much memory a worker may take, and how many KV blocks that leaves."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import psutil
import torch

from baton.protocol.errors import UserError
from baton.protocol.settings.worker import KvSettings

# What torch does not count: the CUDA context, loaded kernels, instantiated graphs and NIXL.
_UNCOUNTED_BYTES = 1 << 30
_LEAST_BLOCKS = 2


class Budget:
    """On a GPU, a share of its total: what is free depends on how far a neighbour has loaded."""

    def __init__(
        self, device: torch.device, settings: KvSettings, gpu_share: float, rank: int
    ) -> None:
        self._settings = settings
        if device.type == "cuda":
            # NIXL is only fast on memory that came from a single cudaMalloc.
            torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
            free, total = torch.cuda.mem_get_info()
            self._held_before = torch.cuda.memory_allocated()
            allowed = int(total * settings.gpu_memory_share * gpu_share)
            cached = torch.cuda.memory_reserved() - self._held_before
            processes = 2 if rank else 1  # the first rank's process allocates every rank's pool
            self._bytes = min(allowed, free + cached) - processes * _UNCOUNTED_BYTES
            self._limit = (
                f"this worker may use {_size(self._bytes)} of the GPU ({_size(free)} is free, "
                f"kv.gpu_memory_share={settings.gpu_memory_share}, and its part is {gpu_share:.0%})"
            )
        else:
            self._bytes = psutil.virtual_memory().available
            self._limit = f"this host has {_size(self._bytes)} of memory available"

    def check_weights(self, size_bytes: int) -> None:
        if size_bytes > self._bytes:
            raise UserError(f"the model's weights take {_size(size_bytes)}, but {self._limit}")

    @contextmanager
    def explain_exhaustion(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise UserError(f"the GPU ran out of memory while loading: {self._limit}") from None

    def host_blocks(self, block_bytes: int) -> int:
        blocks = self._settings.blocks or self._settings.cpu_bytes // block_bytes
        if blocks < _LEAST_BLOCKS:
            raise UserError(
                f"kv.cpu_bytes={self._settings.cpu_bytes} holds fewer than {_LEAST_BLOCKS} blocks "
                f"of {block_bytes} bytes"
            )
        return self._checked(blocks, block_bytes, psutil.virtual_memory().available)

    def gpu_blocks(self, block_bytes: int, largest_steps: Sequence[Callable[[], None]]) -> int:
        """Run the largest steps, and fill what they leave."""
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        for step in largest_steps:
            step()
        working = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        torch.cuda.empty_cache()
        held = torch.cuda.memory_reserved() - self._held_before
        room = (
            self._bytes - held - 2 * working
        )  # once for graphs, once for steps too large for them
        blocks = self._settings.blocks or max(_LEAST_BLOCKS, room // block_bytes)
        return self._checked(blocks, block_bytes, room)

    def _checked(self, blocks: int, block_bytes: int, room: int) -> int:
        if blocks * block_bytes > room:
            raise UserError(
                f"a pool of {blocks} KV blocks (kv.blocks) takes {_size(blocks * block_bytes)}, "
                f"but the model leaves {_size(room)}: {self._limit}"
            )
        return blocks


def _size(size_bytes: int) -> str:
    return f"{max(size_bytes, 0) / 2**30:.2f} GiB"
