"""Where a model's tensors come from: a checkpoint that must match it exactly, or a seeded draw."""

import zlib
from abc import ABC, abstractmethod
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from baton.engine.models.resolve import weight_files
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
_FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class Span(NamedTuple):
    """A dimension of a stored tensor, and the part of it to read."""

    size: int
    part: range

    @classmethod
    def whole(cls, size: int) -> "Span":
        return cls(size, range(size))


class Weights(ABC):
    random = False

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self._unused: set[str] = set()

    @abstractmethod
    def _read(self, name: str, shape: list[int]) -> Tensor:
        """The whole tensor, on any device and of any float type."""

    def stored(self, name: str) -> bool:
        """Whether a file holds this tensor."""
        return False

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, device=self.device, dtype=dtype or self.dtype)

    def fill(self, name: str, out: Tensor, *spans: Span) -> Tensor:
        whole = self._read(name, [span.size for span in spans])
        self._unused.discard(name)
        return out.copy_(whole[tuple(slice(span.part.start, span.part.stop) for span in spans)])

    def take(self, name: str, *spans: Span, dtype: torch.dtype | None = None) -> Tensor:
        return self.fill(name, self.empty(*(len(span.part) for span in spans), dtype=dtype), *spans)

    def ignore(self, *prefixes: str) -> None:
        self._unused = {name for name in self._unused if not name.startswith(prefixes)}

    def check_all_used(self) -> None:
        if self._unused:
            raise UserError(
                f"the checkpoint has {len(self._unused)} tensors that its config has no place for, "
                f"such as {min(self._unused)}"
            )


class Checkpoint(Weights):
    """The files are mapped into memory, so only the parts that are copied out are read."""

    def __init__(self, folder: Path, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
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

    def _read(self, name: str, shape: list[int]) -> Tensor:
        if name not in self._places:
            raise self._error(f"lacks the tensor {name}")
        file, key = self._places[name]
        tensor: Tensor = file.get_tensor(key)
        if list(tensor.shape) != shape:
            raise self._error(
                f"has {key} of shape {list(tensor.shape)}, but its config implies {shape}"
            )
        if tensor.dtype not in _FLOAT_TYPES:
            raise self._error(f"has {key} as {tensor.dtype}, a quantization that its config omits")
        return tensor

    def _error(self, fault: str) -> UserError:
        return UserError(f"the checkpoint in {self._folder} {fault}")


class RandomWeights(Weights):
    """Norms of 1, biases of 0, embeddings from N(0, 1) and other matrices from N(0, 0.02)."""

    random = True

    def _read(self, name: str, shape: list[int]) -> Tensor:
        if len(shape) == 1:
            return self.empty(*shape).fill_(0 if name.endswith("bias") else 1)
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))
        std = 1 if "embed_tokens" in name else 0.02
        return self.empty(*shape).normal_(std=std, generator=generator)
