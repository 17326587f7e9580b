"""Builds the ops' weights from a module's tensors, reading only this rank's share of each."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from baton.engine.models.architecture import Architecture
from baton.engine.models.sharding import Share
from baton.engine.models.weights import Span, Weights
from baton.kernels.weights import Linear, Norm, pack


class Projection(NamedTuple):
    name: str
    outputs: Span


@dataclass(frozen=True, slots=True)
class Scope:
    """The tensors whose names start with `prefix`."""

    model: Architecture
    weights: Weights
    share: Share
    prefix: str = ""

    def at(self, name: str) -> "Scope":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def divided(self, count: int, each: int = 1) -> Span:
        return Span(count * each, self.share.of(count, each))

    def norm(self, name: str, width: int) -> Norm:
        dtype = torch.float32 if self.model.norms_from_one else None
        weight = self.weights.take(f"{self.prefix}{name}.weight", Span.whole(width), dtype=dtype)
        if self.model.norms_from_one and not self.weights.random:
            weight += 1
        return Norm(weight, self.model.norm_eps)

    def stack(self, projections: list[Projection], kind: str, *inputs: Span) -> Tensor:
        """The weights or biases of several projections, one after another."""
        rows = [len(each.outputs.part) for each in projections]
        out = self.weights.empty(sum(rows), *(len(span.part) for span in inputs))
        for (name, outputs), part in zip(projections, out.split(rows), strict=True):
            self.weights.fill(f"{self.prefix}{name}.{kind}", part, outputs, *inputs)
        return out

    def linear(
        self, projections: list[Projection], inputs: Span, bias: bool = False, **options: Any
    ) -> Linear:
        """Several projections of one input as one product."""
        biases = self.stack(projections, "bias") if bias else None
        if inputs.part.start:  # the ranks' results are summed, and the first has the bias
            biases = None
        return Linear(pack(self.stack(projections, "weight", inputs)), biases, **options)
