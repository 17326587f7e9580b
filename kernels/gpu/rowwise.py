"""What runs between matrix products: RMSNorm, quantizing, gating and summing experts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import fp8
from baton.kernels.gpu.launch import launch, load_upto, padded, release, wait, warps_for
from baton.kernels.weights import Activation, Norm

GROUP = tl.constexpr(fp8.BLOCK)
_LARGEST = tl.constexpr(fp8.LARGEST)
_SPAN = 1024  # columns in a program, where it need not hold a whole row


def rms_norm(x: Tensor, norm: Norm, add_to: Tensor | None) -> Tensor:
    tokens, width = x.shape
    out = x.new_empty(tokens, width) if add_to is None else add_to
    shape = (x.stride(0), width, padded(width), add_to is not None)
    warps = warps_for(padded(width), 16)
    launch(_rms_norm, (tokens,), x, norm.weight, out, norm.eps, *shape, num_warps=warps)
    return out


def quantize(x: Tensor, norm: Norm | None) -> tuple[Tensor, Tensor]:
    """Norm, then round to e4m3 with a scale for each 128 columns, as [groups, tokens].

    cuBLAS needs tokens in fours, so the last may be repeated.
    """
    rows, width = triton.cdiv(len(x), 4) * 4, x.shape[1]
    values = x.new_empty(rows, width, dtype=fp8.E4M3)
    scales = x.new_empty(triton.cdiv(width, fp8.BLOCK), rows, dtype=torch.float32)
    weight, eps = (norm.weight, norm.eps) if norm else (None, 0.0)
    groups = padded(len(scales)) if norm else min(padded(len(scales)), 32)
    launch(
        _quantize, (rows, triton.cdiv(len(scales), groups)),
        x, weight, values, scales, eps, len(x), x.stride(0), width, groups,
        num_warps=warps_for(groups * fp8.BLOCK, 32),
    )  # fmt: skip
    return values, scales


def gate(y: Tensor, activation: Activation) -> Tensor:
    tokens, width = len(y), y.shape[1] // 2
    out = y.new_empty(tokens, width)
    launch(_gate, (tokens, triton.cdiv(width, _SPAN)), y, out, activation, width, _SPAN)
    return out


def add_experts(y: Tensor, places: Tensor, shares: Tensor, scale: float, add_to: Tensor) -> None:
    """Add to each token the rows of `y` at its `places`, times their shares. -1 is no row."""
    tokens, width = add_to.shape
    grid = (tokens, triton.cdiv(width, _SPAN))
    launch(
        _add_experts, grid, y, places, shares, add_to, float(scale), places.shape[1], width, _SPAN
    )


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    slope = gate
    if ACTIVATION == "gelu_tanh":  # (1 + tanh(z)) / 2 is sigmoid(2z)
        slope = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)
    root = tl.rsqrt(1 + tl.exp2(slope * -1.4426950408889634))  # of the sigmoid, with no division
    return gate * root * root * up


@triton.jit
def fp8_scale(x: tl.tensor) -> tl.tensor:
    """For each row, what to divide by to fill the range of e4m3."""
    return tl.maximum(tl.max(tl.abs(x), 1, keep_dims=True), 1e-12) / _LARGEST


@triton.jit
def _rms_norm(
    X: tl.tensor, Weight: tl.tensor, Out: tl.tensor, eps: tl.tensor,
    STRIDE: tl.constexpr, WIDTH: tl.constexpr, SPAN: tl.constexpr, ADD: tl.constexpr,
) -> None:  # fmt: skip
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, SPAN)
    release()
    weight = load_upto(Weight, column, WIDTH)
    wait()
    x = load_upto(X + token * STRIDE, column, WIDTH)
    y = x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * weight
    if ADD:
        y += load_upto(Out + token * WIDTH, column, WIDTH)
    tl.store(Out + token * WIDTH + column, y, column < WIDTH)


@triton.jit(do_not_specialize=["tokens"])
def _quantize(
    X: tl.tensor, Weight: tl.tensor, Values: tl.tensor, Scales: tl.tensor, eps: tl.tensor,
    tokens: tl.tensor, STRIDE: tl.constexpr, WIDTH: tl.constexpr, GROUPS: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    group = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)[:, None]
    column = group * GROUP + tl.arange(0, GROUP)[None, :]
    release()
    wait()
    x = load_upto(X + tl.minimum(token, tokens - 1) * STRIDE, column, WIDTH)
    if Weight is not None:
        x *= tl.rsqrt(tl.sum(tl.sum(x * x, 1)) / WIDTH + eps) * load_upto(Weight, column, WIDTH)
    scale = fp8_scale(x)
    tl.store(Values + token * WIDTH + column, x * (1 / scale), column < WIDTH)
    tl.store(Scales + group * tl.num_programs(0) + token, scale, group * GROUP < WIDTH)


@triton.jit
def _gate(
    Y: tl.tensor, Out: tl.tensor, ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, SPAN: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * WIDTH
    column = tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    release()
    wait()
    gate, up = load_upto(Y + 2 * at, column, WIDTH), load_upto(Y + 2 * at + WIDTH, column, WIDTH)
    tl.store(Out + at + column, gated(gate, up, ACTIVATION), column < WIDTH)


@triton.jit
def _add_experts(
    Y: tl.tensor, Places: tl.tensor, Shares: tl.tensor, Out: tl.tensor, scale: tl.tensor,
    TOP_K: tl.constexpr, WIDTH: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    release()
    wait()
    total = load_upto(Out + token * WIDTH, column, WIDTH)
    for choice in tl.static_range(TOP_K):
        row = tl.load(Places + token * TOP_K + choice).to(tl.int64)
        y = load_upto(Y + row * WIDTH, column, tl.where(row < 0, 0, WIDTH))
        total += y * (tl.load(Shares + token * TOP_K + choice) * scale)
    tl.store(Out + token * WIDTH + column, total, column < WIDTH)
