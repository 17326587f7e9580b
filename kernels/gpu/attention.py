"""Paged attention over the items that `layout` lists.

A layer launches four kernels. One rotates the wide tiles' tokens and stores their KV. The same
attention kernel then runs for wide tiles and for narrow ones, which rotate and store for
themselves. The last merges the tokens whose keys were split.
"""

import math
from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from baton.kernels import device
from baton.kernels.batch import Batch
from baton.kernels.gpu import layout
from baton.kernels.gpu.launch import launch, load_upto, padded, release, wait
from baton.kernels.gpu.layout import (
    BLOCK, FIELDS, FIRST_KEYS, KEY_RUNS, MAX_PARTS, PARTIAL, PARTS, POSITION, ROW, TILE_TOKENS,
)  # fmt: skip
from baton.kernels.weights import Heads, Norm

_LOWEST = tl.constexpr(-1e30)  # a finite start for a maximum keeps an empty range free of NaN
_BESIDE = 1


@dataclass(frozen=True)
class _Tiling:
    rows: int  # tokens times the query heads that share a KV head
    keys: int
    warps: int
    stages: int
    resident: int  # programs on each processor
    mode: str = "one"
    registers: int | None = None
    overhead: int = 3


@dataclass(frozen=True)
class _Shape:
    heads: int
    kv_heads: int
    layers: int
    block_size: int
    dim: int
    span: int  # dim, padded
    window: int | None
    narrow: bool = False
    rows: int = 16
    keys: int = 0
    mode: str = ""


def _tilings(group: int, span: int, itemsize: int) -> tuple[_Tiling, _Tiling]:
    """For narrow tiles, whose spare rows hold the new key and value, and for wide ones."""
    keys = max(16, min(64, 16384 // (span * itemsize)))
    rows = 32 if itemsize == 4 else 128 if span <= 128 else 64
    narrow = _Tiling(max(16, padded(group + 2)), keys, 4, 3, 3, "one", 168)
    return narrow, _Tiling(max(rows, padded(group)), keys, 8 if rows == 128 else 4, 3, 1, "tma", None, 5)


class TritonAttention:
    def __init__(self, batch: Batch, cache: Tensor, block_table: Tensor, heads: Heads) -> None:
        _, kv_heads, layers, _, block_size, dim = cache.shape
        group, span, gpu = heads.count // kv_heads, max(16, padded(dim)), device.gpu()
        self._cache, self._table, self._heads = cache, block_table, heads
        self._shape = _Shape(heads.count, kv_heads, layers, block_size, dim, span, heads.window)
        self._narrow, self._wide = narrow, wide = _tilings(group, span, cache.element_size())
        self._work = layout.divide(
            batch.segments, batch.positions, batch.owners, block_table,
            layout.Cut(1, narrow.keys, narrow.resident * gpu.processors, narrow.overhead),
            layout.Cut(wide.rows // group, wide.keys, wide.resident * gpu.processors, wide.overhead),
            kv_heads, block_size, heads.window,
        )  # fmt: skip
        size = (self._work.partials, heads.count)
        self._partials = cache.new_empty(*size, dim, dtype=torch.float32)
        self._log_totals = cache.new_empty(size, dtype=torch.float32)
        self._tiles = None
        rows = cache.view(-1, dim)
        if wide.mode.startswith("tma") and gpu.hopper and block_size >= wide.keys and dim % 8 == 0 and len(rows) < 2**31:
            # Entry [r, i] is row r + i. Loading from [r - n, n] gives the run at r with its last n
            # rows out of bounds, and so zero, whatever the unused slots there hold.
            extent = [len(rows) - wide.keys + 1, wide.keys, dim]
            self._tiles = TensorDescriptor(rows, extent, [dim, dim, 1], [1, wide.keys, span])

    def __call__(
        self, qkv: Tensor, layer: int, q_norm: Norm | None = None, k_norm: Norm | None = None
    ) -> Tensor:
        shape, work, tokens = self._shape, self._work, len(qkv)
        out = qkv.new_empty(tokens, shape.heads * shape.dim)
        norms = (q_norm.weight, k_norm.weight, q_norm.eps) if q_norm and k_norm else (None, None, 0.0)
        inputs = (qkv, self._cache, work.tokens, self._heads.rotary, *norms, layer)
        outputs = (self._partials, self._log_totals, out)

        def attend(kind: int, tiling: _Tiling, tiles: TensorDescriptor | None) -> None:
            launch(
                _attend, (tiling.resident * device.gpu().processors,),
                *inputs, tiles, self._table, work.items[kind], work.taken, *outputs,
                self._table.stride(0), self._heads.scale * math.log2(math.e),
                int(kind == 0 and tokens > 1 and _BESIDE),
                replace(shape, narrow=kind == 0, rows=tiling.rows, keys=tiling.keys, mode=tiling.mode),
                num_warps=tiling.warps, num_stages=tiling.stages, maxnreg=tiling.registers,
            )  # fmt: skip

        if tokens > 1:
            grid = (tokens, triton.cdiv(qkv.shape[1], shape.dim * shape.rows))
            launch(_store_wide, grid, *inputs, shape, num_warps=2)
            attend(1, self._wide, self._tiles)
        attend(0, self._narrow, self._tiles if self._narrow.mode == "tma" else None)
        heads, parts = (1, MAX_PARTS.value) if tokens <= 16 else (8, 4)
        grid = (tokens, triton.cdiv(shape.heads, heads))
        launch(_merge, grid, work.tokens, work.taken, *outputs, heads, parts, shape)
        return out


@triton.jit
def _key_row(block: tl.tensor, kv_head: tl.tensor, layer: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """The row of the cache that holds a block's first key. Its values follow its keys."""
    return ((block.to(tl.int64) * S.kv_heads + kv_head) * S.layers + layer) * (2 * S.block_size)


@triton.jit
def _rotate_and_store(
    Qkv: tl.tensor, Cache: tl.tensor, Rotary: tl.tensor, QNorm: tl.tensor, KNorm: tl.tensor,
    eps: tl.tensor, layer: tl.tensor, head: tl.tensor, position: tl.tensor, block: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Norm and rotate some of one token's heads, [rows, 1], counted through q, k and v.

    Keys and values go to the cache unless `block` is negative.
    """
    HALF: tl.constexpr = S.dim // 2
    d = tl.arange(0, S.span)[None, :]
    twin = (d + HALF) % S.dim
    is_query, is_value = head < S.heads, head >= S.heads + S.kv_heads
    inside = (head < S.heads + 2 * S.kv_heads) & (d < S.dim)
    raw = tl.load(Qkv + head * S.dim + d, inside, 0.0)
    x, other = raw.to(tl.float32), tl.load(Qkv + head * S.dim + twin, inside, 0.0).to(tl.float32)
    angles = Rotary + position.to(tl.int64) * S.dim + d % HALF + 0 * head
    cos, sin = tl.load(angles), tl.load(angles + HALF)
    if QNorm is not None:
        gains = tl.where(is_query, QNorm, KNorm)
        cos *= tl.load(gains + d, inside, 0.0).to(tl.float32)
        sin *= tl.load(gains + twin, inside, 0.0).to(tl.float32)
    y = x * cos + other * tl.where(d < HALF, -sin, sin)
    if QNorm is not None:
        y *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / S.dim + eps)
    y = tl.where(is_value, raw, y.to(raw.dtype))
    row = _key_row(block, (head - S.heads) % S.kv_heads, layer, S) + position % S.block_size
    row += tl.where(is_value, S.block_size, 0)
    tl.store(Cache + row * S.dim + d, y, inside & ~is_query & (row >= 0))
    return y


@triton.jit(do_not_specialize=["layer"])
def _store_wide(
    Qkv: tl.tensor, Cache: tl.tensor, Tokens: tl.tensor, Rotary: tl.tensor, QNorm: tl.tensor,
    KNorm: tl.tensor, eps: tl.tensor, layer: tl.tensor, S: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    release()
    block = tl.load(Tokens + token * FIELDS + BLOCK)
    position = tl.load(Tokens + token * FIELDS + POSITION)
    wait()
    if block >= 0:
        Qkv += token * ((S.heads + 2 * S.kv_heads) * S.dim)
        head, d = tl.program_id(1) * S.rows + tl.arange(0, S.rows)[:, None], tl.arange(0, S.span)
        y = _rotate_and_store(Qkv, Cache, Rotary, QNorm, KNorm, eps, layer, head, position, block, S)
        tl.debug_barrier()  # other threads read what this one overwrites
        tl.store(Qkv + head * S.dim + d, y, (head < S.heads) & (d < S.dim))


@triton.jit
def _blocks(Table: tl.tensor, start: tl.tensor, end: tl.tensor, lead: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """The block that holds a run of keys, or each key's if blocks are shorter than runs."""
    if S.block_size < S.keys:
        start += tl.arange(0, S.keys)[:, None]
        if S.window is not None:  # earlier blocks may be gone, so read the oldest key in their place
            start = tl.maximum(start, lead - S.window + 1)
    return tl.load(Table + start // S.block_size, start < end, 0)


@triton.jit
def _load_run(
    Cache: tl.tensor, Tiles: tl.tensor, row: tl.tensor, start: tl.tensor, end: tl.tensor,
    VALUES: tl.constexpr, S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A run of keys or values from the block at `row`. Values are zero from `end` on."""
    row += start % S.block_size + VALUES * S.block_size
    if Tiles is not None:
        shift = tl.minimum(tl.maximum(start + S.keys - end, 0), S.keys) if VALUES else 0
        run = Tiles.load([row.to(tl.int32) - shift, shift, 0]).reshape(S.keys, S.span)
    else:
        lane, d = tl.arange(0, S.keys)[:, None], tl.arange(0, S.span)[None, :]
        at = Cache + row * S.dim + (lane % S.block_size * S.dim + d)
        run = tl.load(at, (lane < end - start) & (d < S.dim), 0.0)
    return run


@triton.jit
def _sweep(
    q: tl.tensor, position: tl.tensor, Cache: tl.tensor, Tiles: tl.tensor, Table: tl.tensor,
    kv_head: tl.tensor, layer: tl.tensor, scale: tl.tensor, begin: tl.tensor, end: tl.tensor,
    lead: tl.tensor, S: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Softmax over the keys from `begin` to `end`: its maximum, total and weighted values."""
    LAG: tl.constexpr = S.mode == "tmalag" or S.mode == "lag"
    top = tl.full([S.rows], _LOWEST, tl.float32)
    total, acc = tl.zeros_like(top), tl.full([S.rows, S.span], 0, tl.float32)
    block = _blocks(Table, begin, end, lead, S)
    weights, kept = tl.full([S.rows, S.keys], 0, tl.float32), tl.zeros_like(top)
    last_block = block
    for start in range(begin, end + LAG * S.keys, S.keys):
        row = _key_row(block, kv_head, layer, S)
        block = _blocks(Table, start + S.keys, end, lead, S)
        k = _load_run(Cache, Tiles, row, start, end, 0, S)
        scores = tl.dot(q, k.T, input_precision="ieee")
        if LAG:
            last_row = _key_row(last_block, kv_head, layer, S)
            last_block = _blocks(Table, start, end, lead, S)
            v = _load_run(Cache, Tiles, last_row, tl.maximum(begin, start - S.keys), end, 1, S)
            acc = tl.dot(weights.to(v.dtype), v, acc * kept[:, None], "ieee")
        if S.narrow or S.window is not None or start + S.keys > tl.minimum(lead + 1, end):
            key = tl.arange(0, S.keys)[None, :]
            seen = key <= tl.minimum(position, end - 1) - start
            if S.window is not None:
                seen &= key > position - S.window - start
            scores = tl.where(seen, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * scale)
        weights, kept = tl.exp2(scores * scale - new_top[:, None]), tl.exp2(top - new_top)
        top, total = new_top, total * kept + tl.sum(weights, 1)
        if not LAG:
            v = _load_run(Cache, Tiles, row, start, end, 1, S)
            acc = tl.dot(weights.to(v.dtype), v, acc * kept[:, None], "ieee")
    return top, total, acc


@triton.jit(do_not_specialize=["layer", "beside_wide"])
def _attend(
    Qkv: tl.tensor, Cache: tl.tensor, Tokens: tl.tensor, Rotary: tl.tensor, QNorm: tl.tensor,
    KNorm: tl.tensor, eps: tl.tensor, layer: tl.tensor, Tiles: tl.tensor, Table: tl.tensor,
    Items: tl.tensor, Taken: tl.tensor, Partials: tl.tensor, LogTotals: tl.tensor, Out: tl.tensor,
    table_stride: tl.tensor, scale: tl.tensor, beside_wide: tl.tensor, S: tl.constexpr,
) -> None:  # fmt: skip
    """The wide kernel waits before it releases, so the narrow one can run beside it unwaiting."""
    GROUP: tl.constexpr = S.heads // S.kv_heads
    WIDTH: tl.constexpr = (S.heads + 2 * S.kv_heads) * S.dim
    lane, d = tl.arange(0, S.rows)[:, None], tl.arange(0, S.span)[None, :]
    index, items = tl.program_id(0), tl.load(Items)
    if not S.narrow:
        wait()
    release()
    while index < items * S.kv_heads:
        kv_head = index % S.kv_heads
        item = tl.load(Items + items - index // S.kv_heads)  # a prompt's longest tile is its last
        token, part = (item // MAX_PARTS).to(tl.int64), item % MAX_PARTS
        tile = Tokens + token * FIELDS
        lead, size = tl.load(tile + POSITION), tl.load(tile + TILE_TOKENS)
        first, runs = tl.load(tile + FIRST_KEYS), tl.load(tile + KEY_RUNS)
        parts, partial = tl.load(tile + PARTS), tl.load(tile + PARTIAL)
        Row = Table + tl.load(tile + ROW).to(tl.int64) * table_stride
        begin = (first + runs * part // parts) * S.keys
        end = tl.minimum((first + runs * (part + 1) // parts) * S.keys, lead + size)
        offset, head = lane // GROUP, kv_head * GROUP + lane % GROUP
        real = offset < size

        if S.narrow:
            block = tl.load(Row + lead // S.block_size, end > lead, -1)
            if beside_wide == 0:
                wait()
            source = tl.where(real, head, S.heads + (lane - GROUP) * S.kv_heads + kv_head)
            q = _rotate_and_store(
                Qkv + token * WIDTH, Cache, Rotary, QNorm, KNorm, eps, layer, source, lead, block, S
            )
            tl.debug_barrier()
            position = lead
        else:
            q = tl.load(Qkv + token * WIDTH + (offset * WIDTH + head * S.dim + d), real & (d < S.dim), 0.0)
            position = lead + offset

        top, total, acc = _sweep(q, position, Cache, Tiles, Row, kv_head, layer, scale, begin, end, lead, S)
        total = tl.maximum(total, 1e-30)[:, None]  # a part may hold none of a token's keys
        acc *= 1 / total
        if parts == 1:
            at = Out + token * (S.heads * S.dim) + ((offset * S.heads + head) * S.dim + d)
            tl.store(at, acc, real & (d < S.dim))
        else:
            slot = (partial + offset * parts + part) * S.heads + head
            tl.store(Partials + slot * S.dim + d, acc, real & (d < S.dim))
            tl.store(LogTotals + slot, top[:, None] + tl.log2(total), real)

        index += tl.num_programs(0)
        if items * S.kv_heads > tl.num_programs(0):
            index = tl.num_programs(0) + tl.atomic_add(Taken + (0 if S.narrow else 1), 1, sem="relaxed")
    if tl.program_id(0) == 0:
        wait()


@triton.jit
def _merge(
    Tokens: tl.tensor, Taken: tl.tensor, Partials: tl.tensor, LogTotals: tl.tensor, Out: tl.tensor,
    HEADS: tl.constexpr, STEP: tl.constexpr, S: tl.constexpr,
) -> None:  # fmt: skip
    """Weigh a token's parts by their softmax totals. Padding has no parts, and comes to zero."""
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[None, :, None]
    d = tl.arange(0, S.span)[None, None, :]
    release()
    parts = tl.load(Tokens + token * FIELDS + PARTS)
    partial = tl.load(Tokens + token * FIELDS + PARTIAL)
    wait()
    if token == 0:
        tl.store(Taken + tl.arange(0, 2), 0)
    if parts != 1:
        top = tl.full([1, HEADS, 1], _LOWEST, tl.float32)
        total, acc = tl.zeros_like(top), tl.full([1, HEADS, S.span], 0, tl.float32)
        for first in range(0, parts, STEP):
            part = first + tl.arange(0, STEP)[:, None, None]
            slot, real = (partial + part) * S.heads + head, (part < parts) & (head < S.heads)
            logs = tl.load(LogTotals + slot, real, -float("inf"))
            values = tl.load(Partials + slot * S.dim + d, real & (d < S.dim), 0.0)
            new_top = tl.maximum(top, tl.max(logs, 0, keep_dims=True))
            weights, kept = tl.exp2(logs - new_top), tl.exp2(top - new_top)
            top, total = new_top, total * kept + tl.sum(weights, 0, keep_dims=True)
            acc = acc * kept + tl.sum(weights * values, 0, keep_dims=True)
        at = Out + (token * S.heads + head) * S.dim + d
        tl.store(at, acc / tl.maximum(total, 1e-30), (head < S.heads) & (d < S.dim))
