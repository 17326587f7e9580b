"""Causal attention over a paged cache, from the fused q, k, v projection to the heads' outputs.

The cache is one contiguous tensor, [block, kv_head, layer, K|V, token, dim]. Only slots and block
table entries that a token attends to can reach its output, so the rest may hold anything.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels import device
from baton.kernels.batch import Batch
from baton.kernels.gpu.attention import TritonAttention
from baton.kernels.linear import rms_norm
from baton.kernels.weights import Heads, Norm

__all__ = ["Attend", "Heads", "plan_attention"]


class Attend(Protocol):
    def __call__(
        self, qkv: Tensor, layer: int, q_norm: Norm | None = None, k_norm: Norm | None = None
    ) -> Tensor:
        """Norm and rotate q and k, write k and v to the cache, and attend.

        `qkv` is [tokens, (heads + 2 * kv_heads) * dim], and is overwritten. The result is
        [tokens, heads * dim], and zero for padding.
        """


def plan_attention(batch: Batch, cache: Tensor, block_table: Tensor, heads: Heads) -> Attend:
    """Do once for a step the work that all layers with these `heads` share."""
    kind = TritonAttention if device.uses_triton(cache) else _TorchAttention
    return kind(batch, cache, block_table, heads)


@dataclass(frozen=True, slots=True)
class _Group:
    """Segments of one count and of like context, which attend as one padded batch."""

    tokens: Tensor  # [segments * count]
    keys: Tensor  # [segments * kv_heads * keys], as rows of the cache
    mask: Tensor  # [segments, 1, count, keys]


class _TorchAttention:
    def __init__(self, batch: Batch, cache: Tensor, block_table: Tensor, heads: Heads) -> None:
        _, self._kv_heads, layers, _, self._block_size, dim = cache.shape
        self._heads = heads
        self._rows = cache.view(-1, dim)
        head_rows = layers * 2 * self._block_size

        def locate(rows: Tensor, positions: Tensor) -> Tensor:
            """The first layer's keys at [n, m] positions, as [n, kv_heads, m] rows of the cache."""
            blocks = block_table[rows[:, None], positions // self._block_size].long()
            head = blocks[:, None] * self._kv_heads + torch.arange(self._kv_heads)[:, None]
            return head * head_rows + positions[:, None] % self._block_size

        self._live = int(batch.ends[-1])
        positions = batch.positions[: self._live, None]
        self._slots = locate(batch.segments[batch.owners[: self._live], 0], positions)[..., 0]
        cos, sin = heads.rotary[positions].chunk(2, -1)
        self._cos, self._sin = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)

        window = heads.window or len(heads.rotary)
        alike = defaultdict(list)
        for index, (start, count) in enumerate(batch.segments[:, 1:3].tolist()):
            if count:
                alike[count, (min(start, window) // 128).bit_length()].append(index)
        self._groups = [
            _group(batch, members, count, window, locate, cache.dtype)
            for (count, _), members in alike.items()
        ]

    def __call__(
        self, qkv: Tensor, layer: int, q_norm: Norm | None = None, k_norm: Norm | None = None
    ) -> Tensor:
        heads, kv_heads, dim = self._heads.count, self._kv_heads, self._rows.shape[1]
        qk, v = qkv[: self._live].unflatten(1, (-1, dim)).split([heads + kv_heads, kv_heads], 1)
        for part, norm in ((qk[:, :heads], q_norm), (qk[:, heads:], k_norm)):
            if norm is not None:
                part.copy_(rms_norm(part, norm))
        qk = torch.addcmul(qk * self._cos, qk.roll(dim // 2, -1), self._sin).to(qkv.dtype)
        q, k = qk.split([heads, kv_heads], 1)
        keys = self._rows[2 * layer * self._block_size :]
        values = keys[self._block_size :]
        keys[self._slots], values[self._slots] = k, v

        out = qkv.new_zeros(len(qkv), heads, dim)
        for group in self._groups:
            segments, _, count, _ = group.mask.shape
            queries = q[group.tokens].view(segments, count, heads, dim).transpose(1, 2)
            if count == 1:  # query heads stand in for tokens, so that each KV head is read once
                queries = queries.reshape(segments, kv_heads, -1, dim)
            attended = F.scaled_dot_product_attention(
                queries,
                keys.index_select(0, group.keys).view(segments, kv_heads, -1, dim),
                values.index_select(0, group.keys).view(segments, kv_heads, -1, dim),
                group.mask,
                scale=self._heads.scale,
                enable_gqa=True,
            )
            attended = attended.transpose(1, 2) if count > 1 else attended
            out[group.tokens] = attended.reshape(-1, heads, dim)
        return out.flatten(1)


def _group(
    batch: Batch,
    members: list[int],
    count: int,
    window: int,
    locate: Callable[[Tensor, Tensor], Tensor],
    dtype: torch.dtype,
) -> _Group:
    rows, starts = batch.segments[members, :2].unbind(1)
    queries = starts[:, None] + torch.arange(count)
    first, last = (queries[:, :1] - window + 1).clamp(min=0), queries[:, -1:]
    keys = first + torch.arange(int((last - first).max()) + 1)
    behind = queries[:, None, :, None] - keys[:, None, None, :]
    hidden = (behind < 0) | (behind >= window)
    return _Group(
        tokens=(batch.ends[members][:, None] - count + torch.arange(count)).flatten(),
        # Padding repeats the last key: a mask does not hide an unused slot's NaN.
        keys=locate(rows, torch.minimum(keys, last)).flatten(),
        mask=torch.zeros(hidden.shape, dtype=dtype).masked_fill_(hidden, -torch.inf),
    )
