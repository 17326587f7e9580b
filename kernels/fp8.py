"""Matrices in 8-bit floats, with a float32 scale for each block."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

E4M3 = torch.float8_e4m3fn
LARGEST = 448.0
BLOCK = 128


@dataclass(frozen=True, slots=True)
class Fp8:
    """A scale covers 128 columns, of either 128 rows or one. A last block may be smaller."""

    values: Tensor  # [..., rows, columns] e4m3
    scales: Tensor  # [..., rows or ceil(rows / 128), ceil(columns / 128)] float32

    @property
    def scale_rows(self) -> int:
        return 1 if self.scales.shape[-2] == self.values.shape[-2] else BLOCK

    def by_row(self) -> "Fp8":
        """With scales for each row, so that rows can be sliced and joined anywhere."""
        scales = self.scales.repeat_interleave(self.scale_rows, -2)
        return Fp8(self.values, scales[..., : self.values.shape[-2], :])

    def compact(self) -> "Fp8":
        """Contiguous, and with one scale for each whole block if its rows agree."""
        rows = self.by_row()
        blocks = Fp8(self.values, rows.scales[..., ::BLOCK, :])
        best = blocks if torch.equal(blocks.by_row().scales, rows.scales) else rows
        return Fp8(self.values.contiguous(), best.scales.contiguous())

    def widen(self, dtype: torch.dtype) -> Tensor:
        scales = self.by_row().scales.repeat_interleave(BLOCK, -1)
        return (self.values.float() * scales[..., : self.values.shape[-1]]).to(dtype)


def quantize(weight: Tensor) -> Fp8:
    """Scale each block of [..., rows, columns] to the full range of e4m3."""
    *_, rows, columns = weight.shape
    blocks = F.pad(weight, (0, -columns % BLOCK, 0, -rows % BLOCK))
    blocks = blocks.unflatten(-1, (-1, BLOCK)).unflatten(-3, (-1, BLOCK))
    values, scales = scaled(blocks, (-3, -1))
    values = values.flatten(-2).flatten(-3, -2)[..., :rows, :columns]
    return Fp8(values, scales[..., 0, :, 0])


def scaled(x: Tensor, dims: int | tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """`x` as e4m3 values, and the scales that they share along `dims`."""
    scales = x.abs().amax(dims, keepdim=True).float().clamp_(min=1e-12) / LARGEST
    return (x / scales).to(E4M3), scales
