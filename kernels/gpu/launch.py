"""Dependent launch: a kernel starts, and fetches its weights, while the one before it finishes.

A kernel started by `launch` must `wait` before it writes anything, and before it reads anything but
weights and the step's plan. At least one of its programs must wait, so that when it has finished,
all before it have. The next kernel may start once every program has called `release` or ended.
"""

from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

from baton.kernels import device


def launch(kernel: Any, grid: tuple[int, ...], *arguments: object, **options: object) -> None:
    kernel[grid](*arguments, launch_pdl=device.gpu().hopper, **options)


def padded(size: int) -> int:
    """The power of two that holds `size`."""
    return 1 << (size - 1).bit_length()


def warps_for(elements: int, per_thread: int) -> int:
    return min(16, padded(max(1, elements // (32 * per_thread))))


@triton.jit
def wait() -> None:
    if cuda_capability_geq(9):
        gdc_wait()


@triton.jit
def release() -> None:
    if cuda_capability_geq(9):
        gdc_launch_dependents()


@triton.jit
def load_upto(base: tl.tensor, index: tl.tensor, size: tl.constexpr) -> tl.tensor:
    """`base[index]` in float32, and zero from `size` on."""
    return tl.load(base + index, index < size, 0.0).to(tl.float32)
