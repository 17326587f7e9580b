"""One matrix product for each expert, over the tokens in its queue."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from baton.kernels import device
from baton.kernels.gpu.launch import launch, operands, padded, release, wait
from baton.kernels.gpu.routing import SPACING, Queues
from baton.kernels.gpu.rowwise import gated, quantize
from baton.kernels.weights import Activation, Matrix


class _Tiling(NamedTuple):
    rows: int  # pairs
    columns: int  # rows of the weight
    warps: int
    stages: int


@dataclass(frozen=True)
class _Shape:
    experts: int
    weight_rows: int
    outputs: int
    inputs: int
    activation: Activation | None
    top_k: int
    scale_rows: int
    span: int  # experts, padded
    rows: int
    columns: int  # outputs in a tile
    depth: int  # inputs in a tile


def grouped(
    x: Tensor, matrix: Matrix, activation: Activation | None, queues: Queues, places: Tensor
) -> Tensor:
    """The result holds the queues one after another, each from the start of a tile.

    A gated layer takes a row for each token, and writes each queued pair's row of the result to
    `places`, [tokens, top_k]. Any other takes such a result.
    """
    weight, scales, scale_rows = operands(matrix)
    (experts, weight_rows, inputs), pairs, gpu = weight.shape, places.numel(), device.gpu()
    short = pairs // experts <= 8 or x.itemsize == 4
    tiling = _Tiling(16, 64, 4, 4) if short else _Tiling(64, 128, 4, 3)
    halves, most_tiles = 2 if activation else 1, queues.most_tiles(pairs, tiling.rows)
    outputs = weight_rows // halves
    out = x.new_empty(most_tiles * tiling.rows, outputs)
    x, x_scales = (x, None) if scales is None else quantize(x, None)
    depth = 128 if weight.itemsize == 1 or (tiling.rows == 16 and weight.itemsize == 2) else 64
    shape = _Shape(
        experts, weight_rows, outputs, inputs, activation, places.shape[1],
        scale_rows, padded(experts), tiling.rows, tiling.columns // halves, depth,
    )  # fmt: skip
    tiles = x_tiles = None
    if gpu.hopper and shape.rows > 16 and inputs * weight.itemsize % 16 == 0:
        tiles = TensorDescriptor.from_tensor(weight.flatten(0, 1), [shape.columns, depth])
        x_tiles = None if activation else TensorDescriptor.from_tensor(x, [shape.rows, depth])
    launch(
        _grouped, (most_tiles * triton.cdiv(outputs, shape.columns),),
        x, x_tiles, x_scales, weight, tiles, scales, *queues, places, out,
        len(places), len(x), shape,
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    return out


@triton.jit
def _accumulate(
    total: tl.tensor, x: tl.tensor, x_scales: tl.tensor, Weight: tl.tensor, Tiles: tl.tensor,
    Scales: tl.tensor, expert: tl.tensor, first: tl.tensor, start: tl.tensor, S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Add `x` times the expert's tile that has its corner at row `first` and column `start`."""
    row = tl.minimum(first + tl.arange(0, S.columns), S.weight_rows - 1)
    if Tiles is not None:
        tile = Tiles.load([expert * S.weight_rows + first, start])
    else:
        column = start + tl.arange(0, S.depth)[None, :]
        at = Weight + (expert * S.weight_rows + row[:, None]).to(tl.int64) * S.inputs + column
        tile = tl.load(at, column < S.inputs, 0.0) if S.inputs % S.depth else tl.load(at)
    if Scales is None:
        total = tl.dot(x, tile.T, total, "ieee")
    else:
        across: tl.constexpr = (S.inputs + S.depth - 1) // S.depth
        down: tl.constexpr = (S.weight_rows + S.scale_rows - 1) // S.scale_rows
        whole: tl.constexpr = S.scale_rows > 1 and S.outputs % S.columns == 0  # one scale a tile
        block = first // S.scale_rows if whole else row[None, :] // S.scale_rows
        scales = tl.load(Scales + (expert * down + block) * across + start // S.depth)
        total += tl.dot(x, tile.T) * (x_scales * scales)
    return total


@triton.jit(do_not_specialize=["tokens", "x_rows"])
def _grouped(
    X: tl.tensor, XTiles: tl.tensor, XScales: tl.tensor, Weight: tl.tensor, Tiles: tl.tensor,
    Scales: tl.tensor, Lengths: tl.tensor, Pairs: tl.tensor, Places: tl.tensor, Out: tl.tensor,
    tokens: tl.tensor, x_rows: tl.tensor, S: tl.constexpr,
) -> None:  # fmt: skip
    ROWS: tl.constexpr = S.rows
    COLUMNS: tl.constexpr = S.columns
    ACROSS: tl.constexpr = (S.outputs + COLUMNS - 1) // COLUMNS
    GATED: tl.constexpr = S.activation is not None
    release()
    wait()
    every, lane = tl.arange(0, S.span), tl.arange(0, ROWS)[:, None]
    tiles = tl.cdiv(tl.load(Lengths + every * SPACING, every < S.experts, 0), ROWS)
    ends = tl.cumsum(tiles)
    tile, first = tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS * COLUMNS
    if tile < tl.sum(tiles):
        expert = tl.sum((ends <= tile).to(tl.int32))
        place = (tile - tl.sum(tl.where(ends <= tile, tiles, 0))) * ROWS + lane
        queued = place < tl.load(Lengths + expert * SPACING)
        row = tile * ROWS + lane
        source = row
        if GATED:
            pair = tl.load(Pairs + expert * tokens + place, place < tokens, 0)
            if first == 0:
                tl.store(Places + pair, row, queued)
            source = pair // S.top_k

        y, up = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
        for start in range(0, S.inputs, S.depth):
            if XTiles is not None:
                x = XTiles.load([tile * ROWS, start])
            else:
                column = start + tl.arange(0, S.depth)[None, :]
                inside = queued & (column < S.inputs) if S.inputs % S.depth else queued
                x = tl.load(X + source.to(tl.int64) * S.inputs + column, inside, 0.0)
            x_scales = 1.0
            if XScales is not None:
                x_scales = tl.load(XScales + start // S.depth * x_rows + source, queued, 0.0)
            y = _accumulate(y, x, x_scales, Weight, Tiles, Scales, expert, first, start, S)
            if GATED:
                second = first + S.outputs
                up = _accumulate(up, x, x_scales, Weight, Tiles, Scales, expert, second, start, S)
        if GATED:
            y = gated(y, up, tl.constexpr(S.activation))
        output = first + tl.arange(0, COLUMNS)[None, :]
        at = Out + row.to(tl.int64) * S.outputs + output
        tl.store(at, y, queued & (output < S.outputs))
