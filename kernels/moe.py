"""A whole mixture-of-experts block: norm, routing, the experts' MLPs and their weighted sum."""

from typing import cast

import torch
from torch import Tensor

from baton.kernels import device
from baton.kernels.gpu import routing, rowwise
from baton.kernels.gpu.gemv import gemv
from baton.kernels.gpu.grouped import grouped
from baton.kernels.gpu.hopper import products
from baton.kernels.gpu.launch import operands
from baton.kernels.linear import linear, rms_norm
from baton.kernels.weights import Experts, Linear, Matrix

_SHORT_QUEUE = 64  # up to this many pairs for each expert, memory is the bound


def mixture(x: Tensor, experts: Experts, owners: Tensor, add_to: Tensor) -> Tensor:
    """Add the block's output to `add_to`, which may be `x`, and return it.

    Tokens whose `owners` entry is negative are padding, and reach no expert.
    """
    run = _triton_mixture if device.uses_triton(x) else _torch_mixture
    return run(x, experts, owners, add_to)


def _triton_mixture(x: Tensor, experts: Experts, owners: Tensor, add_to: Tensor) -> Tensor:
    norm = experts.norm if len(x) == 1 else None
    gate_up = Linear(cast(Matrix, experts.gate_up), norm=norm, activation=experts.activation)
    down = Linear(cast(Matrix, experts.down), scale=experts.scale)
    held = len(operands(down.weight)[0])
    # While few tokens share an expert, each may as well read its own.
    apart = len(x) == 1 or 4 * len(x) * experts.top_k <= len(experts.router)
    queues = None if apart else routing.empty_queues(held, owners)

    x = x if norm else rms_norm(x, experts.norm)
    logits = linear(x, Linear(experts.router, norm=norm))
    chosen, shares = routing.route(logits, experts, held, owners, queues)
    if queues is None:
        return gemv(gemv(x, gate_up, None, chosen, shares), down, add_to, chosen)
    places = chosen  # each chosen expert gives way to the pair's row of `y`, and -1 stays
    first, second, activation = gate_up.weight, down.weight, experts.activation
    if places.numel() > _SHORT_QUEUE * held and products.suits(first, second):
        y = products.mlps(x, first, second, activation, queues, places)
    else:
        y = grouped(grouped(x, first, activation, queues, places), second, None, queues, places)
    rowwise.add_experts(y, places, shares, experts.scale, add_to)
    return add_to


def _torch_mixture(x: Tensor, experts: Experts, owners: Tensor, add_to: Tensor) -> Tensor:
    gate_ups, downs = (cast(tuple[Tensor, ...], w) for w in (experts.gate_up, experts.down))
    (live,) = torch.where(owners >= 0)
    x = rms_norm(x[live], experts.norm)
    chosen, shares = _route(linear(x, Linear(experts.router)).float(), experts)
    chosen = chosen.flatten() - experts.first
    (pairs,) = torch.where((chosen >= 0) & (chosen < len(downs)))
    if not len(pairs):
        return add_to

    pairs = pairs[chosen[pairs].argsort(stable=True)]
    tokens = pairs // experts.top_k
    inputs = x[tokens].split(chosen[pairs].bincount(minlength=len(downs)).tolist())
    outputs = [
        linear(linear(rows, Linear(gate_up, activation=experts.activation)), Linear(down))
        for rows, gate_up, down in zip(inputs, gate_ups, downs, strict=True)
        if len(rows)
    ]
    weighted = torch.cat(outputs) * shares.flatten()[pairs, None]
    total = weighted.new_zeros(add_to.shape).index_add_(0, live[tokens], weighted)
    return add_to.add_(total, alpha=experts.scale)


def _route(logits: Tensor, experts: Experts) -> tuple[Tensor, Tensor]:
    scores = logits.softmax(-1) if experts.scoring == "softmax" else logits.sigmoid()
    merits = scores if experts.bias is None else scores + experts.bias
    if groups := experts.groups:
        merits = merits.unflatten(1, (groups.count, -1))
        best = merits.topk(groups.scored_by).values.sum(-1).topk(groups.kept).indices
        dropped = merits.new_full(merits.shape[:2], -torch.inf).scatter_(1, best, 0)
        merits = (merits + dropped[..., None]).flatten(1)
    chosen = merits.topk(experts.top_k).indices
    shares = scores.gather(1, chosen)
    return chosen, shares / (shares.sum(1, keepdim=True) + 1e-20) if experts.normalize else shares
