import pytest

from baton.decode_worker.ngram_drafter import NgramDrafter
from baton.engine.sequence import Sequence
from baton.protocol.job import Job, SamplingParams
from tests.simulation.rig import BOTH, DECODE, PREFILL, Rig, text
from tests.simulation.toy_model import VOCABULARY, reference


@pytest.mark.parametrize("roles", [[BOTH], [PREFILL, DECODE]])
def test_preemption_spares_the_oldest_stream_and_changes_no_output(roles):
    rig = Rig(*roles, hardware={"blocks": 30})
    streams = []
    for seed in range(4):
        streams.append(rig.start(text(10, seed), 80))
        rig.wait(0.001)
    rig.finish(*streams)
    assert rig.workers[-1].core.tally.preemptions > 0
    assert min(streams, key=lambda stream: rig.times[stream][-1]) is streams[0]


def test_streams_share_steps():
    rig = Rig(PREFILL, DECODE)
    rig.finish(*(rig.start(text(6, seed), 50) for seed in range(10)))
    assert rig.workers[1].core.tally.steps < 60


def test_a_full_worker_returns_a_job_and_it_runs_later():
    rig = Rig(BOTH, hardware={"rows": 1}, scheduler={"max_queued": 1})
    rig.finish(*(rig.start(text(6, seed), 5) for seed in range(8)))


def test_an_idle_lender_reaps_and_the_prompt_is_computed_again():
    rig = Rig(PREFILL, DECODE, lease={"ttl_s": 0.5})
    prefill, decode = rig.workers
    decode.pause(2)
    choice = rig.start(text(30), 5)
    rig.wait(1)
    assert prefill.core.tally.lent == {"reaped": 1}
    assert prefill.core.pool.available == prefill.core.pool.total
    rig.finish(choice)
    assert decode.core.tally.prefill_tokens == 31


def test_a_read_that_overlaps_a_reap_is_discarded_and_recomputed():
    rig = Rig(PREFILL, DECODE, lease={"ttl_s": 0.5}, hardware={"blocks": 10})
    prefill, decode = rig.workers
    rig.network.kv_bytes_per_s = 8  # the read takes a second
    choice = rig.start(text(32), 5)
    rig.run_until(lambda: decode.exchange.receiving.oldest_read_s(rig.timeline.now) > 0.01)
    # The reader freezes, and hears of the reap neither from the lender nor from the router.
    decode.pause(1.5)
    rig.network.lease_delays = lambda *_: []
    rig.router.dispatcher.take_commands = dict
    rig.run_until(lambda: prefill.core.tally.lent["reaped"])
    del rig.network.lease_delays
    prefill.device.kv = [[-1] * 4 for _ in prefill.device.kv]  # as if it had reused the blocks
    rig.run_until(lambda: decode.core.tally.borrowed)
    assert decode.core.tally.borrowed == {"refused": 1}
    assert decode.core.tally.transfer_bytes == 8
    assert decode.core.pool.counts().cached == decode.core.tally.generated_tokens == 0
    del rig.router.dispatcher.take_commands
    rig.finish(choice)
    assert decode.core.tally.prefill_tokens == 33


def test_only_the_blocks_that_the_decode_worker_lacks_are_read():
    rig = Rig(PREFILL, DECODE)
    rig.complete(text(40), 2)
    assert rig.complete(text(40) + text(9, seed=1), 2).timing.transfer_bytes == 3


def test_an_evicted_prefix_comes_back_from_the_host_tier():
    rig = Rig(BOTH, hardware={"blocks": 48, "host_blocks": 200})
    for seed in range(12):
        rig.complete(text(41, seed), 1)
    assert rig.complete(text(41), 3).cached_tokens == 40
    assert rig.workers[0].core.tally.prefix_hit_tokens["host"] == 40


def test_the_next_turn_reuses_what_the_decode_worker_generated():
    rig = Rig(PREFILL, DECODE)
    first = rig.complete(text(20), 401)
    assert rig.complete(text(20) + first.output + text(30), 3).cached_tokens == 420
    assert rig.workers[0].core.tally.prefix_hit_tokens["peer"] == 400


@pytest.mark.parametrize(("error", "most_steps", "most_drafted"), [(0, 110, 400), (1, 400, 40)])
def test_speculation_goes_on_only_while_it_pays(monkeypatch, error, most_steps, most_drafted):
    truth = text(8) + reference(text(8), SamplingParams(max_tokens=400))

    def guess(self, wanted):
        return {
            seq: [(token + error) % VOCABULARY for token in truth[len(seq.tokens) :][:count]]
            for seq, count in wanted.items()
        }

    monkeypatch.setattr(NgramDrafter, "guess", guess)
    rig = Rig(BOTH, speculation={"method": "ngram"})
    rig.complete(text(8), 400)
    tally = rig.workers[0].core.tally
    assert tally.steps <= most_steps
    assert 0 < tally.drafted_tokens <= most_drafted


@pytest.mark.parametrize(
    ("tokens", "guess"),
    [
        ([1, 2, 3, 4, 5, 9, 2, 3, 7, 1, 2, 3], [4, 5, 9]),  # the longest match, not the latest
        ([5, 1, 2, 1, 2], [1, 2, 1]),
        ([1, 2, 3], None),
        ([1], None),
        ([256, 256, 0, 9, 1, 1], None),  # equal bytes that straddle tokens are no match
    ],
)
def test_ngram_lookup_continues_an_earlier_occurrence(tokens, guess):
    job = Job(
        id=1, request_id="r", tokens=tokens, prompt_len=1, params=SamplingParams(max_tokens=9)
    )
    seq, drafter = Sequence(job, 0, 0.0, tokens), NgramDrafter()
    drafter.prepare([seq])
    assert drafter.guess({seq: 3}).get(seq) == guess


def test_a_short_request_does_not_await_a_long_one_that_shares_its_opening():
    rig = Rig(PREFILL, DECODE)
    long = rig.start(text(40) + text(1500, seed=1), 2)
    rig.wait(0.05)
    short = rig.start(text(40) + text(5, seed=2), 2)
    rig.finish(long, short)
    assert rig.times[short][-1] < 0.15 + rig.times[short][0] < rig.times[long][1]


def test_two_workers_that_swap_roles_do_not_wait_on_each_others_blocks():
    rig = Rig(PREFILL, DECODE, hardware={"blocks": 128})
    choices = [rig.start(text(300, seed=9), 1), rig.start(text(300, seed=1), 4)]
    rig.wait(0.002)
    for worker, roles in zip(rig.workers, (DECODE, PREFILL), strict=True):
        worker.core.roles = roles
        worker.submit(lambda: None)
    rig.run_until(lambda: rig.router.dispatcher.fleet.workers["w0"].load.roles == DECODE)
    rig.finish(*choices, rig.start(text(300, seed=3), 4))
    assert rig.timeline.now < 5
