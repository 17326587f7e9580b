"""What the store holds: the pools that are wanted, and the workers that exist.

Readers ignore fields that they do not know, so adding one with a default needs no new
`FORMAT_VERSION`. Any other change does.
"""

from enum import StrEnum

from msgspec import Struct

from baton.protocol.errors import UserError
from baton.protocol.messages import Role, WorkerRecord
from baton.protocol.model import ModelSpec
from baton.protocol.settings import Settings

FORMAT_VERSION = 1

Roles = tuple[Role, ...]


class Desired(Struct, frozen=True, kw_only=True):
    """Written by operators, through any router, and by the autoscaler."""

    prefill: int
    decode: int
    drain: tuple[str, ...] = ()  # workers to replace now, by name
    restart: tuple[str, ...] = ()  # workers to replace one at a time, by name
    autoscaler_paused: bool = False
    revision: int = 0  # rises with every change


class Phase(StrEnum):
    PENDING = "pending"  # Ray has yet to start its process
    LOADING = "loading"
    READY = "ready"
    DRAINING = "draining"
    DRAINED = "drained"
    STALLED = "stalled"
    FAILED = "failed"  # dead, frozen, or unable to load


class Member(Struct, frozen=True, kw_only=True):
    """A worker as the controller sees it."""

    name: str  # of its Ray actor; never reused
    roles: Roles
    phase: Phase = Phase.PENDING
    note: str = ""
    pid: int = 0
    node: str = ""
    device: str = ""
    record: WorkerRecord | None = None  # while routers should be attached to it
    cordoned: bool = False  # its node is about to stop
    outdated: bool = False

    @property
    def id(self) -> str:
        return self.record.id if self.record else self.name


class Deployment(Struct, frozen=True):
    """What a cluster's routers and workers all share, for as long as any worker runs."""

    spec: ModelSpec
    secret: str

    def check_serves(self, settings: Settings) -> None:
        if (self.spec.name, self.spec.random_weights) != (settings.model, settings.random_weights):
            raise UserError(
                f"Cluster {settings.cluster_name!r} is already serving {self.spec.name} with "
                f"random_weights={self.spec.random_weights}. Choose another cluster_name, or stop "
                "its workers with `clusterctl scale --prefill 0 --decode 0`."
            )


class Roster(Struct, frozen=True, kw_only=True):
    """Written by the acting controller alone."""

    controller: str
    deployment: Deployment
    members: tuple[Member, ...]
    revision: int  # of the `Desired` that the controller is acting on
    settled: bool
    autoscaling: bool = False
    problem: str = ""
    stuck: bool = False  # waiting will not solve the problem

    def records(self) -> list[WorkerRecord]:
        return [member.record for member in self.members if member.record]
