"""A router that follows the store. While the store is down or empty it keeps its last list."""

import asyncio
import dataclasses
import logging
import secrets
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from prometheus_client.metrics_core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from baton.cluster.admin import Admin, describe
from baton.cluster.store import Snapshot, Store, StoreUnavailable
from baton.protocol.errors import UserError
from baton.protocol.settings import Settings
from baton.protocol.v1 import admin_pb2, admin_pb2_grpc

if TYPE_CHECKING:
    pass

log = logging.getLogger(__name__)

POLL_S = 0.2


async def await_roster(store: Store, *, current: bool) -> Snapshot:
    """The first snapshot with a roster. `current` skips one that a past controller left."""
    complaint = ""
    while True:
        try:
            snapshot = await asyncio.to_thread(store.snapshot)
            if snapshot.desired and snapshot.roster and (snapshot.current or not current):
                return snapshot
        except StoreUnavailable as error:
            if complaint != str(error):
                log.warning("%s", complaint := str(error))
        await asyncio.sleep(POLL_S / 4)


class Front(Collector):
    def __init__(self, settings: Settings, store: Store, snapshot: Snapshot) -> None:
        from baton.router.app import Router

        assert snapshot.roster is not None
        self._deployment = snapshot.roster.deployment
        self._store = store
        self._snapshot = snapshot
        self.router: Router = Router(
            self._deployment.spec, settings, secret=self._deployment.secret
        )
        self.router.registry.register(self)

    def collect(self) -> Iterator[Metric]:
        """The control plane's metrics, as this router sees it."""
        status = self.status()
        acting = "1 while a controller acts and the store answers"
        yield GaugeMetricFamily("baton_controller_acting", acting, status.controller_alive)
        outdated = len({row.id for row in status.workers if row.outdated})
        yield GaugeMetricFamily("baton_outdated_workers", "Workers of an older version", outdated)
        desired = GaugeMetricFamily("baton_desired_workers", "Wanted pool sizes", labels=["role"])
        desired.add_metric(["prefill"], status.prefill)
        desired.add_metric(["decode"], status.decode)
        yield desired

    async def start(self) -> None:
        admin = Admin(self._store, self.router, lambda: self._snapshot)

        def add_services(server: Any) -> None:
            admin_pb2_grpc.add_AdminServicer_to_server(admin, server)

        await self.router.start(add_services)

    def status(self) -> admin_pb2.ClusterStatus:
        return describe(self._snapshot, self.router.loads())

    async def follow(self) -> None:
        name, posted, records = secrets.token_hex(8), 0, None
        while True:
            roster = self._snapshot.roster
            assert roster is not None
            if roster.deployment != self._deployment:
                raise UserError("The cluster has started afresh. Start this router again.")
            if roster.records() != records:
                records = roster.records()
                self.router.set_workers(records)
            await asyncio.sleep(POLL_S)
            try:
                snapshot = await asyncio.to_thread(self._store.snapshot)
                if roster.autoscaling and (posted or self.router.queued_tokens):
                    posted = self.router.queued_tokens
                    await asyncio.to_thread(self._store.post_queue, name, posted)
            except StoreUnavailable as error:
                if self._snapshot.leader:
                    log.warning("Serving on with the last list of workers. %s", error)
                snapshot = Snapshot(None, None, None)
            if not (snapshot.desired and snapshot.roster):
                snapshot = dataclasses.replace(self._snapshot, leader=None)
            self._snapshot = snapshot
