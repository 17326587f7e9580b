"""A matrix product for a few tokens, with its bias, gating and residual add, in one kernel.

Unlike cuBLAS it starts while the kernel before it ends. Each program streams some whole rows of the
weight, and reads all the tokens again, so a short weight suits fewer tokens than a tall one.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import device
from baton.kernels.gpu.launch import launch, padded, release, wait
from baton.kernels.gpu.rowwise import gated
from baton.kernels.weights import Activation, Linear

_TURN_BYTES = 16384  # of weights


@dataclass(frozen=True)
class _Shape:
    outputs: int
    inputs: int
    stride: int  # of the tokens
    activation: Activation | None
    add: bool
    tokens: int  # padded
    rows: int  # of the weight, in a program
    depth: int  # inputs in a turn


def _rows(weight: Tensor) -> int:
    """As many as leave a program for nearly every processor."""
    return min(64, max(16, padded(1 + len(weight) * 16 // (15 * device.gpu().processors)) // 2))


def suits(x: Tensor, weight: Tensor) -> bool:
    return device.gpu().hopper and len(x) <= (128 if _rows(weight) == 64 else 8)


def product(x: Tensor, weight: Tensor, layer: Linear, add_to: Tensor | None) -> Tensor:
    """`x` is already normed."""
    outputs, rows = len(weight) // (2 if layer.activation else 1), _rows(weight)
    tokens = max(8, padded(len(x)))
    shape = _Shape(
        outputs, weight.shape[1], x.stride(0), layer.activation, add_to is not None, tokens, rows,
        _TURN_BYTES // (max(rows, tokens) * weight.itemsize),
    )  # fmt: skip
    out = x.new_empty(len(x), outputs) if add_to is None else add_to
    launch(
        _thin, (triton.cdiv(len(weight), rows),),
        x, weight, layer.bias, out, len(x), float(layer.scale), shape,
        num_warps=max(2, rows // 16), num_stages=3 if tokens > rows else 4,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["tokens"])
def _thin(
    X: tl.tensor, Weight: tl.tensor, Bias: tl.tensor, Out: tl.tensor, tokens: tl.tensor,
    scale: tl.tensor, S: tl.constexpr,
) -> None:  # fmt: skip
    HALVES: tl.constexpr = 1 if S.activation is None else 2
    ROWS: tl.constexpr = S.rows
    TOKENS: tl.constexpr = S.tokens
    token, d = tl.arange(0, TOKENS)[:, None], tl.arange(0, S.depth)[None, :]
    row = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), S.outputs * HALVES - 1)
    row = row // HALVES + row % HALVES * S.outputs  # a gate's row, then its up projection's
    Rows = Weight + row.to(tl.int64)[:, None] * S.inputs
    y = tl.zeros([ROWS, TOKENS], tl.float32)
    wait()
    for start in range(0, S.inputs, S.depth):
        inside = d < (S.inputs - start if S.inputs % S.depth else S.depth)
        x = tl.load(X + token * S.stride + start + d, (token < tokens) & inside, 0.0)
        weight = tl.load(Rows + start + d, inside, 0.0, eviction_policy="evict_first")
        y = tl.dot(weight, x.T, y, "ieee")
    release()  # any sooner, and the next kernel's programs crowd onto the processors left free
    y = y.T
    if Bias is not None:
        y += tl.load(Bias + row).to(tl.float32)[None, :]
    if HALVES == 2:
        gate, up = y.reshape(TOKENS, ROWS // 2, 2).split()
        y = gated(gate, up, tl.constexpr(S.activation))
    output = tl.program_id(0) * (ROWS // HALVES) + tl.arange(0, ROWS // HALVES)[None, :]
    At, wanted = Out + token * S.outputs + output, (token < tokens) & (output < S.outputs)
    before = tl.load(At, wanted, 0.0).to(tl.float32) if S.add else 0.0
    tl.store(At, before + y * scale, wanted)
