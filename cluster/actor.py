"""The Ray actor around one worker. Its methods answer at once; a thread does the slow work."""

import errno
import hashlib
import importlib
import logging
import os
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import psutil
import ray
from msgspec import Struct

from baton.cluster import logs
from baton.cluster.node import NodeFolder
from baton.cluster.state import Deployment, Member, Phase, Roles
from baton.engine.plan import Hardware
from baton.protocol.errors import UserError
from baton.protocol.messages import Load, Role, WorkerState
from baton.protocol.settings import Settings

if TYPE_CHECKING:
    from baton.worker.worker import Worker

log = logging.getLogger(__name__)

_BEAT_S = 0.5
_LINGER_S = 0.75
_METRICS_PORTS = 64  # more than a node has workers


class Launch(Struct, frozen=True, kw_only=True):
    name: str
    roles: Roles
    settings: str  # as JSON
    ranks: int
    gpu_share: float
    home: str | None  # the user's own, where Ray's is private: model and kernel caches live there


class Report(Struct, frozen=True, kw_only=True):
    member: Member
    load: Load | None
    lone_step_s: float  # a step for one short stream
    version: str
    deployed: bool
    refused: bool  # it cannot load, for the reason in its note, which a person has to fix


def version(settings: str, node_revision: str) -> str:
    """Differs between workers whose code, settings or nodes differ."""
    digest = hashlib.blake2b(f"{settings}\0{node_revision}".encode(), digest_size=8)
    package = Path(__file__).resolve().parents[1]
    for folder in ("protocol", "worker", "engine", "kernels", "kv_transfer"):
        for source in sorted((package / folder).rglob("*.py")):
            digest.update(source.read_bytes())
    return digest.hexdigest()


class WorkerActor:
    """Arguments and results are JSON, so a controller can adopt workers of another version."""

    def __init__(self, launch: bytes) -> None:
        self._launch = msgspec.json.decode(launch, type=Launch)
        self._settings = Settings.model_validate_json(self._launch.settings)
        self._version = version(self._launch.settings, os.environ.get("BATON_NODE__REVISION", ""))
        self._host: str = ray.util.get_node_ip_address()
        self._roles = self._launch.roles
        self._phase, self._note = Phase.LOADING, "importing libraries"
        self._refused = False
        self._lone_step_s = 0.0
        self._deployment: Deployment | None = None
        self._deployed, self._leaving = threading.Event(), threading.Event()
        self._lock = threading.Lock()  # keeps a role change from slipping past the end of loading
        self._worker: Worker | None = None
        folder = self._settings.node.folder
        self._node = NodeFolder(Path(folder)) if folder else None
        self._prepare_process()
        if self._node:
            self._node.lift_cordon_from_before(psutil.Process(os.getppid()).create_time())
            threading.Thread(target=self._watch, args=[self._node], daemon=True).start()
        threading.Thread(target=self._live, name="lifecycle", daemon=True).start()

    def report(self) -> bytes:
        phase, worker, load = self._observe()
        member = Member(
            name=self._launch.name,
            roles=self._roles,
            phase=phase,
            note=self._note,
            pid=os.getpid(),
            node=self._host,
            device=self._settings.engine.device,
            record=worker.record if worker else None,
            cordoned=self._cordoned(),
        )
        report = Report(
            member=member,
            load=load,
            lone_step_s=self._lone_step_s,
            version=self._version,
            deployed=self._deployed.is_set(),
            refused=self._refused,
        )
        return msgspec.json.encode(report)

    def deploy(self, deployment: bytes) -> None:
        """Separate from creation, so that the imports overlap with resolving the model."""
        if not self._deployed.is_set():
            self._deployment = msgspec.json.decode(deployment, type=Deployment)
            self._deployed.set()

    def deployment(self) -> bytes:
        return msgspec.json.encode(self._deployment)

    def assume(self, roles: list[str]) -> None:
        with self._lock:
            self._roles = tuple(map(Role, roles))
            if self._worker:
                self._worker.assume(self._roles)

    def drain(self) -> None:
        self._leaving.set()

    def _prepare_process(self) -> None:
        if self._launch.home:
            os.environ["HOME"] = self._launch.home
        if path := self._settings.node.log_path:
            output = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
            for stream in (1, 2):  # native crashes show there too
                os.dup2(output, stream)
        logs.configure(self._settings.logs, self._launch.name)
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        if self._settings.engine.device == "cpu":
            # Ray allows one thread for each claimed CPU, but CPU workers share all the cores. So an
            # idle OpenMP thread may spin across the gap between two operators, and no longer.
            os.environ.pop("OMP_NUM_THREADS", None)
            os.environ.setdefault("GOMP_SPINCOUNT", "10000")

    def _live(self) -> None:
        try:
            if not self._cordoned():
                worker = self._load()
                self._leaving.wait()
                self._leave(worker)
            self._note, self._phase = "", Phase.DRAINED
        except UserError as error:
            self._refused, self._note, self._phase = True, str(error), Phase.FAILED
        except Exception as error:
            log.exception("Failed")
            self._note, self._phase = f"{type(error).__name__}: {error}", Phase.FAILED

    def _load(self) -> "Worker":
        build: type[Worker] = importlib.import_module("baton.worker.worker").Worker
        self._note = "waiting for the model"
        self._deployed.wait()
        assert self._deployment is not None
        log.info("Loading %s", self._deployment.spec.name)
        worker = build(
            self._deployment.spec,
            self._settings,
            roles=self._roles,
            host=self._host,
            secret=self._deployment.secret,
            name=self._launch.name,
            ranks=self._launch.ranks,
            gpu_share=self._launch.gpu_share,
            progress=lambda text: setattr(self, "_note", text),
        )
        hardware = msgspec.json.decode(worker.inspect().profile, type=Hardware)
        self._lone_step_s = hardware.costs.seconds(1)
        if first_port := self._settings.node.metrics_port:
            self._serve_metrics(worker, first_port)
        log.info("Serving %s, with %d KV blocks", " and ".join(self._roles), hardware.blocks)
        if self._cordoned():  # its node's drain may be over, so it must never serve
            self._leaving.set()
        with self._lock:
            worker.assume(self._roles)
            self._worker, self._note, self._phase = worker, "", Phase.READY
        return worker

    def _leave(self, worker: "Worker") -> None:
        """The worker is never closed: a peer's read from a live but deaf process would not end."""
        log.info("Draining")
        self._note = "moving its requests"
        settled = worker.drain(self._settings.health.drain_s)
        time.sleep(_LINGER_S)  # the requests' new workers fetch their KV from this one's cache
        self._worker = None
        time.sleep(_LINGER_S)  # routers take it off their lists, and its peers drop it
        if not (settled and worker.drain(_LINGER_S)):
            log.warning("Leaving with leases unsettled. Their prompts will be computed again.")

    def _serve_metrics(self, worker: "Worker", first_port: int) -> None:
        for port in range(first_port, first_port + _METRICS_PORTS):
            try:
                worker.serve_metrics(self._host, port)
                return
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
        raise UserError(f"node.metrics_port: ports {first_port} to {port} are all in use.")

    def _observe(self) -> tuple[Phase, "Worker | None", Load | None]:
        phase, worker = self._phase, self._worker
        load = worker.load() if worker else None
        if load and load.state is WorkerState.STALLED:
            phase = Phase.STALLED
        elif phase is Phase.READY and self._leaving.is_set():
            phase = Phase.DRAINING
        return phase, worker, load

    def _cordoned(self) -> bool:
        return self._node is not None and self._node.handover_left_s() is not None

    def _watch(self, node: NodeFolder) -> None:
        while True:
            left_s = node.handover_left_s()
            if left_s is not None and left_s <= 0:
                self._leaving.set()
            node.post(self._launch.name, self._observe()[0])
            time.sleep(_BEAT_S)
