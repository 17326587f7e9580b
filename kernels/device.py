"""Which version of an op runs."""

from torch import Tensor


def uses_triton(tensor: Tensor) -> bool:
    return tensor.is_cuda
