from random import Random

import pytest

from baton.protocol.job import FinishReason, TokenLogprobs
from baton.protocol.messages import (
    Cancel,
    Failed,
    Finished,
    PeerJoined,
    PeerLeft,
    Prefilled,
    Received,
    Relay,
    Returned,
    ReturnReason,
    WorkerState,
)
from baton.router.errors import Fault
from baton.router.request import Cause, Failover, Failure, Token
from tests.router.parts import BOTH, DECODE, PREFILL, greeting
from tests.router.rig import STOP, Rig, route

PAIR = {"p": PREFILL, "d": DECODE}


def test_both_halves_are_submitted_together_and_the_first_token_is_relayed():
    rig = Rig(PAIR)
    choice = rig.submit(params={"max_tokens": 3})
    [lend], [read] = rig.sent("p"), rig.sent("d")
    assert (lend.decode_on, read.prefill_on, lend.job) == ("d", "p", read.job)
    rig.emit("p", choice, 10)
    assert rig.sent("d", Relay) == [Relay(lend.job.id, 10)]
    rig.emit("d", choice, 11, 12, 13)
    assert [(t.id, t.finish) for t in rig.seen(Token)] == [(10, None), (11, None), (12, "length")]
    rig.assert_at_rest()


def test_a_first_token_that_ends_the_request_cancels_both_halves():
    rig = Rig(PAIR)
    choice = rig.submit()
    cancel = Cancel(choice.job_id)
    rig.emit("p", choice, STOP)
    assert rig.sent("p", Cancel) == rig.sent("d", Cancel) == [cancel]
    assert not rig.sent("d", Relay)
    rig.assert_at_rest()


def test_repeated_and_stale_tokens_are_dropped_and_a_gap_resubmits():
    rig = Rig({"w": BOTH})
    choice = rig.submit()
    first = choice.job_id
    rig.emit("w", choice, 10, 11)
    rig.emit("w", choice, 99, skip=-1)
    rig.emit("w", choice, 99, skip=1)
    rig.wait(0.1)
    assert rig.sent("w")[-1].job.tokens == [7, 8, 9, 10, 11]
    rig.emit("w", choice, 99, job_id=first)
    rig.emit("w", choice, 12)
    assert [token.id for token in rig.seen(Token)] == [10, 11, 12]


def test_a_finish_without_its_last_token_is_not_believed():
    rig = Rig({"w": BOTH})
    choice = rig.submit()
    rig.hear("w", endings=[Finished(choice.job_id, FinishReason.LENGTH)])
    assert (choice.done, choice.timing.attempts) == (False, 2)


@pytest.mark.parametrize(("received", "attempts"), [(False, 2), (True, 1)])
def test_the_prefill_worker_matters_only_until_the_kv_is_received(received, attempts):
    rig = Rig(PAIR)
    choice = rig.submit()
    rig.emit("p", choice, 10)
    rig.hear("d", notes=[Received(choice.job_id, 1, 0.0)] * received)
    rig.lose("p")
    assert choice.timing.attempts == attempts
    assert len(rig.sent("d", Cancel)) == attempts - 1


def test_after_a_broken_hand_off_the_decode_worker_prefills():
    rig = Rig(PAIR)
    choice = rig.submit()
    rig.emit("p", choice, 10)
    rig.hear("d", endings=[Returned(choice.job_id, ReturnReason.HANDOFF)])
    again = rig.sent("d")[-1]
    assert (again.prefill_on, again.job.tokens, again.job.prompt_len) == (None, [7, 8, 9, 10], 3)
    assert rig.sent("p", Cancel)


def test_a_full_worker_is_left_alone_for_a_moment():
    rig = Rig({"w": BOTH})
    choice = rig.submit()
    rig.hear("w", endings=[Returned(choice.job_id, ReturnReason.FULL)])
    assert choice.job_id is None
    rig.wait(0.2)
    assert choice.timing.attempts == 2


def test_a_frozen_worker_loses_its_jobs_within_5_s_and_is_used_again_when_it_wakes():
    rig = Rig({"a": BOTH})
    choice = rig.submit()
    old = choice.job_id
    rig.join("b", BOTH)
    rig.wait(4.5, frozen={"a"})
    assert route(choice) == ("b", "b")
    rig.emit("a", choice, 99, job_id=old)
    assert not choice.output and rig.sent("a", Cancel) == [Cancel(old)]
    rig.report("a")
    assert route(rig.submit()) == ("a", "a")


def test_a_paused_router_blames_no_worker():
    rig = Rig(PAIR)
    rig.submit()
    rig.wait(1)
    rig.now += 60
    rig.wait(1, frozen=PAIR)
    assert not rig.seen(Failover)


def test_a_stalled_worker_loses_its_jobs():
    rig = Rig(PAIR)
    choice = rig.submit()
    rig.report("d", state=WorkerState.STALLED)
    assert route(choice) == ("p", "p")
    assert [event.cause for event in rig.seen(Failover)] == [Cause.STALLED]


def test_with_no_worker_requests_wait_for_a_bounded_time():
    rig = Rig(failover={"wait_s": 10})
    early = rig.submit()
    rig.wait(9)
    late = rig.submit()
    rig.wait(2)
    assert [(f.choice, f.error.fault) for f in rig.seen(Failure)] == [(early, Fault.UNAVAILABLE)]
    rig.join("d", DECODE)
    assert route(late) == ("d", "d")


@pytest.mark.parametrize("seed", range(5))
def test_a_request_that_kills_workers_fails_and_its_bystanders_do_not(seed):
    rig = Rig({"w0": BOTH}, seed)
    choices = [rig.submit([i]) for i in range(20)]
    poison, deaths = Random(seed).choice(choices), 0
    while not all(choice.done for choice in choices):
        name = f"w{deaths}"
        if poison.job_id is not None:
            rig.lose(name)
            deaths += 1
            rig.join(f"w{deaths}", BOTH)
        else:
            for choice in [choice for choice in choices if choice.job_id]:
                rig.emit(name, choice, *[5] * 4)
        rig.wait(0.1)
    assert [failure.choice for failure in rig.seen(Failure)] == [poison]
    assert deaths == 4
    rig.assert_at_rest()


def test_a_request_that_progresses_survives_any_number_of_crashes():
    rig = Rig({"w": BOTH})
    choice = rig.submit(params={"max_tokens": 200})
    while not choice.done:
        rig.emit("w", choice, *[5] * 20)
        rig.lose("w")
        rig.join("w", BOTH)
    assert len(choice.output) == 200


def test_workers_that_are_lost_together_do_not_use_up_a_requests_attempts():
    rig = Rig({f"w{i}": BOTH for i in range(8)})
    choice = rig.submit()
    while rig.roles:
        rig.lose(route(choice)[0] if choice.job_id else next(iter(rig.roles)))
    assert not choice.done


def test_a_failed_job_ends_alone():
    rig = Rig(PAIR)
    bad, good = rig.submit(), rig.submit()
    rig.hear("p", endings=[Failed(bad.job_id, "no grammar")])
    assert (bad.done, good.done, len(rig.sent("d", Cancel))) == (True, False, 1)


def test_prompt_logprobs_are_asked_for_until_they_arrive():
    rig = Rig({"w": BOTH})
    choice = rig.submit(params={"prompt_logprobs": 0})
    for notes in ([], [Prefilled(0, 0, 0, 0)]):
        scores = [TokenLogprobs(-1, [], [])] * 2
        rig.hear("w", notes=[Prefilled(choice.job_id, 0, 0, 0, scores) for _ in notes])
        rig.join("w", BOTH)
        rig.wait(1)
    assert [submit.job.params.prompt_logprobs for submit in rig.sent("w")] == [0, 0, None]


def test_a_job_is_cut_to_what_its_worker_holds():
    rig = Rig()
    fits, too_long = rig.submit([1] * 8), rig.submit([1] * 10)
    rig.join("w", BOTH, greeting("w", max_job_tokens=10))
    rig.emit("w", fits, 5, 5)
    assert rig.seen(Token)[-1].finish is FinishReason.LENGTH
    assert [(f.choice, f.error.fault) for f in rig.seen(Failure)] == [(too_long, Fault.TOO_LONG)]


def test_peers_are_told_who_joins_and_leaves_even_across_a_lost_link():
    rig = Rig({"p": PREFILL, "d": DECODE, "e": DECODE})
    assert [joined.card.worker_id for joined in rig.sent("d", PeerJoined)] == ["p", "e"]
    rig.lose("d")
    assert not rig.sent("p", PeerLeft)
    rig.dispatcher.set_workers(["p", "d"], rig.now)
    rig.commands.clear()
    rig.join("d", DECODE)
    assert rig.sent("p", PeerLeft) == rig.sent("d", PeerLeft) == [PeerLeft("e")]
    assert [joined.card.worker_id for joined in rig.sent("d", PeerJoined)] == ["p"]


def test_tenants_take_turns_and_priority_orders_only_their_own_requests():
    rig = Rig()
    for i in range(4):
        rig.submit([i], tenant=b"a", priority=10 + (i == 3))
    for i in range(10, 12):
        rig.submit([i], tenant=b"b")
    rig.join("w", BOTH)
    assert [submit.job.tokens[0] for submit in rig.sent("w")] == [3, 10, 0, 11, 1, 2]


@pytest.mark.parametrize("seed", range(30))
def test_whatever_workers_do_each_token_comes_once_and_nothing_is_left(seed):
    random = Random(seed)
    roles = {"p": PREFILL, "q": PREFILL, "d": DECODE, "e": DECODE, "w": BOTH}
    rig = Rig(roles, seed, failover={"max_crashes": 6})
    choices = []
    for _ in range(400):
        name = random.choice(list(roles))
        jobs = [submit.job for submit in rig.sent(name)[-6:]]
        match random.choices(range(7), [3, 1, 1, 1, 1, 1, 12])[0]:
            case 0:
                choices += rig.submit([1] * random.randint(1, 40), 2, {"max_tokens": 20})
            case 1 if choices:
                rig.dispatcher.cancel(random.choice(choices))
            case 2:
                rig.lose(name) if name in rig.roles else rig.join(name, roles[name])
            case 3:
                rig.wait(random.choice([0.2, 4.2]), frozen={name})
            case 4 if jobs:
                reason = random.choice(list(ReturnReason))
                rig.hear(name, endings=[Returned(random.choice(jobs).id, reason)])
            case 5 if jobs:
                rig.hear(name, notes=[Received(random.choice(jobs).id, 1, 0)])
            case 6 if jobs:
                job = random.choice(jobs)
                at = list(range(len(job.tokens) + (random.random() < 0.1), random.randint(1, 70)))
                rig.hear(name, job_ids=[job.id] * len(at), positions=at, tokens=[i + 9 for i in at])
    assert rig.seen(Token)
    for choice in choices:
        start = len(choice.request.prompt) + 9
        own = [token.id for token in rig.seen(Token) if token.choice is choice]
        assert own == list(range(start, start + len(own))) and len(own) <= 20
        rig.dispatcher.cancel(choice)
    rig.assert_at_rest()
