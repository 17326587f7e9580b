"""A prefix gives the same output from every tier, and is shared only within a key and a salt."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from baton.client import Client
from baton.protocol.messages import Role
from e2e.cluster import FORCED_HANDOFF, Cluster, wait_for
from e2e.in_process import InProcess
from tests.checkpoints import Reference, random_prompt, save_checkpoint

BLOCK_BYTES, PREFIX, OUTPUT = 8192, 512, 12
DEVICE_PREFIXES, HOST_PREFIXES = 5, 5
TIERS = ("device", "host", "peer")
_SEEDS = count()


def fresh(tokens=PREFIX):
    return random_prompt(tokens, next(_SEEDS))


def ask(client, prompt, max_tokens=OUTPUT, **fields):
    return client.complete(prompt, max_tokens=max_tokens, temperature=0, ignore_eos=True, **fields)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Slow enough for its KV that fetching beats computing, however busy the machine is."""
    return save_checkpoint(tmp_path_factory.mktemp("wide"), intermediate_size=2048)


@pytest.fixture(scope="module")
def reference(model):
    return Reference(model)


@pytest.fixture(scope="module")
def cluster(model, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys"
    keys.write_text("other-key\n")
    settings = FORCED_HANDOFF | {
        "kv.blocks": DEVICE_PREFIXES * PREFIX // 16,
        "kv.host_bytes": HOST_PREFIXES * PREFIX // 16 * BLOCK_BYTES,
        "engine.cpu_threads": 1,
        "access.api_keys_file": keys,
        "failover.silence_s": 60,
        "lease.ttl_s": 60,
    }
    keys = {"BATON_API_KEY": "own-key", "BATON_ADMIN_KEY": "admin-key"}
    with Cluster(model, settings, env=keys) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with cluster.client() as client:
        yield client


def store(cluster, client, tier, **fields):
    """A prefix that the prefill worker can find only in that tier."""
    ask(client, [*(prefix := fresh()), 7], **fields)
    later = {"device": 0, "host": DEVICE_PREFIXES, "peer": DEVICE_PREFIXES + HOST_PREFIXES}[tier]
    for _ in range(later):
        ask(client, fresh(), max_tokens=1)  # too short to hand off, so the peer keeps what it has
        wait_for(lambda: not cluster.metric("baton_kv_host_blocks", state="in_use"), "the copies")
    return prefix


def hits(cluster):
    name = "baton_prefix_hit_tokens_total"
    return {tier: cluster.metric(name, tier=tier, role="prefill") for tier in TIERS}


@pytest.mark.parametrize("tier", TIERS)
def test_output_is_the_same_from_each_tier(cluster, client, reference, tier):
    prompt, before = store(cluster, client, tier) + fresh(9), hits(cluster)
    reply = ask(client, prompt)
    assert reply.token_ids == reference.greedy(prompt, OUTPUT)
    assert reply.usage.cached_tokens == PREFIX
    assert hits(cluster) == before | {tier: before[tier] + PREFIX}


@pytest.mark.parametrize("tier", TIERS)
def test_no_tier_shares_a_prefix_between_keys_or_salts(cluster, client, tier):
    prompt, before = store(cluster, client, tier, cache_salt="a") + fresh(9), hits(cluster)
    moved = cluster.metric("baton_kv_transfer_bytes_total")
    with Client(cluster.address, api_key="other-key") as stranger:
        replies = [ask(stranger, prompt, cache_salt="a"), ask(client, prompt, cache_salt="b")]
    assert [reply.usage.cached_tokens for reply in replies] == [0, 0]
    assert hits(cluster) == before
    # The decode worker holds these tokens too, and must read them all the same.
    moved = cluster.metric("baton_kv_transfer_bytes_total") - moved
    assert moved == 2 * (PREFIX // 16 + 1) * BLOCK_BYTES
    assert ask(client, prompt, cache_salt="a").usage.cached_tokens == PREFIX


def test_a_next_turn_reuses_what_the_decode_worker_wrote(client, reference):
    prompt = fresh(16)
    prompt += [*ask(client, prompt, max_tokens=PREFIX + 1).token_ids, *fresh(9)]
    reply = ask(client, prompt)
    assert reply.usage.cached_tokens == 16 + PREFIX
    assert reply.token_ids == reference.greedy(prompt, OUTPUT)


def test_a_peer_that_is_killed_under_a_fetch_costs_only_time(cluster, client, reference):
    prompt = store(cluster, client, "peer") + fresh(9)
    (peer,) = cluster.workers("decode")
    os.kill(peer["pid"], signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        try:
            asked = pool.submit(ask, client, prompt, max_tokens=1, logprobs=0)
            wait_for(lambda: cluster.workers("prefill")[0]["leases"], "the fetch", 10)
        finally:
            os.kill(peer["pid"], signal.SIGKILL)
    reply = asked.result()
    assert (reply.usage.cached_tokens, reply.timing.attempts) == (0, 1)
    assert reply.token_ids == reference.greedy(prompt, 1)
    again = ask(client, prompt, max_tokens=1, logprobs=0, cache_salt="computed")
    assert reply.logprobs[0].logprob == pytest.approx(again.logprobs[0].logprob, abs=1e-4)


def lose(cluster, lender):
    cluster.lose(lender)


def evict(cluster, lender):
    """The reader's heartbeats have stopped, so its lease is reaped and other prompts move in."""
    pool = lender._core.pool
    wait_for(lambda: lender._core.tally.lent["reaped"], "the reap")
    lent = set(pool.hashes())
    lender._core.draining = False
    lender.assume((Role.DECODE,))

    def overwritten():
        ask(cluster.client, fresh(), max_tokens=2)
        return not any(block in pool for block in lent)

    wait_for(overwritten, "the eviction", poll_s=0)


@pytest.mark.parametrize("upset", [lose, evict])
def test_a_fetch_that_is_upset_halfway_is_thrown_away(model, reference, upset):
    settings = {
        "kv": {"blocks": 3 * PREFIX // 16},
        "transfer": {"slice_bytes": PREFIX // 16 * BLOCK_BYTES // 2},
        "lease": {"ttl_s": 1},
    }
    with InProcess(model, (Role.DECODE,), **settings) as cluster, ThreadPoolExecutor() as pool:
        ask(cluster.client, [*(prefix := fresh()), 7])
        cluster.add_worker((Role.DECODE,))
        lender, reader = cluster.workers
        wait_for(lambda: reader.load().link_bytes_per_s, "the link being measured")
        assert lender.drain(10)  # it takes no more jobs, but still lends its cache
        loads = cluster._router.loads
        wait_for(lambda: loads()[lender.record.id].state == "draining", "the router hearing")
        halfway, resume = threading.Event(), threading.Event()
        start_read, reads = reader._transport.start_read, count()

        def start_slowly(read):
            if next(reads) == 1:
                halfway.set()
                resume.wait(60)
            start_read(read)

        reader._transport.start_read = start_slowly
        prompt = prefix + fresh(9)
        asked = pool.submit(ask, cluster.client, prompt)
        try:
            assert halfway.wait(30)
            upset(cluster, lender)
        finally:
            resume.set()
        assert asked.result().token_ids == reference.greedy(prompt, OUTPUT)
        assert asked.result().usage.cached_tokens == 0
