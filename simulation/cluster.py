"""Simulated routers and workers, and the store's list that joins them."""

from collections.abc import Callable

from baton.protocol.messages import BEAT_S, Role
from baton.protocol.settings import Settings
from baton.router.dispatch import Dispatcher
from baton.router.request import Event
from baton.simulation.device import Device
from baton.simulation.network import Network
from baton.simulation.router import SimRouter
from baton.simulation.timeline import Timeline
from baton.simulation.worker import SimWorker


class SimCluster:
    def __init__(self, timeline: Timeline, settings: Settings, network: Network) -> None:
        self.routers: list[SimRouter] = []
        self.workers: list[SimWorker] = []  # those that the store lists
        self.everyone: dict[str, SimWorker] = {}  # and those that have left
        self._timeline = timeline
        self._settings = settings
        self._network = network
        timeline.every(BEAT_S, self._beat)

    def add_router(self, dispatcher: Dispatcher, on_event: Callable[[Event], None]) -> SimRouter:
        self.routers.append(
            router := SimRouter(dispatcher, self._timeline, self._network, on_event)
        )
        router.set_workers(self.workers)
        return router

    def add_worker(self, roles: tuple[Role, ...], device: Device) -> SimWorker:
        name = f"w{len(self.everyone)}"
        worker = SimWorker(name, roles, self._settings, device, self._network, self.everyone)
        self.everyone[name] = worker
        self._list([*self.workers, worker])
        return worker

    def remove_worker(self, worker: SimWorker) -> None:
        worker.alive = False
        self._list([other for other in self.workers if other is not worker])

    def _list(self, workers: list[SimWorker]) -> None:
        self.workers = workers
        for router in self.routers:
            router.set_workers(workers)

    def _beat(self) -> None:
        for worker in self.workers:
            worker.beat()
