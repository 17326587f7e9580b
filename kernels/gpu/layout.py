"""Once a step: lay segments out as tokens, and cut attention into pieces that fill the GPU.

A *tile* is a run of one segment's tokens that attend together. A one-token segment is a *narrow*
tile, and longer ones are cut into *wide* tiles. A tile's keys are split into *parts*, and one part
of one tile is an *item* of work.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

MAX_PARTS = tl.constexpr(32)
_OVERHEAD = tl.constexpr(3)  # what starting and ending an item costs, in runs of keys

# The columns of `Work.tokens`. All but POSITION and PARTIAL are the same across a tile.
ROW = tl.constexpr(0)
POSITION = tl.constexpr(1)
TILE_TOKENS = tl.constexpr(2)
FIRST_KEYS = tl.constexpr(3)  # the first run of keys that the tile sees
KEY_RUNS = tl.constexpr(4)
PARTS = tl.constexpr(5)  # 0 for padding
PARTIAL = tl.constexpr(6)  # where the token's partial results start, if it has several parts
BLOCK = tl.constexpr(7)  # that takes the token's KV; -1 for padding, and if attention stores it
FIELDS = tl.constexpr(8)


class Cut(NamedTuple):
    """How to cut one kind of tile."""

    tokens: int
    keys: int  # in a run
    programs: int  # that the GPU runs at once
    groups: int  # of query heads: each item is computed once for each


class Work(NamedTuple):
    tokens: Tensor  # [tokens, FIELDS]
    items: Tensor  # [2, many], narrow then wide: a count, then first token * MAX_PARTS + part
    taken: Tensor  # [2, 4]: column 0 counts the items that programs claim; 0 between layers
    partials: int  # room to leave for partial results, in tokens


@dataclass(frozen=True)
class Rules:
    narrow: Cut
    wide: Cut
    block_size: int
    window: int | None
    narrow_stores: bool  # whether narrow tiles store their own KV

    # Room for partial results, in tokens. Splitting stops paying after a few items a program.
    @property
    def narrow_partials(self) -> int:
        return int(max(MAX_PARTS.value, 4 * self.narrow.programs // self.narrow.groups))

    @property
    def wide_partials(self) -> int:
        tokens, _, programs, groups = self.wide
        return int(max(MAX_PARTS.value, 2 * programs // groups)) * tokens


def expand(
    segments: Tensor, token_table: Tensor, tokens: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    ends = segments.new_empty(len(segments))
    ids, positions, owners = outputs = [segments.new_empty(tokens) for _ in range(3)]
    sizes = (len(segments), tokens, segments.stride(0), token_table.stride(0))
    _expand[(triton.cdiv(tokens, 32),)](segments, token_table, ends, *outputs, *sizes)
    return ends, ids, positions, owners


def divide(
    segments: Tensor, positions: Tensor, owners: Tensor, block_table: Tensor, rules: Rules,
    chosen: Tensor | None,
) -> Work:  # fmt: skip
    """Segments that are not `chosen` get their blocks, but no work and no output."""
    count, partials = len(owners), rules.narrow_partials + rules.wide_partials
    tokens = owners.new_empty(count, FIELDS.value)
    items = owners.new_empty(2, (count + partials + 4) // 4 * 4)
    sizes = (count, segments.stride(0), block_table.stride(0), items.stride(0))
    _divide[(2,)](segments, chosen, positions, owners, block_table, tokens, items, *sizes, rules)
    # Zeroing is an ordinary launch, so no later kernel starts before the plan is complete.
    return Work(tokens, items, owners.new_zeros(2, 4), partials)


@triton.jit
def read_item(
    Items: tl.tensor, Tokens: tl.tensor, index: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The work numbered `index`: one item, for one group of heads.

    It comes as its first token and head, its row, its first position and its count of tokens, the
    range of its keys, its tile's parts, and where its first token's partial result goes.
    """
    GROUPS: tl.constexpr = S.heads // S.group
    item = tl.load(Items + tl.load(Items) - index // GROUPS)  # a prompt's longest tile is its last
    token, part = (item // MAX_PARTS).to(tl.int64), item % MAX_PARTS
    Tile = Tokens + token * FIELDS
    lead, size = tl.load(Tile + POSITION), tl.load(Tile + TILE_TOKENS)
    first, runs, parts = tl.load(Tile + FIRST_KEYS), tl.load(Tile + KEY_RUNS), tl.load(Tile + PARTS)
    begin = (first + runs * part // parts) * S.keys
    end = tl.minimum((first + runs * (part + 1) // parts) * S.keys, lead + size)
    row, partial = tl.load(Tile + ROW).to(tl.int64), tl.load(Tile + PARTIAL) + part
    return token, index % GROUPS * S.group, row, lead, size, begin, end, parts, partial


_VARYING = ["Segments", "segments", "tokens", "segment_stride", "table_stride", "item_stride"]


@triton.jit(do_not_specialize=_VARYING)
def _expand(
    Segments: tl.tensor, Table: tl.tensor, Ends: tl.tensor, Ids: tl.tensor, Positions: tl.tensor,
    Owners: tl.tensor, segments: tl.tensor, tokens: tl.tensor, segment_stride: tl.tensor,
    table_stride: tl.tensor,
) -> None:  # fmt: skip
    token = tl.program_id(0) * 32 + tl.arange(0, 32)
    owner, offset, total = tl.zeros_like(token), token, 0
    for first in range(0, segments, 128):
        index = first + tl.arange(0, 128)
        counts = tl.load(Segments + index * segment_stride + 2, index < segments, 0)
        ends = total + tl.cumsum(counts)
        if tl.program_id(0) == 0:
            tl.store(Ends + index, ends, index < segments)
        passed = ends[None, :] <= token[:, None]
        owner += tl.sum(passed.to(tl.int32), 1)
        offset -= tl.sum(tl.where(passed, counts[None, :], 0), 1)
        total += tl.sum(counts)
    live, inside = token < total, token < tokens
    row = tl.load(Segments + owner * segment_stride, live, 0).to(tl.int64)
    position = tl.where(live, tl.load(Segments + owner * segment_stride + 1, live, 0) + offset, 0)
    tl.store(Ids + token, tl.load(Table + row * table_stride + position, live, 0), inside)
    tl.store(Positions + token, position, inside)
    tl.store(Owners + token, tl.where(live, owner, -1), inside)


@triton.jit(do_not_specialize=_VARYING)
def _divide(
    Segments: tl.tensor, Chosen: tl.tensor, Positions: tl.tensor, Owners: tl.tensor,
    Table: tl.tensor, Tokens: tl.tensor, Items: tl.tensor, tokens: tl.tensor,
    segment_stride: tl.tensor, table_stride: tl.tensor, item_stride: tl.tensor, R: tl.constexpr,
) -> None:  # fmt: skip
    """Program 0 divides the narrow tiles, and program 1 the wide ones."""
    wide = tl.program_id(0) == 1
    per_tile, keys = tl.where(wide, R.wide.tokens, 1), tl.where(wide, R.wide.keys, R.narrow.keys)
    lane, part = tl.arange(0, 128), tl.arange(0, MAX_PARTS)

    longest, total = 1, 0
    for first in range(0, tokens, 128):
        token = first + lane
        owner = tl.load(Owners + token, token < tokens, -1)
        segment = Segments + owner * segment_stride
        count = tl.load(segment + 2, owner >= 0, 0)
        mine = (owner >= 0) & ((count > 1) == wide)
        row, start = tl.load(segment, mine, 0), tl.load(segment + 1, mine, 0)
        position = tl.load(Positions + token, mine, 0)
        lead = position - (position - start) % per_tile
        size = tl.minimum(per_tile, start + count - lead)
        oldest = 0 if R.window is None else tl.maximum(lead - R.window + 1, 0) // keys
        runs = tl.where(mine, tl.cdiv(lead + size, keys) - oldest, 0)
        entry = Table + row.to(tl.int64) * table_stride + position // R.block_size
        at = Tokens + token * FIELDS
        if Chosen is not None:
            runs = tl.where(tl.load(Chosen + owner, mine, 0), runs, 0)
            tl.store(at + PARTS, 1, mine)
        tl.store(at + ROW, row, mine)
        tl.store(at + POSITION, position, mine)
        tl.store(at + TILE_TOKENS, size, mine)
        tl.store(at + FIRST_KEYS, oldest, mine)
        tl.store(at + KEY_RUNS, runs, mine)
        padding = (owner < 0) & (token < tokens)
        block = tl.load(entry, mine & (count > 1) if R.narrow_stores else mine, -1)
        tl.store(at + BLOCK, block, mine | padding)
        tl.store(at + PARTS, 0, padding)
        longest = tl.maximum(longest, tl.max(runs))
        total += tl.sum(tl.where(position == lead, runs, 0))
    tl.debug_barrier()

    # Try cutting the longest tile into 1, 2, ... parts, with no other tile's parts longer.
    limits = tl.cdiv(longest, part + 1)
    items, partials = tl.zeros_like(part), tl.zeros_like(part)
    for first in range(0, tokens, 128):
        token = first + lane
        runs, leads = _tiles(Segments, Owners, Tokens, token, tokens, segment_stride, per_tile)
        parts = tl.cdiv(runs[:, None], limits[None, :])
        items += tl.sum(tl.where(leads[:, None], parts, 0), 0)
        partials += tl.sum(tl.where(parts > 1, parts, 0), 0)
    programs = tl.where(wide, R.wide.programs, R.narrow.programs)
    groups = tl.where(wide, R.wide.groups, R.narrow.groups)
    mean = total / tl.maximum(items, 1)
    cost = tl.cdiv(items * groups, programs) * (mean + _OVERHEAD) + limits - mean
    cost += partials * groups * _OVERHEAD / (per_tile * programs)  # to write and merge them
    fits = partials <= tl.where(wide, R.wide_partials, R.narrow_partials)
    limit = tl.cdiv(longest, tl.argmin(tl.where(fits, cost, float("inf")), 0) + 1)

    Items += tl.program_id(0) * item_stride
    listed, used = 0, tl.where(wide, R.narrow_partials, 0)
    for first in range(0, tokens, 128):
        token = first + lane
        runs, leads = _tiles(Segments, Owners, Tokens, token, tokens, segment_stride, per_tile)
        count = tl.cdiv(runs, limit)
        stored, new = tl.where(count > 1, count, 0), tl.where(leads, count, 0)
        tl.store(Tokens + token * FIELDS + PARTS, count, runs > 0)
        tl.store(Tokens + token * FIELDS + PARTIAL, used + tl.cumsum(stored) - stored, runs > 0)
        place = (listed + tl.cumsum(new) - new)[:, None] + part[None, :]
        tl.store(Items + 1 + place, token[:, None] * MAX_PARTS + part, part < new[:, None])
        listed += tl.sum(new)
        used += tl.sum(stored)
    tl.store(Items, listed)


@triton.jit
def _tiles(
    Segments: tl.tensor, Owners: tl.tensor, Tokens: tl.tensor, token: tl.tensor,
    tokens: tl.tensor, segment_stride: tl.tensor, per_tile: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Each token's runs of keys (0 if it is the other program's), and whether it leads a tile."""
    owner = tl.load(Owners + token, token < tokens, -1)
    segment = Segments + owner * segment_stride
    mine = (owner >= 0) & ((tl.load(segment + 2, owner >= 0, 0) > 1) == (tl.program_id(0) == 1))
    offset = tl.load(Tokens + token * FIELDS + POSITION, mine, 0) - tl.load(segment + 1, mine, 0)
    return tl.load(Tokens + token * FIELDS + KEY_RUNS, mine, 0), mine & (offset % per_tile == 0)
