"""RMSNorm, and matrix products with what comes just before and after them.

Inputs are [tokens, width] with adjacent columns. An op given `add_to` adds its result to that
contiguous tensor in place, and returns it.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels import device
from baton.kernels.gpu import rowwise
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
    if len(x) == 1 and device.uses_triton(x):
        return gemv(x, layer, add_to)
    if layer.norm is not None:
        x = rms_norm(x, layer.norm)
    y: Tensor
    if layer.weight.is_mkldnn:
        y = torch.ops.mkldnn._linear_pointwise(x, layer.weight, layer.bias, "none", [], "")
    elif add_to is not None and layer.bias is None and layer.activation is None:
        return add_to.addmm_(x, layer.weight.T, alpha=layer.scale)
    else:
        y = F.linear(x, layer.weight, layer.bias)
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
