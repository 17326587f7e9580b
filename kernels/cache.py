"""The KV cache's format: one contiguous tensor, [block, kv_head, layer, K|V, token, dim].

A *page* is one [token, dim] matrix. A latent cache has one page where others have K and V: each row
is a key whose last columns are rotated and whose others are also the value. In an FP8 cache a page
holds its e4m3 rows and then a float32 scale for each, so the last dimension is 4 longer.
"""

import torch
from torch import Tensor

from baton.kernels import fp8

_SCALE_BYTES = 4


def stored_width(width: int, dtype: torch.dtype) -> int:
    """The cache's last dimension, for rows of this many numbers."""
    if dtype != fp8.E4M3:
        return width
    if width % _SCALE_BYTES:
        raise ValueError(f"an FP8 KV cache needs a head size that 4 divides, not {width}")
    return width + _SCALE_BYTES


def row_width(cache: Tensor) -> int:
    return cache.shape[-1] - (_SCALE_BYTES if cache.dtype == fp8.E4M3 else 0)


def is_latent(cache: Tensor) -> bool:
    return cache.shape[3] == 1


class Rows:
    """Torch access to a cache's rows, numbered through its pages from `first_page` on."""

    def __init__(self, cache: Tensor) -> None:
        self._size, self._width = cache.shape[4], row_width(cache)
        self._rows = cache.view(-1, cache.shape[-1])
        self._scales = None
        if cache.dtype == fp8.E4M3:
            pages, split = cache.flatten(0, 3).flatten(1), self._size * self._width
            self._rows = pages[:, :split].unflatten(1, (self._size, self._width))
            self._scales = pages[:, split:].view(torch.float32)[..., None]

    def read(self, first_page: int, rows: Tensor, dtype: torch.dtype) -> Tensor:
        if self._scales is None:
            return self._rows[first_page * self._size :].index_select(0, rows)
        at = first_page + rows // self._size, rows % self._size
        return (self._rows[at].float() * self._scales[at]).to(dtype)

    def write(self, first_page: int, rows: Tensor, values: Tensor) -> None:
        if self._scales is None:
            self._rows[first_page * self._size :][rows] = values
        else:
            at = first_page + rows // self._size, rows % self._size
            self._rows[at], self._scales[at] = fp8.scaled(values, -1)
