"""One rank of a worker: its share of the model, on its own device."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from baton.engine.compute.memory import Budget
from baton.engine.compute.runner import Capacity, ModelRunner
from baton.engine.compute.transfer import reserve_staging
from baton.engine.compute.warmup import capture_graphs, compile_kernels
from baton.engine.models.architecture import Architecture
from baton.engine.models.families import read_architecture
from baton.engine.models.resolve import digest, resolve_draft
from baton.engine.models.sharding import Share
from baton.engine.models.transformer import Transformer
from baton.engine.models.weights import Checkpoint, RandomWeights
from baton.kernels.device import gpu
from baton.kernels.fp8 import E4M3
from baton.protocol.errors import UserError
from baton.protocol.model import ModelSpec
from baton.protocol.settings.worker import WorkerSettings

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


class Rank:
    """Call `load`, `count_blocks` and `start` in turn. All ranks do the last two together."""

    def __init__(
        self, spec: ModelSpec, settings: WorkerSettings, share: Share, gpu_share: float
    ) -> None:
        self.spec, self.settings, self.share = spec, settings, share
        self.device = _device(settings, share)
        self.on_gpu = self.device.type == "cuda"
        self.capacity = _capacity(spec, settings, self.on_gpu)
        self.budget = Budget(self.device, settings.kv, gpu_share, share.rank)
        self.runners: list[ModelRunner] = []  # the first rank has the whole draft model second

    def load(self, progress: Callable[[str], None]) -> None:
        parts, speculation = [(self.spec, self.share)], self.settings.speculation
        if speculation.method == "draft" and speculation.draft_model and self.share.rank == 0:
            parts.append((resolve_draft(speculation.draft_model, self.spec), Share()))
        size_bytes = 0
        for spec, share in parts:
            model = read_architecture(spec.folder(weights=False))
            dtype, quantize, kv_dtype = _precision(self.settings, model, self.device)
            # The CPU computes FP8 weights widened, and holds every rank in one memory.
            each = 1 if self.on_gpu and (quantize or model.fp8) else dtype.itemsize
            size_bytes += model.parameters() * each // (share.ranks if self.on_gpu else 1)
            self.budget.check_weights(size_bytes)
            folder = _unchanged_folder(spec, progress)
            weights = (
                RandomWeights(self.device, dtype, quantize=quantize or model.fp8)
                if spec.random_weights
                else Checkpoint(folder, self.device, dtype, quantize=quantize)
            )
            context_len, vocab_size = self.capacity.context_len, self.spec.vocab_size
            transformer = Transformer(model, weights, share, context_len, vocab_size)
            self.runners.append(ModelRunner(transformer, self.capacity, kv_dtype))

    def count_blocks(self) -> int:
        """The most that this rank's pool may have."""
        block_bytes = sum(runner.block_bytes for runner in self.runners)
        if not self.on_gpu:
            return self.budget.host_blocks(block_bytes * self.share.ranks)
        compile_kernels(self.runners)
        return self.budget.gpu_blocks(block_bytes, [runner.rehearse for runner in self.runners])

    def start(self, pool: Tensor) -> None:
        self.runners[0].use_pool(pool)
        for draft in self.runners[1:]:
            draft.use_pool(new_pool(len(pool), draft.block_bytes, self.device))
        if self.on_gpu:
            capture_graphs(self.runners)
            reserve_staging(self.device)


def new_pool(blocks: int, block_bytes: int, device: torch.device) -> Tensor:
    pool = torch.empty(blocks, block_bytes, dtype=torch.uint8, device=device)
    if pool.is_cuda:  # steps are timed on it. Host pages are left untouched until they are needed.
        pool.zero_()
        torch.cuda.synchronize(device)
    return pool


def _device(settings: WorkerSettings, share: Share) -> torch.device:
    wanted, threads = settings.engine.device, settings.engine.cpu_threads
    if wanted == "cuda" or (wanted == "auto" and torch.cuda.is_available()):
        if (found := torch.cuda.device_count()) < share.ranks:
            raise UserError(
                f"engine.device={wanted} needs {share.ranks} CUDA GPU(s) for this worker, "
                f"but torch finds {found}"
            )
        torch.cuda.set_device(share.rank)
        return torch.device("cuda", share.rank)
    if threads or share.ranks > 1:
        torch.set_num_threads(max(1, (threads or torch.get_num_threads()) // share.ranks))
    return torch.device("cpu")


def _capacity(spec: ModelSpec, settings: WorkerSettings, on_gpu: bool) -> Capacity:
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
    return Capacity(rows, context_len, block_size, step_tokens + samples, samples)


def _precision(
    settings: WorkerSettings, model: Architecture, device: torch.device
) -> tuple[torch.dtype, bool, torch.dtype]:
    """The type to compute in, whether to quantize the weights, and the type of the KV."""
    name: str = settings.engine.dtype
    if name == "auto":
        name = model.dtype if device.type == "cuda" else "float32"
    if name not in _DTYPES:
        raise UserError(f"the model's dtype is {name}; set engine.dtype to one of {list(_DTYPES)}")
    quantize, fp8_kv = settings.engine.quantization == "fp8", settings.kv.dtype == "fp8"
    if device.type == "cuda" and (quantize or fp8_kv or model.fp8) and gpu().capability < 89:
        raise UserError(
            f"FP8 needs compute capability 8.9 or later, which {torch.cuda.get_device_name()} lacks"
        )
    if fp8_kv and model.head_dim % 4:
        raise UserError(f"kv.dtype=fp8 needs a head_dim that 4 divides, not {model.head_dim}")
    return _DTYPES[name], quantize, E4M3 if fp8_kv else _DTYPES[name]


def _unchanged_folder(spec: ModelSpec, progress: Callable[[str], None]) -> Path:
    if spec.revision and not spec.random_weights:
        progress(f"downloading {spec.name}")
    folder = spec.folder(weights=True)
    progress(f"loading {spec.name}")
    if digest(folder, spec.revision, random_weights=spec.random_weights) != spec.digest:
        raise UserError(f"the files in {folder} are not those that the cluster started with")
    return folder
