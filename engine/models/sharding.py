"""How a model is divided among the ranks of one worker.

Attention is divided by heads, an MLP by its width, and the embedding and output layer by token id.
Experts are each divided like an MLP, or else dealt out whole.
"""

from dataclasses import dataclass

from baton.engine.models.architecture import Architecture
from baton.engine.models.families import read_architecture
from baton.protocol.errors import UserError
from baton.protocol.model import ModelSpec


@dataclass(frozen=True, slots=True)
class Share:
    rank: int = 0
    ranks: int = 1
    whole_experts: bool = False

    def of(self, count: int, each: int = 1) -> range:
        """This rank's part of `count` things of `each` rows. With too few, ranks have copies."""
        first = self.rank * count // self.ranks
        return range(first * each, (first + max(1, count // self.ranks)) * each)


def check_ranks(spec: ModelSpec, ranks: int, *, expert_parallel: bool = False) -> None:
    model = read_architecture(spec.folder(weights=False))
    for what, count in _divided(model, ranks, expert_parallel).items():
        if count % ranks:
            raise UserError(
                f"{spec.name} cannot be divided among {ranks} ranks, because it has {count} {what}"
            )


def _divided(model: Architecture, ranks: int, whole_experts: bool) -> dict[str, int]:
    counts = {"attention heads": model.heads}
    if ranks % model.kv_heads:
        counts["KV heads"] = model.kv_heads
    for layer in model.layers:
        if layer.mixture is None:
            counts["units in an MLP"] = model.mlp_width
        elif whole_experts:
            counts["experts"] = layer.mixture.count
        else:
            counts["units in an expert"] = layer.mixture.width
        if layer.mixture and layer.mixture.shared_width:
            counts["units in its shared experts"] = layer.mixture.shared_width
    return counts
