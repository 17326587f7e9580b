"""What runs between matrix products: RMSNorm, gating, and the sum of a token's experts."""

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.gpu.launch import launch, load_upto, padded, release, wait, warps_for
from baton.kernels.weights import Activation, Norm

_SPAN = 1024  # columns in a program, where it need not hold a whole row


def rms_norm(x: Tensor, norm: Norm, add_to: Tensor | None) -> Tensor:
    tokens, width = x.shape
    out = x.new_empty(tokens, width) if add_to is None else add_to
    shape = (x.stride(0), width, padded(width), add_to is not None)
    warps = warps_for(padded(width), 16)
    launch(_rms_norm, (tokens,), x, norm.weight, out, norm.eps, *shape, num_warps=warps)
    return out


def gate(y: Tensor, activation: Activation) -> Tensor:
    tokens, width = len(y), y.shape[1] // 2
    out = y.new_empty(tokens, width)
    launch(_gate, (tokens, triton.cdiv(width, _SPAN)), y, out, activation, width, _SPAN)
    return out


def add_experts(y: Tensor, owners: Tensor, add_to: Tensor) -> None:
    """Add each token's rows of `y`, [tokens * top_k, width], to its row of `add_to`."""
    tokens, width = add_to.shape
    grid = (tokens, triton.cdiv(width, _SPAN))
    launch(_add_experts, grid, y, owners, add_to, len(y) // tokens, width, _SPAN)


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    slope = gate
    if ACTIVATION == "gelu_tanh":  # (1 + tanh(z)) / 2 is sigmoid(2z)
        slope = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)
    return gate * tl.sigmoid(slope) * up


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
    Y: tl.tensor, Owners: tl.tensor, Out: tl.tensor,
    TOP_K: tl.constexpr, WIDTH: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    release()
    wait()
    if tl.load(Owners + token) >= 0:
        total = load_upto(Out + token * WIDTH, column, WIDTH)
        for choice in tl.static_range(TOP_K):
            total += load_upto(Y + (token * TOP_K + choice) * WIDTH, column, WIDTH)
        tl.store(Out + token * WIDTH + column, total, column < WIDTH)
