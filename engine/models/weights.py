"""Where a model's tensors come from: a checkpoint that must match it exactly, or a seeded draw."""

import re
import zlib
from abc import ABC, abstractmethod
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from baton.engine.models.resolve import weight_files
from baton.protocol.errors import UserError

# Other spellings of a tensor's name, and the one that models ask for.
_SPELLINGS = (
    (".block_sparse_moe.", ".mlp."),
    (".input_linear.weight", ".experts.gate_up_proj"),
    (".output_linear.weight", ".experts.down_proj"),
    (".router.layer.", ".gate."),
    (".router.", ".gate."),
    (".w1.", ".gate_proj."),
    (".w3.", ".up_proj."),
    (".w2.", ".down_proj."),
)
_DERIVED = re.compile(r"rotary_emb\.inv_freq$")  # old checkpoints save it
_FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class Weights(ABC):
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype

    @abstractmethod
    def fill(self, name: str, out: Tensor) -> None:
        """Write the named tensor, which must have the shape of `out`."""

    @abstractmethod
    def stored(self, name: str) -> bool:
        """Whether a file holds this tensor."""

    @abstractmethod
    def check_all_used(self) -> None: ...

    def empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, device=self.device, dtype=self.dtype)

    def take(self, name: str, *shape: int) -> Tensor:
        return self.stack({name: shape[0]}, *shape[1:])

    def stack(self, rows: dict[str, int], *shape: int) -> Tensor:
        """Join tensors, given as name: number of rows, along their first dimension."""
        out = self.empty(sum(rows.values()), *shape)
        for name, part in zip(rows, out.split(list(rows.values())), strict=True):
            self.fill(name, part)
        return out


class Checkpoint(Weights):
    def __init__(self, folder: Path, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self._folder = folder
        self._unused: dict[str, tuple[safe_open, str]] = {}
        for path in weight_files(folder):
            try:
                file = safe_open(path, "pt")
            except (OSError, SafetensorError) as error:
                raise UserError(f"cannot read {path}: {error}") from None
            for key in file.keys():  # noqa: SIM118
                name = key
                for spelling, ours in _SPELLINGS:
                    name = name.replace(spelling, ours)
                if name in self._unused:
                    raise self._error(f"holds the tensor {key} twice")
                self._unused[name] = file, key

    def fill(self, name: str, out: Tensor) -> None:
        if name not in self._unused:
            raise self._error(f"lacks the tensor {name}")
        file, key = self._unused.pop(name)
        tensor = file.get_tensor(key)
        if tensor.shape != out.shape:
            raise self._error(
                f"has {key} of shape {list(tensor.shape)}, but its config implies {list(out.shape)}"
            )
        if tensor.dtype not in _FLOAT_TYPES:
            raise self._error(f"has {key} as {tensor.dtype}, a quantization that its config omits")
        out.copy_(tensor)

    def stored(self, name: str) -> bool:
        return name in self._unused

    def check_all_used(self) -> None:
        unused = [key for _, key in self._unused.values() if not _DERIVED.search(key)]
        if unused:
            raise self._error(
                f"has {len(unused)} tensors that its config has no place for, such as {unused[0]}"
            )

    def _error(self, fault: str) -> UserError:
        return UserError(f"the checkpoint in {self._folder} {fault}")


class RandomWeights(Weights):
    """Norms of 1, biases of 0, embeddings from N(0, 1) and other matrices from N(0, 0.02)."""

    def fill(self, name: str, out: Tensor) -> None:
        if out.dim() == 1:
            out.fill_(0 if name.endswith("bias") else 1)
        else:
            generator = torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))
            out.normal_(std=1 if "embed_tokens" in name else 0.02, generator=generator)

    def stored(self, name: str) -> bool:
        return False

    def check_all_used(self) -> None:
        pass
