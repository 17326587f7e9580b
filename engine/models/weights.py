"""Where a model's tensors come from: a checkpoint that must match it exactly, or a seeded draw."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from baton.engine.models.resolve import weight_files
from baton.kernels import fp8
from baton.kernels.fp8 import Fp8
from baton.kernels.weights import Matrix
from baton.protocol.errors import UserError

# Other spellings of a tensor's name, and the one that models ask for.
_SPELLINGS = (
    ("model.language_model.", "model."),
    ("language_model.", ""),
    (".block_sparse_moe.", ".mlp."),
    (".input_linear.weight", ".experts.gate_up_proj"),
    (".output_linear.weight", ".experts.down_proj"),
    (".router.layer.", ".gate."),
    (".router.", ".gate."),
    (".w1.", ".gate_proj."),
    (".w3.", ".up_proj."),
    (".w2.", ".down_proj."),
)
_DERIVED = "rotary_emb.inv_freq"  # old checkpoints save it
_FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.float8_e8m0fnu)
_QUANTIZED_AT_ONCE = 16  # experts; it bounds the float32 temporaries


class Span(NamedTuple):
    """A dimension of a stored tensor, and the part of it to read."""

    size: int
    part: range

    @classmethod
    def whole(cls, size: int) -> "Span":
        return cls(size, range(size))


def mapped(matrix: Matrix, change: Callable[[Tensor], Tensor]) -> Matrix:
    """Rearrange a matrix's rows. In FP8 it must have a row of scales for each."""
    if isinstance(matrix, Fp8):
        return Fp8(change(matrix.values), change(matrix.scales))
    return change(matrix)


class Weights(ABC):
    random = False

    def __init__(self, device: torch.device, dtype: torch.dtype, *, quantize: bool) -> None:
        self.device, self.dtype, self._quantize = device, dtype, quantize
        self._unused: set[str] = set()

    @abstractmethod
    def _read(self, name: str, shape: list[int]) -> Matrix:
        """The whole tensor, on any device and of any float type."""

    def stored(self, name: str) -> bool:
        """Whether a file holds this tensor."""
        return False

    def take(self, name: str, *spans: Span, dtype: torch.dtype | None = None) -> Tensor:
        """A tensor of its own on the device, never in FP8."""
        whole = self._read(name, [span.size for span in spans])
        whole = whole.widen(torch.float32) if isinstance(whole, Fp8) else whole
        return whole[_slices(spans)].to(self.device, dtype or self.dtype, copy=True).contiguous()

    def matrix(self, name: str, *spans: Span) -> Matrix:
        """A matrix, or a stack of them, to pass to `join`. It is in FP8 if stored or asked so."""
        whole = self._read(name, [span.size for span in spans])
        if isinstance(whole, Tensor):
            if not self._quantize:
                return whole[_slices(spans)]
            whole = self._quantized(whole)
        *rows, (size, columns) = spans
        if columns.start % fp8.BLOCK or (columns.stop % fp8.BLOCK and columns.stop < size):
            raise UserError(
                f"in FP8 each rank needs a multiple of {fp8.BLOCK} columns of {name}, not "
                f"{len(columns)}: use fewer ranks, or for experts set engine.expert_parallel"
            )
        blocks = slice(columns.start // fp8.BLOCK, -(-columns.stop // fp8.BLOCK))
        return Fp8(whole.values[_slices(spans)], whole.by_row().scales[(*_slices(rows), blocks)])

    def join(self, parts: Sequence[Matrix]) -> Matrix:
        """The parts' rows in one matrix on the device. It is in FP8 if they all are."""
        quantized = [part for part in parts if isinstance(part, Fp8)]
        if len(quantized) == len(parts):
            values = self._joined([part.values for part in quantized], fp8.E4M3)
            return Fp8(values, self._joined([part.scales for part in quantized], torch.float32))
        wide = [part.widen(self.dtype) if isinstance(part, Fp8) else part for part in parts]
        return self._joined(wide, self.dtype)

    def ignore(self, *prefixes: str) -> None:
        self._unused = {name for name in self._unused if not name.startswith(prefixes)}

    def check_all_used(self) -> None:
        if self._unused:
            raise UserError(
                f"the checkpoint has {len(self._unused)} tensors that its config has no place for, "
                f"such as {min(self._unused)}"
            )

    def _joined(self, parts: list[Tensor], dtype: torch.dtype) -> Tensor:
        rows, (*stack, _, columns) = [part.shape[-2] for part in parts], parts[0].shape
        out = torch.empty(*stack, sum(rows), columns, dtype=dtype, device=self.device)
        for place, part in zip(out.split(rows, -2), parts, strict=True):
            place.copy_(part)
        return out

    def _quantized(self, whole: Tensor) -> Fp8:
        """Before it is divided, so that every degree of parallelism rounds it alike."""
        if whole.dim() == 2:
            return fp8.quantize(whole.to(self.device))
        parts = [fp8.quantize(part.to(self.device)) for part in whole.split(_QUANTIZED_AT_ONCE)]
        values = torch.cat([part.values.view(torch.uint8) for part in parts]).view(fp8.E4M3)
        return Fp8(values, torch.cat([part.scales for part in parts]))


def _slices(spans: Sequence[Span]) -> tuple[slice, ...]:
    return tuple(slice(span.part.start, span.part.stop) for span in spans)


class Checkpoint(Weights):
    """The files are mapped into memory, so only the parts that are copied out are read."""

    def __init__(
        self, folder: Path, device: torch.device, dtype: torch.dtype, *, quantize: bool
    ) -> None:
        super().__init__(device, dtype, quantize=quantize)
        self._folder = folder
        self._places: dict[str, tuple[safe_open, str]] = {}
        for path in weight_files(folder):
            try:
                file = safe_open(path, "pt")
            except (OSError, SafetensorError) as error:
                raise UserError(f"cannot read {path}: {error}") from None
            for key in file.keys():  # noqa: SIM118
                name = key
                for spelling, ours in _SPELLINGS:
                    name = name.replace(spelling, ours)
                if name in self._places:
                    raise self._error(f"holds the tensor {key} twice")
                self._places[name] = file, key
        self._unused = {name for name in self._places if not name.endswith(_DERIVED)}

    def stored(self, name: str) -> bool:
        return name in self._places

    def _read(self, name: str, shape: list[int]) -> Matrix:
        if not self.stored(scales := f"{name}_scale_inv"):
            return self._checked(name, shape, _FLOAT_TYPES)
        blocks = [*shape[:-2], *(-(-size // fp8.BLOCK) for size in shape[-2:])]
        values = self._checked(name, shape, (fp8.E4M3,))
        return Fp8(values, self._checked(scales, blocks, _FLOAT_TYPES).float())

    def _checked(self, name: str, shape: list[int], types: tuple[torch.dtype, ...]) -> Tensor:
        if name not in self._places:
            raise self._error(f"lacks the tensor {name}")
        self._unused.discard(name)
        file, key = self._places[name]
        tensor: Tensor = file.get_tensor(key)
        if list(tensor.shape) != shape:
            raise self._error(
                f"has {key} of shape {list(tensor.shape)}, but its config implies {shape}"
            )
        if tensor.dtype not in types:
            raise self._error(f"has {key} as {tensor.dtype}, but Baton needs it as {types[0]}")
        return tensor

    def _error(self, fault: str) -> UserError:
        return UserError(f"the checkpoint in {self._folder} {fault}")


class RandomWeights(Weights):
    """Norms of 1, biases of 0, embeddings from N(0, 1) and other matrices from N(0, 0.02)."""

    random = True

    def _read(self, name: str, shape: list[int]) -> Tensor:
        tensor = torch.empty(shape, dtype=self.dtype, device=self.device)
        if len(shape) == 1:
            return tensor.fill_(0 if name.endswith("bias") else 1)
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))
        return tensor.normal_(std=1 if "embed_tokens" in name else 0.02, generator=generator)
