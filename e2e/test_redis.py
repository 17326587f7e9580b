"""Routers, controllers, Redis and Ray as separate processes, each of which goes away in turn."""

import signal
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from e2e.cluster import TINY, Cluster, Process, clusterctl, wait_for
from e2e.ray_node import TOKEN, RayNode
from e2e.traffic import ANSWERS, PROMPTS, Traffic, same_as_now
from tests.cluster.redis_server import RedisServer

CASES = [PROMPTS[1], ANSWERS[0]]


@pytest.fixture(scope="module")
def parts(checkpoint, tmp_path_factory):
    with ExitStack() as stack:
        redis = stack.enter_context(RedisServer())
        ray = stack.enter_context(RayNode(num_cpus=2))
        folder = tmp_path_factory.mktemp("node")
        settings = TINY | {
            "engine.device": "cpu",
            "redis_url": redis.url,
            "health.controller_lease_s": 2,
            "node.folder": folder,
        }

        def start_controller(**more):
            args = ["controller", "--model", checkpoint(), "--ray-address", ray.address]
            return stack.enter_context(Process(*args, settings=settings | more, env=TOKEN))

        controller = start_controller()
        routers = [Cluster(None, settings, command="router") for _ in range(2)]
        for router in routers:
            stack.callback(router.stop)
        yield SimpleNamespace(
            redis=redis,
            ray=ray,
            folder=folder,
            controller=controller,
            start_controller=start_controller,
            router=stack.enter_context(routers[0]),
            other_router=stack.enter_context(routers[1]),
        )


@pytest.fixture
def traffic(parts):
    """No test here costs a worker, or moves a request."""
    before = {row["pid"] for row in parts.router.workers()}
    with Traffic(parts.router, same_as_now(parts.router, CASES), CASES) as traffic:
        yield traffic
        parts.router.wait_settled()
        traffic.wait_for_more()
    assert {row["pid"] for row in parts.router.workers()} == before


def scale(router, prefill, decode):
    result = router.ctl("scale", "--prefill", prefill, "--decode", decode, "--wait")
    assert result.returncode == 0, result.stderr


def test_without_redis_only_one_server_may_have_a_name(parts, checkpoint):
    settings = TINY | {"engine.device": "cpu", "cluster_name": "twin"}
    settings |= {"ray_address": parts.ray.address, "placement.decode_resources": {"absent": 1}}
    with ExitStack() as stack:
        twins = [Cluster(checkpoint(), settings | {"prefill": 0}, env=TOKEN) for _ in range(2)]
        for twin in twins:
            stack.callback(twin.stop)
        (refused,) = wait_for(lambda: [t for t in twins if t.popen.poll() is not None], "a refusal")
        assert "Another server on this Ray is named 'twin'" in refused.log()
    assert sorted(twin.popen.returncode for twin in twins) == [0, 1]


def test_streams_go_on_when_another_router_dies(parts, traffic):
    with parts.other_router.client() as client:
        stream = client.generate(ANSWERS[0].prompt, max_tokens=4000, ignore_eos=True)
        assert next(stream).token_ids
        parts.other_router.stop(signal.SIGKILL)


def test_streams_and_pool_sizes_outlast_a_redis_that_loses_its_data(parts, traffic):
    scale(parts.router, 0, 2)
    parts.redis.kill()
    wait_for(lambda: not parts.router.status()["controller_alive"], "the outage showing")
    assert parts.router.metric("baton_controller_acting") == 0
    assert "Redis is unavailable" in parts.router.ctl("scale", "--decode", 1).stderr
    traffic.wait_for_more()
    parts.redis.start()
    parts.router.wait_settled()
    assert len(parts.router.workers("decode")) == 2
    assert parts.router.metric("baton_desired_workers", role="decode") == 2
    scale(parts.router, 1, 1)


def test_a_standby_controller_waits_and_then_adopts_the_workers(parts, traffic):
    standby = parts.start_controller(decode=2, **{"lease.ttl_s": 6})
    wait_for(lambda: "stands by" in standby.log(), "the standby")
    assert not any(row["outdated"] for row in parts.router.workers())
    parts.controller.stop(signal.SIGKILL)
    parts.controller = standby
    wait_for(lambda: "Adopted 2 running workers" in standby.log(), "the adoption")
    wait_for(lambda: all(row["outdated"] for row in parts.router.workers()), "the old settings")
    assert parts.router.status()["decode"] == 1  # its own `decode` only seeds an empty store


def test_streams_go_on_without_rays_head(parts, traffic):
    head = parts.ray.process("gcs_server")
    head.suspend()
    try:
        wait_for(lambda: not parts.router.status()["controller_alive"], "the outage showing")
        traffic.wait_for_more()
    finally:
        head.resume()


def test_a_scale_that_finds_no_room_says_what_is_missing(parts):
    result = parts.router.ctl("scale", "--decode", 3)
    assert "2 workers need 2 more CPU" in result.stdout, result.stderr
    assert [row["note"] for row in parts.router.status()["workers"][2:]] == [
        "waiting for 1 CPU"
    ] * 2
    scale(parts.router, 1, 1)


def test_a_stopping_node_serves_until_another_has_its_workers(parts, tmp_path):
    def node(*args):
        return clusterctl("node", *args, env={"BATON_NODE__FOLDER": str(parts.folder)})

    scale(parts.router, 0, 1)
    assert node("ready").returncode == 0
    [old] = parts.router.workers()
    # Later workers get another folder from a new controller, which stands in for another node.
    parts.controller.stop()
    parts.start_controller(**{"node.folder": tmp_path})
    parts.router.wait_settled()
    with Traffic(parts.router, same_as_now(parts.router, CASES), CASES) as traffic:
        assert node("drain").returncode == 0
        assert [row["id"] for row in parts.router.workers()] not in ([], [old["id"]])
        traffic.wait_for_more()
    assert node("ready").returncode == 1
    assert parts.router.metric("baton_failovers_total", cause="lost") == 0
    rows = {row["id"]: row for row in parts.router.status()["workers"]}
    assert rows[old["id"]]["note"] == "its node is stopping"  # it keeps its slot
