"""Latent attention for prompt chunks, over keys and values that are expanded for the occasion.

Attending in the compressed space takes 3.4 times the arithmetic for each query and key. So a
chunk's context is gathered, multiplied out into each head's keys and values, and then attended to
as usual. Short segments stay compressed, and so do those that the workspace has no room left for.
"""

import math
from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from baton.kernels import device
from baton.kernels.batch import Batch
from baton.kernels.gpu import layout, softmax
from baton.kernels.gpu.hopper import products, rings
from baton.kernels.gpu.hopper.attention import LINE, multiply, new_rings
from baton.kernels.gpu.hopper.rings import Ring, copy_in, view
from baton.kernels.gpu.launch import launch, release, wait
from baton.kernels.gpu.pages import Shape, columns, key_page, load_run
from baton.kernels.gpu.routing import SPACING
from baton.kernels.weights import Heads, Latent

_SIDE = gl.constexpr(128)  # the width of a head's key and value, and the tokens in a tile or a run
_PIECE = 32  # tokens that are gathered at a time
_LEAST_TOKENS = 64  # of a segment, for its queries to repay the expansion
_SPARE_TOKENS = 16384  # of workspace, beyond the longest context
_MOST_BYTES = 2 << 30


def suits(tokens: int, heads: Heads, shape: Shape, dtype: torch.dtype) -> bool:
    usual = heads.expanded == (_SIDE.value, _SIDE.value) and shape.tail == LINE.value
    whole = dtype.itemsize == 2 and shape.dim % LINE.value == 0 and shape.window is None
    return device.gpu().capability == 90 and usual and whole and tokens > 2 * _LEAST_TOKENS


class Expansion:
    def __init__(
        self, batch: Batch, cache: Tensor, table: Tensor, heads: Heads, shape: Shape,
        dtype: torch.dtype,
    ) -> None:  # fmt: skip
        side, programs = _SIDE.value, device.gpu().processors
        self._cache, self._table, self._scale = cache, table, heads.scale * math.log2(math.e)
        self._stored = replace(shape, keys=_PIECE)
        self._shape = replace(shape, dim=side, span=side, group=1, rows=side, keys=side)
        widths = (shape.dim + shape.tail, shape.heads * side, shape.heads * side)
        room = min(len(heads.rotary) + _SPARE_TOKENS, _MOST_BYTES // (2 * sum(widths)))
        self._workspace = [cache.new_empty(room, width, dtype=dtype) for width in widths]

        # Contexts lie one after another in the workspace, each padded to whole runs.
        rows, starts, counts = batch.segments[:, :3].unbind(1)
        sizes = (starts + counts + side - 1) // side * side * (counts >= _LEAST_TOKENS)
        ends = sizes.cumsum(0, dtype=torch.int32)
        self.chosen = (sizes > 0) & (ends <= room)
        bases, total = ends - sizes, (ends * self.chosen).max()
        column = torch.arange(SPACING.value, device=cache.device).expand(2, -1)
        self._lengths = total * (column == 0)  # one queue for the keys, and one for the values
        at = torch.arange(0, room, _PIECE, dtype=torch.int32, device=cache.device)
        owners = torch.searchsorted(ends, at, right=True).clamp_(max=len(ends) - 1)
        self._pieces = torch.stack([rows[owners], at - bases[owners], (starts + counts)[owners]], 1)

        # In this plan a segment's base stands for its row, and no block is needed.
        cut = layout.Cut(side, side, programs, shape.heads)
        rules = layout.Rules(cut._replace(tokens=1), cut, shape.block_size, None, False)
        segments, no_rows = torch.stack([bases, starts, counts], 1), table[:1].expand_as(table)
        self._work = layout.divide(
            segments, batch.positions, batch.owners, no_rows, rules, self.chosen
        )
        self._partials = softmax.new_partials(self._work, self._shape)

    def attend(self, q: Tensor, fused: Tensor, layer: int, latent: Latent, out: Tensor) -> None:
        """Overwrite the chosen segments' rows of `out`. Their KV must be in the cache.

        The queries' unrotated columns come from `q`, and the rotated ones from `fused`.
        """
        work, programs, lengths = self._work, device.gpu().processors, self._lengths.clone()
        compressed, keys, values = self._workspace
        table = (self._table, self._table.stride(0))
        launch(
            _gather, (4 * programs,),
            self._cache, *table, self._pieces, lengths, compressed, layer, self._stored,
        )  # fmt: skip
        rank = self._stored.dim
        for index, (up, result) in enumerate(((latent.key_up, keys), (latent.value_up, values))):
            products.leading_rows(compressed[:, :rank], up.flatten(0, 1), lengths[index], result)
        sources = (q, fused, keys, compressed, values)
        launch(
            _attend, (programs,),
            *(rings.tiles(source, [_SIDE.value, LINE.value]) for source in sources),
            work.tokens, work.items[1], work.taken[1], *self._partials, out, self._scale, rank,
            self._shape, maxnreg=rings.REGISTERS,
        )  # fmt: skip
        softmax.merge(work, self._partials, out, self._shape)


@triton.jit(do_not_specialize=["table_stride", "layer"])
def _gather(
    Cache: tl.tensor, Table: tl.tensor, table_stride: tl.tensor, Pieces: tl.tensor,
    Total: tl.tensor, Out: tl.tensor, layer: tl.tensor, S: tl.constexpr,
) -> None:  # fmt: skip
    release()
    wait()
    for piece in range(tl.program_id(0), tl.load(Total) // S.keys, tl.num_programs(0)):
        Row = Table + tl.load(Pieces + 3 * piece).to(tl.int64) * table_stride
        start, end = tl.load(Pieces + 3 * piece + 1), tl.load(Pieces + 3 * piece + 2)
        page = key_page(softmax.blocks_at(Row, start, end, start, S), 0, layer, S)
        Rows = Out + (piece * S.keys + tl.arange(0, S.keys))[:, None] * (S.dim + S.tail)
        for tail in tl.static_range(2):
            column, exists = columns(tail, S)
            run = load_run(Cache, page, start, end, tail, Out.dtype.element_ty, S)
            tl.store(Rows + column, run, exists)


@gluon.jit
def _attend(
    Queries: gl.tensor, QueryTails: gl.tensor, Keys: gl.tensor, KeyTails: gl.tensor,
    Values: gl.tensor, Tokens: gl.tensor, Items: gl.tensor, Taken: gl.tensor, Partials: gl.tensor,
    LogTotals: gl.tensor, Out: gl.tensor, scale: gl.tensor, RANK: gl.constexpr, S: gl.constexpr,
) -> None:  # fmt: skip
    shared = new_rings(Keys.dtype, S) + (Items, Tokens)  # noqa: RUF005 (Triton has no unpacking)
    tails = (  # guarded by the rings of queries and of keys
        gl.allocate_shared_memory(Keys.dtype, [_SIDE, LINE], Keys.layout),
        gl.allocate_shared_memory(Keys.dtype, [2, _SIDE, LINE], Keys.layout),
    )
    sources, outputs = (Queries, QueryTails, Keys, KeyTails, Values), (Partials, LogTotals, Out)
    wait()
    release()
    gl.warp_specialize(
        [
            (multiply, (shared, tails, None, None, None, scale, outputs, gl.constexpr(0), S)),
            (multiply, (shared, tails, None, None, None, scale, outputs, gl.constexpr(1), S)),
            (_fetch, (shared, tails, sources, Taken, RANK, S)),
        ],
        [4, 1], [232, 40],
    )  # fmt: skip


@gluon.jit
def _fetch(
    shared: gl.tuple, tails: gl.tuple, sources: gl.tuple, Taken: gl.tensor, RANK: gl.constexpr,
    S: gl.constexpr,
) -> None:  # fmt: skip
    mailbox, queries, keys, values, Items, Tokens = shared
    Queries, QueryTails, Keys, KeyTails, Values = sources
    index, done, turn = gl.program_id(0), 0, 0
    while index < gl.load(Items) * S.heads:
        token, head, base, _, _, begin, end, _, _ = layout.read_item(Items, Tokens, index, S)
        token, base = token.to(gl.int32), base.to(gl.int32)
        rings.post(mailbox, done, index)
        full = _fetch_tile(queries, done, Queries, token, head * (_SIDE + LINE), 3)
        copy_in(QueryTails, [token, head * (RANK + LINE) + RANK], full, tails[0])
        for row in range(base + begin, base + end, _SIDE):
            full = _fetch_tile(keys, turn, Keys, row, head * _SIDE, 3)
            copy_in(KeyTails, [row, RANK], full, tails[1].index(turn % 2))
            _fetch_tile(values, turn, Values, row, head * _SIDE, 2)
            turn += 1
        done += 1
        index = rings.next_work(Taken)
    rings.post(mailbox, done, -1)


@gluon.jit
def _fetch_tile(
    ring: Ring, turn: gl.tensor, Source: gl.tensor, row: gl.tensor, column: gl.tensor,
    STRIPS: gl.constexpr,
) -> rings.Slot:  # fmt: skip
    """Copy two strips. Returns their barrier, which waits for `STRIPS` in all."""
    slot, full = rings.claim(ring, turn)
    mbarrier.expect(full, STRIPS * Source.block_type.nbytes)
    strips = view(slot, Source.dtype, [2, _SIDE, LINE], Source.layout)
    for strip in gl.static_range(2):
        copy_in(Source, [row, column + strip * LINE], full, strips.index(strip))
    return full
