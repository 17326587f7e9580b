"""Real `clusterctl` processes for tests, on free loopback ports."""

import json
import os
import signal
import socket
import ssl
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from baton.cluster.remote import Remote, status_json

CLUSTERCTL = [sys.executable, "-m", "baton.cluster"]
FORCED_HANDOFF = {"routing.disaggregate": "always", "placement.share_gpu": False}
TINY = FORCED_HANDOFF | {"engine.cpu_threads": 1}  # a tiny model gains nothing from more
START_S = 240

running = []  # clusters whose blocks and leases are checked after each test


def free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for probe in sockets:
            probe.bind(("127.0.0.1", 0))
        return [probe.getsockname()[1] for probe in sockets]


def wait_for(condition, what, timeout_s=60, poll_s=0.05):
    """The condition's first true value. `what` may be a function, to describe the last state."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up on {what() if callable(what) else what}"
        time.sleep(poll_s)
    return value


def environment(extra=None):
    """This process's, without the developer's own Baton settings."""
    return {k: v for k, v in os.environ.items() if not k.startswith("BATON_")} | (extra or {})


def clusterctl(*args, env=None, timeout_s=120):
    command = [*CLUSTERCTL, *map(str, args)]
    return subprocess.run(
        command, env=environment(env), capture_output=True, text=True, timeout=timeout_s
    )


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Process:
    """A long-running `clusterctl` command, whose output goes to a file."""

    def __init__(self, *args, settings=None, env=None, prefix=()):
        self.command = [*prefix, *CLUSTERCTL, *map(str, args)]
        for key, value in (settings or {}).items():
            text = str(value) if isinstance(value, str | Path) else json.dumps(value)
            self.command += ["--set", f"{key}={text}"]
        self.env = env or {}
        self._output = tempfile.NamedTemporaryFile(suffix=".log")  # noqa: SIM115
        self.popen = subprocess.Popen(
            self.command,
            env=environment(env),
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=self._output,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, error_type, *_):
        self.stop()
        if error_type:
            print(self.log())

    def log(self):
        return Path(self._output.name).read_text(errors="replace")

    def events(self):
        """Its whole log lines so far, parsed."""
        lines = self.log().split("\n")[:-1]
        return [json.loads(line) for line in lines if line.startswith('{"time"')]

    def processes(self):
        """It and all its descendants."""
        with suppress(psutil.NoSuchProcess):
            root = psutil.Process(self.popen.pid)
            return [root, *root.children(recursive=True)]
        return []

    def stop(self, signal_number=signal.SIGTERM):
        """Signal its process group, as a terminal does, and check that nothing is left."""
        if self in running:
            running.remove(self)
        if self.popen.poll() is None:
            processes = self.processes()
            os.killpg(self.popen.pid, signal_number)
            try:
                self.popen.wait(90)
                wait_for(lambda: not any(map(is_alive, processes)), "its processes ending", 15)
            finally:
                for process in filter(is_alive, processes):
                    process.kill()
        return self.popen.returncode


class Cluster(Process):
    """`clusterctl serve`, or `clusterctl router`. Entering it waits until it serves.

    `settings` maps dotted names to values. `BATON_API_KEY` and `BATON_ADMIN_KEY` in `env` are
    also sent with this object's own calls.
    """

    def __init__(self, model=None, settings=None, *, args=(), env=None, command="serve", **options):
        self.http_port, self.grpc_port = free_ports(2)
        self.model = str(model)
        self.address = f"127.0.0.1:{self.grpc_port}"
        settings = settings or {}
        ports = ["--http-port", self.http_port, "--grpc-port", self.grpc_port]
        args = [command, *ports, *(["--model", model] if model else []), *args]
        super().__init__(*args, settings=settings, env=env, **options)
        self.ca_file = settings.get("access.tls_cert_file")
        self.url = f"{'https' if self.ca_file else 'http'}://127.0.0.1:{self.http_port}"
        key = self.env.get("BATON_API_KEY")
        self.http = httpx.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            verify=ssl.create_default_context(cafile=self.ca_file),
            timeout=120,
            limits=httpx.Limits(max_connections=None),
            trust_env=False,
        )

    def __enter__(self):
        try:
            self._wait(lambda: "Serving on" in self.log(), "the start", START_S)
            self.remote = Remote(self.address, self.ca_file and Path(self.ca_file), self.env)
            self.wait_settled()
        except BaseException:
            self.stop()
            raise
        running.append(self)
        return self

    def ctl(self, *args, **options):
        """Run a `clusterctl` command against this cluster."""
        tls = ["--ca-file", self.ca_file] if self.ca_file else []
        return clusterctl(*args, "--address", self.address, *tls, env=self.env, **options)

    def client(self):
        """A gRPC client."""
        return self.remote.client()

    def status(self):
        """What `clusterctl status --json` prints."""
        return status_json(self.remote.status())

    def workers(self, role=None):
        """The rows of the workers that serve."""
        rows = self.status()["workers"]
        return [row for row in rows if row["state"] == "ready" and role in (None, row["role"])]

    def wait_settled(self, without=()):
        """Wait until the wanted workers all serve, and none of them has an id in `without`."""

        def settled():
            status = self.status()
            return status["settled"] and not {row["id"] for row in status["workers"]} & {*without}

        self._wait(settled, "the workers settling", START_S)

    def metric(self, name, **labels):
        """The sum of the samples that have this name and these labels."""
        families = text_string_to_metric_families(self.http.get("/metrics").raise_for_status().text)
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    def complete(self, prompt, **fields):
        """The body of a `/v1/completions` reply, greedy unless `fields` say otherwise."""
        reply = self.http.post(
            "/v1/completions", json={"prompt": prompt, "temperature": 0} | fields
        )
        assert reply.status_code == 200, reply.text
        return reply.json()

    def assert_at_rest(self):
        """Every block is free or cached, and no lease is open."""

        def at_rest():
            return all(
                row["leases"] == 0
                and row["kv_blocks"]["in_use"] == row["kv_blocks"]["leased"] == 0
                and row["kv_blocks"]["free"] + row["kv_blocks"]["cached"]
                == row["kv_blocks"]["total"]
                for row in self.status()["workers"]
            )

        wait_for(at_rest, lambda: f"blocks and leases being released: {self.status()}", 20)

    def _wait(self, condition, what, timeout_s):
        def met():
            assert self.popen.poll() is None, f"it exited during {what}:\n{self.log()}"
            return condition()

        wait_for(met, lambda: f"{what}:\n{self.log()}", timeout_s)
