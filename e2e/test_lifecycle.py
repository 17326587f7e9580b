"""How a local cluster starts, idles and ends."""

import ipaddress
import signal
import time
from pathlib import Path

import grpc
import psutil
import pytest

from baton.client import Client
from e2e.cluster import TINY, Cluster, wait_for
from e2e.traffic import Case

LONE = TINY | {"prefill": 0}


def is_loopback(address):
    ip = ipaddress.ip_address(address.ip)
    return (getattr(ip, "ipv4_mapped", None) or ip).is_loopback


def named(cluster, name):
    return next(p for p in cluster.processes() if name in " ".join(p.cmdline()[:3]))


def test_every_socket_of_a_default_cluster_is_on_loopback(tiny_cluster):
    tiny_cluster.complete("The quick brown fox", max_tokens=4)
    sockets = [socket for p in tiny_cluster.processes() for socket in p.net_connections("inet")]
    listening = {socket.laddr.port for socket in sockets if socket.status == psutil.CONN_LISTEN}
    assert listening > {tiny_cluster.http_port, tiny_cluster.grpc_port}
    assert not [
        s for s in sockets if not all(is_loopback(end) for end in (s.laddr, s.raddr) if end)
    ]


def test_the_embedded_ray_reports_nothing_and_needs_its_token(tiny_cluster):
    gcs = named(tiny_cluster, "gcs_server")
    home = Path(gcs.environ()["HOME"])
    assert (home / "ray_bootstrap_config.yaml").exists() and home.stat().st_mode & 0o077 == 0
    assert not [p for p in tiny_cluster.processes() if "dashboard.py" in " ".join(p.cmdline())]
    [port] = {s.laddr.port for s in gcs.net_connections() if s.status == psutil.CONN_LISTEN}
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        call = channel.unary_unary("/ray.rpc.NodeInfoGcsService/GetAllNodeInfo")
        with pytest.raises(grpc.RpcError) as refused:
            call(b"", timeout=10)
    assert refused.value.code() is grpc.StatusCode.UNAUTHENTICATED


def test_an_idle_cluster_spins_on_nothing(tiny_cluster):
    processes = tiny_cluster.processes()

    def idle():
        before_s = sum(sum(process.cpu_times()[:2]) for process in processes)
        time.sleep(2)
        return sum(sum(process.cpu_times()[:2]) for process in processes) - before_s < 0.2

    wait_for(idle, "two seconds at under 10% of a core", 20)


def test_ctrl_c_finishes_open_requests_and_leaves_nothing(checkpoint, tmp_path):
    case, keys = Case(20, 1000, seed=0), tmp_path / "keys"
    keys.write_text("# the demo has only this file to find a key in\nfirst\n")
    settings, admin = LONE | {"access.api_keys_file": keys}, {"BATON_ADMIN_KEY": "second"}
    with (
        Cluster(checkpoint(), settings, args=["--demo", "Hi"], env=admin) as cluster,
        Client(cluster.address, api_key="first") as client,
    ):
        wait_for(lambda: "Still serving" in cluster.log(), "the demo")
        home = Path(named(cluster, "gcs_server").environ()["HOME"])
        pieces = client.generate(case.prompt, max_tokens=case.max_tokens, ignore_eos=True)
        tokens = list(next(pieces).token_ids)
        assert cluster.stop(signal.SIGINT) == 0
        tokens += [token for piece in pieces for token in piece.token_ids]
    assert len(tokens) == case.max_tokens
    assert not home.exists() and "Traceback" not in cluster.log()


def test_killing_serve_leaves_nothing_not_even_a_frozen_worker(checkpoint):
    with Cluster(checkpoint(), LONE) as cluster:
        psutil.Process(cluster.workers()[0]["pid"]).suspend()
        assert cluster.stop(signal.SIGKILL) == -signal.SIGKILL


def test_a_worker_that_cannot_load_ends_serve_with_its_reason(checkpoint):
    cluster = Cluster(checkpoint(), LONE | {"transfer.backend": "ABSENT"})
    try:
        assert cluster.popen.wait(120) == 1
    finally:
        cluster.stop()
    last = cluster.log().splitlines()[-1]
    assert last.startswith("error: ") and "ABSENT" in last and "Traceback" not in cluster.log()
