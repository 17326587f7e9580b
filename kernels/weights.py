"""Weights in the form that the ops take. Build each once, on the device that will compute."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from baton.kernels import device

Activation = Literal["silu", "gelu_tanh"]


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

    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None
    norm: Norm | None = None
    activation: Activation | None = None
    scale: float = 1.0


@dataclass(frozen=True, slots=True)
class Experts:
    """A mixture of gated MLPs behind one norm. Pass each weight through `pack` or `pack_each`."""

    norm: Norm
    router: Tensor  # [experts, hidden]
    gate_up: Tensor | tuple[Tensor, ...]  # [experts, 2 * width, hidden]
    down: Tensor | tuple[Tensor, ...]  # [experts, hidden, width]
    top_k: int
    normalize: bool = True  # make the chosen experts' softmax weights sum to 1
    activation: Activation = "silu"
    scale: float = 1.0


@dataclass(frozen=True, slots=True)
class Heads:
    """What a kind of attention layer has, beyond the shape of the cache."""

    count: int  # of query heads
    scale: float  # of the scores
    rotary: Tensor  # [positions, dim] float32: dim / 2 cosines, then their sines
    window: int | None = None  # a token sees this many tokens, itself included


def pack(weight: Tensor) -> Tensor:
    """Lay a matrix out for its device. On the CPU, oneDNN's layout multiplies 3x faster."""
    if device.uses_triton(weight) or weight.dtype != torch.float32:
        return weight.contiguous()
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 16)
    return packed


def pack_each(weights: Tensor) -> Tensor | tuple[Tensor, ...]:
    """`pack` for a stack of matrices, one for each expert."""
    return weights.contiguous() if device.uses_triton(weights) else tuple(map(pack, weights))
