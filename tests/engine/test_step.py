import pytest

from baton.engine.sequence import Sequence
from baton.engine.step import Step
from baton.protocol.job import Job, SamplingParams


@pytest.mark.parametrize(
    ("computed", "repetition_penalty", "first_sent"), [(0, 1, 0), (4, 1, 4), (9, 1, 6), (9, 1.2, 0)]
)
def test_a_row_gets_the_tokens_that_it_computes_or_penalizes(
    computed, repetition_penalty, first_sent
):
    params = SamplingParams(max_tokens=9, repetition_penalty=repetition_penalty)
    tokens = list(range(100, 110))
    job = Job(id=1, request_id="", tokens=tokens, prompt_len=6, params=params)
    seq, step = Sequence(job, 0, 0.0, list(tokens)), Step()
    seq.row, seq.launched = 3, computed
    step.add(seq, 1, 0)
    assert step.plan.token_writes == [(3, first_sent, tokens[first_sent:])]
