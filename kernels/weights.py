"""Weights in the form that the ops take. Build each once, on the device that will compute."""

from dataclasses import dataclass
from typing import Literal, overload

import torch
from torch import Tensor

from baton.kernels import device
from baton.kernels.fp8 import Fp8

Activation = Literal["silu", "gelu_tanh"]
Matrix = Tensor | Fp8


@dataclass(frozen=True, slots=True)
class Norm:
    """RMSNorm, computed in float32. The weight may have any float type."""

    weight: Tensor  # [width]
    eps: float


@dataclass(frozen=True, slots=True)
class Linear:
    """`scale * activation(norm(x) @ weight.T + bias)`.

    With an activation, the weight is the gate's rows and then the up projection's, and the output
    is `activation(gate) * up`. Pass the weight through `pack` first.
    """

    weight: Matrix  # [outputs, inputs]
    bias: Tensor | None = None
    norm: Norm | None = None
    activation: Activation | None = None
    scale: float = 1.0


@dataclass(frozen=True, slots=True)
class Groups:
    """Experts form equal runs, and a token chooses only within its best few."""

    count: int
    kept: int
    scored_by: Literal[1, 2]  # a group scores the sum of this many of its best experts


@dataclass(frozen=True, slots=True)
class Experts:
    """A mixture of gated MLPs behind one norm. Pass each weight through `pack` or `pack_each`."""

    norm: Norm
    router: Tensor  # [experts, hidden]; if it is float32, so are its logits
    gate_up: Matrix | tuple[Tensor, ...]  # [experts held, 2 * width, hidden]
    down: Matrix | tuple[Tensor, ...]  # [experts held, hidden, width]
    top_k: int
    normalize: bool = True  # make the chosen experts' scores sum to 1
    activation: Activation = "silu"
    scale: float = 1.0
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    bias: Tensor | None = None  # [experts] float32: added to the scores to choose, not to weigh
    groups: Groups | None = None
    first: int = 0  # the first expert held here; the others add nothing


@dataclass(frozen=True, slots=True)
class Heads:
    """What a kind of attention layer has, beyond the shape of the cache."""

    count: int  # of query heads
    scale: float  # of the scores
    rotary: Tensor  # [positions, dim] float32: dim / 2 cosines, then their sines
    window: int | None = None  # a token sees this many tokens, itself included
    expanded: tuple[int, int] | None = None  # a latent head's unrotated key and value widths


@dataclass(frozen=True, slots=True)
class Latent:
    """How a latent-attention layer's compressed KV expands into each head's key and value."""

    norm: Norm
    key_up: Tensor  # [heads, unrotated dim, rank]
    value_up: Tensor  # [heads, value dim, rank]


@overload
def pack(weight: Tensor, dtype: torch.dtype = ...) -> Tensor: ...
@overload
def pack(weight: Fp8, dtype: torch.dtype = ...) -> Matrix: ...
def pack(weight: Matrix, dtype: torch.dtype = torch.float32) -> Matrix:
    """Lay a matrix out for its device.

    On the CPU that is oneDNN's layout, which multiplies 3x faster, and FP8 widens to `dtype`.
    """
    if isinstance(weight, Fp8):
        return weight.compact() if device.uses_triton(weight.values) else pack(weight.widen(dtype))
    if device.uses_triton(weight) or weight.dtype != torch.float32:
        return weight.contiguous()
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 16)
    return packed


def pack_each(weights: Matrix, dtype: torch.dtype = torch.float32) -> Matrix | tuple[Tensor, ...]:
    """`pack` for a stack of matrices, one for each expert."""
    if device.uses_triton(weights.values if isinstance(weights, Fp8) else weights):
        return pack(weights)
    return tuple(map(pack, weights.widen(dtype) if isinstance(weights, Fp8) else weights))
