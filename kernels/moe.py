"""A whole mixture-of-experts block: norm, routing, the experts' MLPs and their weighted sum."""

from typing import cast

import torch
from torch import Tensor

from baton.kernels import device
from baton.kernels.gpu import routing, rowwise
from baton.kernels.gpu.gemv import gemv
from baton.kernels.gpu.grouped import grouped
from baton.kernels.linear import linear, rms_norm
from baton.kernels.weights import Experts, Linear


def mixture(x: Tensor, experts: Experts, owners: Tensor, add_to: Tensor) -> Tensor:
    """Add the block's output to `add_to`, which may be `x`, and return it.

    Tokens whose `owners` entry is negative are padding, and reach no expert.
    """
    run = _triton_mixture if device.uses_triton(x) else _torch_mixture
    return run(x, experts, owners, add_to)


def _triton_mixture(x: Tensor, experts: Experts, owners: Tensor, add_to: Tensor) -> Tensor:
    count, norm = len(experts.router), None
    # While few tokens share an expert, each may as well read its own.
    alone = len(x) == 1 or 4 * len(x) * experts.top_k <= count
    queues = None if alone else routing.empty_queues(count, owners)
    if len(x) == 1:
        norm = experts.norm
    else:
        x = rms_norm(x, experts.norm)
    gate_up = Linear(cast(Tensor, experts.gate_up), norm=norm, activation=experts.activation)
    down = Linear(cast(Tensor, experts.down), scale=experts.scale)
    logits = linear(x, Linear(experts.router, norm=norm))
    chosen, shares = routing.route(logits, experts, owners, queues)
    if queues is None:
        return gemv(gemv(x, gate_up, None, chosen, shares), down, add_to, chosen)
    y = grouped(grouped(x, gate_up, queues, shares), down, queues, shares)
    rowwise.add_experts(y, owners, add_to)
    return add_to


def _torch_mixture(x: Tensor, experts: Experts, owners: Tensor, add_to: Tensor) -> Tensor:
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
