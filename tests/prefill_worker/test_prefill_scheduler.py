from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.simulation.rig import BOTH, DECODE, PREFILL, Rig, text


def test_a_short_prompt_passes_a_long_one():
    rig = Rig(PREFILL, DECODE)
    long = rig.start(text(1500), 2)
    rig.wait(0.05)
    short = rig.start(text(20, seed=1), 2)
    rig.finish(long, short)
    assert rig.times[short][1] - rig.times[short][0] < 0.06 < 0.3 < rig.times[long][1]


def test_a_long_prompt_is_not_starved_by_a_flood_of_short_ones():
    rig = Rig(PREFILL, hardware={"blocks": 300})
    rig.start(text(60), 1)
    long = rig.start(text(1100, seed=-1), 1)
    for seed in range(1000):  # a tenth more than the worker can keep up with
        rig.start(text(60, seed + 2), 1)
        rig.wait(0.0145)
        if long.done:
            break
    assert long.done
    assert seed < 200


def test_a_higher_priority_goes_first():
    rig = Rig(PREFILL)
    ordinary = [rig.start(text(200, seed), 1) for seed in range(4)]
    urgent = rig.start(text(200, seed=9), 1, priority=1)
    rig.finish(urgent, *ordinary)
    assert sum(rig.times[choice][1] < rig.times[urgent][1] for choice in ordinary) <= 1


def test_a_prompt_beside_running_streams_is_cut_to_keep_their_gap():
    rig = Rig(BOTH, hardware={"step_tokens": 256})
    stream = rig.start(text(8), 80)
    rig.wait(0.05)
    prompt = rig.start(text(1000, seed=1), 1)
    rig.finish(stream, prompt)
    gaps = [later - earlier for earlier, later in pairwise(rig.times[stream][1:])]
    assert 0.011 < max(gaps) <= 0.015
    assert rig.times[prompt][1] < rig.times[stream][-1]


def test_a_prompt_alone_runs_in_whole_chunks():
    rig = Rig(BOTH, hardware={"step_tokens": 256})
    rig.complete(text(1000), 1)
    assert rig.workers[0].core.tally.steps == 4


def test_choices_share_one_prefill_and_one_transfer():
    rig = Rig(PREFILL, DECODE)
    rig.finish(*rig.start(text(402), 5, n=4))
    prefill, decode = (worker.core.tally for worker in rig.workers)
    assert prefill.prefill_tokens == 402 + 3 * 2
    assert decode.transfer_bytes == 101 + 3


def test_only_the_same_scope_shares_a_cached_prefix():
    rig = Rig(BOTH)
    hits = [rig.complete(text(41), 2, cache_scope=s).cached_tokens for s in (b"a", b"b", b"a")]
    assert hits == [0, 0, 40]


def test_a_cancelled_prompt_caches_only_what_was_computed():
    rig = Rig(BOTH)
    cancelled = rig.start(text(1000), 2)
    rig.wait(0.06)
    rig.router.cancel(cancelled)
    rig.wait(0.1)
    computed = rig.workers[0].core.tally.prefill_tokens
    assert 0 < computed < 1000
    assert rig.complete(text(1000), 2).cached_tokens == computed


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.lists(st.integers(0, 1), min_size=1, max_size=20), st.integers(1, 12))),
    st.sampled_from([[BOTH], [PREFILL, DECODE]]),
    st.integers(1, 9),
    st.booleans(),
)
def test_any_mix_of_requests_fits_through_the_smallest_pool(requests, roles, chunk, overlap):
    rig = Rig(*roles, hardware={"blocks": 8, "rows": 3, "step_tokens": chunk, "overlap": overlap})
    rig.finish(*(rig.start(prompt, max_tokens) for prompt, max_tokens in requests))
