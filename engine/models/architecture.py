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
    scale: float = 1.0  # of the chosen experts' weights
    # Scores are sigmoids, a bias sways the choice, and a group ranks by its best two. Otherwise
    # scores are a softmax, and a group ranks by its best.
    sigmoid: bool = False
    float32_router: bool = False
    groups: int = 1
    groups_per_token: int = 1  # experts are chosen only from the best groups


class LatentHeads(Struct, frozen=True, kw_only=True):
    """Attention that caches one compressed vector and one rotated key, of `head_dim`, a token."""

    kv_rank: int
    q_rank: int | None  # queries pass through a bottleneck too
    plain_dim: int  # of the part of a query or key that is not rotated
    value_dim: int
    interleaved: bool  # the checkpoint rotates adjacent pairs, not the two halves


class Layer(Struct, frozen=True, kw_only=True):
    rope: Rope
    window: int | None  # a query sees this many keys, its own included; None for all
    mixture: Mixture | None  # None for a dense MLP


class Architecture(Struct, frozen=True, kw_only=True):
    layers: tuple[Layer, ...]
    vocab_size: int
    context_len: int
    dtype: str  # of the checkpoint
    fp8: bool  # the checkpoint's matrices are
    hidden: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    tied_embeddings: bool
    attention_scale: float
    latent: LatentHeads | None = None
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
            m.count * m.width + m.shared_width if (m := layer.mixture) else self.mlp_width
            for layer in self.layers
        )
        head = self.latent.value_dim if self.latent else self.head_dim
        attention = 2 * (self.heads + self.kv_heads) * head * len(self.layers)
        vocabulary = self.vocab_size * (1 if self.tied_embeddings else 2)
        return self.hidden * (3 * widths + attention + vocabulary)
