"""Loads a model onto this worker's devices, sizes its KV pool, and readies it to serve."""

import hashlib
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor

from baton.engine.compute.costs import measure_costs
from baton.engine.compute.followers import Followers
from baton.engine.compute.rank import Rank, new_pool
from baton.engine.compute.runner import ModelRunner
from baton.engine.models.sharding import Share, check_ranks
from baton.engine.plan import KvRegion, Runner, StepCosts
from baton.protocol.model import ModelSpec
from baton.protocol.settings.worker import WorkerSettings

PROTOCOL_VERSION = 1  # of what workers say to each other, and of the layout of a block


@dataclass(frozen=True, slots=True)
class Compute:
    runner: Runner
    draft: Runner | None  # takes the same rows and block ids, and has KV of its own
    costs: StepCosts
    shards: list[tuple[KvRegion, Tensor]]  # each rank's pool, also as uint8 [blocks, block_bytes]
    fingerprint: str  # workers can use each other's KV only if theirs are equal
    block_size: int
    blocks: int
    rows: int
    step_tokens: int  # a step holds these, and one token and its drafts for each row
    context_len: int
    overlap: bool
    close: Callable[[], None]  # ends the other ranks' processes


def load_compute(
    spec: ModelSpec,
    settings: WorkerSettings,
    *,
    gpu_share: float,
    progress: Callable[[str], None],
    ranks: int = 1,
) -> Compute:
    """With several `ranks`, start a process for each but the first. They live and die together."""
    whole_experts = settings.engine.expert_parallel
    check_ranks(spec, ranks, expert_parallel=whole_experts)
    shares = [Share(rank, ranks, whole_experts) for rank in range(ranks)]
    first = Rank(spec, settings, shares[0], gpu_share)
    with ExitStack() as cleanup, first.budget.explain_exhaustion():
        followers = Followers(first, shares[1:], gpu_share)
        cleanup.callback(followers.close)
        first.load(progress)
        local = first.runners[0]
        followers.meet()
        progress("compiling kernels" if first.on_gpu else "sizing the KV pool")
        blocks = min([first.count_blocks(), *followers.answers()])
        progress("warming up")
        pools = [new_pool(blocks, local.block_bytes, first.device), *followers.give_pools(blocks)]
        first.start(pools[0])
        followers.answers()
        runner = followers if ranks > 1 else local
        costs = measure_costs(runner, local)
        cleanup.pop_all()

    capacity, kv_heads = first.capacity, local.model.architecture.kv_heads
    return Compute(
        runner=runner,
        draft=first.runners[1] if len(first.runners) > 1 else None,
        costs=costs,
        shards=[
            (_region(pool, share.of(kv_heads)), pool)
            for pool, share in zip(pools, shares, strict=True)
        ],
        fingerprint=_fingerprint(spec, settings, local),
        block_size=capacity.block_size,
        blocks=blocks,
        rows=capacity.rows,
        step_tokens=capacity.tokens - capacity.samples,
        context_len=capacity.context_len,
        overlap=first.on_gpu if settings.engine.overlap is None else settings.engine.overlap,
        close=followers.close,
    )


def _region(pool: Tensor, heads: range) -> KvRegion:
    blocks, block_bytes = pool.shape
    return KvRegion(
        pool.data_ptr(), blocks, block_bytes, pool.device.index, heads.start, len(heads)
    )


def _fingerprint(spec: ModelSpec, settings: WorkerSettings, runner: ModelRunner) -> str:
    model = runner.model
    parts = [PROTOCOL_VERSION, spec.digest, model.dtype, runner.cache.dtype]
    parts += [runner.capacity.block_size, model.architecture.fp8 or settings.engine.quantization]
    if spec.random_weights and model.device.type == "cuda":  # each kind of device draws its own
        parts.append(torch.cuda.get_device_name(model.device))
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
