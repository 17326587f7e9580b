"""The workers as Ray actors: what each is doing, and carrying out the controller's actions.

Actors are named and detached, so they outlive their controller and the next one adopts them.
"""

import itertools
import logging
import secrets
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import ray
from msgspec.structs import replace
from ray.exceptions import ActorUnavailableError, AuthenticationError, RayError

from baton.cluster.actor import Launch, Report, WorkerActor, version
from baton.cluster.autoscaler import Reading
from baton.cluster.layout import Claim, Layout
from baton.cluster.logs import wants_json
from baton.cluster.reconcile import Action, Assume, Drain, Kill, Start
from baton.cluster.state import Deployment, Member, Phase, Roles
from baton.protocol.errors import UserError
from baton.protocol.messages import Role
from baton.protocol.settings import Settings
from baton.protocol.settings.worker import WorkerSettings

log = logging.getLogger(__name__)

_ANSWER_S = 0.1  # how long a round waits for reports; later ones count for the next
_ADOPT_S = 5
_MAX_ROUND_S = 1.0  # time that the controller itself lost is not held against a worker


@dataclass
class _Actor:
    handle: Any
    member: Member
    report: Report | None = None
    asked: Any = None  # the report that is on its way
    silent_s: float = 0.0


class Fleet:
    def __init__(self, settings: Settings, address: str) -> None:
        try:
            ray.init(
                address,
                namespace=f"baton-{settings.cluster_name}",
                log_to_driver=settings.node.log_path is None,
                logging_level=logging.ERROR,
            )
        except (ConnectionError, ValueError, AuthenticationError) as error:
            raise UserError(
                f"Cannot join Ray at {address}: {error}. This host must run one of its nodes."
            ) from None
        alone = settings.ray_address and not settings.redis_url
        self._name = _hold_name(settings.cluster_name) if alone else None
        self._health = settings.health
        self._home = None if settings.ray_address else str(Path.home())
        self.layout = Layout.choose(settings, self.capacity().get("GPU", 0))
        self._worker_settings = _worker_settings(settings, self.layout)
        self._version = version(self._worker_settings, settings.node.revision)
        self._actor_class = ray.remote(WorkerActor)
        self._actors: dict[str, _Actor] = {}
        self._observed_at = time.monotonic()

    def capacity(self) -> Claim:
        return dict(ray.cluster_resources())

    def adopt(self, known: Sequence[Member]) -> Deployment | None:
        """Take over the actors that exist. Returns what they serve, if they do."""
        names = set(ray.util.list_named_actors())
        members = {member.name: member for member in known if member.name in names}
        members |= {name: Member(name=name, roles=()) for name in sorted(names - set(members))}
        self._actors = {}
        for name, member in members.items():
            with suppress(ValueError):  # it has just died
                self._actors[name] = _Actor(ray.get_actor(name), member)
        self.observe(wait_s=_ADOPT_S)
        for actor in self._actors.values():
            if actor.report and actor.report.deployed:
                with suppress(RayError):
                    answer = ray.get(actor.handle.deployment.remote(), timeout=_ADOPT_S)
                    return msgspec.json.decode(answer, type=Deployment)
        return None

    def observe(self, unplaced: Collection[str] = (), wait_s: float = _ANSWER_S) -> None:
        """`unplaced` names the workers that are known to have no process yet."""
        for actor in self._actors.values():
            actor.asked = actor.asked or actor.handle.report.remote()
        asked = [actor.asked for actor in self._actors.values()]
        answered = set(ray.wait(asked, num_returns=len(asked), timeout=wait_s)[0] if asked else ())
        now = time.monotonic()
        round_s, self._observed_at = min(now - self._observed_at, _MAX_ROUND_S), now
        for actor in self._actors.values():
            actor.silent_s = 0 if actor.member.name in unplaced else actor.silent_s + round_s
            if actor.asked in answered:
                self._read(actor)
            loading = actor.member.phase in (Phase.PENDING, Phase.LOADING)
            limit_s = self._health.frozen_loading_s if loading else self._health.frozen_s
            if actor.silent_s > limit_s:
                note = f"it has not answered for {limit_s:g} s"
                actor.member = replace(actor.member, phase=Phase.FAILED, note=note)

    def members(self) -> list[Member]:
        return [actor.member for actor in self._actors.values()]

    def reading(self, queued_tokens: int) -> Reading:
        actors = [actor for actor in self._actors.values() if actor.member.phase is Phase.READY]
        reports = [actor.report for actor in actors if actor.report]
        decoding = [r.lone_step_s for r in reports if Role.DECODE in r.member.roles]
        return Reading([r.load for r in reports if r.load], queued_tokens, min(decoding, default=0))

    def refused(self, name: str) -> bool:
        report = self._actors[name].report
        return report is not None and report.refused

    def deploy(self, deployment: Deployment) -> None:
        for actor in self._actors.values():
            if actor.report and not actor.report.deployed:
                actor.handle.deploy.remote(msgspec.json.encode(deployment))
                actor.report = actor.asked = None

    def carry_out(self, action: Action) -> None:
        match action:
            case Start(roles):
                self._start(roles)
            case Kill(name):
                ray.kill(self._actors[name].handle)  # the raylet follows up with SIGKILL
                del self._actors[name]
            case Assume(name, roles):
                log.info("%s now does %s", name, " and ".join(roles))
                self._actors[name].handle.assume.remote([role.value for role in roles])
                self._expect(name, roles=roles)
            case Drain(name):
                log.info("Draining %s", name)
                self._actors[name].handle.drain.remote()
                self._expect(name, phase=Phase.DRAINING)

    def close(self) -> None:
        ray.shutdown()

    def _expect(self, name: str, **changes: Any) -> None:
        actor = self._actors[name]
        actor.member = replace(actor.member, **changes)
        actor.asked = None  # it would describe the worker as it was before

    def _read(self, actor: _Actor) -> None:
        asked, actor.asked = actor.asked, None
        try:
            actor.report = report = msgspec.json.decode(ray.get(asked), type=Report)
        except ActorUnavailableError:
            return  # Ray cannot tell yet whether it is dead, which counts as silence
        except RayError as error:
            note = "its process died"
            if actor.member.phase is Phase.PENDING:
                note = f"it could not start: {str(error).strip().splitlines()[-1]}"
            actor.member = replace(actor.member, phase=Phase.FAILED, note=note)
        else:
            actor.member = replace(report.member, outdated=report.version != self._version)
            actor.silent_s = 0

    def _start(self, roles: Roles) -> None:
        taken = {name.rpartition("-")[0] for name in self._actors}
        slot = next(f"w{i}" for i in itertools.count() if f"w{i}" not in taken)
        name = f"{slot}-{secrets.token_hex(3)}"
        launch = Launch(
            name=name,
            roles=roles,
            settings=self._worker_settings,
            ranks=self.layout.ranks(roles),
            gpu_share=self.layout.share(roles),
            home=self._home,
        )
        claim = self.layout.claim(roles)
        handle = self._actor_class.options(
            name=name,
            lifetime="detached",
            num_cpus=claim.pop("CPU", 0),
            num_gpus=claim.pop("GPU", 0),
            resources=claim,
        ).remote(msgspec.json.encode(launch))
        self._actors[name] = _Actor(handle, Member(name=name, roles=roles))


class _Name:
    """An actor that does nothing, and ends with the process that started it."""


def _hold_name(name: str) -> object:
    """Without Redis there is no lease to keep two controllers from taking each other's workers."""
    try:
        return ray.remote(_Name).options(name=name, namespace="baton", num_cpus=0).remote()
    except ValueError:
        raise UserError(
            f"Another server on this Ray is named {name!r}. Choose another cluster_name, or give "
            "both one --redis-url to make them one cluster."
        ) from None


def _worker_settings(settings: Settings, layout: Layout) -> str:
    """The part of the settings that a worker reads, which leaves out every credential."""
    tree = settings.model_dump(mode="json", include={*WorkerSettings.model_fields, "node", "logs"})
    tree["engine"]["device"] = layout.device
    tree["logs"]["format"] = "json" if wants_json(settings.logs) else "text"
    tree["health"] = {"drain_s": settings.health.drain_s}
    return msgspec.json.encode(tree).decode()
