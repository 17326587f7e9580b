from array import array
from itertools import accumulate

import pytest

from baton.cluster.bench.outcome import Outcome, Targets, summarize
from baton.cluster.bench.traffic import Arrival
from baton.protocol.errors import UserError

TARGETS = Targets.of(2, 0.015, None, 0.9)


def outcome(first_s, gaps_s, tokens=None, **fields):
    chunks_s = array("d", accumulate([10 + first_s, *gaps_s]))
    arrival = Arrival(0, 100, tokens or len(chunks_s), ())
    return Outcome(arrival, 10, chunks_s, chunks_s[-1], **fields)


@pytest.mark.parametrize(
    ("request_", "good"),
    [
        (outcome(1.9, [0.01] * 299 + [0.09]), True),
        (outcome(1.9, []), True),
        (outcome(2.1, [0.01] * 300), False),
        (outcome(1.9, [0.01] * 295 + [0.02] * 5), False),
        (outcome(1.9, [0.01] * 299 + [0.11]), False),
        (outcome(1.9, [0.01] * 250, tokens=300), False),
        (outcome(1.9, [0.01] * 300, error="lost"), False),
    ],
)
def test_a_request_is_good_only_if_it_meets_every_target(request_, good):
    assert summarize([request_], TARGETS).met is good


def test_a_failed_request_lowers_the_shares_and_no_other_figure():
    outcomes = [
        outcome(1, [0.01] * 10, cached_tokens=50),
        outcome(3, [0.1] * 10),
        outcome(0.1, [0.5], error="lost"),
    ]
    summary = summarize(outcomes, TARGETS)
    assert (summary.errors, summary.good_share, summary.cached_share) == ({"lost": 1}, 1 / 3, 0.25)
    assert (summary.prompt_tokens_per_s, summary.output_tokens_per_s) == pytest.approx((50, 5.5))
    assert (summary.first_token_ms.p50, summary.token_ms.p50, summary.gap_ms.max) == (2000, 55, 100)


@pytest.mark.parametrize("limits", [(0, 1, 1, 1), (1, float("nan"), 1, 1), (1, 1, None, 90)])
def test_targets_that_mean_nothing_are_refused(limits):
    with pytest.raises(UserError):
        Targets.of(*limits)
