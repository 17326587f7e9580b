"""A whole mixture-of-experts block: norm, routing, the experts' MLPs and their weighted sum."""

import torch
from torch import Tensor

from baton.kernels.linear import linear, rms_norm
from baton.kernels.weights import Experts, Linear


def mixture(x: Tensor, experts: Experts, owners: Tensor, add_to: Tensor) -> Tensor:
    """Add the block's output to `add_to`, which may be `x`, and return it.

    Tokens whose `owners` entry is negative are padding, and reach no expert.
    """
    (live,) = torch.where(owners >= 0)
    x = rms_norm(x[live], experts.norm)
    weights, chosen = linear(x, Linear(experts.router)).float().softmax(-1).topk(experts.top_k)
    if experts.normalize:
        weights /= weights.sum(-1, keepdim=True)

    order = chosen.flatten().argsort(stable=True)
    tokens = order // experts.top_k
    inputs = x[tokens].split(chosen.flatten().bincount().tolist())
    outputs = [
        linear(linear(rows, Linear(gate_up, activation=experts.activation)), Linear(down))
        for rows, gate_up, down in zip(inputs, experts.gate_up, experts.down, strict=False)
        if len(rows)
    ]
    if not outputs:
        return add_to
    weighted = torch.cat(outputs) * weights.flatten()[order, None]
    total = weighted.new_zeros(add_to.shape).index_add_(0, live[tokens], weighted)
    return add_to.add_(total, alpha=experts.scale)
