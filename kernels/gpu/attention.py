"""Paged attention over the items that `layout` lists.

A layer launches four kernels. The first rotates the wide tiles' tokens and stores their KV. One
attention kernel then runs twice, side by side: for wide tiles, and for narrow ones, which rotate
and store for themselves unless the cache is latent. The last merges tokens whose keys were split.
A step of streams alone needs neither of the first two. In a large step on Hopper, the wide tiles go
to `hopper.attention` instead.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import device, fp8
from baton.kernels.batch import Batch
from baton.kernels.cache import is_latent, row_width
from baton.kernels.gpu import layout, pages, softmax
from baton.kernels.gpu.hopper import attention as hopper
from baton.kernels.gpu.hopper import expanded
from baton.kernels.gpu.launch import launch, padded, prefetch, release, wait
from baton.kernels.gpu.pages import Shape, key_page, load_rows, rotate_and_store
from baton.kernels.gpu.softmax import blocks_at, store_part, store_whole, sweep
from baton.kernels.weights import Heads, Norm

SMALL_TOKENS = 320  # up to this size, a step leaves room for streams beside a chunk of prompt


class _Tiling(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    resident: int  # programs on each processor
    registers: int | None = None  # the most for a thread, so that they fit

    @property
    def programs(self) -> int:
        return self.resident * device.gpu().processors


def _shape(cache: Tensor, heads: Heads) -> Shape:
    _, kv_heads, layers, _, block_size, stored = cache.shape
    tail = heads.rotary.shape[1] if is_latent(cache) else 0
    dim, ratio = row_width(cache) - tail, heads.count // kv_heads
    group = max(size for size in range(1, 17) if ratio % size == 0)
    return Shape(
        heads.count, kv_heads, layers, block_size, dim, tail, block_size * stored,
        cache.dtype == fp8.E4M3, heads.window, max(16, padded(dim)), max(16, padded(tail)), group,
    )  # fmt: skip


def _tilings(shape: Shape, itemsize: int, tokens: int) -> tuple[_Tiling, _Tiling]:
    """For narrow tiles, and for wide ones."""
    row_bytes, roomy = shape.span * itemsize, device.gpu().capability == 90
    stages = 3 if roomy else 2
    if shape.tail:
        narrow = _Tiling(16, 32 if itemsize == 2 else 16, 4, stages, 2)
        fast = roomy and itemsize == 2 and not shape.fp8
        return narrow, _Tiling(64, 64, 8, 2, 1) if fast else narrow

    keys = max(16, min(64, 16384 // row_bytes))
    rows = max(16, padded(shape.group + 2))  # two spare rows hold the new key and value
    narrow = _Tiling(rows, keys, 4, stages, 2 if roomy else 3, 128)
    if tokens == 1:  # small enough to run beside the next kernel's first programs
        narrow = _Tiling(rows, keys, 8, 2, 2, 96)

    rows = max(16, min(32 if itemsize == 4 else 128, 32768 // row_bytes))
    if rows < 128:
        return narrow, _Tiling(rows, keys, 4, 2, 2)
    # This leaves room for a narrow program, whose loads overlap the wide one's arithmetic.
    return narrow, _Tiling(rows, keys, 8, stages, 1, 192)


class TritonAttention:
    def __init__(
        self, batch: Batch, cache: Tensor, block_table: Tensor, heads: Heads, dtype: torch.dtype
    ) -> None:
        self._cache, self._table, self._heads = cache, block_table, heads
        shape, tokens = _shape(cache, heads), len(batch.owners)
        self._mixed = tokens > 1 and not batch.streams_only
        self._tilings = narrow, wide = _tilings(shape, dtype.itemsize, tokens)
        tiled, programs = replace(shape, rows=wide.rows, keys=wide.keys), wide.programs
        self._hopper = None
        if self._mixed and tokens > SMALL_TOKENS and hopper.suits(cache, shape):
            self._hopper = hopper.WideAttention(cache, shape)
            tiled, programs = self._hopper.shape, self._hopper.programs
        self._shape = replace(shape, first_stored=tiled.first_stored)
        self._shapes = replace(shape, narrow=True, rows=narrow.rows, keys=narrow.keys), tiled
        rules = layout.Rules(
            layout.Cut(1, narrow.keys, narrow.programs, shape.heads // shape.group),
            layout.Cut(tiled.rows // tiled.group, tiled.keys, programs, shape.heads // tiled.group),
            shape.block_size, shape.window, not shape.tail,
        )  # fmt: skip
        self.expansion, chosen = None, None
        if self._mixed and expanded.suits(tokens, heads, shape, dtype):
            self.expansion = expanded.Expansion(batch, cache, block_table, heads, shape, dtype)
            chosen = ~self.expansion.chosen
        self._work = layout.divide(
            batch.segments, batch.positions, batch.owners, block_table, rules, chosen
        )
        self._partials = softmax.new_partials(self._work, shape)

    def __call__(
        self, qkv: Tensor, layer: int, q_norm: Norm | None = None, k_norm: Norm | None = None
    ) -> Tensor:
        shape, work, tokens = self._shape, self._work, len(qkv)
        out = qkv.new_empty(tokens, shape.heads * shape.dim)
        rotary, scale = self._heads.rotary, self._heads.scale * math.log2(math.e)
        q_gains, k_gains = q_norm and q_norm.weight, k_norm and k_norm.weight
        eps = k_norm.eps if k_norm else 0.0
        inputs = (qkv, self._cache, work.tokens, rotary, q_gains, k_gains, eps, layer)
        outputs = (*self._partials, out)
        if self._mixed or shape.tail:
            heads = shape.heads if shape.tail else shape.heads + 2 * shape.kv_heads
            grid = (tokens, triton.cdiv(heads - shape.first_stored, pages.STORE_HEADS.value))
            launch(
                pages.store_tokens, grid, *inputs, shape, num_warps=2 if shape.span <= 128 else 4
            )
        for wide in (1, 0) if self._mixed else (0,):
            table = (self._table, self._table.stride(0))
            common = (*table, work.items[wide], work.taken[wide], *outputs, scale)
            if wide and self._hopper:
                self._hopper(qkv, work.tokens, rotary, q_gains, eps, layer, *common)
                continue
            tiling, beside = self._tilings[wide], int(self._mixed and not wide)
            launch(
                _attend, (tiling.programs,), *inputs, *common, beside, self._shapes[wide],
                num_warps=tiling.warps, num_stages=tiling.stages, maxnreg=tiling.registers,
            )  # fmt: skip
        softmax.merge(work, self._partials, out, shape)
        return out


@triton.jit(do_not_specialize=["layer", "table_stride", "beside"])
def _attend(
    Qkv: tl.tensor, Cache: tl.tensor, Tokens: tl.tensor, Rotary: tl.tensor, QNorm: tl.tensor,
    KNorm: tl.tensor, eps: tl.tensor, layer: tl.tensor, Table: tl.tensor, table_stride: tl.tensor,
    Items: tl.tensor, Taken: tl.tensor, Partials: tl.tensor, LogTotals: tl.tensor, Out: tl.tensor,
    scale: tl.tensor, beside: tl.tensor, S: tl.constexpr,
) -> None:  # fmt: skip
    """The wide kernel waits before it releases, so the narrow one runs `beside` it unwaiting.

    Its programs then start as room appears, so they claim even their first item.
    """
    GROUPS: tl.constexpr = S.heads // S.group
    WIDTH: tl.constexpr = S.dim + S.tail
    STRIDE: tl.constexpr = (S.heads + (1 if S.tail else 2 * S.kv_heads)) * WIDTH
    STORES: tl.constexpr = S.narrow and not S.tail
    lanes, d = tl.arange(0, S.rows), tl.arange(0, S.span)[None, :]
    lane = lanes[:, None]
    index, dealt, items = tl.program_id(0), tl.num_programs(0), tl.load(Items)
    if S.narrow and beside != 0:
        index, dealt = tl.atomic_add(Taken, 1, sem="relaxed"), 0
    elif not STORES:
        wait()
    release()
    while index < items * GROUPS:
        token, first_head, row, lead, size, begin, end, parts, partial = layout.read_item(
            Items, Tokens, index, S
        )
        Row, kv_head = Table + row * table_stride, first_head // (S.heads // S.kv_heads)
        offset, head = lane // S.group, first_head + lane % S.group
        real = offset < size

        if STORES:
            block = tl.load(Row + lead // S.block_size, end > lead, -1)
            if S.block_size >= S.keys and not S.fp8 and beside == 0:
                page = key_page(blocks_at(Row, begin, end, lead, S), kv_head, layer, S)
                Keys = Cache + page * S.page_size + begin % S.block_size * S.dim
                prefetch(Keys, S.keys * S.dim)
                prefetch(Keys + S.page_size, S.keys * S.dim)
            source = tl.where(real, head, S.heads + (lane - S.group) * S.kv_heads + kv_head)
            q = rotate_and_store(
                Qkv + token * STRIDE, Cache, Rotary, QNorm, KNorm, eps, layer, source, lead, block,
                beside == 0, S,
            )  # fmt: skip
            tl.debug_barrier()  # the sweep reads back what was just stored
            q_tail = q
        else:
            Queries = Qkv + token * STRIDE + (offset * STRIDE + head * WIDTH)
            q = load_rows(Queries, real, 0, S)
            q_tail = load_rows(Queries, real, 1, S) if S.tail else q
        position = lead if S.narrow else lead + offset
        y, log_total = sweep(
            q, q_tail, Cache, Row, kv_head, layer, begin, end, lead, position, scale, S
        )

        if parts == 1:
            store_whole(Out, y, lanes, d, first_head, size, token, S)
        else:
            store_part(
                Partials, LogTotals, y, log_total, lanes, d, first_head, size, parts, partial, S
            )
        index = items * GROUPS
        if dealt < index:
            index = dealt + tl.atomic_add(Taken, 1, sem="relaxed")
    if tl.program_id(0) == 0:
        wait()
