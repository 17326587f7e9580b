"""RMSNorm, and matrix products with what comes just before and after them.

Inputs are [tokens, width] with adjacent columns. An op given `add_to` adds its result to that
contiguous tensor in place, and returns it.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels import device
from baton.kernels.fp8 import Fp8
from baton.kernels.gpu import rowwise, thin
from baton.kernels.gpu.fp8_product import fp8_product, fused_mlp
from baton.kernels.gpu.gemv import gemv
from baton.kernels.weights import Activation, Linear, Norm


def rms_norm(x: Tensor, norm: Norm, add_to: Tensor | None = None) -> Tensor:
    if device.uses_triton(x):
        return rowwise.rms_norm(x, norm, add_to)
    wide = x.float()
    inverse = torch.linalg.vecdot(wide, wide).div_(x.shape[-1]).add_(norm.eps).rsqrt_()
    y = (wide * inverse.unsqueeze(-1)).mul_(norm.weight).to(x.dtype)
    return y if add_to is None else add_to.add_(y)


def linear(x: Tensor, layer: Linear, add_to: Tensor | None = None) -> Tensor:
    """The result has the weight's type, or that of `x` if it is FP8. `add_to` must not be `x`."""
    weight, bias = layer.weight, layer.bias
    if len(x) == 1 and device.uses_triton(x):
        return gemv(x, layer, add_to)
    if isinstance(weight, Fp8):
        return _finish(fp8_product(x, layer.norm, weight), bias, layer, add_to)
    x = (x if layer.norm is None else rms_norm(x, layer.norm)).to(weight.dtype)
    if weight.is_mkldnn:
        y = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    elif device.uses_triton(x) and thin.suits(x, weight):
        return thin.product(x, weight, layer, add_to)
    elif bias is None and layer.activation is None and add_to is not None:
        return add_to.addmm_(x, weight.T, alpha=layer.scale)
    else:
        y = F.linear(x, weight, bias)
    return _finish(y, None, layer, add_to)


def mlp(x: Tensor, gate_up: Linear, down: Linear, add_to: Tensor | None) -> Tensor:
    """A gated layer with a scale of 1, then a plain one with no norm. `add_to` may be `x`."""
    if (y := fused_mlp(x, gate_up, down)) is not None:
        return _finish(y, down.bias, down, add_to)
    return linear(linear(x, gate_up), down, add_to)


def _finish(y: Tensor, bias: Tensor | None, layer: Linear, add_to: Tensor | None) -> Tensor:
    y = y if bias is None else y.add_(bias)
    if layer.activation is not None:
        y = _gate(y, layer.activation)
    if add_to is not None:
        return add_to.add_(y, alpha=layer.scale)
    return y if layer.scale == 1 else y.mul_(layer.scale)


def _gate(y: Tensor, activation: Activation) -> Tensor:
    if device.uses_triton(y):
        return rowwise.gate(y, activation)
    gate, up = y.chunk(2, -1)
    return (F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")).mul_(up)
