"""What `grouped` does, for queues long enough to be bound by arithmetic.

A tile is 128 queued rows by two *sides* of 128 weight rows: in a gated layer, the gates and their
up projections. Programs claim tiles as they go, since a queue's last one may be half empty.
"""

from dataclasses import dataclass

import torch
import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from baton.kernels import device, fp8
from baton.kernels.gpu.hopper import rings
from baton.kernels.gpu.hopper.rings import ROWS, Ring, copy_in, free, gather_in, take, view
from baton.kernels.gpu.launch import launch, operands, padded, release, wait
from baton.kernels.gpu.routing import SPACING, Queues
from baton.kernels.gpu.rowwise import fp8_scale, gated, quantize
from baton.kernels.weights import Activation, Matrix

SIDE = gl.constexpr(fp8.BLOCK)
_STAGES = gl.constexpr(4)
_BAND = gl.constexpr(8)  # rows of tiles that run together, and so share weights in the L2 cache


@dataclass(frozen=True)
class _Shape:
    experts: int
    span: int  # experts, padded
    weight_rows: int
    inputs: int
    activation: Activation | None
    top_k: int
    columns: int  # outputs in a tile
    across: int  # tiles in a row of them


def suits(*matrices: Matrix) -> bool:
    """Stacks that are all 16-bit or all FP8 in blocks, in whole lines."""
    stacks = [operands(matrix) for matrix in matrices]
    kinds = {(weight.itemsize, scale_rows) for weight, _, scale_rows in stacks}
    sizes = [size * weight.itemsize for weight, _, _ in stacks for size in weight.shape[1:]]
    whole = all(size % rings.LINE_BYTES == 0 for size in sizes)
    return device.gpu().capability == 90 and whole and kinds in ({(2, 0)}, {(1, fp8.BLOCK)})


def mlps(
    x: Tensor, gate_up: Matrix, down: Matrix, activation: Activation, queues: Queues, places: Tensor
) -> Tensor:
    rows = queues.most_tiles(places.numel(), SIDE.value) * SIDE.value
    out = x.new_empty(rows, x.shape[1])
    x, x_scales = quantize(x, None) if isinstance(gate_up, fp8.Fp8) else (x, None)
    hidden = gated_rows(x, x_scales, gate_up, activation, queues, places, rows)
    _launch(*hidden, down, None, queues, places, out, None)
    return out


def gated_rows(
    x: Tensor, x_scales: Tensor | None, matrix: Matrix, activation: Activation | None,
    queues: Queues, places: Tensor, rows: int,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """With an FP8 matrix, the input and the result are both rounded as by `quantize`."""
    width = operands(matrix)[0].shape[1] // 2
    out, out_scales = x.new_empty(rows, width), None
    if x_scales is not None:
        out_scales = x.new_empty(width // fp8.BLOCK, rows, dtype=torch.float32)
    _launch(x, x_scales, matrix, activation, queues, places, out, out_scales)
    return out, out_scales


def leading_rows(x: Tensor, weight: Tensor, count: Tensor, out: Tensor) -> None:
    """`x @ weight.T` for as many rows as `count` says. It is one row of `Queues.lengths`."""
    _launch(x, None, weight[None], None, Queues(count, count), count[None], out, None)


def _launch(
    x: Tensor, x_scales: Tensor | None, matrix: Matrix, activation: Activation | None,
    queues: Queues, places: Tensor, out: Tensor, out_scales: Tensor | None,
) -> None:  # fmt: skip
    weight, scales, _ = operands(matrix)
    (experts, weight_rows, inputs), columns = weight.shape, SIDE.value * (1 if activation else 2)
    shape = _Shape(
        experts, padded(experts), weight_rows, inputs, activation, places.shape[1], columns,
        triton.cdiv(out.shape[1], columns),
    )  # fmt: skip
    tile = [SIDE.value, rings.LINE_BYTES // weight.itemsize]
    weights = rings.tiles(weight.flatten(0, 1), tile)
    outs = rings.tiles(out, [ROWS.value, SIDE.value])
    launch(
        _products, (device.gpu().processors,),
        x if activation else rings.tiles(x, tile), x_scales, weights, scales, *queues, places, outs,
        out_scales, len(places), len(x), shape, maxnreg=rings.REGISTERS,
    )  # fmt: skip


@gluon.jit(do_not_specialize=["tokens", "x_rows"])
def _products(
    X: gl.tensor, XScales: gl.tensor, Weight: gl.tensor, Scales: gl.tensor, Lengths: gl.tensor,
    Pairs: gl.tensor, Places: gl.tensor, Out: gl.tensor, OutScales: gl.tensor, tokens: gl.tensor,
    x_rows: gl.tensor, S: gl.constexpr,
) -> None:  # fmt: skip
    DEPTH: gl.constexpr = Weight.block_shape[1]
    FETCHERS: gl.constexpr = 1 if S.activation is None else 4  # warps
    FP8: gl.constexpr = Scales is not None
    slots = gl.allocate_shared_memory(Weight.dtype, [_STAGES, SIDE, DEPTH], Weight.layout)
    # The ring of inputs also guards these slots for weights and scales.
    stages = (
        rings.new_ring(slots, 1 + 32 * FETCHERS),
        gl.allocate_shared_memory(Weight.dtype, [_STAGES, 2 * SIDE, DEPTH], Weight.layout),
        gl.allocate_shared_memory(gl.float32, [_STAGES, SIDE], rings.PLAIN),
        gl.allocate_shared_memory(gl.float32, [2 * _STAGES, 1], rings.PLAIN),
    )
    mailbox, queues = rings.new_mailbox(), (Lengths, Pairs, Places, tokens)
    release()
    wait()
    gl.warp_specialize(
        [
            (_multiply, (mailbox, stages, Out, OutScales, FP8, gl.constexpr(0), S)),
            (_multiply, (mailbox, stages, Out, OutScales, FP8, gl.constexpr(1), S)),
            (_fetch, (mailbox, stages, queues, X, XScales, x_rows, Weight, Scales, S)),
        ],
        [4, FETCHERS], [232, 40] if FP8 else [224, 56],
    )  # fmt: skip


@gluon.jit
def _fetch(
    mailbox: Ring, stages: gl.tuple, queues: gl.tuple, X: gl.tensor, XScales: gl.tensor,
    x_rows: gl.tensor, Weight: gl.tensor, Scales: gl.tensor, S: gl.constexpr,
) -> None:  # fmt: skip
    GATED: gl.constexpr = S.activation is not None
    DEPTH: gl.constexpr = Weight.block_shape[1]
    APART: gl.constexpr = S.weight_rows // 2 if GATED else SIDE  # from one side to the other
    LINES: gl.constexpr = gl.BlockedLayout([1, DEPTH // 8], [4, 8], [gl.num_warps(), 1], [1, 0])
    inputs, weights, x_scales, scales = stages
    Lengths, Pairs, Places, tokens = queues
    every = gl.arange(0, S.span, rings.spread((S.span + 31) // 32, gl.num_warps()))
    lengths = gl.load(Lengths + every * SPACING, every < S.experts, 0)
    counts = gl.cdiv(lengths, SIDE)
    ends, total = gl.associative_scan(counts, 0, _add), gl.sum(counts)
    work, done, turn = gl.program_id(0), 0, 0
    while work < total * S.across:
        band, within = work // (_BAND * S.across) * _BAND, work % (_BAND * S.across)
        height = gl.minimum(_BAND, total - band)
        tile, column = band + within % height, within // height
        expert = gl.sum((ends <= tile).to(gl.int32))
        first = (tile - gl.sum(gl.where(ends <= tile, counts, 0))) * SIDE
        rows = gl.sum(gl.where(every == expert, lengths, 0)) - first
        rings.post(mailbox, done, (tile * S.across + column) * 2 + (rows > ROWS))

        lane = gl.arange(0, SIDE, rings.spread(1, gl.num_warps()))
        source = tile * SIDE + lane
        if GATED:
            pair = gl.load(Pairs + expert * tokens + first + lane, lane < rows, 0)
            gl.store(Places + pair, source, (lane < rows) & (column == 0))
            source = pair // S.top_k
            line = gl.arange(0, SIDE, gl.SliceLayout(1, LINES))[:, None]
            token = gl.load(Pairs + expert * tokens + first + line, line < rows, 0) // S.top_k
            at = token * S.inputs + gl.arange(0, DEPTH, gl.SliceLayout(0, LINES))[None, :]
        top = expert * S.weight_rows + column * S.columns
        for step in range(S.inputs // DEPTH):
            slot, full = rings.claim(inputs, turn)
            hopper.mbarrier.expect(full, (2 if GATED else 3) * Weight.block_type.nbytes)
            sides = view(weights.index(turn % _STAGES), slot.dtype, [2, SIDE, DEPTH], slot.layout)
            for side in gl.static_range(2):
                row = top + side * APART
                copy_in(Weight, [row, step * DEPTH], full, sides.index(side))
                if Scales is not None:
                    block = gl.minimum(row, S.experts * S.weight_rows - 1) // SIDE
                    Scale = Scales + block * (S.inputs // DEPTH) + step
                    gather_in(scales.index(turn % _STAGES * 2 + side), Scale + rings.single(0))
            if GATED:
                gather_in(slot, X + step * DEPTH + at, line < rows)
            else:
                copy_in(X, [tile * SIDE, step * DEPTH], full, slot)
            if Scales is not None:
                gather_in(
                    x_scales.index(turn % _STAGES), XScales + step * x_rows + source, lane < rows
                )
            hopper.async_copy.mbarrier_arrive(full, increment_count=False)
            turn += 1
        done += 1
        work = rings.next_work(Lengths + (1 if GATED else 2))
    rings.post(mailbox, done, -1)


@gluon.jit
def _add(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a + b


@gluon.jit
def _multiply(
    mailbox: Ring, stages: gl.tuple, Out: gl.tensor, OutScales: gl.tensor, FP8: gl.constexpr,
    HALF: gl.constexpr, S: gl.constexpr,
) -> None:  # fmt: skip
    STEPS: gl.constexpr = S.inputs // stages[1].shape[2]
    staged = gl.allocate_shared_memory(Out.dtype, Out.block_shape, Out.layout)
    done, work = 0, rings.collect(mailbox, 0)
    while work >= 0:
        if HALF == 0 or work % 2 == 1:
            if FP8:
                left, right = _scaled_sums(stages, done * STEPS, STEPS, HALF)
            else:
                left, right = _sums(stages, done * STEPS, STEPS, HALF)
            row = work // 2 // S.across * SIDE + HALF * ROWS
            column = work // 2 % S.across * S.columns
            if S.activation is None:
                _write(Out, staged, right, row, column + SIDE)
            else:
                left = gated(left, right, gl.constexpr(S.activation))
            if OutScales is not None:
                scale, rows = fp8_scale(left), Out.shape[0]
                lane = row + gl.arange(0, ROWS, gl.SliceLayout(1, left.type.layout))
                gl.store(OutScales + column // SIDE * rows + lane, gl.max(scale, 1), lane < rows)
                left *= 1 / scale
            _write(Out, staged, left, row, column)
        else:  # the queue ends in the tile's first half
            for step in range(STEPS):
                take(stages[0], done * STEPS + step)
                free(stages[0], done * STEPS + step)
        done += 1
        work = rings.collect(mailbox, done)
    hopper.tma.store_wait(0)


@gluon.jit
def _operands(stages: gl.tuple, turn: gl.tensor, HALF: gl.constexpr) -> gl.tuple:
    x = take(stages[0], turn)
    hopper.fence_async_shared()  # gathered rows did not come through the copy engine
    x = view(x, x.dtype, [2, ROWS, x.shape[1]], x.layout).index(HALF)
    return x, stages[1].index(turn % _STAGES)


@gluon.jit
def _sums(stages: gl.tuple, turn: gl.tensor, STEPS: gl.constexpr, HALF: gl.constexpr) -> gl.tuple:
    """Both sides' products. Each step is queued before the last has ended."""
    x, weight = _operands(stages, turn, HALF)
    sums = gl.full([ROWS, 2 * SIDE], 0, gl.float32, rings.product_layout(2 * SIDE))
    summing = hopper.warpgroup_mma(x, weight.permute([1, 0]), sums, use_acc=False, is_async=True)
    for step in range(1, STEPS):
        next_x, next_weight = _operands(stages, turn + step, HALF)
        summing = hopper.warpgroup_mma(next_x, next_weight.permute([1, 0]), summing, is_async=True)
        hopper.warpgroup_mma_wait(1, [summing])
        free(stages[0], turn + step - 1)
    sums = hopper.warpgroup_mma_wait(0, [summing])
    free(stages[0], turn + STEPS - 1)
    return rings.halves(sums)


@gluon.jit
def _scaled_sums(
    stages: gl.tuple, turn: gl.tensor, STEPS: gl.constexpr, HALF: gl.constexpr
) -> gl.tuple:
    """`_sums` in FP8. One group scales its product while the other has the tensor cores."""
    blank = gl.full([ROWS, SIDE], 0, gl.float32, rings.product_layout(SIDE, 32))
    left, right, part = blank, blank, blank
    never = turn < 0  # unlike False, this keeps each part in the registers of the one before
    for count in range(STEPS):
        step = turn + count
        x, weight = _operands(stages, step, HALF)
        sides = view(weight, x.dtype, [2, SIDE, SIDE], x.layout)
        x_scales = view(stages[2].index(step % _STAGES), gl.float32, [2, ROWS], rings.PLAIN)
        x_scale = x_scales.index(HALF).load(gl.SliceLayout(1, blank.type.layout))[:, None]
        left_scale = x_scale * rings.read(stages[3].index(step % _STAGES * 2))
        right_scale = x_scale * rings.read(stages[3].index(step % _STAGES * 2 + 1))
        part = hopper.warpgroup_mma(x, sides.index(0).permute([1, 0]), part, use_acc=never)
        left = _settled(left + part * left_scale)
        part = hopper.warpgroup_mma(x, sides.index(1).permute([1, 0]), part, use_acc=never)
        free(stages[0], step)
        right = _settled(right + part * right_scale)
    return left, right


@gluon.jit
def _settled(x: gl.tensor) -> gl.tensor:
    """Have `x` computed by this point, so that the registers of its terms are free."""
    return gl.inline_asm_elementwise("", "=f,0", [x], gl.float32, is_pure=False, pack=1)


@gluon.jit
def _write(
    Out: gl.tensor, staged: gl.shared_memory_descriptor, y: gl.tensor, row: gl.tensor,
    column: gl.tensor,
) -> None:  # fmt: skip
    y = y.to(Out.dtype)
    hopper.tma.store_wait(0)
    staged.store(y)
    hopper.fence_async_shared()
    rings.copy_out(Out, [row, column], staged)
