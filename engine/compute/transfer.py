"""Copies between host and device that never wait, and a step's place on the device's timeline.

Staging memory comes from torch's pinned allocator, which reuses a buffer only once the copies
queued on it have run. So any number of steps may be in flight.
"""

import time

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_RESERVED_STAGING_BYTES = 4 << 20


def staging(device: torch.device, *shape: int) -> tuple[Tensor, NDArray[np.int32]]:
    """Host memory to fill through the array, and then to copy from with `non_blocking`."""
    tensor = torch.empty(shape, dtype=torch.int32, pin_memory=device.type == "cuda")
    return tensor, tensor.numpy()


def upload(array: NDArray[np.int32], out: Tensor) -> None:
    tensor, staged = staging(out.device, *array.shape)
    staged[...] = array
    out.copy_(tensor, non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """A copy on the host, valid once a later `Moment` has passed."""
    return tensor.to("cpu", non_blocking=True, copy=True)


def reserve_staging(device: torch.device) -> None:
    """Pinning memory takes milliseconds, so stock the allocator before serving."""
    sizes = [1 << bit for bit in range((_RESERVED_STAGING_BYTES // 4).bit_length())]
    _ = [staging(device, size) for size in sizes * 4]


class Moment:
    """When the device finishes the work that has been launched so far."""

    def __init__(self, device: torch.device) -> None:
        self._host_s = time.perf_counter()
        self._event = None
        if device.type == "cuda":
            self._event = torch.Event(device, enable_timing=True)
            self._event.record()

    def wait_since(self, earlier: "Moment") -> float:
        """Wait for this moment, without the GIL, and return the seconds since `earlier`."""
        if self._event is None or earlier._event is None:
            return self._host_s - earlier._host_s
        self._event.synchronize()
        return earlier._event.elapsed_time(self._event) / 1000
