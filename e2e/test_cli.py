import json
import socket
import subprocess
import sys

import pytest

from e2e.cluster import CLUSTERCTL, clusterctl, environment, free_ports


def assert_one_message(result, *parts):
    lines = [line for line in result.stderr.splitlines() if not line.startswith('{"time"')]
    assert result.returncode == 1 and len(lines) == 1, result.stderr
    assert lines[0].startswith("error: ") and all(part in lines[0] for part in parts), lines[0]


def serve(*args):
    http, grpc = free_ports(2)
    ports = ["--http-port", http, "--grpc-port", grpc]
    return clusterctl("serve", *ports, *args, env={"HF_HUB_OFFLINE": "1"})


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--set", "kv.blok_size=16"], "Did you mean kv.block_size?"),
        (["--model", "no-such/model"], "'no-such/model'"),
        (["--ray-address", "ray://head"], "HOST:PORT"),
        (["--redis-url", "localhost"], "redis://"),
    ],
)
def test_serve_refuses_bad_input_with_one_message(args, message):
    assert_one_message(serve(*args), message)


@pytest.mark.parametrize("flag", ["--http-port", "--grpc-port"])
def test_a_busy_port_is_named_before_the_model_is_looked_at(flag):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        assert_one_message(serve("--model", "/absent", flag, port), str(port), flag)


def test_serve_says_what_ray_lacks_for_a_worker(checkpoint):
    lacking = ["--prefill", 0, "--set", "placement.decode_resources={h200: 1}"]
    assert_one_message(serve("--model", checkpoint(), *lacking), "1 worker needs 1 more h200")


def test_absent_servers_are_named():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        assert_one_message(clusterctl("status", "--address", address), address)
        assert_one_message(clusterctl("generate", "Hi", "--address", address), address)
        assert_one_message(serve("--ray-address", address), "No Ray head", address)
        assert_one_message(serve("--redis-url", f"redis://{address}"), "Redis", address)


def run_cli(before, *args):
    code = f"import sys; {before}; from baton.cluster.cli import main; main()"
    command = [sys.executable, "-c", code, *args]
    return subprocess.run(command, capture_output=True, text=True, env=environment(), timeout=60)


def test_a_system_without_nixl_is_told_so():
    result = run_cli("import platform; platform.system = lambda: 'Darwin'", "serve")
    assert_one_message(result, "NIXL", "Linux", "Darwin")


def test_help_and_status_import_nothing_slow(tiny_cluster):
    slow = ["torch", "ray", "transformers", "numpy", "redis"]
    forbid = f"sys.modules.update(dict.fromkeys({slow}))"
    assert "serve" in run_cli(forbid, "--help").stdout
    shown = run_cli(forbid, "status", "--address", tiny_cluster.address)
    assert all(row["id"] in shown.stdout for row in tiny_cluster.workers()), shown.stderr


def test_status_prints_each_workers_blocks_and_leases(tiny_cluster):
    rows = json.loads(tiny_cluster.ctl("status", "--json").stdout)["workers"]
    assert [(row["role"], row["state"]) for row in rows] == [
        ("prefill", "ready"),
        ("decode", "ready"),
    ]
    assert {row["pid"] for row in rows} < {process.pid for process in tiny_cluster.processes()}
    for row in rows:
        assert row["id"] and row["node"] and row["leases"] == 0 and not row["outdated"]
        assert set(row["kv_blocks"]) == {"total", "free", "cached", "in_use", "leased"}


def test_status_watch_goes_on_until_interrupted(tiny_cluster):
    command = [*CLUSTERCTL, "status", "--watch", "--json", "--address", tiny_cluster.address]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as watch:
        seen = [json.loads(watch.stdout.readline()) for _ in range(2)]
        watch.terminate()
    assert all(status["settled"] for status in seen)


def test_generate_prints_the_completion(tiny_cluster):
    expected = tiny_cluster.complete("The quick brown fox", max_tokens=12)["choices"][0]["text"]
    command = [*CLUSTERCTL, "generate", "The quick brown fox", "--max-tokens", "12"]
    env = environment({"BATON_ADDRESS": tiny_cluster.address, "PYTHONUTF8": "1"})
    assert subprocess.check_output(command, env=env).decode() == expected + "\n"


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["drain", "nobody"], "exactly one of the workers"),
        (["drain", "w"], "exactly one of the workers"),
        (["scale", "--decode", "0"], "need a decode worker"),
        (["scale", "--auto"], "autoscale.enabled"),
    ],
)
def test_a_change_that_makes_no_sense_changes_nothing(tiny_cluster, args, message):
    revision = tiny_cluster.status()["revision"]
    assert_one_message(tiny_cluster.ctl(*args), message)
    assert tiny_cluster.status()["revision"] == revision


def test_doctor_checks_the_link_and_the_models_fit(tiny_cluster):
    result = tiny_cluster.ctl("doctor", "--model", tiny_cluster.model)
    [prefill], [decode] = tiny_cluster.workers("prefill"), tiny_cluster.workers("decode")
    assert result.returncode == 0, result.stdout
    assert f"link from {prefill['id']} to {decode['id']}" in result.stdout
    assert "tokens fits" in result.stdout
