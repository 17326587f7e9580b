"""RMSNorm, and matrix products with what comes just before and after them.

Inputs are [tokens, width] with adjacent columns. An op given `add_to` adds its result to that
contiguous tensor in place, and returns it.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.weights import Linear, Norm


def rms_norm(x: Tensor, norm: Norm, add_to: Tensor | None = None) -> Tensor:
    wide = x.float()
    inverse = torch.linalg.vecdot(wide, wide).div_(x.shape[-1]).add_(norm.eps).rsqrt_()
    y = (wide * inverse.unsqueeze(-1)).mul_(norm.weight).to(x.dtype)
    return y if add_to is None else add_to.add_(y)


def linear(x: Tensor, layer: Linear, add_to: Tensor | None = None) -> Tensor:
    if layer.norm is not None:
        x = rms_norm(x, layer.norm)
    y: Tensor
    if layer.weight.is_mkldnn:
        y = torch.ops.mkldnn._linear_pointwise(x, layer.weight, layer.bias, "none", [], "")
    else:
        y = F.linear(x, layer.weight, layer.bias)
    if layer.activation is not None:
        gate, up = y.chunk(2, -1)
        y = F.silu(gate) if layer.activation == "silu" else F.gelu(gate, approximate="tanh")
        y *= up
    if add_to is not None:
        return add_to.add_(y, alpha=layer.scale)
    return y if layer.scale == 1 else y.mul_(layer.scale)
