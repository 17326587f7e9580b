"""The tables of rotary position embeddings."""

import math

import torch
from torch import Tensor

from baton.engine.models.architecture import Rope


def rotary_table(rope: Rope, dim: int, positions: int, device: torch.device) -> Tensor:
    """[positions, dim] float32: each pair's cosine, then each pair's sine."""
    frequencies = 1 / rope.rope_theta ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim)
    stretched = _stretched(rope, frequencies)
    frequencies = frequencies / rope.factor * stretched + frequencies * (1 - stretched)
    steps = torch.arange(positions, dtype=torch.float32, device=device)
    angles = steps[:, None] * frequencies.to(device)
    return torch.cat([angles.cos(), angles.sin()], 1) * _amplitude(rope)


def _stretched(rope: Rope, frequencies: Tensor) -> Tensor:
    """How far each pair is slowed by the scaling factor: 0 for not at all, 1 for fully."""
    original, pairs = rope.original_max_position_embeddings, len(frequencies)
    if rope.rope_type == "llama3":
        turns = original * frequencies / (2 * math.pi)
        span = rope.high_freq_factor - rope.low_freq_factor
        return ((rope.high_freq_factor - turns) / span).clamp(0, 1)
    if rope.rope_type == "yarn":
        # The pairs that turn beta_fast and beta_slow times over the original context.
        low, high = (
            pairs * math.log(original / (beta * 2 * math.pi), rope.rope_theta)
            for beta in (rope.beta_fast, rope.beta_slow)
        )
        if rope.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, 2 * pairs - 1)
        return ((torch.arange(pairs) - low) / (high - low or 1e-3)).clamp(0, 1)
    return torch.full_like(frequencies, rope.rope_type == "linear")


def _amplitude(rope: Rope) -> float:
    if rope.rope_type != "yarn":
        return 1.0
    if rope.attention_factor is not None:
        return rope.attention_factor
    if rope.mscale and rope.mscale_all_dim:
        return rope.yarn_gain(rope.mscale) / rope.yarn_gain(rope.mscale_all_dim)
    return rope.yarn_gain(1.0)
