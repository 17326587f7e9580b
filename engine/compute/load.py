"""Loads a model onto this worker's device, sizes its KV pool, and readies it to serve."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from baton.engine.compute import memory
from baton.engine.compute.costs import measure_costs
from baton.engine.compute.runner import Capacity, ModelRunner
from baton.engine.compute.transfer import reserve_staging
from baton.engine.models.architecture import Architecture
from baton.engine.models.families import read_architecture
from baton.engine.models.resolve import digest, resolve_draft
from baton.engine.models.transformer import Transformer
from baton.engine.models.weights import Checkpoint, RandomWeights, Weights
from baton.engine.plan import KvRegion, Runner, StepCosts
from baton.protocol.errors import UserError
from baton.protocol.model import ModelSpec
from baton.protocol.settings.worker import WorkerSettings

PROTOCOL_VERSION = 1  # of what workers say to each other, and of the layout of a block
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True, slots=True)
class Compute:
    runner: Runner
    draft: Runner | None  # takes the same rows and block ids, and has KV of its own
    costs: StepCosts
    region: KvRegion
    kv: Tensor  # [blocks, block_bytes] uint8: the memory of `region`
    fingerprint: str  # workers can use each other's KV only if theirs are equal
    block_size: int
    blocks: int
    rows: int
    step_tokens: int  # a step holds these, and one token and its drafts for each row
    context_len: int
    overlap: bool


def load_compute(
    spec: ModelSpec,
    settings: WorkerSettings,
    *,
    gpu_share: float,
    progress: Callable[[str], None],
) -> Compute:
    device = _device(settings)
    on_gpu = device.type == "cuda"
    context_len = settings.engine.context_len or spec.context_len
    if context_len > spec.context_len:
        raise UserError(
            f"engine.context_len={context_len} is past the limit of {spec.name}, {spec.context_len}"
        )
    rows = settings.scheduler.max_sequences or (512 if on_gpu else 64)
    step_tokens = settings.scheduler.step_tokens or (8192 if on_gpu else 512)
    block_size = settings.kv.block_size or (64 if on_gpu else 16)
    speculation = settings.speculation
    samples = rows * (1 if speculation.method == "off" else 1 + speculation.tokens)
    capacity = Capacity(rows, context_len, block_size, step_tokens + samples, samples)

    specs = [spec]
    if speculation.method == "draft" and speculation.draft_model:
        specs.append(resolve_draft(speculation.draft_model, spec))
    models = [read_architecture(each.folder(weights=False)) for each in specs]
    dtypes = [_dtype(settings, model, device) for model in models]
    budget = memory.Budget(device, settings.kv, gpu_share)
    budget.check_weights(
        sum(m.parameters() * dtype.itemsize for m, dtype in zip(models, dtypes, strict=True))
    )
    with budget.explain_exhaustion():
        runners = []
        for each, model, dtype in zip(specs, models, dtypes, strict=True):
            weights = _weights(each, device, dtype, progress)
            transformer = Transformer(model, weights, context_len, spec.vocab_size)
            runners.append(ModelRunner(transformer, capacity))
        blocks = _warm_up(runners, budget, progress)
        costs = measure_costs(runners[0])

    kv = runners[0].cache.view(blocks, -1).view(torch.uint8)
    return Compute(
        runner=runners[0],
        draft=runners[1] if len(runners) > 1 else None,
        costs=costs,
        region=KvRegion(kv.data_ptr(), blocks, kv.shape[1], device.index),
        kv=kv,
        fingerprint=_fingerprint(spec, runners[0]),
        block_size=block_size,
        blocks=blocks,
        rows=rows,
        step_tokens=step_tokens,
        context_len=context_len,
        overlap=on_gpu if settings.engine.overlap is None else settings.engine.overlap,
    )


def _device(settings: WorkerSettings) -> torch.device:
    wanted = settings.engine.device
    if wanted != "cpu" and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if wanted == "cuda":
        raise UserError("engine.device=cuda, but torch finds no CUDA GPU here")
    if settings.engine.cpu_threads:
        torch.set_num_threads(settings.engine.cpu_threads)
    return torch.device("cpu")


def _dtype(settings: WorkerSettings, model: Architecture, device: torch.device) -> torch.dtype:
    name: str = settings.engine.dtype
    if name == "auto":
        name = model.dtype if device.type == "cuda" else "float32"
    if name not in _DTYPES:
        raise UserError(f"the model's dtype is {name}; set engine.dtype to one of {list(_DTYPES)}")
    return _DTYPES[name]


def _weights(
    spec: ModelSpec, device: torch.device, dtype: torch.dtype, progress: Callable[[str], None]
) -> Weights:
    if spec.revision and not spec.random_weights:
        progress(f"downloading {spec.name}")
    folder = spec.folder(weights=True)
    progress(f"loading {spec.name}")
    if digest(folder, spec.revision, random_weights=spec.random_weights) != spec.digest:
        raise UserError(f"the files in {folder} are not those that the cluster started with")
    if spec.random_weights:
        return RandomWeights(device, dtype)
    return Checkpoint(folder, device, dtype)


def _warm_up(
    runners: list[ModelRunner], budget: memory.Budget, progress: Callable[[str], None]
) -> int:
    """Give each runner its pool, and return the number of blocks."""
    device = runners[0].model.device
    block_bytes = sum(runner.cache[0].nbytes for runner in runners)
    if device.type != "cuda":
        blocks = budget.host_blocks(block_bytes)
        for runner in runners:
            runner.cache = runner.empty_cache(blocks)
        return blocks

    from baton.engine.compute.warmup import capture_graphs, compile_kernels

    progress("compiling kernels")
    compile_kernels(runners)
    blocks = budget.gpu_blocks(block_bytes, [runner.rehearse for runner in runners])
    for runner in runners:
        runner.cache = runner.empty_cache(blocks).zero_()
    progress("capturing CUDA graphs")
    capture_graphs(runners)
    reserve_staging(device)
    progress("timing steps")
    return blocks


def _fingerprint(spec: ModelSpec, runner: ModelRunner) -> str:
    model = runner.model
    parts = [PROTOCOL_VERSION, spec.digest, model.dtype, runner.cache.dtype]
    parts.append(runner.capacity.block_size)
    if spec.random_weights and model.device.type == "cuda":  # each kind of device draws its own
        parts.append(torch.cuda.get_device_name(model.device))
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
