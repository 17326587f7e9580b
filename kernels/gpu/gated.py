"""A gated layer's matrix product and its gating in one kernel, which wins on long prompts."""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from baton.kernels import device
from baton.kernels.gpu.launch import launch, release, wait
from baton.kernels.gpu.rowwise import gated
from baton.kernels.weights import Activation

_MIN_TOKENS = 2048
_TILE = tl.constexpr(128)  # tokens, and outputs
_DEPTH = tl.constexpr(64)
_BAND = tl.constexpr(16)  # tiles of tokens that stay in the L2 cache while the weight passes by


def pays(x: Tensor, weight: Tensor) -> bool:
    """Whether `gated_product` can run this layer, and beats cuBLAS and a separate gating."""
    if len(x) < _MIN_TOKENS or not device.uses_triton(x) or device.gpu().capability != 90:
        return False
    aligned = x.is_contiguous() and weight.shape[1] % 8 == 0 and len(weight) % 16 == 0
    return aligned and weight.itemsize == 2


def gated_product(x: Tensor, weight: Tensor, activation: Activation) -> Tensor:
    outputs, tile, depth = len(weight) // 2, _TILE.value, _DEPTH.value
    out = x.new_empty(len(x), outputs)
    launch(
        _gated_product, (device.gpu().processors,),
        TensorDescriptor.from_tensor(x, [tile, depth]),
        TensorDescriptor.from_tensor(weight, [tile, depth]),
        TensorDescriptor.from_tensor(out, [tile, tile]),
        len(x), outputs, x.shape[1], activation, num_warps=8, num_stages=4,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["tokens"])
def _gated_product(
    X: tl.tensor, Weight: tl.tensor, Out: tl.tensor, tokens: tl.tensor,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    down, across = tl.cdiv(tokens, _TILE), tl.cdiv(OUTPUTS, _TILE)
    release()
    wait()
    for tile in range(tl.program_id(0), down * across, tl.num_programs(0)):
        band = tile // (across * _BAND) * _BAND
        index, height = tile - band * across, tl.minimum(down - band, _BAND)
        token, output = (band + index % height) * _TILE, index // height * _TILE
        gate, up = tl.zeros([_TILE, _TILE], tl.float32), tl.zeros([_TILE, _TILE], tl.float32)
        for start in range(0, INPUTS, _DEPTH):
            x = X.load([token, start])
            gate = tl.dot(x, Weight.load([output, start]).T, gate)
            up = tl.dot(x, Weight.load([OUTPUTS + output, start]).T, up)
        Out.store([token, output], gated(gate, up, ACTIVATION).to(Out.dtype))
