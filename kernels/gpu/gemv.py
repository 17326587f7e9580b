"""A whole linear layer for one token in one kernel, at the speed of memory.

Each program holds a few full rows of the weight in registers. It asks for them before it waits, so
memory stays busy between kernels.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import fp8
from baton.kernels.gpu.launch import launch, load_upto, operands, padded, prefetch, release, wait
from baton.kernels.gpu.rowwise import gated
from baton.kernels.weights import Activation, Linear

_PROGRAM_BYTES = 32768  # of weights
_WARP_BYTES = 8192


@dataclass(frozen=True)
class _Shape:
    outputs: int
    inputs: int
    activation: Activation | None
    add: bool
    top_k: int
    summed: int  # experts that make up an output
    scale_rows: int
    rows: int  # of the weight, in a program
    columns: int  # in a piece of a row: all of them, or those that share a scale
    pieces: int  # in a row, padded
    depth: int  # pieces in all the summed experts, padded
    warm_norm: bool  # whether it is aligned for `prefetch`


def gemv(
    x: Tensor,
    layer: Linear,
    add_to: Tensor | None,
    chosen: Tensor | None = None,
    shares: Tensor | None = None,
) -> Tensor:
    """Apply `layer` to each row of `x`, which is contiguous.

    With `chosen`, [tokens, top_k], the weight is a stack of experts and -1 chooses none. A gated
    layer then makes a row for each choice, times its entry in `shares`. Any other takes those rows
    and sums each token's, and must be launched right after the gated one.
    """
    weight, scales, scale_rows = operands(layer.weight)
    halves = 2 if layer.activation else 1
    outputs, inputs = weight.shape[-2] // halves, weight.shape[-1]
    top_k = 1 if chosen is None else chosen.shape[1]
    summed, results = (1, len(x) * top_k) if layer.activation else (top_k, len(x) // top_k)
    columns = padded(inputs) if scales is None else fp8.BLOCK
    pieces = triton.cdiv(padded(inputs), columns)
    depth = padded(summed) * pieces
    row_bytes = depth * columns * weight.itemsize
    rows = max(halves, min(_PROGRAM_BYTES // row_bytes, padded(outputs) // 128))
    norm, eps = (layer.norm.weight, layer.norm.eps) if layer.norm else (None, 0.0)
    warm_norm = norm is not None and inputs % 8 == norm.data_ptr() % 16 == 0
    shape = _Shape(
        outputs, inputs, layer.activation, add_to is not None, top_k, summed, scale_rows,
        rows, columns, pieces, depth, warm_norm,
    )  # fmt: skip
    dtype = weight.dtype if scales is None else x.dtype
    out = x.new_empty(results, outputs, dtype=dtype) if add_to is None else add_to
    launch(
        _gemv, (triton.cdiv(outputs * halves, rows), results),
        x, weight, scales, layer.bias, norm, chosen, shares, out, eps, float(layer.scale), shape,
        num_warps=min(16, max(4, rows * row_bytes // _WARP_BYTES)),
    )  # fmt: skip
    return out


@triton.jit
def _gemv(
    X: tl.tensor, Weight: tl.tensor, Scales: tl.tensor, Bias: tl.tensor, Norm: tl.tensor,
    Chosen: tl.tensor, Shares: tl.tensor, Out: tl.tensor, eps: tl.tensor, scale: tl.tensor,
    S: tl.constexpr,
) -> None:  # fmt: skip
    HALVES: tl.constexpr = 1 if S.activation is None else 2
    ROWS: tl.constexpr = S.rows
    result, level = tl.program_id(1), tl.arange(0, S.depth)[:, None, None]
    choice, piece = level // S.pieces, level % S.pieces
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[None, :, None]
    lane = tl.max_contiguous(tl.arange(0, S.columns), 8)  # FP8 then lies in threads as x does
    column = piece * S.columns + lane[None, None, :]
    used = (choice < S.summed) & (column < S.inputs)
    exists = row < S.outputs * HALVES
    row = row // HALVES + row % HALVES * S.outputs  # a gate's row, then its up projection's

    if Shares is not None:  # waiting first lets the next kernel read Chosen without waiting
        wait()
    release()
    if S.warm_norm and tl.program_id(0) == 0:
        prefetch(Norm, S.inputs)
    expert = 0
    if Chosen is not None:
        expert = tl.load(Chosen + result * S.summed + choice, choice < S.summed, -1)
        exists &= expert >= 0
    at = Weight + (expert * S.outputs * HALVES + row).to(tl.int64) * S.inputs + column
    weight = tl.load(at, used & exists, 0.0, eviction_policy="evict_first")
    if Scales is not None:
        across: tl.constexpr = (S.inputs + S.columns - 1) // S.columns
        down: tl.constexpr = (S.outputs * HALVES + S.scale_rows - 1) // S.scale_rows
        Scales += (expert * down + row // S.scale_rows) * across + piece
        scales = tl.load(Scales, exists & (piece < across), 0.0)
    wait()

    source = result * S.summed + choice if HALVES == 1 else result // S.top_k
    x = tl.load(X + source * S.inputs + column, used, 0.0).to(tl.float32)
    output = tl.program_id(0) * (ROWS // HALVES) + tl.arange(0, ROWS // HALVES)
    before = load_upto(Out + result * S.outputs, output, S.outputs) if S.add else 0.0
    if Shares is not None:
        scale *= tl.load(Shares + result)
    inverse = 1.0
    if Norm is not None:
        gain = load_upto(Norm, column, S.inputs)
        inverse = tl.rsqrt(tl.sum(x * x) / S.inputs + eps)
        x *= gain
    terms = weight.to(tl.float32) * x
    if Scales is not None:
        terms *= scales
    y = tl.sum(terms.permute(1, 0, 2).reshape(ROWS, S.depth * S.columns), 1) * inverse
    if Bias is not None:
        y += tl.load(Bias + row, exists, 0.0).to(tl.float32).reshape(ROWS)
    if HALVES == 2:
        gate, up = y.reshape(ROWS // 2, 2).split()
        y = gated(gate, up, tl.constexpr(S.activation))
    tl.store(Out + result * S.outputs + output, before + y * scale, output < S.outputs)
