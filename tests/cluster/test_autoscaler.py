import itertools

import pytest
from msgspec.structs import replace

from baton.cluster.autoscaler import Autoscaler, Reading
from baton.protocol.messages import BlockCounts, Role
from baton.protocol.settings.cluster import AutoscaleSettings
from tests.cluster.pool_model import LONE_STEP_S, TARGETS, PoolModel, Worker, swinging_traffic

START = (2, 7)  # enough for the long answers that the traffic begins with


@pytest.fixture(scope="module")
def traffic():
    return swinging_traffic(seed=1)


def autoscaled(traffic, pools=START, **settings):
    return PoolModel(pools, Autoscaler(AutoscaleSettings(**settings), TARGETS)).run(traffic)


def turns(model):
    """How often the pool that does so most goes from growing to shrinking, or back."""
    counts = []
    for sizes in zip(*model.sizes, strict=True):
        grew = [b > a for a, b in itertools.pairwise(sizes) if a != b]
        counts.append(sum(a != b for a, b in itertools.pairwise(grew)))
    return max(counts)


def best_fixed(traffic):
    """No pool does better for being smaller, so each is first sized beside an ample other."""

    def fewest(pools_of):
        return next(n for n in itertools.count(5) if PoolModel(pools_of(n)).run(traffic).met >= 0.9)

    prefill, decode = fewest(lambda n: (n, 12)), fewest(lambda n: (12, n))
    assert min(prefill, decode) > 5
    for extra in itertools.count():
        for more in range(extra + 1):
            if (
                model := PoolModel((prefill + more, decode + extra - more)).run(traffic)
            ).met >= 0.9:
                return model
    return None


def test_it_meets_the_targets_for_a_quarter_less_than_the_best_fixed_pools(traffic):
    auto, fixed = autoscaled(traffic, max_workers=16), best_fixed(traffic)
    print(f"autoscaled: {auto.met:.3f} met, {auto.gpu_s:.0f} GPU-seconds, {turns(auto)} turns")
    print(f"fixed {fixed.sizes[0]}: {fixed.met:.3f} met, {fixed.gpu_s:.0f} GPU-seconds")
    assert auto.met >= 0.9 and auto.gpu_s <= 0.75 * fixed.gpu_s
    assert turns(auto) <= 6  # the traffic itself turns once


def test_on_a_budget_too_small_for_fixed_pools_it_meets_them_by_changing_roles(traffic):
    auto = autoscaled(traffic, max_workers=10)
    assert auto.met >= 0.9 and max(map(sum, auto.sizes)) == 10 and turns(auto) <= 6


def test_roles_hold_still_when_both_pools_are_overloaded():
    auto = autoscaled(swinging_traffic(2, sharpness=0, length_s=600), (3, 2), max_workers=5)
    assert auto.met < 0.5 and len(auto.sizes) <= 3


def advice(pools, loads, seconds=200, **settings):
    autoscaler = Autoscaler(AutoscaleSettings(**settings), TARGETS)
    for now in range(1, seconds):
        advised = autoscaler.advise(now, pools, Reading(loads, 0, LONE_STEP_S))
    return advised


IDLE_PREFILL, IDLE_DECODE = (Worker(role, 0).load(0) for role in Role)


def test_idle_pools_shrink_to_their_bounds_but_not_at_once():
    loads = [IDLE_PREFILL, IDLE_DECODE] * 3
    assert advice((3, 3), loads, seconds=12, min_decode=2) == (3, 3)
    assert advice((3, 3), loads, seconds=67, min_decode=2) == (1, 2)


def test_one_slow_stream_is_no_reason_to_grow():
    slow = replace(IDLE_DECODE, decode_jobs=1, step_s=0.1)
    assert advice((1, 1), [IDLE_PREFILL, slow], seconds=12) == (1, 1)


def test_full_decode_workers_grow_their_own_pool_and_not_the_one_that_waits_for_them():
    held_up = replace(
        IDLE_PREFILL,
        blocks=BlockCounts(100, 0, 0, 0, 100),
        leases=9,
        prefill_jobs=4,
        prefill_backlog_tokens=10**6,
    )
    full = replace(IDLE_DECODE, blocks=BlockCounts(100, 0, 0, 100, 0), decode_jobs=9, step_s=0.007)
    assert advice((1, 1), [held_up, full], seconds=12) == (1, 2)
