"""How pools map onto hardware: which workers to run, and what each claims from Ray."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, Self

from baton.cluster.state import Desired, Member, Phase, Roles
from baton.protocol.messages import Role
from baton.protocol.settings import Settings

Claim = dict[str, float]  # Ray resource -> amount


@dataclass(frozen=True)
class Layout:
    device: Literal["cpu", "cuda"] = "cpu"
    paired: bool = False  # a prefill and a decode slot make one worker with both roles
    gpu_share: float = 1.0
    extras: Mapping[Role, Claim] = field(default_factory=dict)

    @classmethod
    def choose(cls, settings: Settings, gpus: float) -> Self:
        placement = settings.placement
        extras = {
            Role.PREFILL: placement.prefill_resources,
            Role.DECODE: placement.decode_resources,
        }
        if settings.engine.device == "cpu" or (settings.engine.device == "auto" and not gpus):
            return cls("cpu", extras=extras)
        if placement.gpu_share or gpus != 1 or settings.ray_address:
            return cls("cuda", gpu_share=placement.gpu_share or 1.0, extras=extras)
        if placement.share_gpu:
            return cls("cuda", paired=True, extras=extras)
        share = math.floor(1000 / (settings.prefill + settings.decode)) / 1000
        return cls("cuda", gpu_share=share, extras=extras)

    def wanted(self, desired: Desired) -> Counter[Roles]:
        pairs = min(desired.prefill, desired.decode) if self.paired else 0
        counts: dict[Roles, int] = {
            (Role.PREFILL, Role.DECODE): pairs,
            (Role.DECODE,): desired.decode - pairs,
            (Role.PREFILL,): desired.prefill - pairs,
        }
        return +Counter(counts)

    def claim(self, roles: Roles) -> Claim:
        claim = {"GPU": self.gpu_share} if self.device == "cuda" else {"CPU": 1.0}
        for role in roles:
            claim |= self.extras.get(role, {})
        return claim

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
