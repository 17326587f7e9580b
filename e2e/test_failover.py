"""Workers are killed and frozen while requests are queued, prefilling, transferring and decoding.

On the CPU each reply must equal the undisturbed one. On a GPU, where bfloat16 may change a token,
its logprobs must be about as close to transformers in float32 as transformers in bfloat16 is.
"""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import cache

import psutil
import pytest
import torch

from e2e.cluster import TINY, Cluster, wait_for
from e2e.traffic import ANSWERS, PROMPTS, Case, Reply, Traffic, same_as_now
from tests.checkpoints import Reference, random_prompt

DTYPE = "bfloat16" if torch.cuda.is_available() else "float32"
POOL_TOKENS = 4096
SETTINGS = TINY | {
    "engine.dtype": DTYPE,
    "kv.block_size": 16,
    "kv.blocks": POOL_TOKENS // 16,
    "scheduler.step_tokens": 32,
    "scheduler.max_sequences": 8,
    "lease.ttl_s": 1,
    "health.max_backoff_s": 0,
}
LEASED = Case(1000, 40, seed=9)


@pytest.fixture(scope="module")
def cluster(checkpoint):
    with Cluster(checkpoint(), SETTINGS) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def check(cluster, checkpoint):
    if DTYPE == "float32":
        return same_as_now(cluster, [*PROMPTS, *ANSWERS, LEASED])
    torch.set_num_threads(1)  # the threads of the traffic call it at once
    references = Reference(checkpoint()), Reference(checkpoint(), torch.bfloat16)

    @cache
    def scores(case, tokens):
        """The tokens' true logprobs, and the root mean square of bfloat16's error."""
        sequence = [*case.prompt, *tokens]
        true, rough = (it.logprobs(sequence)[case.prompt_len - 1 : -1] for it in references)
        return true[range(len(tokens)), tokens], (true - rough).square().mean().sqrt()

    def check(reply):
        assert len(reply.tokens) == reply.case.max_tokens
        true, tolerance = scores(reply.case, tuple(reply.tokens))
        assert (torch.tensor(reply.logprobs) - true).abs().mean() <= 2 * tolerance, reply.case

    return check


@contextmanager
def frozen(worker):
    process = psutil.Process(worker["pid"])
    process.suspend()
    try:
        yield
    finally:
        with suppress(psutil.NoSuchProcess):
            process.resume()


def in_every_phase(cluster, traffic):
    """Wait until some request is in each phase. Returns the workers by role."""

    def busy():
        rows = {row["role"]: row for row in cluster.workers()}
        streams = [traffic.open[case] for case in ANSWERS]
        return (
            rows["prefill"]["requests"] >= 3  # one is prefilled at a time, and the rest are queued
            and rows["decode"]["kv_blocks"]["leased"]  # reads have begun
            and any(1 < len(reply.tokens) < reply.case.max_tokens / 2 for reply in streams)
            and rows
        )

    return wait_for(busy, "requests in every phase", poll_s=0.002)


def resubmission_delay_s(cluster, worker, since):
    def delay():
        for event in cluster.events():
            delay_s = datetime.fromisoformat(event["time"]).timestamp() - since
            if delay_s > 0 and f"moving a request from {worker['id']}" in event["message"]:
                assert event["request_id"]
                return delay_s
        return None

    return wait_for(delay, "a failover")


def assert_hand_off_works(cluster, check):
    with cluster.client() as client:
        reply = Reply(LEASED).receive(client)
    check(reply)
    assert reply.timing.transfer_bytes > 0


def test_a_decode_worker_frozen_past_its_lease_never_uses_the_blocks(cluster, check):
    assert_hand_off_works(cluster, check)
    names = ["leases_reaped", "lease_confirmations_refused"]
    before = [cluster.metric(f"baton_{name}_total") for name in names]
    [decode] = cluster.workers("decode")
    reply = Reply(LEASED)
    with cluster.client() as client, ThreadPoolExecutor() as pool:
        with frozen(decode):
            receiving = pool.submit(reply.receive, client)
            wait_for(lambda: reply.tokens, "the first token", poll_s=0.005)
            # This needs every block of the prefill worker, so it runs only after the reap.
            client.complete(random_prompt(POOL_TOKENS - 2), max_tokens=1)
        check(receiving.result())
    after = [cluster.metric(f"baton_{name}_total") for name in names]
    assert after[0] > before[0] and after[1] > before[1]
    assert cluster.metric("baton_failovers_total", cause="silent") == 0


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_frozen_worker_loses_its_requests_and_does_no_harm_when_it_wakes(cluster, check, role):
    with Traffic(cluster, check) as traffic:
        victim = in_every_phase(cluster, traffic)[role]
        with frozen(victim):
            delay_s = resubmission_delay_s(cluster, victim, time.time())
        cluster.wait_settled()
        traffic.wait_for_more()
    assert delay_s < 5
    assert cluster.workers(role)[0]["id"] == victim["id"]
    assert_hand_off_works(cluster, check)


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_killed_worker_fails_no_request_and_is_replaced(cluster, check, role):
    with Traffic(cluster, check) as traffic:
        victim = in_every_phase(cluster, traffic)[role]
        killed_at = time.time() - 0.001  # the log's times are cut to milliseconds
        os.kill(victim["pid"], signal.SIGKILL)
        delay_s = resubmission_delay_s(cluster, victim, killed_at)
        traffic.wait_for_more()
    assert delay_s < 1
    cluster.wait_settled(without=[victim["id"]])
    assert_hand_off_works(cluster, check)
