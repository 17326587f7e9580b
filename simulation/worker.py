"""A simulated worker process: the real core and exchange, with its two threads made of events."""

from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial
from typing import NoReturn

from msgspec.structs import replace

from baton.kv_transfer.actions import StartRead
from baton.kv_transfer.exchange import Exchange, Order
from baton.protocol.messages import Load, PeerCard, Role, Update
from baton.protocol.settings.worker import WorkerSettings
from baton.simulation.device import Device
from baton.simulation.network import Network
from baton.worker.core import Parts, WorkerCore

_POLL_S = 0.05  # of the transfer thread, while a lease is open


class SimWorker:
    def __init__(
        self,
        worker_id: str,
        roles: tuple[Role, ...],
        settings: WorkerSettings,
        device: Device,
        network: Network,
        everyone: dict[str, "SimWorker"],
    ) -> None:
        self.id = worker_id
        self.device = device
        self.alive = True
        self.links: dict[int, Callable[[Update], None]] = {}  # by attached router
        self._network = network
        self._everyone = everyone
        self._timeline = timeline = device.timeline
        self._paused_until = 0.0
        self._backlog: list[Callable[[], object]] = []  # what came due during a pause
        self._inbox: list[Callable[[], None]] = []
        self._turn_due = self._poll_due = False
        self.link_bytes_per_s: dict[str, float] = {}
        self._messages: list[tuple[str, bytes]] = []
        self._ended_reads: list[tuple[int, bool]] = []
        hardware = device.hardware
        device.wake = partial(self.submit, lambda: None)
        self.exchange = Exchange(self, settings, hardware.block_bytes, lambda: timeline.now)
        parts = Parts(
            card=PeerCard(worker_id=worker_id, fingerprint="simulated", endpoint=b""),
            runner=device,
            hardware=hardware,
            copier=device if hardware.host_blocks else None,
            tokenizer=_no_tokenizer,
            compiler=Executor(),
            clock=device.clock,
            post=lambda order: self._at(device.clock(), partial(self._exchange_turn, order)),
            deliver=lambda router, update: self._at(
                device.clock(), partial(self._deliver, router, update)
            ),
            wake=device.wake,
        )
        self.core = WorkerCore(parts, settings, roles)

    def load(self) -> Load:
        return replace(self.core.load, link_bytes_per_s=self.link_bytes_per_s)

    def submit(self, action: Callable[[], None]) -> None:
        """Give the step thread something to do before its next turn."""
        self._inbox.append(action)
        self._want_turn()

    def pause(self, duration_s: float) -> None:
        """Freeze the process. Its device and its network card carry on."""
        self._paused_until = max(self._paused_until, self._timeline.now + duration_s)
        self._timeline.at(self._paused_until, partial(self._run, lambda: None))

    def beat(self) -> None:
        if self._timeline.now >= self._paused_until:
            for router in list(self.links):
                self._run(partial(self._deliver, router, Update(load=self.core.load)))

    def connect(self, peer: str, endpoint: bytes) -> None:
        self.link_bytes_per_s = self.link_bytes_per_s | {peer: self._network.kv_bytes_per_s}

    def disconnect(self, peer: str) -> None:
        self.link_bytes_per_s = {
            key: rate for key, rate in self.link_bytes_per_s.items() if key != peer
        }

    def send(self, peer: str, message: bytes) -> None:
        if peer in self.link_bytes_per_s:
            for delay_s in self._network.lease_delays(self.id, peer):
                self._timeline.after(delay_s, partial(self._everyone[peer].hear, self.id, message))

    def hear(self, peer: str, message: bytes) -> None:
        self._messages.append((peer, message))
        self._run(self._exchange_turn)

    def receive(self) -> list[tuple[str, bytes]]:
        messages, self._messages = self._messages, []
        return messages

    def start_read(self, read: StartRead) -> None:
        lender = self._everyone[read.peer]
        size_bytes = len(read.sources) * self.device.hardware.block_bytes
        read_s, ok = self._network.read(self.id, read.peer, size_bytes)

        def land() -> None:
            for source, target in zip(read.sources, read.targets, strict=True):
                lender.device.copy_block(source, self.device, target)
            self._ended_reads.append((read.lease, ok and lender.alive))
            self._run(self._exchange_turn)

        self._timeline.after(read_s, land)

    def ended_reads(self) -> list[tuple[int, bool]]:
        ended, self._ended_reads = self._ended_reads, []
        return ended

    def _at(self, time_s: float, action: Callable[[], object]) -> None:
        self._timeline.at(time_s, partial(self._run, action))

    def _run(self, action: Callable[[], object]) -> None:
        self._backlog.append(action)
        while self._backlog and self.alive and self._timeline.now >= self._paused_until:
            self._backlog.pop(0)()

    def _want_turn(self) -> None:
        if not self._turn_due:
            self._turn_due = True
            self._at(self.device.clock(), self._turn)

    def _turn(self) -> None:
        self._turn_due = False
        inbox, self._inbox = self._inbox, []
        for action in inbox:
            action()
        if self.core.turn():
            self._want_turn()

    def _exchange_turn(self, *orders: Order) -> None:
        for event in self.exchange.turn(orders, stalled=False):
            self.submit(partial(self.core.transfer_event, event))
        if (self.exchange.sending or self.exchange.receiving) and not self._poll_due:
            self._poll_due = True
            self._at(self._timeline.now + _POLL_S, self._poll)

    def _poll(self) -> None:
        self._poll_due = False
        self._exchange_turn()

    def _deliver(self, router: int, update: Update) -> None:
        if update.load is not None:
            update.load = replace(update.load, link_bytes_per_s=self.link_bytes_per_s)
        if (link := self.links.get(router)) is not None:
            link(update)


def _no_tokenizer() -> NoReturn:
    raise NotImplementedError("simulated requests have no grammar")
