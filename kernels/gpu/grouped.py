"""One matrix product for each expert, over the tokens in its queue."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from baton.kernels import device
from baton.kernels.gpu.launch import launch, padded, release, wait
from baton.kernels.gpu.routing import Queues
from baton.kernels.gpu.rowwise import gated
from baton.kernels.weights import Activation, Linear


@dataclass(frozen=True)
class _Shape:
    experts: int
    outputs: int
    inputs: int
    activation: Activation | None
    pairs_per_input: int
    tile: tuple[int, int, int, int]  # experts, pairs, outputs, inputs


def _tiling(queue: int, halves: int, itemsize: int) -> tuple[int, int, int, int, int, bool]:
    """Pairs, weight rows and inputs in a tile, warps and stages, for queues of this mean length."""
    if queue <= 8 or itemsize == 4:
        return 16, 64, 256 // itemsize, 4, 4, False
    if queue <= 64:
        return 64, 128, 64, 4, 4, True
    return 128, 256, 64, 8, 4, True


def grouped(x: Tensor, layer: Linear, queues: Queues, shares: Tensor) -> Tensor:
    """A row for each pair, unwritten if it is in no queue.

    A gated layer reads a row of `x` for each token and multiplies by `shares`. Any other reads one
    for each pair.
    """
    halves, pairs = 2 if layer.activation else 1, shares.numel()
    experts, weight_rows, inputs = layer.weight.shape
    outputs = weight_rows // halves
    rows, columns, depth, warps, stages, tma = _tiling(pairs // experts, halves, x.element_size())
    stages = min(stages, device.gpu().shared_bytes // ((rows + columns) * depth * x.element_size()))
    tile = (padded(experts), rows, columns // halves, depth)
    tiles = None
    if tma and device.gpu().hopper and inputs * x.element_size() % 16 == 0:
        tiles = TensorDescriptor.from_tensor(layer.weight.flatten(0, 1), list(tile[2:]))
    out = x.new_empty(pairs, outputs)
    launch(
        _grouped, ((pairs // rows + min(experts, pairs)) * triton.cdiv(outputs, tile[2]),),
        x, layer.weight, tiles, *queues, shares, out, len(shares), float(layer.scale),
        _Shape(experts, outputs, inputs, layer.activation, pairs // len(x), tile),
        num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return out


@triton.jit
def _weights(
    Weight: tl.tensor, Tiles: tl.tensor, row: tl.tensor, start: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """The [inputs, outputs] tile that starts at this row of all the experts' weights."""
    if Tiles is not None:
        tile = Tiles.load([row, start])
    else:
        last = S.experts * S.outputs * (1 if S.activation is None else 2) - 1
        rows = tl.minimum(row + tl.arange(0, S.tile[2]), last).to(tl.int64)[:, None]
        column = start + tl.arange(0, S.tile[3])[None, :]
        inside = column < S.inputs if S.inputs % S.tile[3] else None
        tile = tl.load(Weight + rows * S.inputs + column, inside, None if inside is None else 0.0)
    return tile.T


@triton.jit(do_not_specialize=["tokens"])
def _grouped(
    X: tl.tensor, Weight: tl.tensor, Tiles: tl.tensor, Lengths: tl.tensor, Pairs: tl.tensor,
    Shares: tl.tensor, Out: tl.tensor, tokens: tl.tensor, scale: tl.tensor, S: tl.constexpr,
) -> None:  # fmt: skip
    ROWS: tl.constexpr = S.tile[1]
    COLUMNS: tl.constexpr = S.tile[2]
    ACROSS: tl.constexpr = (S.outputs + COLUMNS - 1) // COLUMNS
    tile, first_output = tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS * COLUMNS
    release()
    wait()
    every = tl.arange(0, S.tile[0])
    tiles = tl.cdiv(tl.load(Lengths + every * 8, every < S.experts, 0), ROWS)
    passed = tl.cumsum(tiles) <= tile
    expert = tl.sum(passed.to(tl.int32))
    if expert >= S.experts:
        return
    place = (tile - tl.sum(tl.where(passed, tiles, 0))) * ROWS + tl.arange(0, ROWS)
    queued = place < tl.load(Lengths + expert * 8)
    pair = tl.load(Pairs + expert * tokens + place, queued, 0)

    row = expert * S.outputs * (1 if S.activation is None else 2) + first_output
    X += (pair // S.pairs_per_input).to(tl.int64)[:, None] * S.inputs
    y, up = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, S.inputs, S.tile[3]):
        column = start + tl.arange(0, S.tile[3])[None, :]
        inside = queued[:, None] & (column < S.inputs) if S.inputs % S.tile[3] else queued[:, None]
        x = tl.load(X + column, inside, 0.0)
        y = tl.dot(x, _weights(Weight, Tiles, row, start, S), y, "ieee")
        if S.activation is not None:
            up = tl.dot(x, _weights(Weight, Tiles, row + S.outputs, start, S), up, "ieee")
    if S.activation is not None:
        y = gated(y, up, tl.constexpr(S.activation)) * tl.load(Shares + pair)[:, None]
    output = first_output + tl.arange(0, COLUMNS)[None, :]
    at = Out + pair.to(tl.int64)[:, None] * S.outputs + output
    tl.store(at, y * scale, queued[:, None] & (output < S.outputs))
