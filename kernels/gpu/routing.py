"""Choosing each token's experts, and listing each expert's tokens."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.gpu.launch import launch, padded, release, wait
from baton.kernels.weights import Experts


class Queues(NamedTuple):
    """Each expert's work, in no set order. A pair is `token * top_k + choice`."""

    lengths: Tensor  # [experts, 8], in column 0: atomic adds are faster when they lie apart
    pairs: Tensor  # [experts, tokens]


@dataclass(frozen=True)
class _Rule:
    experts: int
    top_k: int
    normalize: bool
    tile: tuple[int, int]  # experts, choices


def empty_queues(experts: int, owners: Tensor) -> Queues:
    return Queues(owners.new_zeros(experts, 8), owners.new_empty(experts, len(owners)))


def route(
    logits: Tensor, experts: Experts, owners: Tensor, queues: Queues | None
) -> tuple[Tensor, Tensor]:
    """The chosen experts (-1 for padding) and their shares, each [tokens, top_k]."""
    (tokens, count), top_k = logits.shape, experts.top_k
    chosen = owners.new_empty(tokens, top_k)
    shares = torch.empty_like(chosen, dtype=torch.float32)
    rule = _Rule(count, top_k, experts.normalize, (padded(count), padded(top_k)))
    lengths, pairs = queues or (None, None)
    launch(_route, (tokens,), logits, owners, chosen, shares, lengths, pairs, rule, num_warps=1)
    return chosen, shares


@triton.jit
def _route(
    Logits: tl.tensor, Owners: tl.tensor, Chosen: tl.tensor, Shares: tl.tensor,
    Lengths: tl.tensor, Pairs: tl.tensor, R: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0)
    expert, choice = tl.arange(0, R.tile[0]), tl.arange(0, R.tile[1])
    release()
    wait()
    live = tl.load(Owners + token) >= 0
    logits = tl.load(Logits + token * R.experts + expert, expert < R.experts, -float("inf"))
    scores = tl.softmax(logits.to(tl.float32))

    # Integers compare in one instruction a warp, and put even a NaN in some order.
    keys = tl.where(expert < R.experts, scores.to(tl.int32, bitcast=True) & 0x7FFFFFFF, -1)
    chosen, shares = tl.zeros_like(choice), tl.zeros(choice.shape, tl.float32)
    for rank in tl.static_range(tl.constexpr(R.top_k)):
        top = tl.max(keys)
        best = tl.min(tl.where(keys == top, expert, R.experts))
        keys = tl.where(expert == best, -1, keys)
        chosen = tl.where(choice == rank, best, chosen)
        shares = tl.where(choice == rank, top.to(tl.float32, bitcast=True), shares)
    if R.normalize:
        shares /= tl.sum(shares)

    pair, real = token * R.top_k + choice, choice < R.top_k
    chosen = tl.where(real, tl.where(live, chosen, -1), -1)
    tl.store(Chosen + pair, chosen, real)
    tl.store(Shares + pair, tl.where(live, shares, 0.0), real)
    if Lengths is not None:
        place = tl.atomic_add(Lengths + chosen * 8, 1, chosen >= 0, sem="relaxed")
        tl.store(Pairs + chosen * tl.num_programs(0) + place, pair, chosen >= 0)
