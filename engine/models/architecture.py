"""A model's structure in Baton's own terms, whatever its family calls things."""

import math
from typing import Literal

from msgspec import Struct


class Rope(Struct, frozen=True, kw_only=True):
    """Rotary position embedding, by the names of transformers' `rope_parameters`."""

    rope_type: str
    rope_theta: float
    original_max_position_embeddings: int
    factor: float = 1.0
    low_freq_factor: float = 1.0  # llama3
    high_freq_factor: float = 4.0
    attention_factor: float | None = None  # YaRN, as are all that follow
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    truncate: bool = True

    def yarn_gain(self, mscale: float) -> float:
        return 1 + 0.1 * mscale * math.log(max(self.factor, 1))


class Mixture(Struct, frozen=True, kw_only=True):
    count: int
    per_token: int
    width: int
    normalize: bool  # the chosen experts' weights sum to one
    shared_width: int = 0  # of an MLP that every token also passes through


class Layer(Struct, frozen=True, kw_only=True):
    rope: Rope
    window: int | None  # a query sees this many keys, its own included; None for all
    mixture: Mixture | None  # None for a dense MLP


class Architecture(Struct, frozen=True, kw_only=True):
    layers: tuple[Layer, ...]
    vocab_size: int
    context_len: int
    dtype: str  # of the checkpoint
    hidden: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    tied_embeddings: bool
    attention_scale: float
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    activation: Literal["silu", "gelu_tanh"] = "silu"
    output_norms: bool = False  # attention and the MLP norm their outputs as well as their inputs
    norms_from_one: bool = False  # a norm's weight is stored less one
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    unused_prefixes: tuple[str, ...] = ()  # of tensors that play no part in generating text

    def parameters(self) -> int:
        """Near enough to tell whether the model fits."""
        widths = sum(
            layer.mixture.count * layer.mixture.width if layer.mixture else self.mlp_width
            for layer in self.layers
        )
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim * len(self.layers)
        vocabulary = self.vocab_size * (1 if self.tied_embeddings else 2)
        return self.hidden * (3 * widths + attention + vocabulary)
