"""A private, single-node Ray for `clusterctl serve`.

It lives under a keeper process in a session of its own, so a terminal's Ctrl-C cannot cut a drain
short. When the keeper's stdin closes, however `serve` ended, it kills all that it started.

Left alone, Ray listens on the LAN, asks cloud metadata addresses where it is, and runs code for any
local user. This one does none of that.
"""

import ctypes
import os
import secrets
import shutil
import signal
import site
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from baton.protocol.errors import UserError

_MIN_CPU_SLOTS = 8  # a CPU worker claims one, and a small host must still fit a few of each role
_PR_SET_CHILD_SUBREAPER = 36

# Ray reads these when it is imported. The second keeps it on loopback, and from finding its own
# address by way of a public one.
OFFLINE = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}

# Baton's requests never pass through Ray, so what watches tasks and objects has nothing to do.
_SYSTEM_CONFIG: dict[str, Any] = {
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
    "enable_metrics_collection": False,
    "event_stats": False,
    "task_events_report_interval_ms": 0,
    "memory_monitor_refresh_ms": 0,
    "raylet_report_resources_period_milliseconds": 1000,
    "kill_worker_timeout_milliseconds": 1000,  # then a frozen worker gets SIGKILL
    "health_check_failure_threshold": 1000,  # the only node is never given up, however busy
}


def private_environment(home: Path) -> dict[str, str]:
    """The environment for Ray's processes. The file in `home` stops its metadata queries."""
    (home / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    inherited = {key: value for key, value in os.environ.items() if key != "RAY_REDIS_ADDRESS"}
    return inherited | OFFLINE | {"HOME": str(home), "PYTHONUSERBASE": site.getuserbase()}


class EmbeddedRay:
    """Starts in the background. Create it before this process imports Ray."""

    def __init__(self) -> None:
        # Ray's sockets go in here, and a socket's path is limited to 107 bytes: no $TMPDIR.
        self.home = Path(tempfile.mkdtemp(prefix="baton-", dir="/tmp"))
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
        with (self.home / "keeper.log").open("w") as log:
            self._keeper = subprocess.Popen(
                [sys.executable, "-m", "baton.cluster.embedded_ray", str(self.home)],
                env=private_environment(self.home),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,
            )

    def address(self) -> str:
        """Wait until Ray is up."""
        assert self._keeper.stdout is not None
        line: str = self._keeper.stdout.readline().strip()
        if ":" not in line or " " in line:
            raise UserError(f"Ray did not start: {line or 'its keeper process died'}")
        return line

    def close(self) -> None:
        assert self._keeper.stdin is not None
        self._keeper.stdin.close()
        self._keeper.wait()


def start_node(*, head: bool = True, **params: Any) -> str:
    """Start a raylet, and on a head the GCS, with no dashboard or monitors. Returns the GCS."""
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    class BareNode(Node):
        def start_api_server(self, **_: Any) -> None:
            """Even with the dashboard off, Ray starts this process, to report usage."""

    ray_params = RayParams(
        resources={"TPU": 0} | params.pop("resources", {}),  # finding one queries cloud metadata
        object_store_memory=80 << 20,
        dashboard_agent_listen_port=0,
        no_monitor=True,
        include_log_monitor=False,  # type: ignore[arg-type]
        _system_config=_SYSTEM_CONFIG if head else {},
        **params,
    )
    return str(BareNode(ray_params, head=head, shutdown_at_exit=False).gcs_address)


def keep(home: Path, **params: Any) -> None:
    """Run a node until stdin closes, then leave no process of it behind, and remove `home`."""
    import psutil

    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # orphans stay our descendants
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # `serve` gets it too, and has a drain to finish
    try:
        # Ray opens its own folder to all users, so that lies inside the private one.
        print(start_node(temp_dir=str(home / "ray"), **params), flush=True)
        sys.stdin.read()
    except Exception as error:
        print(f"{type(error).__name__}: {' '.join(str(error).split())}", flush=True)
    finally:
        while descendants := psutil.Process().children(recursive=True):
            for process in descendants:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(descendants, timeout=1)
        shutil.rmtree(home, ignore_errors=True)


if __name__ == "__main__":
    slots = max(_MIN_CPU_SLOTS, len(os.sched_getaffinity(0)))
    keep(Path(sys.argv[1]), node_ip_address="127.0.0.1", num_cpus=slots)
