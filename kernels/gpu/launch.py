"""Dependent launch: a kernel starts, and fetches its weights, while the one before it finishes.

A kernel started by `launch` must `wait` before it writes anything, and before it reads anything but
weights and the step's plan. At least one of its programs must wait, so that when it has finished,
all before it have. The next kernel may start once every program has called `release` or ended.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

from baton.kernels import device
from baton.kernels.fp8 import Fp8


def launch(kernel: Any, grid: tuple[int, ...], *arguments: object, **options: object) -> None:
    kernel[grid](*arguments, launch_pdl=device.gpu().hopper, enable_fp_fusion=True, **options)


def operands(weight: Tensor | Fp8) -> tuple[Tensor, Tensor | None, int]:
    """A matrix's values, its scales if it has any, and the rows that each scale covers."""
    if isinstance(weight, Fp8):
        return weight.values, weight.scales, weight.scale_rows
    return weight, None, 0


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
def prefetch(first: tl.tensor, count: tl.tensor) -> None:
    """Start moving `count` elements into the L2 cache. Both ends must be 16-byte aligned."""
    if cuda_capability_geq(9):
        size = tl.cast(count, tl.int32) * (first.dtype.element_ty.primitive_bitwidth // 8)
        tl.inline_asm_elementwise(
            "{ .reg .pred one; mov.u32 $0, %tid.x; setp.eq.u32 one, $0, 0;"
            " @one cp.async.bulk.prefetch.L2.global [$1], $2; }",
            "=&r,l,r", [first, size], tl.int32, is_pure=False, pack=1,
        )  # fmt: skip


@triton.jit
def prefetch_lines(Lines: tl.tensor) -> None:
    """Start moving the 128 bytes around each pointer into the L2 cache."""
    if cuda_capability_geq(9):
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; // $0", "=r,l", [Lines], tl.int32, False, 1
        )


@triton.jit
def load_upto(base: tl.tensor, index: tl.tensor, size: tl.tensor) -> tl.tensor:
    """`base[index]` in float32, and zero from `size` on."""
    return tl.load(base + index, index < size, 0.0).to(tl.float32)
