"""Attention over a range of keys, a run at a time, and the merge of several ranges.

The running state is each row's top score (in base 2), its total weight, and its weighted values.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.gpu.launch import launch, release, wait
from baton.kernels.gpu.layout import FIELDS, MAX_PARTS, PARTIAL, PARTS, Work
from baton.kernels.gpu.pages import Shape, key_page, load_run

LOWEST = tl.constexpr(-1e30)  # a finite start for a maximum keeps an empty range free of NaN


def new_partials(work: Work, shape: Shape) -> tuple[Tensor, Tensor]:
    """Room for the split tokens' outputs, and for the logs of their totals."""
    logs = work.tokens.new_empty(work.partials, shape.heads, dtype=torch.float32)
    return logs.new_empty(*logs.shape, shape.dim), logs


def merge(work: Work, partials: tuple[Tensor, Tensor], out: Tensor, shape: Shape) -> None:
    # A program's heads, and the parts whose loads overlap. A lone token has the most parts.
    heads, step = (1, MAX_PARTS.value) if len(out) == 1 else (4, 8)
    # Told that it may use these registers, the assembler issues a step's loads together.
    registers = min(255, max(128, shape.span) // min(heads, 2))
    launch(
        _merge, (min(len(out), 256), triton.cdiv(shape.heads, heads)),
        work.tokens, work.taken, *partials, out, len(out), heads, step, shape, maxnreg=registers,
    )  # fmt: skip


@triton.jit
def blocks_at(
    Table: tl.tensor, start: tl.tensor, end: tl.tensor, lead: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """The block that holds a run of keys, or each key's if blocks are shorter than runs."""
    if S.block_size < S.keys:
        start += tl.arange(0, S.keys)[:, None]
        if S.window is not None:  # earlier blocks may be gone, so the oldest key's stands in
            start = tl.maximum(start, lead - S.window + 1)
    return tl.load(Table + start // S.block_size, start < end, 0)


@triton.jit
def weigh(
    top: tl.tensor, total: tl.tensor, scores: tl.tensor, key: tl.tensor, start: tl.tensor,
    lead: tl.tensor, position: tl.tensor, scale: tl.tensor, S: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The new top and total, this run's weights, and what the earlier weights shrink by."""
    if S.narrow or S.window is not None or start + S.keys > lead + 1:
        seen = key <= position - start
        if S.window is not None:
            seen &= key > position - S.window - start
        scores = tl.where(seen, scores, -float("inf"))
    new_top = tl.maximum(top, tl.max(scores, 1) * scale)
    weights, kept = tl.exp2(scores * scale - new_top[:, None]), tl.exp2(top - new_top)
    return new_top, total * kept + tl.sum(weights, 1), weights, kept[:, None]


@triton.jit
def sweep(
    q: tl.tensor, q_tail: tl.tensor, Cache: tl.tensor, Table: tl.tensor, kv_head: tl.tensor,
    layer: tl.tensor, begin: tl.tensor, end: tl.tensor, lead: tl.tensor, position: tl.tensor,
    scale: tl.tensor, S: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """A tile's outputs over the keys from `begin` to `end`, and the log of each row's total weight.

    `position` is each row's, and `lead` the first of them. Blocks are looked up a run early, so
    that the compiler overlaps the loads that depend on them.
    """
    top = tl.full([S.rows], LOWEST, tl.float32)
    total, acc = tl.zeros_like(top), tl.full([S.rows, S.span], 0, tl.float32)
    block = blocks_at(Table, begin, end, lead, S)
    key = tl.arange(0, S.keys)[None, :]
    for start in range(begin, end, S.keys):
        page = key_page(block, kv_head, layer, S)
        block = blocks_at(Table, start + S.keys, end, lead, S)
        keys = load_run(Cache, page, start, end, 0, q.dtype, S)
        scores = tl.dot(q, keys.T, input_precision="ieee")
        if S.tail:
            tails = load_run(Cache, page, start, end, 1, q.dtype, S)
            scores = tl.dot(q_tail, tails.T, scores, "ieee")
        top, total, weights, kept = weigh(top, total, scores, key, start, lead, position, scale, S)
        values = keys if S.tail else load_run(Cache, page + 1, start, end, 0, q.dtype, S)
        acc = tl.dot(weights.to(q.dtype), values, acc * kept, "ieee")
    y, log_total = finish(acc, top, total)
    return y, log_total


@triton.jit
def finish(acc: tl.tensor, top: tl.tensor, total: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    total = tl.maximum(total, 1e-30)  # the range may hold none of a row's keys
    return acc * (1 / total)[:, None], top + tl.log2(total)


@triton.jit
def store_whole(
    Out: tl.tensor, y: tl.tensor, lane: tl.tensor, d: tl.tensor, head: tl.tensor, size: tl.tensor,
    token: tl.tensor, S: tl.constexpr,
) -> None:  # fmt: skip
    """The outputs of a tile that has one part. `lane` numbers its rows, and `d` its columns."""
    offset, head = lane // S.group, head + lane % S.group
    at = Out + token * (S.heads * S.dim) + ((offset * S.heads + head)[:, None] * S.dim + d)
    tl.store(at, y, (offset < size)[:, None] & (d < S.dim))


@triton.jit
def store_part(
    Partials: tl.tensor, LogTotals: tl.tensor, y: tl.tensor, log_total: tl.tensor, lane: tl.tensor,
    d: tl.tensor, head: tl.tensor, size: tl.tensor, parts: tl.tensor, partial: tl.tensor,
    S: tl.constexpr,
) -> None:  # fmt: skip
    offset, head = lane // S.group, head + lane % S.group
    slot = (partial + offset * parts) * S.heads + head
    tl.store(Partials + slot[:, None] * S.dim + d, y, (offset < size)[:, None] & (d < S.dim))
    tl.store(LogTotals + slot, log_total, offset < size)


@triton.jit(do_not_specialize=["tokens"])
def _merge(
    Tokens: tl.tensor, Taken: tl.tensor, Partials: tl.tensor, LogTotals: tl.tensor, Out: tl.tensor,
    tokens: tl.tensor, HEADS: tl.constexpr, STEP: tl.constexpr, S: tl.constexpr,
) -> None:  # fmt: skip
    """Weigh a token's parts by their totals. Padding has no parts, and comes to zero."""
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    d = tl.arange(0, S.span)[None, :]
    release()
    for base in range(tl.program_id(0), tokens, 32 * tl.num_programs(0)):
        each = base + tl.arange(0, 32) * tl.num_programs(0)
        whole = tl.load(Tokens + each * FIELDS + PARTS, each < tokens, 1) == 1
        left = tl.where(whole, tokens, each)  # the tokens to merge, of 32 looked up at once
        for _ in range(tl.sum((left < tokens).to(tl.int32))):
            token = tl.min(left)
            left = tl.where(left == token, tokens, left)
            parts = tl.load(Tokens + token * FIELDS + PARTS)
            partial = tl.load(Tokens + token * FIELDS + PARTIAL)
            wait()
            top = tl.full([HEADS, 1], LOWEST, tl.float32)
            total, acc = tl.zeros_like(top), tl.full([HEADS, S.span], 0, tl.float32)
            for first in range(0, parts, STEP):
                slot = (partial + first) * S.heads + head
                Logs, Values = LogTotals + slot, Partials + slot * S.dim + d
                for step in tl.static_range(STEP):
                    real = head < tl.where(first + step < parts, S.heads, 0)
                    log = tl.load(Logs + step * S.heads, real, LOWEST)
                    values = tl.load(Values + step * S.heads * S.dim, real & (d < S.dim), 0.0)
                    new_top = tl.maximum(top, log)
                    weight, kept = tl.exp2(log - new_top), tl.exp2(top - new_top)
                    top, total, acc = new_top, total * kept + weight, acc * kept + values * weight
            at = Out + (head + token * S.heads).to(tl.int64) * S.dim + d
            tl.store(at, acc / tl.maximum(total, 1e-30), (head < S.heads) & (d < S.dim))
    if tl.program_id(0) + tl.program_id(1) == 0:
        wait()
        tl.store(Taken + tl.arange(0, 8), 0)
