"""A whole linear layer for one token in one kernel, at the speed of memory.

Each program holds a few full rows of the weight in registers. It asks for them before it waits, so
memory stays busy between kernels.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.gpu.launch import launch, load_upto, padded, release, wait, warps_for
from baton.kernels.gpu.rowwise import gated
from baton.kernels.weights import Activation, Linear

_PROGRAM_BYTES = 32768  # of weights
_THREAD_BYTES = 256
_EARLY = True
_EVICT = "evict_first"


@dataclass(frozen=True)
class _Shape:
    outputs: int
    inputs: int
    activation: Activation | None
    add: bool
    top_k: int
    summed: int  # experts that make up an output
    tile: tuple[int, int, int]  # experts, weight rows, columns
    early: bool
    evict: str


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
    halves = 2 if layer.activation else 1
    outputs, inputs = layer.weight.shape[-2] // halves, layer.weight.shape[-1]
    top_k = 1 if chosen is None else chosen.shape[1]
    summed = 1 if layer.activation else top_k
    results = len(x) * top_k if layer.activation else len(x) // top_k
    row_bytes = padded(summed) * padded(inputs) * layer.weight.element_size()
    rows = max(halves, min(_PROGRAM_BYTES // row_bytes, padded(outputs) // 128))
    tile = (padded(summed), rows, padded(inputs))
    shape = _Shape(outputs, inputs, layer.activation, add_to is not None, top_k, summed, tile, _EARLY, _EVICT)
    out = x.new_empty(results, outputs) if add_to is None else add_to
    norm, eps = (layer.norm.weight, layer.norm.eps) if layer.norm else (None, 0.0)
    launch(
        _gemv, (triton.cdiv(outputs * halves, rows), results),
        x, layer.weight, layer.bias, norm, chosen, shares, out, eps, float(layer.scale), shape,
        num_warps=max(4, warps_for(rows * row_bytes, _THREAD_BYTES)),
    )  # fmt: skip
    return out


@triton.jit
def _gemv(
    X: tl.tensor, Weight: tl.tensor, Bias: tl.tensor, Norm: tl.tensor, Chosen: tl.tensor,
    Shares: tl.tensor, Out: tl.tensor, eps: tl.tensor, scale: tl.tensor, S: tl.constexpr,
) -> None:  # fmt: skip
    HALVES: tl.constexpr = 1 if S.activation is None else 2
    ROWS: tl.constexpr = S.tile[1]
    result = tl.program_id(1)
    choice = tl.arange(0, S.tile[0])[:, None, None]
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[None, :, None]
    column = tl.arange(0, S.tile[2])[None, None, :]
    used = (choice < S.summed) & (column < S.inputs)
    exists = row < S.outputs * HALVES
    row = row // HALVES + row % HALVES * S.outputs  # a gate's row, then its up projection's

    if Shares is not None:  # waiting first lets the next kernel read Chosen without waiting
        wait()
    if S.early or Shares is not None:
        release()
    matrix = 0
    if Chosen is not None:
        expert = tl.load(Chosen + result * S.summed + choice, choice < S.summed, -1)
        matrix = expert.to(tl.int64) * (S.outputs * HALVES)
        exists &= expert >= 0
    at = Weight + (matrix + row.to(tl.int64)) * S.inputs + column
    weight = tl.load(at, used & exists, 0.0, eviction_policy=S.evict)
    wait()
    if not S.early:
        release()

    source = result * S.summed + choice if HALVES == 1 else result // S.top_k + choice
    x = tl.load(X + source * S.inputs + column, used, 0.0).to(tl.float32)
    output = tl.program_id(0) * (ROWS // HALVES) + tl.arange(0, ROWS // HALVES)
    before = load_upto(Out + result * S.outputs, output, S.outputs) if S.add else 0.0
    if Shares is not None:
        scale *= tl.load(Shares + result)
    if Norm is not None:
        gain = load_upto(Norm, column, S.inputs)
        squares = tl.sum(tl.sum(tl.sum(x * x, 2), 1))
        y = tl.sum(tl.sum(weight.to(tl.float32) * (x * gain), 0), 1)
        y *= tl.rsqrt(squares / S.inputs + eps)
    else:
        y = tl.sum(tl.sum(weight.to(tl.float32) * x, 0), 1)
    if Bias is not None:
        y += tl.load(Bias + row, exists, 0.0).to(tl.float32).reshape(ROWS)
    if HALVES == 2:
        gate, up = y.reshape(ROWS // 2, 2).split()
        y = gated(gate, up, tl.constexpr(S.activation))
    tl.store(Out + result * S.outputs + output, before + y * scale, output < S.outputs)
