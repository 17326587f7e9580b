"""The pools change under traffic, and no request notices. One cluster goes through it all."""

import psutil
import pytest

from e2e.cluster import TINY, Cluster, is_alive, wait_for
from e2e.traffic import ANSWERS, PROMPTS, Traffic, same_as_now

CASES = [PROMPTS[1], ANSWERS[0]]


@pytest.fixture(scope="module")
def cluster(checkpoint):
    with Cluster(checkpoint(), TINY | {"health.frozen_s": 5}) as cluster:
        yield cluster


@pytest.fixture
def traffic(cluster):
    with Traffic(cluster, same_as_now(cluster, CASES), CASES) as traffic:
        yield traffic
        traffic.wait_for_more()


def run(cluster, *args):
    result = cluster.ctl(*args)
    assert result.returncode == 0, result.stderr
    return result


def pids(cluster, role=None):
    return {row["pid"] for row in cluster.workers(role)}


def test_a_worker_changes_role_in_place(cluster, traffic):
    before = pids(cluster)
    run(cluster, "scale", "--prefill", 0, "--decode", 2, "--wait")
    assert pids(cluster, "decode") == before
    traffic.wait_for_more()
    run(cluster, "scale", "--prefill", 1, "--decode", 1, "--wait")
    assert pids(cluster) == before and len(pids(cluster, "prefill")) == 1


def test_a_drained_worker_hands_over_its_streams_and_is_replaced(cluster, traffic):
    [old] = cluster.workers("decode")
    process = psutil.Process(old["pid"])
    assert "is loading" in run(cluster, "drain", old["id"][:3]).stderr
    assert len(pids(cluster, "decode") - {old["pid"]}) == 1
    assert cluster.metric("baton_failovers_total", cause="lost") == 0
    wait_for(lambda: not is_alive(process), "the old worker ending")


def test_a_frozen_worker_is_killed_and_its_pool_can_shrink_meanwhile(cluster, traffic):
    [old] = cluster.workers("prefill")
    process = psutil.Process(old["pid"])
    process.suspend()
    run(cluster, "scale", "--prefill", 0, "--wait")
    wait_for(lambda: not is_alive(process), "the frozen worker ending")
    assert f"Replacing {old['id']}: it has not answered" in cluster.log()


def test_a_restart_keeps_a_worker_serving(cluster, traffic):
    before = pids(cluster)
    run(cluster, "restart", "--no-wait")

    def replaced():
        assert cluster.workers()
        return cluster.status()["settled"]

    wait_for(replaced, "the restart", 120)
    assert len(pids(cluster)) == len(before) and not pids(cluster) & before
