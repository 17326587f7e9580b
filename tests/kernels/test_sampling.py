"""Both samplers follow the rules as transformers states them, and agree token for token."""

import random
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from baton.kernels.gpu.sampling import TritonSampler
from baton.kernels.sampling import HostSampler
from baton.kernels.sampling_inputs import REPORT_WORDS, RULE_WORDS, Action, Draws, encode_rules
from baton.protocol.job import MAX_TOP_LOGPROBS, SamplingParams
from tests.kernels.twins import CUDA, DEVICE, triton_path

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's infinities
both = pytest.mark.parametrize("kind", ["host", "triton"])
WIDE = 151_936 if CUDA else 9_001  # more than one chunk and one sweep's block


@dataclass
class Case:
    rules: dict = field(default_factory=dict)
    prompt: tuple = (0,)
    output: tuple = ()
    allowed: list | None = None
    action: Action = Action.SAMPLE

    @property
    def params(self):
        return SamplingParams(max_tokens=1, **self.rules)


def sampler_for(kind, vocab):
    if kind == "host":
        return HostSampler(), "cpu"
    return TritonSampler(vocab, torch.device(DEVICE)), DEVICE


def choose(kind, logits, cases):
    """Each case's token, and the token table afterwards. Draws use the rows in reverse."""
    count, vocab = logits.shape
    histories = [[*case.prompt, *case.output] for case in cases]
    rules = np.full((count, RULE_WORDS), 7, np.int32)
    table = np.full((count, max(map(len, histories)) + 1), 3, np.int32)
    bits = np.zeros((count, -(-vocab // 32) * 32), bool)
    for draw, (case, history) in enumerate(zip(cases, histories, strict=True)):
        words = encode_rules(case.params, len(case.prompt), vocab)
        rules[-1 - draw, : len(words)], table[-1 - draw, : len(history)] = words, history
        bits[draw, case.allowed or []] = True
    columns = (
        [case.action for case in cases],
        range(count)[::-1],
        [len(history) for history in histories],
        [-1 if case.allowed is None else draw for draw, case in enumerate(cases)],
        np.packbits(bits, 1, bitorder="little").view(np.int32),
        rules,
        table,
    )
    sampler, device = sampler_for(kind, vocab)
    runs = []
    for _ in range(2):  # scratch memory must come back clean
        draws = Draws(*(torch.tensor(x, dtype=torch.int32, device=device) for x in columns))
        tokens = torch.full((count,), -1, dtype=torch.int32, device=device)
        with triton_path():
            sampler.choose(logits.to(device), draws, tokens)
        runs.append(tokens.tolist())
    assert runs[0] == runs[1]
    return runs[0], draws.token_table.flip(0).tolist()


def distribution(logits, case):
    params, scores = case.params, logits.double().clone()
    for token, bias in params.logit_bias:
        scores[token] += bias
    history = torch.tensor([[*case.prompt, *case.output]])
    scores = RepetitionPenaltyLogitsProcessor(params.repetition_penalty)(history, scores[None])[0]
    for token in set(case.output):
        scores[token] -= params.presence_penalty + params.frequency_penalty * case.output.count(
            token
        )
    if len(case.output) < params.min_tokens:
        scores[list(params.stop_token_ids)] = -torch.inf
    if case.allowed is not None:
        scores[sorted(set(range(len(scores))) - set(case.allowed))] = -torch.inf
    scores = scores[None] / params.temperature
    scores = TopKLogitsWarper(params.top_k or len(logits))(history, scores)
    scores = MinPLogitsWarper(params.min_p)(
        history, TopPLogitsWarper(params.top_p)(history, scores)
    )
    return scores[0].softmax(0).numpy()


def assert_drawn_from(tokens, expected):
    seen = np.bincount(tokens, minlength=len(expected))
    assert not seen[expected == 0].any()
    assert chisquare(seen[expected > 0], expected[expected > 0] * len(tokens)).pvalue > 1e-3


RULES = {
    "temperature": {"temperature": 1.7},
    "top-k": {"top_k": 5},
    "top-p": {"top_p": 0.7},
    "min-p": {"min_p": 0.2},
    "filters together": {"top_k": 12, "top_p": 0.8, "min_p": 0.05, "temperature": 0.8},
    "penalties": {"presence_penalty": 0.6, "frequency_penalty": -0.4, "repetition_penalty": 1.6},
    "bias": {"logit_bias": ((2, 2.5), (7, -1.0)), "repetition_penalty": 1.5},
    "min_tokens": {"min_tokens": 6, "stop_token_ids": (1, 2, 3), "logit_bias": ((2, 9.0),)},
}


@pytest.mark.parametrize("kind", ["host", pytest.param("triton", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", RULES)
def test_samples_follow_the_distribution_that_the_rules_define(kind, name):
    logits = torch.randn(24, generator=torch.Generator().manual_seed(1))
    allowed = list(range(1, 22)) if name == "top-p" else None
    cases = [
        Case({"temperature": 1.0, "seed": seed} | RULES[name], (2, 4, 6), (5, 5, 5, 6, 8), allowed)
        for seed in range(3000)
    ]
    tokens, _ = choose(kind, logits.repeat(len(cases), 1), cases)
    assert_drawn_from(tokens, distribution(logits, cases[0]))


def test_neighbouring_seeds_and_positions_draw_independently():
    def draws(seed, position):
        cases = [Case({"temperature": 1.0, "seed": seed(i)}, (0,) * position) for i in range(1500)]
        return np.array(choose("host", torch.zeros(len(cases), 6), cases)[0])

    base = draws(lambda i: i, 1)
    for other in (draws(lambda i: i, 2), draws(lambda i: i + 1, 1), draws(lambda i: i + 2**32, 1)):
        assert_drawn_from(base * 6 + other, np.full(36, 1 / 36))


def random_case(rng, vocab):
    def tokens(most):
        return tuple(rng.randrange(rng.choice([20, vocab])) for _ in range(rng.randint(1, most)))

    options = {
        "top_k": rng.choice([2, 20, 300, vocab - 1]),
        "top_p": rng.choice([0.01, 0.5, 0.95]),
        "min_p": rng.choice([0.02, 0.5, 1.0]),
        "presence_penalty": rng.uniform(-2, 2),
        "frequency_penalty": rng.uniform(-0.1, 2),
        "repetition_penalty": rng.uniform(0.5, 2),
        "logit_bias": tuple((token, rng.uniform(-9, 9)) for token in tokens(1024)),
        "min_tokens": 500,
    }
    rules = {key: value for key, value in options.items() if rng.random() < 0.4}
    rules |= {"temperature": rng.choice([0, 0.3, 1, 2]), "seed": rng.getrandbits(63)}
    allowed = list(tokens(200)) if rng.random() < 0.3 else None
    return Case(rules | {"stop_token_ids": tokens(64)}, tokens(5000), tokens(700), allowed)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])  # bfloat16 has many ties
def test_triton_chooses_the_same_tokens_as_the_host(dtype):
    rng = random.Random(str(dtype))
    cases = [random_case(rng, WIDE) for _ in range(300 if CUDA else 20)]
    logits = torch.randn(len(cases), WIDE, generator=torch.Generator().manual_seed(0)) * 2
    logits[:, :20] += 5
    logits = logits.to(dtype)
    assert choose("triton", logits, cases) == choose("host", logits, cases)


def test_top_k_is_exact_when_winners_share_a_lane_or_tie():
    logits = torch.zeros(12, WIDE)
    logits[:, [5, 8197, 6, 8198, 7, 8199]] = torch.tensor([1.6, 1.5, 1.4, 1.3, 1.3, 1.2])
    cases = [Case({"temperature": 9.0, "top_k": 2 + seed % 3, "seed": seed}) for seed in range(12)]
    tokens, _ = choose("triton", logits, cases)
    assert tokens == choose("host", logits, cases)[0]
    assert {8197} <= set(tokens) <= {5, 8197, 6, 8198, 7}


@both
def test_a_draw_does_not_depend_on_its_batch(kind):
    cases = [random_case(random.Random(seed), 300) for seed in range(5)]
    logits = torch.randn(5, 300, generator=torch.Generator().manual_seed(0))
    alone = [choose(kind, logits[i : i + 1], [cases[i]])[0][0] for i in range(5)]
    assert choose(kind, logits, cases)[0] == alone


@both
@pytest.mark.parametrize("value", [torch.nan, -torch.inf, torch.inf, 3e38])
def test_broken_logits_and_extreme_rules_never_give_a_masked_token(kind, value):
    rules = [
        {},
        {"temperature": 1e-30},
        {"temperature": 1e-5, "top_p": 1e-60, "repetition_penalty": 1e-50},
        {"temperature": 1e300, "top_k": 2, "min_p": 1.0, "repetition_penalty": 1e300},
        {"temperature": 1.0, "min_tokens": 9, "stop_token_ids": (40, 41, 69), "top_p": 0.5},
    ]
    cases = [Case(each, (40, 1), allowed=[40, 41, 69]) for each in rules]
    cases.append(Case({"temperature": 1.0, "top_k": 3}, allowed=[]))
    *tokens, cornered = choose(kind, torch.full((len(cases), 70), value), cases)[0]
    assert set(tokens) <= {40, 41, 69}
    assert 0 <= cornered < 70


@both
def test_nan_loses_to_any_number(kind):
    logits = torch.full((2, 70), torch.nan)
    logits[:, 33] = -1e9
    assert choose(kind, logits, [Case(), Case({"temperature": 1.0, "top_p": 0.9})])[0] == [33, 33]


@both
def test_only_a_storing_draw_writes_its_row(kind):
    logits = torch.arange(10.0).repeat(4, 1)
    actions = [Action.SKIP, Action.SAMPLE, Action.STORE, Action.READ]
    tokens, table = choose(kind, logits, [Case(action=action) for action in actions])
    assert tokens == [-1, 9, 9, 3]
    assert table == [[0, 3], [0, 3], [0, 9], [0, 3]]


@both
def test_reports_hold_the_top_logprobs_in_order_with_no_token_twice(kind):
    counts = [MAX_TOP_LOGPROBS, 0, -1, 5, 7]
    logits = (torch.randn(5, WIDE, generator=torch.Generator().manual_seed(0)) * 3).bfloat16()
    logits[3, [0, 1, 4096, WIDE - 1]] = 20
    logits[4, 3:] = -torch.inf
    sampler, device = sampler_for(kind, WIDE)
    reports = torch.zeros(5, REPORT_WORDS, dtype=torch.int32, device=device)
    tokens, asked = (
        torch.tensor(x, dtype=torch.int32, device=device) for x in ([9, WIDE - 1, 0, 1, 2], counts)
    )
    with triton_path():
        sampler.report(logits.to(device), tokens, asked, reports)
    assert not reports[2].any()
    expected = logits.double().log_softmax(1).clamp(min=-1e30).float()
    assert_close = partial(torch.testing.assert_close, atol=1e-4, rtol=1e-6)  # sums in float32
    for draw in (0, 1, 3, 4):
        count, report = counts[draw], reports[draw].cpu()
        logprobs, ids = report.view(torch.float32), report[1 + MAX_TOP_LOGPROBS :][:count]
        assert len(set(ids.tolist())) == count
        assert_close(logprobs[0], expected[draw, int(tokens[draw])])
        assert_close(logprobs[1 : 1 + count], expected[draw].topk(count).values)
        assert_close(logprobs[1 : 1 + count], expected[draw, ids])


def test_rules_that_name_a_token_outside_the_vocabulary_are_refused():
    with pytest.raises(ValueError, match="outside the vocabulary"):
        encode_rules(SamplingParams(max_tokens=1, logit_bias=((70, 1.0),)), 1, 70)
