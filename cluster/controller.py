"""The loop that keeps the workers equal to the desired pools.

Of all controllers on one store, only the holder of its lease acts. Without the store or Ray's head
nothing changes: workers go on, and routers keep their last list.
"""

import logging
import secrets
import threading
import time
from concurrent.futures import Future

from msgspec.structs import replace
from ray.exceptions import RayError

from baton.cluster.autoscaler import Autoscaler
from baton.cluster.fleet import Fleet
from baton.cluster.layout import describe_shortfalls
from baton.cluster.reconcile import Action, Backoff, Drain, Kill, Start, decide, is_settled
from baton.cluster.state import Deployment, Desired, Member, Phase, Roster
from baton.cluster.store import Snapshot, Store, StoreUnavailable
from baton.protocol.model import ModelSpec
from baton.protocol.settings import Settings

log = logging.getLogger(__name__)

_CALM_ROUND_S = 0.5
_BUSY_ROUND_S = 0.1
_ATTACH_S = 1.0  # for routers to reach a new worker, before the one that it replaces leaves
_AT_REST = (Phase.PENDING, Phase.LOADING, Phase.READY)
_CRASH_LOOP = 3  # failures in a row for each wanted worker, after which waiting is no answer


class Controller:
    def __init__(
        self, settings: Settings, store: Store, fleet: Fleet, spec: Future[ModelSpec]
    ) -> None:
        self._id = secrets.token_hex(8)
        self._settings = settings
        self._store = store
        self._fleet = fleet
        self._spec = spec
        self._leading = False
        self._deployment: Deployment | None = None
        # The last that was seen, to fill a new store or one that has lost its data.
        self._desired = Desired(prefill=settings.prefill, decode=settings.decode)
        self._backoff = Backoff(settings.health.max_backoff_s)
        self._failure, self._hopeless = "", False  # since the workers were last settled
        self._problem = ""
        self._serving: set[str] = set()
        self._unplaced: set[str] = set()
        self._joined_at = 0.0
        self._autoscaler = Autoscaler(settings.autoscale, settings.targets)

    def run(self, stop: threading.Event) -> None:
        calm = False
        while not stop.wait(_CALM_ROUND_S if calm else _BUSY_ROUND_S):
            try:
                calm = self._round()
            except (StoreUnavailable, RayError) as error:
                calm = True
                self._report(f"The controller has to wait. {error}")

    def dismiss_workers(self) -> None:
        """Drain and end every worker."""
        deadline = time.monotonic() + self._settings.health.drain_s
        while self._leading and (members := self._fleet.members()):
            for member in members:
                if member.phase is Phase.READY:
                    self._fleet.carry_out(Drain(member.name))
                elif member.phase is not Phase.DRAINING or time.monotonic() > deadline:
                    self._fleet.carry_out(Kill(member.name))
            time.sleep(_BUSY_ROUND_S)
            self._fleet.observe()

    def resign(self) -> None:
        self._store.resign(self._id)

    def _lead(self) -> bool:
        leading = self._store.lead(self._id, self._settings.health.controller_lease_s)
        self._leading &= leading
        return leading

    def _round(self) -> bool:
        """Returns whether all is calm."""
        snapshot = self._store.snapshot()
        self._desired = snapshot.desired or self._desired
        if not self._lead():
            self._report("Another controller is acting, and this one stands by.")
            return True
        # A roster by another hand means that it led for a while, and the workers may have changed.
        if not self._leading or (self._deployment and snapshot.roster and not self._own(snapshot)):
            self._take_over(snapshot)
        if self._deployment is None and self._spec.done():
            secret = snapshot.roster.deployment.secret if snapshot.roster else secrets.token_hex(32)
            self._deployment = Deployment(self._spec.result(), secret)

        self._fleet.observe(self._unplaced)
        capacity = self._fleet.capacity()
        members = self._fleet.members()
        desired = self._desired = self._store.change(lambda stored: stored or self._desired)
        if snapshot.roster and snapshot.roster.revision != desired.revision:
            self._failure, self._hopeless = "", False  # the change may be the cure
        self._notice(members)
        lacking = self._fleet.layout.shortfalls(members, capacity)
        actions = decide(desired, members, self._fleet.layout, lacking)
        settled = is_settled(members, actions)
        for action in actions:
            if self._must_wait(action):
                continue
            if not self._lead():  # any call to Ray may have taken longer than the lease
                return False
            self._fleet.carry_out(action)
        if self._deployment is None:
            return False
        self._fleet.deploy(self._deployment)
        if self._settings.autoscale.enabled and not desired.autoscaler_paused:
            self._autoscale(desired)

        if settled:
            self._failure, self._hopeless = "", False
        members = self._fleet.members()
        lacking = self._fleet.layout.shortfalls(members, capacity)
        self._unplaced = set(lacking)
        leaving = any(m.name in desired.drain + desired.restart for m in members)
        # A replacement may be waiting for the slot of a worker that has yet to leave.
        short = bool(lacking) and not leaving and all(m.phase in _AT_REST for m in members)
        self._report(describe_shortfalls(lacking, capacity) if short else self._failure)
        roster = Roster(
            controller=self._id,
            deployment=self._deployment,
            members=tuple(_annotated(member, lacking.get(member.name)) for member in members),
            revision=desired.revision,
            settled=settled,
            autoscaling=self._settings.autoscale.enabled,
            problem=self._problem,
            stuck=self._hopeless or (short and not self._settings.ray_address),
        )
        if roster != snapshot.roster:
            self._store.publish(roster)
        return settled or (short and all(m.phase is not Phase.LOADING for m in members))

    def _must_wait(self, action: Action) -> bool:
        now = time.monotonic()
        if isinstance(action, Drain):
            return now < self._joined_at + _ATTACH_S
        return isinstance(action, Start) and self._backoff.wait_s(now) > 0

    def _own(self, snapshot: Snapshot) -> bool:
        return snapshot.roster is not None and snapshot.roster.controller == self._id

    def _take_over(self, snapshot: Snapshot) -> None:
        running = self._fleet.adopt(snapshot.roster.members if snapshot.roster else ())
        if running:
            running.check_serves(self._settings)
            log.info("Adopted %d running workers", len(self._fleet.members()))
        self._deployment = running or self._deployment
        self._serving = {member.name for member in self._fleet.members() if member.record}
        self._leading = True

    def _notice(self, members: list[Member]) -> None:
        for member in members:
            if member.phase is Phase.READY and member.name not in self._serving:
                log.info("%s has joined", member.id)
                self._joined_at = time.monotonic()
                self._serving.add(member.name)
            elif member.phase in (Phase.FAILED, Phase.STALLED) and not member.cordoned:
                self._backoff.fail(time.monotonic())
                reason = member.note or "it makes no progress"
                if member.name in self._serving:
                    log.warning("Replacing %s: %s", member.id, reason)
                elif self._fleet.refused(member.name):
                    self._failure, self._hopeless = reason, True
                else:
                    self._failure = f"A worker failed while loading: {reason}"
                    self._hopeless |= self._backoff.failures >= _CRASH_LOOP * len(members)
        self._serving &= {member.name for member in members}

    def _autoscale(self, desired: Desired) -> None:
        pools = desired.prefill, desired.decode
        reading = self._fleet.reading(self._store.queued_tokens())
        prefill, decode = self._autoscaler.advise(time.monotonic(), pools, reading)
        if (prefill, decode) != pools:
            log.info("Autoscaling to %d prefill and %d decode workers", prefill, decode)
            resized = replace(desired, prefill=prefill, decode=decode)
            # An operator's change since this round began wins.
            self._store.change(lambda stored: stored if stored and stored != desired else resized)

    def _report(self, problem: str) -> None:
        if problem and problem != self._problem:
            log.warning("%s", problem)
        self._problem = problem


def _annotated(member: Member, lacks: dict[str, float] | None) -> Member:
    needs = " and ".join(f"{need:g} {key}" for key, need in (lacks or {}).items())
    return replace(member, note=f"waiting for {needs}") if needs else member
