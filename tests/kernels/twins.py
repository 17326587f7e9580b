"""Runs an op twice: as torch code in float32, and as Triton kernels in the type under test."""

from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from baton.kernels import device

CUDA = torch.cuda.is_available()
DEVICE = "cuda" if CUDA else "cpu"
# The interpreter multiplies bfloat16 wrongly.
DTYPES = [torch.bfloat16, torch.float32] if CUDA else [torch.float16, torch.float32]
TOLERANCE = {torch.bfloat16: 1.5e-2, torch.float16: 2e-3, torch.float32: 1e-5}


@contextmanager
def pretend_gpu(gpu):
    """Send CPU tensors down the Triton path."""
    with patch.multiple(device, uses_triton=lambda _: True, gpu=lambda: gpu):
        yield


@contextmanager
def _interpreted():
    convert = interpreter._convert_float

    def convert_with_carry(values, source, target, mode):
        """The interpreter halves a number that rounds up to a power of two in FP8."""
        if target != tl.float8e4nv:
            return convert(values, source, target, mode)
        return torch.tensor(values).to(torch.float8_e4m3fn).view(torch.uint8).numpy()

    with (
        pretend_gpu(device.Gpu(4, 232448, 100)),
        patch.object(interpreter, "_convert_float", convert_with_carry),
        np.errstate(all="ignore"),  # padding holds NaN
    ):
        yield


def triton_path():
    return nullcontext() if CUDA else _interpreted()


def uneven(*shape):
    """Sizes that differ from one FP8 block to the next, so that a misplaced scale shows."""
    *stack, rows, columns = shape
    sizes = (torch.rand(*stack, rows // 128 + 1, columns // 128 + 1) * 3 - 2).exp()
    return sizes.repeat_interleave(128, -2).repeat_interleave(128, -1)[..., :rows, :columns]


class Twins:
    def __init__(self, dtype):
        self.dtype = dtype

    def randn(self, *shape, std=1.0):
        """Float32 values that the type under test holds exactly."""
        return (torch.randn(shape) * std).to(self.dtype).float()

    def put(self, tensor):
        return tensor.to(DEVICE, self.dtype if tensor.dtype == torch.float32 else None, copy=True)

    def check(self, compute, slack=1, rounding=0.0):
        """`compute(put)` passes its inputs through `put`, and returns one or more tensors.

        `rounding` is the relative error that rounding to FP8 adds.
        """
        expected = compute(torch.clone)
        with triton_path():
            actual = compute(self.put)
        if isinstance(expected, torch.Tensor):
            expected, actual = [expected], [actual]
        for want, got in zip(expected, actual, strict=True):
            self.assert_close(got, want, slack + rounding / TOLERANCE[self.dtype])

    def assert_close(self, got, want, slack=1):
        """Row by row, so that one wrong token cannot hide among many."""
        assert got.shape == want.shape
        got, want = got.cpu().double(), want.double()
        assert torch.equal(got.isnan(), want.isnan())
        error = (got - want).nan_to_num().norm(dim=-1)
        limit = slack * TOLERANCE[self.dtype] * want.nan_to_num().norm(dim=-1)
        assert (error <= limit).all(), f"{(error / limit).nan_to_num().max():.3g}x the tolerance"
