"""A step's segments, laid end to end as one run of tokens.

On a GPU every length is read from device memory, so one CUDA graph serves any segments that fit its
tensors. Segments with a count of 0, and tokens past the last segment, are padding.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels import device
from baton.kernels.gpu import layout


@dataclass(frozen=True, slots=True)
class Batch:
    """The tensors are all int32."""

    segments: Tensor  # [segments, 3 or more]: row, start, count
    ends: Tensor  # [segments]: the index just past each segment's last token
    token_ids: Tensor  # [tokens]; 0 for padding
    positions: Tensor  # [tokens]; 0 for padding
    owners: Tensor  # [tokens]: the index of each token's segment; -1 for padding
    streams_only: bool  # a promise that no segment has more than one token


def expand(segments: Tensor, token_table: Tensor, tokens: int, streams_only: bool = False) -> Batch:
    """Lay out `segments` as `tokens` tokens, with their ids from `token_table[row, position]`."""
    if device.uses_triton(segments):
        return Batch(segments, *layout.expand(segments, token_table, tokens), streams_only)
    rows, starts, counts = segments[:, :3].unbind(1)
    ends = counts.cumsum(0, dtype=torch.int32)
    owners = torch.repeat_interleave(counts)
    positions = torch.arange(len(owners), dtype=torch.int32) + (starts + counts - ends)[owners]
    padding = (0, tokens - len(owners))
    return Batch(
        segments,
        ends,
        F.pad(token_table[rows[owners], positions], padding),
        F.pad(positions, padding),
        F.pad(owners, padding, value=-1),
        streams_only,
    )
