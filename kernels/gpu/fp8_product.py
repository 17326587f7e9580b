"""A dense FP8 layer's product for several tokens, which are rounded to FP8 as well."""

import torch
from torch import Tensor

from baton.kernels import device
from baton.kernels.fp8 import BLOCK, Fp8
from baton.kernels.gpu import rowwise
from baton.kernels.gpu.grouped import grouped
from baton.kernels.gpu.routing import Queues
from baton.kernels.weights import Linear, Norm


def fp8_product(x: Tensor, norm: Norm | None, weight: Fp8) -> Tensor:
    outputs, inputs = weight.values.shape
    whole = weight.scale_rows == BLOCK and outputs % BLOCK == 0 and inputs % (4 * BLOCK) == 0
    if whole and device.gpu().capability == 90 and x.dtype == torch.bfloat16:
        values, scales = rowwise.quantize(x, norm)
        y = torch._scaled_mm(values, weight.values.T, scales.T, weight.scales.T, out_dtype=x.dtype)
        return y[: len(x)]
    # What cuBLAS cannot scale by blocks runs as one expert that every token chose.
    tokens = torch.arange(len(x), dtype=torch.int32, device=x.device)
    queues = Queues(tokens.new_full((1, 1), len(x)), tokens[None])
    x = x if norm is None else rowwise.rms_norm(x, norm, None)
    layer = Linear(Fp8(weight.values[None], weight.scales[None]))
    return grouped(x, layer, queues, tokens[:, None])
