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
from baton.kernels.weights import Activation, Linear


class _Tiling(NamedTuple):
    rows: int  # pairs
    columns: int  # rows of the weight
    warps: int
    stages: int
    persistent: bool = False  # a program for each processor, not for each tile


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


def _tiling(queue: int, itemsize: int) -> _Tiling:
    """For queues of this mean length. Short ones wait on memory, and long ones on arithmetic."""
    if queue <= 8 or itemsize == 4:
        return _Tiling(16, 64, 4, 4)
    # FP8 pauses to scale each run of inputs, so it needs several programs on a processor.
    if queue <= 64 or itemsize == 1 or device.gpu().capability != 90:
        return _Tiling(64, 128, 4, 3)
    return _Tiling(128, 256, 8, 4, persistent=True)


def grouped(x: Tensor, layer: Linear, queues: Queues, shares: Tensor) -> Tensor:
    """A gated layer takes a row for each token, and returns its queues' rows times their `shares`.

    Any other takes those, and returns a row for each pair, unwritten if it is in no queue.
    """
    weight, scales, scale_rows = operands(layer.weight)
    (experts, weight_rows, inputs), pairs, gpu = weight.shape, shares.numel(), device.gpu()
    halves, tiling = 2 if layer.activation else 1, _tiling(pairs // experts, weight.itemsize)
    depth = 128 if weight.itemsize == 1 or (tiling.rows == 16 and weight.itemsize == 2) else 64
    shape = _Shape(
        experts, weight_rows, weight_rows // halves, inputs, layer.activation, shares.shape[1],
        scale_rows, padded(experts), tiling.rows, tiling.columns // halves, depth,
    )  # fmt: skip
    most_tiles = pairs // shape.rows + min(experts, pairs)
    out = x.new_empty(most_tiles * shape.rows if layer.activation else pairs, shape.outputs)
    x, x_scales = (x, None) if scales is None else quantize(x, None)
    tiles = x_tiles = None
    if gpu.hopper and shape.rows > 16 and inputs * weight.itemsize % 16 == 0:
        tiles = TensorDescriptor.from_tensor(weight.flatten(0, 1), [shape.columns, depth])
        x_tiles = None if layer.activation else TensorDescriptor.from_tensor(x, [shape.rows, depth])
    programs = most_tiles * triton.cdiv(shape.outputs, shape.columns)
    launch(
        _grouped, (gpu.processors if tiling.persistent else programs,),
        x, x_tiles, x_scales, weight, tiles, scales, *queues, shares, out,
        len(shares), len(x), float(layer.scale), shape,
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
    Scales: tl.tensor, Lengths: tl.tensor, Pairs: tl.tensor, Shares: tl.tensor, Out: tl.tensor,
    tokens: tl.tensor, x_rows: tl.tensor, scale: tl.tensor, S: tl.constexpr,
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
    for work in range(tl.program_id(0), tl.sum(tiles) * ACROSS, tl.num_programs(0)):
        tile, first = work // ACROSS, (work - work // ACROSS * ACROSS) * COLUMNS
        expert = tl.sum((ends <= tile).to(tl.int32))
        place = (tile - tl.sum(tl.where(ends <= tile, tiles, 0))) * ROWS + lane
        queued = place < tl.load(Lengths + expert * SPACING)
        pair = tl.load(Pairs + expert * tokens + place, place < tokens, 0)
        source = pair // S.top_k if GATED else tile * ROWS + lane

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
            y = gated(y, up, tl.constexpr(S.activation)) * tl.load(Shares + pair, queued, 0.0)
            pair = tile * ROWS + lane
        output = first + tl.arange(0, COLUMNS)[None, :]
        at = Out + pair.to(tl.int64) * S.outputs + output
        tl.store(at, y * scale, queued & (output < S.outputs))
