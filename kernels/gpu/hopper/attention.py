"""Attention for wide tiles, with the softmax hidden behind the matrix products.

Each multiplying group takes half of a tile's rows, and they take turns at the tensor cores. While a
group weighs one run's scores, those add up its run before, and then work for the other group.
"""

import math
from dataclasses import replace

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from baton.kernels import device
from baton.kernels.gpu.hopper import rings
from baton.kernels.gpu.hopper.rings import ROWS, Ring, copy_in, free, take, view
from baton.kernels.gpu.launch import launch, prefetch_lines, release, wait
from baton.kernels.gpu.layout import read_item
from baton.kernels.gpu.pages import Shape, key_page
from baton.kernels.gpu.softmax import LOWEST, finish, store_part, store_whole, weigh

_PIECE = gl.constexpr(64)  # keys in one copy, which must lie in one block.
LINE = gl.constexpr(rings.LINE_BYTES // 2)


def suits(cache: Tensor, shape: Shape) -> bool:
    plain = cache.itemsize == 2 and not shape.tail and shape.dim in (64, 128, 256)
    reachable = shape.block_size >= _PIECE.value and cache.numel() // shape.dim < 2**31
    return device.gpu().capability == 90 and plain and reachable


class WideAttention:
    def __init__(self, cache: Tensor, shape: Shape) -> None:
        small = shape.dim <= 128  # which leaves registers for longer runs, and to rotate queries
        self.programs = device.gpu().processors
        self.shape = replace(
            shape,
            rows=2 * ROWS.value,
            keys=_PIECE.value * (2 if small else 1),
            group=math.gcd(shape.group, 16),  # the copy engine takes only powers of two
            first_stored=shape.heads if small else 0,
        )
        # Entry [r, i] is row r + i of the cache. So a copy from [r - n, n] is the piece at r with
        # its last n rows out of bounds, and zero.
        pieces = cache.view(-1, shape.dim).unfold(0, _PIECE.value, 1).mT
        self._cache = rings.tiles(pieces, [1, _PIECE.value, LINE.value])

    def __call__(self, qkv: Tensor, *arguments: object) -> None:
        """`arguments` are the kernel's, from `Tokens` to `scale`."""
        shape = self.shape
        tile = [shape.rows // shape.group, shape.group, LINE.value]
        queries = rings.tiles(qkv.unflatten(1, (-1, shape.dim)), tile)
        launch(
            _attend, (self.programs,), queries, self._cache, *arguments, shape,
            num_stages=1, maxnreg=rings.REGISTERS,
        )  # fmt: skip


@gluon.jit(do_not_specialize=["layer", "table_stride"])
def _attend(
    Queries: gl.tensor, Cache: gl.tensor, Tokens: gl.tensor, Rotary: gl.tensor, Gains: gl.tensor,
    eps: gl.tensor, layer: gl.tensor, Table: gl.tensor, table_stride: gl.tensor, Items: gl.tensor,
    Taken: gl.tensor, Partials: gl.tensor, LogTotals: gl.tensor, Out: gl.tensor, scale: gl.tensor,
    S: gl.constexpr,
) -> None:  # fmt: skip
    """Like the plain wide kernel, this waits before it releases."""
    shared = new_rings(Cache.dtype, S) + (Items, Tokens)  # noqa: RUF005 (Triton has no unpacking)
    outputs = Partials, LogTotals, Out
    wait()
    release()
    gl.warp_specialize(
        [
            (multiply, (shared, None, Rotary, Gains, eps, scale, outputs, gl.constexpr(0), S)),
            (multiply, (shared, None, Rotary, Gains, eps, scale, outputs, gl.constexpr(1), S)),
            (_fetch, (shared, Rotary, Queries, Cache, layer, Table, table_stride, Taken, S)),
        ],
        [4, 1], [232, 40],
    )  # fmt: skip


@gluon.jit
def new_rings(dtype: gl.constexpr, S: gl.constexpr) -> gl.tuple:
    """The mailbox, and the rings of queries, keys and values."""
    MATRIX: gl.constexpr = gl.NVMMASharedLayout(2 * LINE, 16)
    VALUES: gl.constexpr = 3 if S.dim + S.tail <= 128 else 2
    return (
        rings.new_mailbox(),
        rings.new_ring(gl.allocate_shared_memory(dtype, [1, S.rows, S.dim], MATRIX)),
        rings.new_ring(gl.allocate_shared_memory(dtype, [2, S.keys, S.dim], MATRIX)),
        rings.new_ring(gl.allocate_shared_memory(dtype, [VALUES, S.keys, S.dim], MATRIX)),
    )


@gluon.jit
def _fetch(
    shared: gl.tuple, Rotary: gl.tensor, Queries: gl.tensor, Cache: gl.tensor, layer: gl.tensor,
    Table: gl.tensor, table_stride: gl.tensor, Taken: gl.tensor, S: gl.constexpr,
) -> None:  # fmt: skip
    STRIPS: gl.constexpr = S.dim // LINE
    TOKENS: gl.constexpr = S.rows // S.group
    GROUP: gl.constexpr = S.group
    mailbox, queries, keys, values, Items, Tokens = shared
    index, done, turn = gl.program_id(0), 0, 0
    while index < gl.load(Items) * (S.heads // GROUP):
        token, head, row, lead, size, begin, end, _, _ = read_item(Items, Tokens, index, S)
        rings.post(mailbox, done, index)
        if S.first_stored:
            angle = 32 * gl.arange(0, TOKENS * S.dim // 32, rings.spread(1, 1))
            prefetch_lines(Rotary + lead.to(gl.int64) * S.dim + gl.minimum(angle, size * S.dim - 1))
        slot, full = rings.claim(queries, done)
        mbarrier.expect(full, STRIPS * Queries.block_type.nbytes)
        strips = view(slot, Queries.dtype, [STRIPS, TOKENS, GROUP, LINE], Queries.layout)
        for strip in gl.static_range(STRIPS):
            copy_in(Queries, [token.to(gl.int32), head, strip * LINE], full, strips.index(strip))
        Row, kv_head = Table + row * table_stride, head // (S.heads // S.kv_heads)
        for start in range(begin, end, S.keys):
            pieces = gl.tuple([_locate(Row, kv_head, layer, start, end, lead, S)])
            if S.keys > _PIECE:
                pieces += (_locate(Row, kv_head, layer, start + _PIECE, end, lead, S),)
            _fetch_run(keys, turn, Cache, pieces, 0, S)
            _fetch_run(values, turn, Cache, pieces, 1, S)
            turn += 1
        done += 1
        index = rings.next_work(Taken)
    rings.post(mailbox, done, -1)


@gluon.jit
def _locate(
    Row: gl.tensor, kv_head: gl.tensor, layer: gl.tensor, start: gl.tensor, end: gl.tensor,
    lead: gl.tensor, S: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """A piece's first row of keys in the cache, and how many of its last rows no token sees."""
    unused = gl.minimum(gl.maximum(start + _PIECE - end, 0), _PIECE)
    if S.window is not None:  # blocks before the window may be gone
        unused = gl.where(start + _PIECE <= lead - S.window + 1, _PIECE, unused)
    page = key_page(gl.load(Row + start // S.block_size, unused < _PIECE, 0), kv_head, layer, S)
    return page.to(gl.int32) * S.block_size + start % S.block_size, unused


@gluon.jit
def _fetch_run(
    ring: Ring, turn: gl.tensor, Cache: gl.tensor, pieces: gl.tuple, VALUES: gl.constexpr,
    S: gl.constexpr,
) -> None:  # fmt: skip
    """Unused values must read as zero, since they may be NaN. Unused keys' scores are masked.

    Keys must not be shifted: the first page has no rows before it, and would all read as zero.
    """
    PIECES: gl.constexpr = len(pieces)
    STRIPS: gl.constexpr = S.dim // LINE
    slot, full = rings.claim(ring, turn)
    mbarrier.expect(full, PIECES * STRIPS * Cache.block_type.nbytes)
    parts = view(slot, Cache.dtype, [PIECES * STRIPS, 1, _PIECE, LINE], Cache.layout)
    for part in gl.static_range(PIECES * STRIPS):
        row, unused = pieces[part % PIECES]
        corner = [row + VALUES * (S.block_size - unused), VALUES * unused, part // PIECES * LINE]
        copy_in(Cache, corner, full, parts.index(part))


@gluon.jit
def multiply(
    shared: gl.tuple, tails: gl.tuple, Rotary: gl.tensor, Gains: gl.tensor, eps: gl.tensor,
    scale: gl.tensor, outputs: gl.tuple, HALF: gl.constexpr, S: gl.constexpr,
) -> None:  # fmt: skip
    """One group's work. `tails`, if any, are slots for further columns of the queries and keys."""
    QUERIES: gl.constexpr = gl.DotOperandLayout(0, rings.product_layout(S.keys), 2)
    LINES: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    mailbox, queries, keys, values, Items, Tokens = shared
    Partials, LogTotals, Out = outputs
    if HALF:
        _pass_turn(HALF)
    done, turn, index = 0, 0, rings.collect(mailbox, 0)
    while index >= 0:
        _, _, _, lead, size, begin, end, _, _ = read_item(Items, Tokens, index, S)
        q = take(queries, done).slice(HALF * ROWS, ROWS)
        if S.first_stored:
            q = q.load(QUERIES)
            free(queries, done)
            q = _rotated(q, Rotary, Gains, eps, lead, size, HALF, S)
        y, log_total, turn = _sweep(q, tails, keys, values, turn, begin, end, lead, scale, HALF, S)
        if not S.first_stored:
            free(queries, done)

        # Reading these again costs less than the registers to hold them.
        token, head, _, _, size, _, _, parts, partial = read_item(Items, Tokens, index, S)
        if parts > 1:
            lane, d = _axes(y, HALF)
            store_part(Partials, LogTotals, y, log_total, lane, d, head, size, parts, partial, S)
        else:
            lines = gl.convert_layout(y.to(q.dtype), LINES)
            line, column = _axes(lines, HALF)
            store_whole(Out, lines, line, column, head, size, token, S)
        done += 1
        index = rings.collect(mailbox, done)
    if not HALF:
        _await_turn(HALF)


@gluon.jit
def _rotated(
    q: gl.tensor, Rotary: gl.tensor, Gains: gl.tensor, eps: gl.tensor, lead: gl.tensor,
    size: gl.tensor, HALF: gl.constexpr, S: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Norm and rotate queries where they are: a thread holds both members of each pair."""
    low, high = rings.halves(q.to(gl.float32))
    lane, d = _axes(low, HALF)
    Angles = Rotary + (lead + gl.minimum(lane // S.group, size - 1)).to(gl.int64)[:, None] * S.dim
    cos, sin = gl.load(Angles + d), gl.load(Angles + S.dim // 2 + d)
    if Gains is not None:
        inverse = gl.rsqrt(gl.sum(low * low + high * high, 1) / S.dim + eps)[:, None]
        low *= inverse * gl.load(Gains + d).to(gl.float32)
        high *= inverse * gl.load(Gains + S.dim // 2 + d).to(gl.float32)
    y = gl.join(low * cos - high * sin, high * cos + low * sin).permute([0, 2, 1]).reshape(q.shape)
    return gl.convert_layout(y.to(q.dtype), q.type.layout, assert_trivial=True)


@gluon.jit
def _sweep(
    q: gl.tensor, tails: gl.tuple, keys: Ring, values: Ring, turn: gl.tensor, begin: gl.tensor,
    end: gl.tensor, lead: gl.tensor, scale: gl.tensor, HALF: gl.constexpr, S: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """What `softmax.sweep` returns, and the rings' next turn."""
    SUMS: gl.constexpr = rings.product_layout(S.dim)
    WEIGHTS: gl.constexpr = gl.DotOperandLayout(0, SUMS, 2)
    blank = gl.full([ROWS, S.keys], 0, gl.float32, rings.product_layout(S.keys))
    lane, key = _axes(blank, HALF)
    # Without these two bits a thread's keys are constants, which take no registers.
    key, position = key & ~6, lead + lane[:, None] // S.group - (key & 6)
    top = gl.full([ROWS], LOWEST, gl.float32, lane.type.layout)
    total, sums = gl.zeros_like(top), gl.full([ROWS, S.dim], 0, gl.float32, SUMS)

    scores = warpgroup_mma_wait(0, [_score(q, take(keys, turn), tails, turn, blank, HALF, S)])
    free(keys, turn)
    top, total, weights, _ = weigh(top, total, scores, key, begin, lead, position, scale, S)
    weights = gl.convert_layout(weights.to(q.dtype), WEIGHTS)
    for start in range(begin + S.keys, end, S.keys):
        run = take(keys, turn + 1)
        _await_turn(HALF)
        scoring = _score(q, run, tails, turn + 1, blank, HALF, S)
        summing = warpgroup_mma(weights, take(values, turn), sums, is_async=True)
        _pass_turn(HALF)
        scores = warpgroup_mma_wait(1, [scoring])
        free(keys, turn + 1)
        top, total, fresh, kept = weigh(top, total, scores, key, start, lead, position, scale, S)
        take(values, turn)  # its branch keeps the assembler from moving the wait above the softmax
        sums = warpgroup_mma_wait(0, [summing, weights])[0]
        free(values, turn)
        sums *= gl.convert_layout(kept, SUMS)
        weights = gl.convert_layout(fresh.to(q.dtype), WEIGHTS)
        turn += 1
    sums = warpgroup_mma(weights, take(values, turn), sums)
    free(values, turn)
    EACH_ROW: gl.constexpr = gl.SliceLayout(1, SUMS)
    y, log_total = finish(
        sums, gl.convert_layout(top, EACH_ROW), gl.convert_layout(total, EACH_ROW)
    )
    return y, log_total, turn + 1


@gluon.jit
def _score(
    q: gl.tensor, run: rings.Slot, tails: gl.tuple, turn: gl.tensor, blank: gl.tensor,
    HALF: gl.constexpr, S: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Start multiplying the queries by a run of keys."""
    scoring = warpgroup_mma(q, run.permute([1, 0]), blank, use_acc=False, is_async=True)
    if S.tail:
        q_tail, key_tails = tails[0].slice(HALF * ROWS, ROWS), tails[1].index(turn % 2)
        scoring = warpgroup_mma(q_tail, key_tails.permute([1, 0]), scoring, is_async=True)
    return scoring


@gluon.jit
def _axes(x: gl.tensor, HALF: gl.constexpr) -> gl.tuple:
    """The tile's rows that `x` holds, and its columns as [1, columns]."""
    lane = HALF * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, x.type.layout))
    return lane, gl.arange(0, x.shape[1], gl.SliceLayout(0, x.type.layout))[None, :]


# Triton numbers its own barriers from 0, so the last two of the 16 are free.
@gluon.jit
def _await_turn(HALF: gl.constexpr) -> None:
    SYNC: gl.constexpr = "bar.sync 15, 256; // $0" if HALF else "bar.sync 14, 256; // $0"
    gl.inline_asm_elementwise(SYNC, "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _pass_turn(HALF: gl.constexpr) -> None:
    ARRIVE: gl.constexpr = "bar.arrive 14, 256; // $0" if HALF else "bar.arrive 15, 256; // $0"
    gl.inline_asm_elementwise(ARRIVE, "=r", [], gl.int32, is_pure=False, pack=1)
