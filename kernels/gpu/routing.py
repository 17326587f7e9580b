"""Choosing each token's experts, and listing each expert's tokens."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.gpu.launch import launch, load_upto, padded, release, wait
from baton.kernels.weights import Experts, Groups

SPACING = tl.constexpr(8)  # atomic adds are faster when their counters lie apart
_NEVER = tl.constexpr(-(2**31))


class Queues(NamedTuple):
    """Each expert's work, in no set order. A pair is `token * top_k + choice`."""

    lengths: Tensor  # [experts, SPACING], in column 0. Kernels count claimed tiles beside it.
    pairs: Tensor  # [experts, tokens]

    def most_tiles(self, pairs: int, rows: int) -> int:
        """That so many pairs can fill, if each queue starts a new tile of `rows`."""
        return pairs // rows + min(len(self.pairs), pairs)


@dataclass(frozen=True)
class _Rule:
    experts: int
    first: int
    held: int
    top_k: int
    sigmoid: bool
    normalize: bool
    groups: Groups | None
    spans: tuple[int, int, int]  # experts, choices and groups, padded


def empty_queues(experts: int, owners: Tensor) -> Queues:
    return Queues(owners.new_zeros(experts, SPACING.value), owners.new_empty(experts, len(owners)))


def route(
    logits: Tensor, experts: Experts, held: int, owners: Tensor, queues: Queues | None
) -> tuple[Tensor, Tensor]:
    """The chosen experts and their shares, each [tokens, top_k].

    Experts count from the first one held. Others, and those of padding, are -1.
    """
    (tokens, count), top_k, groups = logits.shape, experts.top_k, experts.groups
    chosen = owners.new_empty(tokens, top_k)
    shares = torch.empty_like(chosen, dtype=torch.float32)
    spans = (padded(count), padded(top_k), padded(groups.count if groups else 1))
    sigmoid = experts.scoring == "sigmoid"
    launch(
        _route, (tokens,), logits, experts.bias, owners, chosen, shares, *(queues or (None, None)),
        _Rule(count, experts.first, held, top_k, sigmoid, experts.normalize, groups, spans),
        num_warps=1,
    )  # fmt: skip
    return chosen, shares


@triton.jit
def _ordered(merits: tl.tensor, eligible: tl.tensor) -> tl.tensor:
    """Integers in the order of these floats: a warp finds their maximum in one instruction."""
    bits = merits.to(tl.int32, bitcast=True)
    return tl.where(eligible, tl.maximum(bits ^ (bits >> 31) & 0x7FFFFFFF, _NEVER + 1), _NEVER)


@triton.jit
def _take_best(keys: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    best = tl.min(tl.where(keys == tl.max(keys), index, keys.numel))
    return best, tl.where(index == best, _NEVER, keys)


@triton.jit
def _in_best_groups(merits: tl.tensor, expert: tl.tensor, R: tl.constexpr) -> tl.tensor:
    group, home = tl.arange(0, R.spans[2]), expert // (R.experts // R.groups.count)
    members = tl.where(home[None, :] == group[:, None], merits[None, :], -float("inf"))
    scores, best = tl.max(members, 1, return_indices=True)
    if R.groups.scored_by == 2:
        scores += tl.max(tl.where(expert[None, :] == best[:, None], -float("inf"), members), 1)
    keys, kept = _ordered(scores, group < R.groups.count), expert < 0
    for _ in tl.static_range(tl.constexpr(R.groups.kept)):
        winner, keys = _take_best(keys, group)
        kept |= home == winner
    return kept


@triton.jit
def _route(
    Logits: tl.tensor, Bias: tl.tensor, Owners: tl.tensor, Chosen: tl.tensor, Shares: tl.tensor,
    Lengths: tl.tensor, Pairs: tl.tensor, R: tl.constexpr,
) -> None:  # fmt: skip
    token, expert, choice = tl.program_id(0), tl.arange(0, R.spans[0]), tl.arange(0, R.spans[1])
    release()
    live = tl.load(Owners + token) >= 0
    bias = 0.0 if Bias is None else load_upto(Bias, expert, R.experts)
    wait()
    eligible = expert < R.experts
    logits = tl.load(Logits + token * R.experts + expert, eligible, -float("inf")).to(tl.float32)
    scores = tl.sigmoid(logits) if R.sigmoid else tl.softmax(logits)
    if R.groups is not None:
        eligible = _in_best_groups(scores + bias, expert, R)
    keys, chosen = _ordered(scores + bias, eligible), tl.zeros_like(choice)
    for rank in tl.static_range(tl.constexpr(R.top_k)):
        best, keys = _take_best(keys, expert)
        chosen = tl.where(choice == rank, best, chosen)

    pair, real = token * R.top_k + choice, choice < R.top_k
    shares = tl.where(real, tl.gather(scores, chosen, 0), 0.0)
    if R.normalize:
        shares /= tl.sum(shares) + 1e-20
    chosen = tl.where(live, chosen - R.first, -1)
    here = real & (chosen >= 0) & (chosen < R.held)
    tl.store(Chosen + pair, tl.where(here, chosen, -1), real)
    tl.store(Shares + pair, tl.where(here, shares, 0.0), real)
    if Lengths is not None:
        place = tl.atomic_add(Lengths + chosen * SPACING, 1, here, sem="relaxed")
        tl.store(Pairs + chosen * tl.num_programs(0) + place, pair, here)
