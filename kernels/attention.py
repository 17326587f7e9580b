"""Causal attention over a paged cache, from the fused q, k, v projection to the heads' outputs.

Only the blocks that a token attends to, up to its own slot, can reach its output. All other slots
and block table entries may hold anything.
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
from baton.kernels.cache import Rows, is_latent, row_width
from baton.kernels.gpu.attention import TritonAttention
from baton.kernels.linear import rms_norm
from baton.kernels.weights import Heads, Latent, Norm


class Attend(Protocol):
    def __call__(
        self, qkv: Tensor, layer: int, q_norm: Norm | None = None, k_norm: Norm | None = None
    ) -> Tensor:
        """Norm and rotate q and k, write k and v to the cache, and attend.

        `qkv` is [tokens, (heads + 2 * kv_heads) * dim], and is overwritten. The result is
        [tokens, heads * dim], and zero for padding. The norms come as a pair with one `eps`.
        """


def plan_attention(
    batch: Batch, cache: Tensor, block_table: Tensor, heads: Heads, dtype: torch.dtype | None = None
) -> Attend:
    """Do once for a step the work that all layers with these `heads` share.

    `dtype` is that of the layers, if it is not the cache's.
    """
    if device.uses_triton(cache):
        return TritonAttention(batch, cache, block_table, heads, dtype or cache.dtype)
    return _TorchAttention(batch, cache, block_table, heads)


def attend_latent(attend: Attend, q: Tensor, kv: Tensor, layer: int, latent: Latent) -> Tensor:
    """Attend over a latent cache, with the up projections moved onto the queries and the outputs.

    `q` is [tokens, heads * (unrotated dim + rotary dim)] and `kv` is [tokens, rank + rotary dim],
    neither yet normed or rotated. The result is [tokens, heads * value dim].
    """
    heads, unrotated, rank = latent.key_up.shape
    by_head = q.unflatten(1, (heads, -1)).transpose(0, 1)
    fused = kv.new_empty(len(kv), heads + 1, kv.shape[1])
    queries = fused[:, :heads].transpose(0, 1)
    torch.bmm(by_head[..., :unrotated], latent.key_up, out=queries[..., :rank])
    queries[..., rank:], fused[:, heads] = by_head[..., unrotated:], kv
    attended = attend(fused.flatten(1), layer, None, latent.norm).unflatten(1, (heads, rank))
    out = kv.new_empty(len(kv), heads, latent.value_up.shape[1])
    torch.bmm(attended.transpose(0, 1), latent.value_up.mT, out=out.transpose(0, 1))
    if isinstance(attend, TritonAttention) and attend.expansion:
        attend.expansion.attend(q, fused.flatten(1), layer, latent, out)
    return out.flatten(1)


@dataclass(frozen=True, slots=True)
class _Group:
    """Segments of one count and of like context, which attend as one padded batch."""

    tokens: Tensor  # [segments * count]
    keys: Tensor  # [segments * kv_heads * keys], as rows of the cache
    mask: Tensor  # [segments, 1, count, keys]


class _TorchAttention:
    def __init__(self, batch: Batch, cache: Tensor, block_table: Tensor, heads: Heads) -> None:
        _, self._kv_heads, layers, planes, block_size, _ = cache.shape
        self._heads, self._rows = heads, Rows(cache)
        self._width, self._latent = row_width(cache), is_latent(cache)
        head_rows = layers * planes * block_size

        def locate(rows: Tensor, positions: Tensor) -> Tensor:
            """The first layer's keys at [n, m] positions, as [n, kv_heads, m] rows of the cache."""
            blocks = block_table[rows[:, None], positions // block_size].long()
            head = blocks[:, None] * self._kv_heads + torch.arange(self._kv_heads)[:, None]
            return head * head_rows + positions[:, None] % block_size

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
            _group(batch, members, count, window, locate) for (count, _), members in alike.items()
        ]

    def __call__(
        self, qkv: Tensor, layer: int, q_norm: Norm | None = None, k_norm: Norm | None = None
    ) -> Tensor:
        heads, kv_heads, width = self._heads.count, self._kv_heads, self._width
        rotated = self._cos.shape[-1]
        dim = width - rotated if self._latent else width
        live = qkv[: self._live].unflatten(1, (-1, width))
        q, k, v = live[:, :heads], live[:, heads : heads + kv_heads], live[:, heads + kv_heads :]
        for part, norm in ((q, q_norm), (k[..., :dim], k_norm)):
            if norm is not None:
                part.copy_(rms_norm(part, norm))
        qk = live[:, : heads + kv_heads, -rotated:]
        qk.copy_(torch.addcmul(qk * self._cos, qk.roll(rotated // 2, -1), self._sin))
        pages = [layer] if self._latent else [2 * layer, 2 * layer + 1]
        for page, new in zip(pages, (k, v), strict=False):
            self._rows.write(page, self._slots, new)

        out = qkv.new_zeros(len(qkv), heads, dim)
        for group in self._groups:
            segments, _, count, _ = group.mask.shape
            queries = q[group.tokens].view(segments, count, heads, width).transpose(1, 2)
            if count == 1:  # query heads stand in for tokens, so that each KV head is read once
                queries = queries.reshape(segments, kv_heads, -1, width)
            context = [
                self._rows.read(page, group.keys, qkv.dtype).view(segments, kv_heads, -1, width)
                for page in pages
            ]
            attended = F.scaled_dot_product_attention(
                queries, context[0], context[-1], group.mask.to(qkv.dtype),
                scale=self._heads.scale, enable_gqa=True,
            )  # fmt: skip
            attended = attended.transpose(1, 2) if count > 1 else attended
            out[group.tokens] = attended.reshape(-1, heads, width)[..., :dim]
        return out.flatten(1)


def _group(
    batch: Batch,
    members: list[int],
    count: int,
    window: int,
    locate: Callable[[Tensor, Tensor], Tensor],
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
        mask=torch.zeros(hidden.shape).masked_fill_(hidden, -torch.inf),
    )
