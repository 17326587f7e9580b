"""Reading and writing the KV cache, and the norm and rotation that new tokens get on the way."""

from dataclasses import dataclass

import triton
import triton.language as tl

from baton.kernels.gpu.launch import load_upto, release, wait
from baton.kernels.gpu.layout import BLOCK, FIELDS, POSITION
from baton.kernels.gpu.rowwise import fp8_scale

STORE_HEADS = tl.constexpr(16)  # in a program


@dataclass(frozen=True)
class Shape:
    """Compiled into the kernels. A span is a size padded to a power of two."""

    heads: int
    kv_heads: int
    layers: int
    block_size: int
    dim: int  # of a value
    tail: int  # a latent key's rotated columns, which follow those of its value
    page_size: int  # in elements
    fp8: bool
    window: int | None
    span: int
    tail_span: int
    group: int  # query heads that attend together, all over one KV head
    narrow: bool = False
    rows: int = 0  # of a tile: tokens times `group`
    keys: int = 0  # in a run
    first_stored: int = 0  # `store_tokens` leaves the heads before this one to attention


@triton.jit
def key_page(block: tl.tensor, kv_head: tl.tensor, layer: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Unless the cache is latent, the next page holds the values."""
    return ((block.to(tl.int64) * S.kv_heads + kv_head) * S.layers + layer) * (1 if S.tail else 2)


@triton.jit
def _scales(Cache: tl.tensor, page: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return (Cache + page * S.page_size + S.block_size * (S.dim + S.tail)).to(
        tl.pointer_type(tl.float32)
    )


@triton.jit
def columns(TAIL: tl.constexpr, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A row's main columns or its tail's, as [1, span], and which of them exist."""
    d = tl.arange(0, S.tail_span if TAIL else S.span)[None, :]
    return TAIL * S.dim + d, d < (S.tail if TAIL else S.dim)


@triton.jit
def load_rows(Rows: tl.tensor, wanted: tl.tensor, TAIL: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    column, exists = columns(TAIL, S)
    return tl.load(Rows + column, wanted & exists, 0.0)


@triton.jit
def load_run(
    Cache: tl.tensor, page: tl.tensor, start: tl.tensor, end: tl.tensor, TAIL: tl.constexpr,
    dtype: tl.constexpr, S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The rows for a run of positions, and zero from `end` on."""
    lane = tl.arange(0, S.keys)[:, None]
    slot, written = start % S.block_size + lane % S.block_size, lane < end - start
    run = load_rows(Cache + page * S.page_size + slot * (S.dim + S.tail), written, TAIL, S)
    if S.fp8:
        scales = tl.load(_scales(Cache, page, S) + slot, written, 0.0)
        run = (run.to(tl.float32) * scales).to(dtype)
    return run


@triton.jit
def _store(
    Cache: tl.tensor, page: tl.tensor, position: tl.tensor, rows: tl.tensor, scale: tl.tensor,
    wanted: tl.tensor, TAIL: tl.constexpr, S: tl.constexpr,
) -> None:  # fmt: skip
    slot = position % S.block_size
    column, exists = columns(TAIL, S)
    if S.fp8:
        tl.store(_scales(Cache, page, S) + slot, scale, wanted)
        rows /= scale
    tl.store(Cache + page * S.page_size + slot * (S.dim + S.tail) + column, rows, wanted & exists)


@triton.jit
def _rotated(
    Rows: tl.tensor, wanted: tl.tensor, Angles: tl.tensor, Gains: tl.tensor, eps: tl.tensor,
    waits: tl.tensor, DIM: tl.constexpr, SPAN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Rows in float32, before and after norm and rotation. If it `waits`, only the rows do."""
    d = tl.arange(0, SPAN)[None, :]
    twin, inside = (d + DIM // 2) % DIM, wanted & (d < DIM)
    Angles += tl.broadcast_to(d % (DIM // 2), inside.shape)
    cos, sin = tl.load(Angles), tl.load(Angles + DIM // 2)
    sin = tl.where(d < DIM // 2, -sin, sin)
    if Gains is not None:
        cos *= tl.load(Gains + d, inside, 0.0).to(tl.float32)
        sin *= tl.load(Gains + twin, inside, 0.0).to(tl.float32)
    if waits:
        wait()
    x = tl.load(Rows + d, inside, 0.0).to(tl.float32)
    y = x * cos + tl.load(Rows + twin, inside, 0.0).to(tl.float32) * sin
    if Gains is not None:
        y *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + eps)
    return x, y


@triton.jit
def rotate_and_store(
    Qkv: tl.tensor, Cache: tl.tensor, Rotary: tl.tensor, QNorm: tl.tensor, KNorm: tl.tensor,
    eps: tl.tensor, layer: tl.tensor, head: tl.tensor, position: tl.tensor, block: tl.tensor,
    waits: tl.tensor, S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Norm and rotate some of one token's heads, [rows, 1], counted through q, k and v.

    Keys and values go to the cache unless `block` is negative.
    """
    is_query, is_value = head < S.heads, head >= S.heads + S.kv_heads
    exists = head < S.heads + 2 * S.kv_heads
    x, y = _rotated(
        Qkv + head * S.dim, exists, Rotary + position.to(tl.int64) * S.dim,
        None if QNorm is None else tl.where(is_query, QNorm, KNorm), eps, waits, S.dim, S.span,
    )  # fmt: skip
    y = tl.where(is_value, x, y)
    page = key_page(block, (head - S.heads) % S.kv_heads, layer, S) + is_value
    _store(Cache, page, position, y, fp8_scale(y), exists & ~is_query & (page >= 0), 0, S)
    return y.to(Qkv.dtype.element_ty)


@triton.jit(do_not_specialize=["layer"])
def store_tokens(
    Qkv: tl.tensor, Cache: tl.tensor, Tokens: tl.tensor, Rotary: tl.tensor, QNorm: tl.tensor,
    KNorm: tl.tensor, eps: tl.tensor, layer: tl.tensor, S: tl.constexpr,
) -> None:  # fmt: skip
    """Rotate queries in place and store KV, for the tokens that the plan gives a block."""
    token = tl.program_id(0).to(tl.int64)
    head = S.first_stored + tl.program_id(1) * STORE_HEADS + tl.arange(0, STORE_HEADS)[:, None]
    release()
    block = tl.load(Tokens + token * FIELDS + BLOCK)
    position = tl.load(Tokens + token * FIELDS + POSITION)
    if token == 0:
        wait()
    if block >= 0:
        if S.tail:
            Qkv += token * (S.heads + 1) * (S.dim + S.tail)
            y = _store_latent(Qkv, Cache, Rotary, KNorm, eps, layer, head, position, block, S)
        else:
            Qkv += token * (S.heads + 2 * S.kv_heads) * S.dim
            y = rotate_and_store(
                Qkv, Cache, Rotary, QNorm, KNorm, eps, layer, head, position, block, True, S
            )
        if S.first_stored < S.heads:
            tl.debug_barrier()  # other threads read what this one overwrites
            column, exists = columns(1 if S.tail else 0, S)
            tl.store(Qkv + head * (S.dim + S.tail) + column, y, (head < S.heads) & exists)


@triton.jit
def _store_latent(
    Qk: tl.tensor, Cache: tl.tensor, Rotary: tl.tensor, Norm: tl.tensor, eps: tl.tensor,
    layer: tl.tensor, head: tl.tensor, position: tl.tensor, block: tl.tensor, S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Store one token's key, and return the rotated tails of some of its queries."""
    WIDTH: tl.constexpr = S.dim + S.tail
    Angles = Rotary + position.to(tl.int64) * S.tail
    Tails = Qk + head * WIDTH + S.dim
    tails = _rotated(Tails, head < S.heads, Angles, None, eps, True, S.tail, S.tail_span)[1]
    if tl.program_id(1) == 0:
        one = tl.full([1, 1], 1, tl.int1)
        Key = Qk + S.heads * WIDTH
        tail = _rotated(Key + S.dim, one, Angles, None, eps, False, S.tail, S.tail_span)[1]
        key = load_rows(Key, one, 0, S).to(tl.float32)
        key *= tl.rsqrt(tl.sum(key * key) / S.dim + eps)
        key *= load_upto(Norm, tl.arange(0, S.span)[None, :], S.dim)
        scale = tl.maximum(fp8_scale(key), fp8_scale(tail))
        page = key_page(block, tl.zeros([1, 1], tl.int32), layer, S)
        _store(Cache, page, position, key, scale, one, 0, S)
        _store(Cache, page, position, tail, scale, one, 1, S)
    return tails
