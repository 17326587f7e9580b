"""A simulated router: the real dispatcher, with a stream to each worker that keeps its order."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import count

from baton.protocol.messages import Update
from baton.router.dispatch import TICK_S, Dispatcher
from baton.router.request import Choice, Event, Request
from baton.simulation.network import Network
from baton.simulation.timeline import Timeline
from baton.simulation.worker import SimWorker

_LINK_IDS = count()


@dataclass(eq=False, slots=True)
class _Link:
    worker: SimWorker
    id: int = field(default_factory=lambda: next(_LINK_IDS))
    last_arrival_s: dict[str, float] = field(default_factory=lambda: {"out": 0.0, "in": 0.0})


class SimRouter:
    def __init__(
        self,
        dispatcher: Dispatcher,
        timeline: Timeline,
        network: Network,
        on_event: Callable[[Event], None],
    ) -> None:
        self.dispatcher = dispatcher
        self._timeline = timeline
        self._network = network
        self._on_event = on_event
        self._listed: dict[str, SimWorker] = {}
        self._links: dict[str, _Link] = {}
        timeline.every(TICK_S, self._tick)

    def submit(self, request: Request) -> list[Choice]:
        choices = self.dispatcher.submit(request, self._timeline.now)
        self._flush()
        return choices

    def cancel(self, choice: Choice) -> None:
        self.dispatcher.cancel(choice)
        self._flush()

    def set_workers(self, workers: list[SimWorker]) -> None:
        """The store's list. Links to these are made at the next tick, and whenever they break."""
        self._listed = {worker.id: worker for worker in workers}
        self.dispatcher.set_workers(self._listed, self._timeline.now)
        for worker_id in [key for key in self._links if key not in self._listed]:
            self.break_link(worker_id)
        self._flush()

    def break_link(self, worker_id: str) -> None:
        """Updates on their way are lost. Commands on theirs still arrive."""
        if (link := self._links.pop(worker_id, None)) is not None:
            link.worker.links.pop(link.id)
            self._command(link, partial(link.worker.core.detach, link.id))
            self.dispatcher.link_down(worker_id, self._timeline.now)
            self._flush()

    def _tick(self) -> None:
        for worker in self._listed.values():
            if not worker.alive:
                self.break_link(worker.id)
            elif worker.id not in self._links:
                self._links[worker.id] = link = _Link(worker)
                worker.links[link.id] = partial(self._update, link)
                self._command(link, partial(worker.core.attach, link.id), once=True)
        self.dispatcher.tick(self._timeline.now)
        self._flush()

    def _command(self, link: _Link, action: Callable[[], None], *, once: bool = False) -> None:
        self._carry(link, "out", partial(link.worker.submit, action), once=once)

    def _update(self, link: _Link, update: Update) -> None:
        def arrive() -> None:
            if self._links.get(link.worker.id) is link:
                self.dispatcher.receive(link.worker.id, update, self._timeline.now)
                self._flush()

        self._carry(link, "in", arrive, once=update.greeting is not None)

    def _carry(self, link: _Link, way: str, arrive: Callable[[], None], *, once: bool) -> None:
        for delay_s in self._network.link_delays()[: 1 if once else None]:
            link.last_arrival_s[way] = max(link.last_arrival_s[way], self._timeline.now + delay_s)
            self._timeline.at(link.last_arrival_s[way], arrive)

    def _flush(self) -> None:
        for worker_id, commands in self.dispatcher.take_commands().items():
            if (link := self._links.get(worker_id)) is not None:
                for command in commands:
                    self._command(link, partial(link.worker.core.command, link.id, command))
        for event in self.dispatcher.take_events():
            self._on_event(event)
