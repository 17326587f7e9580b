from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton.protocol.messages import BlockCounts, WorkerState
from baton.router.placement import RoundRobin
from baton.router.prefix_index import PrefixIndex
from baton.router.request import Request
from tests.router.parts import BOTH, DECODE, PREFILL, greeting
from tests.router.rig import Rig, route

LONG = list(range(4096))
AUTO = {"disaggregate": "auto"}


def hold(rig, name, tokens, scope=b""):
    rig.hear(name, cached=Request("", [*tokens, 0], [], scope).hashes(greeting(name)))


def prefill_pool(count, **settings):
    return Rig({f"p{i}": PREFILL for i in range(count)} | {"d": DECODE}, **settings)


@pytest.mark.parametrize("workers", [4, 200])
def test_a_request_goes_to_the_longest_cached_prefix(workers):
    rig = prefill_pool(workers)
    hold(rig, "p1", LONG[:1024])
    hold(rig, "p2", LONG[:3072])
    hold(rig, "p3", LONG, scope=b"another key")
    assert route(rig.submit(LONG)) == ("p2", "d")
    assert rig.sent("p2")[0].fetch_from is None


@pytest.mark.parametrize("workers", [4, 200])
def test_a_prefix_that_is_being_computed_draws_its_followers(workers):
    rig = prefill_pool(workers)
    assert len({route(rig.submit([*LONG, i])) for i in range(5)}) == 1


def test_the_choices_of_a_request_stay_together():
    rig = Rig({"p": PREFILL, "q": PREFILL, "d": DECODE, "e": DECODE})
    assert len({route(choice) for choice in rig.submit(n=20)}) == 1


def test_a_hot_prefix_spreads_and_the_others_fetch_it():
    rig = prefill_pool(4)
    hold(rig, "p0", LONG[:2048])
    counts = Counter(route(rig.submit(LONG[:2048] + [i] * 2048))[0] for i in range(40))
    assert len(counts) == 4 and max(counts.values()) <= 12
    assert rig.sent("p3")[0].fetch_from == "p0"


@pytest.mark.parametrize(("bytes_per_s", "lender"), [(1e10, "old"), (1e6, None)])
def test_a_draining_workers_cache_is_read_if_that_beats_computing(bytes_per_s, lender):
    rig = Rig({"old": BOTH})
    hold(rig, "old", LONG)
    rig.report("old", state=WorkerState.DRAINING)
    rig.join("new", BOTH, link_bytes_per_s={"old": bytes_per_s})
    rig.submit(LONG)
    assert rig.sent("new")[0].fetch_from == lender


def test_backlog_and_speed_that_workers_report_are_weighed():
    rig = prefill_pool(3)
    rig.report("p0", prefill_backlog_tokens=50_000)
    rig.report("p1", prefill_tokens_per_s=2000.0)
    assert route(rig.submit(LONG))[0] == "p2"


def test_decoding_goes_to_a_fast_link_and_to_free_blocks():
    rig = Rig({"p": PREFILL})
    rig.join("slow", DECODE, link_bytes_per_s={"p": 1e8})
    rig.join("full", DECODE, link_bytes_per_s={"p": 1e11}, blocks=BlockCounts(999, 9, 0, 990, 0))
    rig.join("fast", DECODE, link_bytes_per_s={"p": 1e10}, decode_jobs=3)
    assert route(rig.submit(LONG)) == ("p", "fast")


@pytest.mark.parametrize(
    ("tokens", "cached", "condition", "prefill"),
    [
        (4096, 0, {}, "p"),
        (4096, 0, {"prefill_tokens_per_s": 0.0, "spare_tokens": 0}, "p"),
        (100, 0, {}, "d"),
        (100, 0, {"spare_tokens": 20}, "p"),
        (4096, 4000, {}, "d"),
        (4096, 0, {"link_bytes_per_s": {"p": 1e6}}, "d"),
    ],
)
def test_auto_prefills_locally_what_is_small_or_slow_to_move(tokens, cached, condition, prefill):
    rig = Rig({"p": PREFILL}, routing=AUTO)
    rig.join("d", DECODE, **condition)
    hold(rig, "d", LONG[:cached])
    assert route(rig.submit(LONG[:tokens])) == (prefill, "d")


def test_a_single_token_needs_no_decode_worker():
    assert route(prefill_pool(1).submit(LONG, params={"max_tokens": 1})) == ("p0", "p0")


def test_a_worker_with_both_roles_gets_whole_jobs():
    assert route(Rig({"p": PREFILL, "w": BOTH}).submit(LONG)) == ("w", "w")


def test_only_equal_fingerprints_pair():
    rig = Rig({"p": PREFILL})
    rig.join("d", DECODE, greeting("d", fingerprint="other"))
    assert all(len(set(route(rig.submit()))) == 1 for _ in range(10))


def test_work_beyond_the_first_token_target_waits_for_whichever_worker_frees_up():
    rig = Rig({"a": BOTH})
    choices = [rig.submit([i] * 4000) for i in range(30)]
    assert len(rig.sent("a")) == 10  # 2 s at 20,000 tokens a second
    rig.join("b", BOTH)
    rig.emit("a", choices[0], 5)
    assert (len(rig.sent("a")), len(rig.sent("b"))) == (11, 10)


def test_round_robin_ignores_caches():
    rig = prefill_pool(3, placement=RoundRobin())
    hold(rig, "p0", LONG)
    assert [route(rig.submit(LONG))[0] for _ in range(4)] == ["p0", "p1", "p2", "p0"]


def test_the_index_is_bounded_and_forgets_a_lost_worker():
    rig = Rig({"w": BOTH}, routing={"index_blocks": 100})
    for i in range(5):
        hold(rig, "w", [i] * 1024)
    assert len(rig.dispatcher.fleet.index) == 100
    rig.lose("w")
    assert len(rig.dispatcher.fleet.index) == 0


BLOCKS = st.lists(st.sampled_from([b"a", b"b", b"c", b"d"]), max_size=5)


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 3), BLOCKS)), BLOCKS, st.integers(0, 15))
def test_the_index_agrees_with_asking_each_worker(changes, wanted, among):
    index, held = PrefixIndex(100), [set() for _ in range(4)]
    for adding, slot, blocks in changes:
        (index.add if adding else index.remove)(slot, blocks)
        (held[slot].update if adding else held[slot].difference_update)(blocks)
    expected = Counter()
    for slot in range(4):
        depth = next(i for i, block in enumerate([*wanted, None]) if block not in held[slot])
        if depth and among >> slot & 1:
            expected[depth] += 1 << slot
    assert index.match(wanted, among) == sorted(expected.items(), reverse=True)
