"""Builds the ops' weights from a module's tensors, reading only this rank's share of each."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from baton.engine.models.architecture import Architecture
from baton.engine.models.sharding import Share
from baton.engine.models.weights import Span, Weights
from baton.kernels.weights import Linear, Matrix, Norm, pack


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

    def take(self, name: str, *spans: Span, dtype: torch.dtype | None = None) -> Tensor:
        return self.weights.take(self.prefix + name, *spans, dtype=dtype)

    def matrix(self, name: str, *spans: Span) -> Matrix:
        return self.weights.matrix(self.prefix + name, *spans)

    def packed(self, *parts: Matrix) -> Matrix:
        return pack(self.weights.join(parts), self.weights.dtype)

    def norm(self, name: str, width: int) -> Norm:
        dtype = torch.float32 if self.model.norms_from_one else None
        weight = self.take(f"{name}.weight", Span.whole(width), dtype=dtype)
        if self.model.norms_from_one and not self.weights.random:
            weight += 1
        return Norm(weight, self.model.norm_eps)

    def linear(
        self, outputs: dict[str, Span], inputs: Span, bias: bool = False, **options: Any
    ) -> Linear:
        """Several projections of one input, by name, as one product."""
        weights = (self.matrix(f"{name}.weight", rows, inputs) for name, rows in outputs.items())
        biases = [self.take(f"{name}.bias", rows) for name, rows in outputs.items() if bias]
        adds_bias = bias and not inputs.part.start  # of ranks whose results are summed, the first
        return Linear(self.packed(*weights), torch.cat(biases) if adds_bias else None, **options)
