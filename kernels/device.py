"""Which version of an op runs, and the facts about a GPU that kernel settings follow from."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Gpu(NamedTuple):
    processors: int
    shared_bytes: int  # the most that one program may use
    capability: int  # 90 for the H100

    @property
    def hopper(self) -> bool:
        """Or later: it has dependent launch and the tensor copy engine."""
        return self.capability >= 90


def uses_triton(tensor: Tensor) -> bool:
    return tensor.is_cuda


@cache
def gpu() -> Gpu:
    """A process computes on one GPU, the current one."""
    found: Any = torch.cuda.get_device_properties()
    capability = 10 * found.major + found.minor
    return Gpu(found.multi_processor_count, found.shared_memory_per_block_optin, capability)
