"""How pools map onto hardware: which workers to run, and what each claims from Ray."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, Self

from baton.cluster.state import Desired, Member, Phase, Roles
from baton.protocol.messages import Role
from baton.protocol.settings import Settings
from baton.protocol.settings.cluster import PlacementSettings

Claim = dict[str, float]  # Ray resource -> amount


@dataclass(frozen=True)
class Layout:
    device: Literal["cpu", "cuda"] = "cpu"
    paired: bool = False  # a prefill and a decode slot make one worker with both roles
    gpu_share: float = 1.0
    placement: PlacementSettings = field(default_factory=PlacementSettings)

    @classmethod
    def choose(cls, settings: Settings, gpus: float) -> Self:
        placement = settings.placement
        if settings.engine.device == "cpu" or (settings.engine.device == "auto" and not gpus):
            return cls("cpu", placement=placement)
        split = placement.prefill_ranks > 1 or placement.decode_ranks > 1
        if placement.gpu_share or gpus != 1 or settings.ray_address or split:
            return cls("cuda", gpu_share=placement.gpu_share or 1.0, placement=placement)
        if placement.share_gpu:
            return cls("cuda", paired=True, placement=placement)
        share = math.floor(1000 / (settings.prefill + settings.decode)) / 1000
        return cls("cuda", gpu_share=share, placement=placement)

    def wanted(self, desired: Desired) -> Counter[Roles]:
        pairs = min(desired.prefill, desired.decode) if self.paired else 0
        counts: dict[Roles, int] = {
            (Role.PREFILL, Role.DECODE): pairs,
            (Role.DECODE,): desired.decode - pairs,
            (Role.PREFILL,): desired.prefill - pairs,
        }
        return +Counter(counts)

    def ranks(self, roles: Roles) -> int:
        return self.placement.decode_ranks if Role.DECODE in roles else self.placement.prefill_ranks

    def share(self, roles: Roles) -> float:
        """Of each of its GPUs. Ray hands out several only whole."""
        return self.gpu_share if self.ranks(roles) == 1 else 1.0

    def claim(self, roles: Roles) -> Claim:
        ranks, placement = self.ranks(roles), self.placement
        claim = (
            {"GPU": ranks * self.share(roles)} if self.device == "cuda" else {"CPU": float(ranks)}
        )
        claim |= placement.prefill_resources if Role.PREFILL in roles else {}
        return claim | (placement.decode_resources if Role.DECODE in roles else {})

    def shortfalls(self, members: Iterable[Member], capacity: Claim) -> dict[str, Claim]:
        """For each pending worker that finds no room, what it needs and cannot get."""
        free = dict(capacity)
        lacking = {}
        for member in sorted(members, key=lambda member: member.phase is Phase.PENDING):
            claim = self.claim(member.roles)
            lacks = {key: need for key, need in claim.items() if need > free.get(key, 0) + 1e-6}
            if lacks and member.phase is Phase.PENDING:
                lacking[member.name] = lacks
            else:
                free |= {key: free.get(key, 0) - need for key, need in claim.items()}
        return lacking


def describe_shortfalls(lacking: Mapping[str, Claim], capacity: Claim) -> str:
    totals: Claim = {}
    for lacks in lacking.values():
        totals |= {key: totals.get(key, 0) + need for key, need in lacks.items()}
    needs = " and ".join(f"{need:g} more {key}" for key, need in totals.items())
    has = " and ".join(f"{capacity.get(key, 0):g} {key}" for key in totals)
    count = "1 worker needs" if len(lacking) == 1 else f"{len(lacking)} workers need"
    return f"{count} {needs}. Ray's nodes have {has} in all."
