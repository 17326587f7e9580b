"""Dense FP8 layers for several tokens, which are rounded to FP8 as well.

cuBLAS takes what it can. The rest runs as one expert that every token chose.
"""

from typing import cast

import torch
from torch import Tensor

from baton.kernels import device
from baton.kernels.fp8 import BLOCK, Fp8
from baton.kernels.gpu import rowwise
from baton.kernels.gpu.grouped import grouped
from baton.kernels.gpu.hopper import products
from baton.kernels.gpu.routing import Queues, empty_queues
from baton.kernels.weights import Linear, Norm

_LEAST_WAVES = 4  # of tiles over the processors, or too many stand idle during the last


def fp8_product(x: Tensor, norm: Norm | None, weight: Fp8) -> Tensor:
    if _suits_cublas(x, weight):
        return _cublas(*rowwise.quantize(x, norm), weight)[: len(x)]
    x = x if norm is None else rowwise.rms_norm(x, norm, None)
    return grouped(x, _stacked(weight), None, *_one_queue(x))[: len(x)]


def fused_mlp(x: Tensor, gate_up: Linear, down: Linear) -> Tensor | None:
    """Both products, with the gating and rounding inside the first. None if that does not suit."""
    first, second = gate_up.weight, down.weight
    if not (isinstance(first, Fp8) and isinstance(second, Fp8)) or gate_up.bias is not None:
        return None
    tiles = len(x) * len(first.values) // (2 * BLOCK * BLOCK)
    suited = products.suits(_stacked(first)) and _suits_cublas(x, second)
    if not suited or tiles < _LEAST_WAVES * device.gpu().processors:
        return None
    rounded = rowwise.quantize(x, gate_up.norm)
    values, scales = products.gated_rows(
        *rounded, _stacked(first), gate_up.activation, *_one_queue(x), len(rounded[0])
    )
    return _cublas(values, cast(Tensor, scales), second)[: len(x)]


def _suits_cublas(x: Tensor, weight: Fp8) -> bool:
    outputs, inputs = weight.values.shape
    whole = weight.scale_rows == BLOCK and outputs % BLOCK == 0 and inputs % (4 * BLOCK) == 0
    return whole and device.gpu().capability == 90 and x.dtype == torch.bfloat16


def _cublas(values: Tensor, scales: Tensor, weight: Fp8) -> Tensor:
    operands = (values, weight.values.T, scales.T, weight.scales.T)
    return torch._scaled_mm(*operands, out_dtype=torch.bfloat16)


def _stacked(weight: Fp8) -> Fp8:
    return Fp8(weight.values[None], weight.scales[None])


def _one_queue(x: Tensor) -> tuple[Queues, Tensor]:
    """A queue of all the tokens, and their places in it."""
    tokens = torch.arange(len(x), dtype=torch.int32, device=x.device)
    lengths = empty_queues(1, tokens).lengths
    lengths[0, 0].fill_(len(x))
    return Queues(lengths, tokens[None]), tokens[:, None]
