"""The controller's decisions, as a pure function of what is wanted and what exists.

Capacity comes before it goes: a worker that serves is drained only while another serves, or when
its replacement can start nowhere but in its place.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from baton.cluster.layout import Layout
from baton.cluster.state import Desired, Member, Phase, Roles


@dataclass(frozen=True)
class Start:
    roles: Roles


@dataclass(frozen=True)
class Assume:
    """Change role in place."""

    name: str
    roles: Roles


@dataclass(frozen=True)
class Drain:
    name: str


@dataclass(frozen=True)
class Kill:
    name: str


Action = Start | Assume | Drain | Kill

_LIVE = (Phase.READY, Phase.LOADING, Phase.PENDING)  # the most worth keeping first


def decide(
    desired: Desired, members: Sequence[Member], layout: Layout, unplaced: Collection[str] = ()
) -> list[Action]:
    """`members` come oldest first. `unplaced` names those for which Ray has no room."""
    actions: list[Action] = [Kill(member.name) for member in members if _finished(member)]
    live = [member for member in members if member.phase in _LIVE]
    live.sort(key=lambda member: _LIVE.index(member.phase))

    cordoned = [member for member in live if member.cordoned]
    evicted = [member for member in live if member.name in desired.drain and not member.cordoned]
    others = [member for member in live if member not in cordoned + evicted]
    stale = [member for member in others if member.name in desired.restart][:1]

    missing = layout.wanted(desired)
    staying, surplus = [], []
    for member in others:
        if member in stale:
            continue
        if missing[member.roles]:
            missing[member.roles] -= 1
            staying.append(member)
        else:
            surplus.append(member)

    starting = False
    for roles in _interleaved(missing):
        claim = layout.claim(roles)
        if spare := next((m for m in surplus if layout.claim(m.roles) == claim), None):
            surplus.remove(spare)
            staying.append(spare)
            actions.append(Assume(spare.name, roles))
        else:
            starting = True
            actions.append(Start(roles))

    coming = [member for member in staying if member.phase is not Phase.READY]
    complete = not coming and not starting
    covered = complete or len(coming) < len(staying)
    # Only a leaver's own slot can get things moving.
    blocked = (
        bool(coming)
        and all(member.name in unplaced for member in coming)
        and not actions
        and not any(member.phase is Phase.DRAINING for member in members)
    )
    # A cordoned worker's slot is of no use to anyone, and it drains itself at its deadline.
    actions += [Drain(m.name) for m in cordoned if m.phase is Phase.READY and complete]
    for member in surplus + evicted + stale:
        if member.phase is not Phase.READY:
            actions.append(Kill(member.name))
        elif blocked or (complete if member in stale else covered):
            actions.append(Drain(member.name))
            blocked = False
    return actions


def is_settled(members: Sequence[Member], actions: Sequence[Action]) -> bool:
    return not actions and all(m.phase is Phase.READY or m.cordoned for m in members)


def _interleaved(counts: Counter[Roles]) -> list[Roles]:
    """Ray fills nodes in about this order, and KV moves fastest where a node holds both roles."""
    turns = [(index / count, roles) for roles, count in counts.items() for index in range(count)]
    return [roles for _, roles in sorted(turns)]


def _finished(member: Member) -> bool:
    """A cordoned worker stays after its drain, so that no replacement takes its slot."""
    drained = member.phase is Phase.DRAINED and not member.cordoned
    return drained or member.phase in (Phase.FAILED, Phase.STALLED)


@dataclass
class Backoff:
    """Paces replacements while workers keep dying: at once, then after 1, 2, 4... seconds."""

    max_s: float
    failures: int = 0  # in the present run
    last_at: float = 0.0

    def fail(self, now: float) -> None:
        calm = now - self.last_at > 60 + 2 * self.max_s
        self.failures = 1 if calm else self.failures + 1
        self.last_at = now

    def wait_s(self, now: float) -> float:
        pause_s = min(2.0 ** min(self.failures - 2, 30), self.max_s) if self.failures > 1 else 0
        return max(0.0, self.last_at + pause_s - now)
