"""Workers of several rank processes hand KV to each other, whatever their degrees."""

import psutil
import pytest

from baton.protocol.messages import Role
from e2e.cluster import TINY, Cluster, is_alive, wait_for
from e2e.in_process import InProcess
from e2e.traffic import Case, Reply, Traffic

CASES = [Case(33, 12, seed=1), Case(300, 12, seed=2, temperature=1)]
STREAM = Case(40, 300, seed=3)
# A dense model, whole experts on each rank, and latent attention: one KV head for two ranks.
MODELS = {"llama": False, "qwen3_moe": True, "deepseek_v2": False}
PREFILL, DECODE = (Role.PREFILL,), (Role.DECODE,)


def handed_over(client, cases=CASES):
    replies = [Reply(case).receive(client) for case in cases]
    assert all(reply.timing.transfer_bytes and reply.timing.attempts == 1 for reply in replies)
    return [reply.tokens for reply in replies]


def in_process(folder, *roles, **engine):
    return InProcess(folder, *roles, engine=engine, routing={"disaggregate": "always"})


@pytest.mark.parametrize("family", MODELS)
def test_unequal_degrees_give_the_tokens_of_single_ranks(family, checkpoint):
    with in_process(checkpoint(family), PREFILL, DECODE, expert_parallel=MODELS[family]) as cluster:
        expected = handed_over(cluster.client)
        cluster.lose(cluster.workers[1])
        cluster.add_worker(DECODE, ranks=2)
        assert handed_over(cluster.client) == expected

        for worker, roles in zip(cluster.workers, (DECODE, PREFILL), strict=True):
            worker.assume(roles)
        split = cluster.workers[1].record.id
        wait_for(
            lambda: (
                Reply(CASES[0]).receive(cluster.client).timing.prefill_worker == split
                and Reply(CASES[0]).receive(cluster.client).timing.decode_worker != split
            ),
            "the roles changing",
        )
        assert handed_over(cluster.client) == expected


@pytest.mark.parametrize("family", MODELS)
def test_two_ranks_on_each_side_give_those_tokens_and_survive_a_kill(family, checkpoint):
    with in_process(checkpoint(family), PREFILL, DECODE) as single:
        *expected, stream = handed_over(single.client, [*CASES, STREAM])
    settings = {
        "engine.device": "cpu",
        "engine.expert_parallel": MODELS[family],
        "placement.prefill_ranks": 2,
        "placement.decode_ranks": 2,
    }
    with Cluster(checkpoint(family), TINY | settings) as cluster, cluster.client() as client:
        assert handed_over(client) == expected
        if family == "llama":
            kill_a_rank_in_mid_stream(cluster, stream)
            assert handed_over(client) == expected


def kill_a_rank_in_mid_stream(cluster, expected):
    (worker,) = cluster.workers("decode")
    first = psutil.Process(worker["pid"])
    (second,) = first.children()

    def check(reply):
        assert reply.tokens == expected

    with Traffic(cluster, check, [STREAM]) as traffic:
        wait_for(lambda: 1 < len(traffic.open[STREAM].tokens) < 100, "mid-stream", poll_s=0.002)
        second.kill()
    assert cluster.metric("baton_failovers_total") > 0
    cluster.wait_settled(without=[worker["id"]])
    assert not is_alive(first)
