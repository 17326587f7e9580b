"""One suite for both stores."""

import secrets
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from baton.cluster.redis_backend import RedisBackend
from baton.cluster.state import Deployment, Desired, Member, Phase, Roster
from baton.cluster.store import EmbeddedBackend, Snapshot, Store, StoreUnavailable
from baton.protocol.errors import UserError
from baton.protocol.messages import Role, WorkerRecord
from baton.protocol.model import ModelSpec
from e2e.cluster import wait_for
from tests.cluster.redis_server import RedisServer

SPEC = ModelSpec(
    name="m",
    source="/m",
    revision=None,
    random_weights=False,
    digest="d",
    vocab_size=8,
    context_len=8,
    stop_token_ids=(2,),
    sampling_defaults={"top_p": 0.9},
)
RECORD = WorkerRecord(id="w", address="127.0.0.1:1", pid=1, node="n")
ROSTER = Roster(
    controller="a",
    deployment=Deployment(SPEC, "secret"),
    members=(Member(name="w", roles=(Role.DECODE,), phase=Phase.READY, record=RECORD),),
    revision=1,
    settled=True,
)


@pytest.fixture(scope="module")
def redis():
    with RedisServer() as server:
        yield server


@pytest.fixture(params=["embedded", "redis"])
def backend(request):
    if request.param == "embedded":
        return EmbeddedBackend()
    return RedisBackend(request.getfixturevalue("redis").url, secrets.token_hex(4))


@pytest.fixture
def store(backend):
    return Store(backend)


def test_what_is_written_reads_back_equal(store):
    assert store.snapshot() == Snapshot(None, None, None)
    desired = store.change(lambda _: Desired(prefill=2, decode=3, drain=("w",)))
    assert store.lead("a", 60) and store.publish(ROSTER)
    assert store.snapshot() == Snapshot(desired, ROSTER, "a")


def test_only_a_real_change_raises_the_revision(store):
    first = store.change(lambda _: Desired(prefill=1, decode=1))
    assert store.change(lambda stored: stored).revision == first.revision
    assert store.change(lambda stored: replace(stored, decode=2)).revision == first.revision + 1


def test_concurrent_changes_are_all_kept(store):
    store.change(lambda _: Desired(prefill=0, decode=0))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(store.change, [lambda old: replace(old, decode=old.decode + 1)] * 100))
    assert store.snapshot().desired.decode == 100


def test_one_controller_leads_until_it_resigns(store):
    with ThreadPoolExecutor(4) as pool:
        won = list(pool.map(lambda name: store.lead(name, 60), "abcd"))
    assert won.count(True) == 1
    leader = "abcd"[won.index(True)]
    store.resign("another")
    assert store.lead(leader, 60) and not store.lead("another", 60)
    store.resign(leader)
    wait_for(lambda: store.lead("another", 60), "the lead", 5)


def test_a_controller_whose_lease_ran_out_can_publish_nothing(store):
    assert store.lead("a", 60) and store.publish(ROSTER)
    assert store.lead("a", 0.05)
    wait_for(lambda: store.lead("b", 60), "the lease running out", 5)
    assert not store.publish(replace(ROSTER, members=())) and not store.lead("a", 60)
    assert store.snapshot().roster == ROSTER and not store.snapshot().current


def test_queues_are_summed_over_routers(store):
    for router, tokens in [("a", 5), ("b", 7), ("a", 1)]:
        store.post_queue(router, tokens)
    assert store.queued_tokens() == 8


@pytest.mark.parametrize("stored", [b'{"format": 2, "value": {"pools": []}}', b"\xff"])
def test_another_format_is_refused_and_left_alone(backend, store, stored):
    backend.write("desired", stored, given={"desired": None}, ttl_s=None)
    with pytest.raises(UserError, match="reads store format 1"):
        store.change(lambda _: Desired(prefill=1, decode=1))
    assert backend.read("desired") == [stored]


def test_fields_from_a_later_version_are_ignored(backend, store):
    stored = b'{"format": 1, "value": {"prefill": 2, "decode": 3, "later": true}}'
    backend.write("desired", stored, given={"desired": None}, ttl_s=None)
    assert store.snapshot().desired == Desired(prefill=2, decode=3)


def test_clusters_in_one_redis_do_not_meet(redis):
    assert all(Store(RedisBackend(redis.url, name)).lead(name, 60) for name in ("one", "two"))


def test_redis_faults_are_explained_without_the_password_and_pass():
    with RedisServer() as redis:
        with pytest.raises(StoreUnavailable, match="password"):
            Store(RedisBackend(redis.url.replace("hush-hush", "wrong"), "c")).snapshot()
        store = Store(RedisBackend(redis.url.replace(":hush-hush@", ""), "c", "hush-hush"))
        assert store.lead("a", 60)
        redis.kill()
        for call in (store.snapshot, lambda: store.lead("a", 60)):
            with pytest.raises(StoreUnavailable) as raised:
                call()
            assert "hush" not in str(raised.value)
        redis.start()
        assert store.lead("b", 60)
