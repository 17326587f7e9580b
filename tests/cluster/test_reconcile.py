import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from baton.cluster.layout import Layout, describe_shortfalls
from baton.cluster.reconcile import Assume, Backoff, Drain, Kill, Start, decide, is_settled
from baton.cluster.state import Desired, Member, Phase
from baton.protocol.messages import Role
from baton.protocol.settings import Settings
from baton.protocol.settings.cluster import PlacementSettings

P, D, BOTH = (Role.PREFILL,), (Role.DECODE,), (Role.PREFILL, Role.DECODE)
CPU, GPU = Layout(), Layout("cuda")
ONE_EACH = Desired(prefill=1, decode=1)


def member(name, roles, phase=Phase.READY, **fields):
    return Member(name=name, roles=roles, phase=phase, **fields)


PAIR = [member("p", P), member("d", D)]


def test_dead_and_stalled_workers_are_killed_and_replaced_at_once():
    members = [member("p", P, Phase.STALLED), member("d", D, Phase.FAILED)]
    assert decide(ONE_EACH, members, CPU) == [Kill("p"), Kill("d"), Start(D), Start(P)]


def test_roles_are_started_in_turn_so_that_nodes_get_both():
    assert decide(Desired(prefill=2, decode=4), [], GPU) == [Start(D), Start(P), Start(D)] * 2


def test_a_worker_changes_role_when_one_pool_grows_as_the_other_shrinks():
    members = [*PAIR, member("p2", P)]
    assert decide(Desired(prefill=1, decode=2), members, GPU) == [Assume("p2", D)]


@pytest.mark.parametrize("placement", [{"prefill_resources": {"big": 1}}, {"decode_ranks": 2}])
def test_a_role_with_other_hardware_gets_a_new_worker(placement):
    layout = Layout("cuda", placement=PlacementSettings(**placement))
    members = [*PAIR, member("p2", P)]
    assert decide(Desired(prefill=1, decode=2), members, layout) == [Start(D), Drain("p2")]


def test_shrinking_gives_up_a_loading_worker_before_one_that_serves():
    assert decide(ONE_EACH, [member("d0", D, Phase.LOADING), *PAIR], CPU) == [Kill("d0")]


def test_the_only_worker_serves_until_its_replacement_does():
    desired = Desired(prefill=0, decode=1, drain=("d",))
    assert decide(desired, [member("d", D)], CPU) == [Start(D)]
    assert decide(desired, [member("d", D), member("new", D, Phase.LOADING)], CPU) == []
    assert decide(desired, [member("d", D), member("new", D)], CPU) == [Drain("d")]


def test_a_cordoned_worker_is_replaced_first_and_then_keeps_its_slot():
    old, new = member("d", D, cordoned=True), member("new", D, Phase.PENDING)
    assert decide(ONE_EACH, [PAIR[0], old], GPU) == [Start(D)]
    assert decide(ONE_EACH, [PAIR[0], old, new], GPU, unplaced={"new"}) == []
    assert decide(ONE_EACH, [PAIR[0], old, member("new", D)], GPU) == [Drain("d")]
    rest = [PAIR[0], replace(old, phase=Phase.DRAINED), member("new", D)]
    assert is_settled(rest, decide(ONE_EACH, rest, GPU))


def test_a_single_gpu_holds_one_worker_with_both_roles_or_two_halves():
    shared = Layout.choose(Settings(), gpus=1)
    assert decide(ONE_EACH, [], shared) == [Start(BOTH)]
    assert shared.claim(BOTH) == {"GPU": 1}
    split = Layout.choose(Settings(placement={"share_gpu": False}), gpus=1)
    assert decide(ONE_EACH, [], split) == [Start(D), Start(P)]
    assert split.claim(P) == {"GPU": 0.5}
    assert Layout.choose(Settings(), gpus=2).wanted(ONE_EACH) == {P: 1, D: 1}
    assert Layout.choose(Settings(), gpus=0).claim(P) == {"CPU": 1}


def test_a_shortfall_names_what_is_missing():
    layout = Layout("cuda", placement=PlacementSettings(decode_resources={"h200": 1}))
    members = [member("d", D, Phase.PENDING), member("p2", P, Phase.PENDING), member("p", P)]
    lacking = layout.shortfalls(members, {"GPU": 2})
    assert lacking == {"d": {"h200": 1}}
    assert describe_shortfalls(lacking, {"GPU": 2}).startswith("1 worker needs 1 more h200.")


def test_replacements_slow_down_in_a_crash_loop_and_speed_up_after_it():
    backoff, now, waits = Backoff(max_s=5), 1000.0, []
    for _ in range(6):
        backoff.fail(now)
        waits.append(backoff.wait_s(now))
        now += waits[-1] + 3
    assert waits == [0, 1, 2, 4, 5, 5]
    backoff.fail(now + 600)
    assert backoff.wait_s(now + 600) == 0


class World:
    """Workers on a fixed number of GPUs, each of which moves on a phase when it pleases."""

    def __init__(self, gpus, random):
        self.capacity, self.random = {"GPU": gpus}, random
        self.members, self.names = {}, map(str, itertools.count())

    def count(self, *phases):
        return sum(member.phase in phases for member in self.members.values())

    def set(self, name, **fields):
        self.members[name] = replace(self.members[name], **fields)

    def round(self, desired):
        members = list(self.members.values())
        unplaced = GPU.shortfalls(members, self.capacity)
        actions = decide(desired, members, GPU, unplaced)
        for action in actions:
            match action:
                case Start(roles):
                    name = next(self.names)
                    self.members[name] = member(name, roles, Phase.PENDING)
                case Assume(name, roles):
                    self.set(name, roles=roles)
                case Drain(name):
                    self.set(name, phase=Phase.DRAINING)
                case Kill(name):
                    assert self.members.pop(name).phase not in (Phase.READY, Phase.DRAINING)
        following = {
            Phase.PENDING: Phase.LOADING,
            Phase.LOADING: Phase.READY,
            Phase.DRAINING: Phase.DRAINED,
        }
        unplaced = GPU.shortfalls(self.members.values(), self.capacity)
        for name, worker in self.members.items():
            if worker.phase in following and name not in unplaced and self.random.random() < 0.5:
                self.set(name, phase=following[worker.phase])
        return is_settled(members, actions)

    def settle(self, desired, fewest_ready=0):
        for _ in range(2000):
            if self.round(desired):
                return
            assert self.count(Phase.READY) >= fewest_ready
        raise AssertionError(f"never settled: {self.members}")


pools = st.tuples(st.integers(0, 3), st.integers(1, 3))
seeded = st.randoms(use_true_random=True)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.tuples(pools, st.sampled_from(["kill", "drain", "restart", ""]))), pools, seeded)
def test_any_history_ends_in_exactly_the_wanted_pools(history, last, random):
    world, desired = World(sum(last), random), ONE_EACH
    for (prefill, decode), event in history:
        desired = replace(desired, prefill=prefill, decode=decode)
        names = tuple(world.members)
        if event == "restart":
            desired = replace(desired, restart=names)
        elif event == "drain" and names:
            desired = replace(desired, drain=(*desired.drain, random.choice(names)))
        elif event == "kill" and names:
            world.set(random.choice(names), phase=Phase.FAILED)
        for _ in range(random.randrange(6)):
            world.round(desired)
    world.settle(replace(desired, prefill=last[0], decode=last[1]))
    assert sorted(m.roles for m in world.members.values()) == [D] * last[1] + [P] * last[0]
    assert not {*world.members} & {*desired.drain, *desired.restart}


@settings(max_examples=100, derandomize=True, deadline=None)
@given(pools, st.integers(0, 2), seeded)
def test_a_restart_costs_no_capacity_with_a_spare_gpu_and_one_worker_without(sizes, spare, random):
    world, desired = World(sum(sizes) + spare, random), Desired(prefill=sizes[0], decode=sizes[1])
    world.settle(desired)
    old = tuple(world.members)
    world.settle(replace(desired, restart=old), fewest_ready=sum(sizes) - (not spare))
    assert len(world.members) == len(old) and not {*old} & {*world.members}
