"""What a worker has done since it started. The step loop counts, and metrics read."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass(slots=True)
class Tally:
    steps: int = 0
    step_s: float = 0.0
    prefill_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    prefix_query_tokens: int = 0
    prefix_hit_tokens: Counter[str] = field(default_factory=Counter)  # by tier
    offloaded_blocks: int = 0
    transfers: int = 0
    transfer_bytes: int = 0
    transfer_s: float = 0.0
    lent: Counter[str] = field(default_factory=Counter)  # leases, by how they ended
    borrowed: Counter[str] = field(default_factory=Counter)
