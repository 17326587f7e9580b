"""The collectives that join the ranks of a worker: NCCL between GPUs, and gloo on the CPU."""

import os

import torch
import torch.distributed as dist
from torch import Tensor

from baton.engine.models.sharding import Share


def meet(share: Share, device: torch.device, file: int) -> None:
    """Ranks find each other through an open `file`, and talk only within their host."""
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        init_method=f"file:///proc/self/fd/{file}",
        rank=share.rank,
        world_size=share.ranks,
    )


def summed(part: Tensor, share: Share) -> Tensor:
    """Add up all ranks' parts, in place."""
    if share.ranks > 1:
        dist.all_reduce(part)
    return part


def joined(part: Tensor, share: Share) -> Tensor:
    """All ranks' parts, side by side."""
    if share.ranks == 1:
        return part
    parts = [torch.empty_like(part) for _ in range(share.ranks)]
    dist.all_gather(parts, part)
    return torch.cat(parts, -1)
