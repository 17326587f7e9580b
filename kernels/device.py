"""Which version of an op runs, and the facts about a GPU that kernel settings follow from."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor


class Gpu(NamedTuple):
    processors: int
    shared_bytes: int  # the most that one program may use
    hopper: bool  # or later: it has dependent launch and the tensor copy engine


def uses_triton(tensor: Tensor) -> bool:
    return tensor.is_cuda


@cache
def gpu() -> Gpu:
    """A process computes on one GPU, the current one."""
    found = torch.cuda.get_device_properties()
    return Gpu(found.multi_processor_count, found.shared_memory_per_block_optin, found.major >= 9)
