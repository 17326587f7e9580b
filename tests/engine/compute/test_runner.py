"""The runner's side of the plan contract, on the CPU and down the padded path that a GPU takes."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest

from baton.engine.plan import RowWrite, Segment, StepPlan
from baton.protocol.job import SamplingParams
from tests.checkpoints import VOCAB_SIZE, random_prompt, save_checkpoint
from tests.engine.compute.driving import generate, load, place, poison
from tests.kernels.twins import CUDA, DEVICE, triton_path

SETTINGS = {
    "kv": {"blocks": 64, "block_size": 16},
    "scheduler": {"max_sequences": 4, "step_tokens": 200},
    "speculation": {"method": "ngram"},
}
BUSY = SamplingParams(
    max_tokens=6,
    temperature=0.9,
    seed=5,
    top_p=0.9,
    frequency_penalty=1.5,
    repetition_penalty=1.3,
    logit_bias=((30, 5.0),),
    logprobs=2,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def compute(folder):
    return load(folder, engine={"device": DEVICE}, **SETTINGS)


def step(compute, plan, masks=None):
    compute.runner.forward(plan)
    return compute.runner.sample(masks or {})


def only(token):
    bits = np.arange(-(-VOCAB_SIZE // 32) * 32) == token
    return np.packbits(bits, bitorder="little").view(np.int32)


def test_seeded_output_is_the_same_in_any_batch_chunking_or_thread(compute):
    prompts = [random_prompt(length, length) for length in (40, 7, 90)]
    together = generate(compute, prompts, BUSY, chunk=32)
    with ThreadPoolExecutor(1) as thread:
        for seed, (prompt, expected) in enumerate(zip(prompts, together, strict=True)):
            (alone,) = thread.submit(generate, compute, [prompt], BUSY, seed=seed).result()
            assert alone.tokens == expected.tokens


def test_checking_drafts_or_resubmitting_gives_the_tokens_of_plain_decoding(compute):
    prompt = random_prompt(20)
    (expected,) = generate(compute, [prompt], BUSY)
    plan, (row,) = place(compute, [prompt], [BUSY], seed=3)
    plan.token_writes.append(RowWrite(row, 20, expected.tokens[:4]))
    plan.segments.append(Segment(row, 0, 24, 5))
    checked = step(compute, plan)
    following = step(compute, StepPlan(segments=[Segment(row, 24, 1, 1)]))
    assert checked.result().tokens + following.result().tokens == expected.tokens
    reports = checked.result().logprobs
    assert [reports[i].top_ids for i in range(5)] == [e.top_ids for e in expected.logprobs[:5]]


def test_a_mask_binds_its_own_sample_in_its_own_step(compute):
    prompts, greedy = [random_prompt(9, seed) for seed in range(3)], SamplingParams(max_tokens=1)
    free = [output.tokens[0] for output in generate(compute, prompts, greedy)]
    plan, rows = place(compute, prompts, [greedy] * 3)
    plan.segments += [Segment(row, 0, 9, 1) for row in rows]
    masked = step(compute, plan, {2: only(VOCAB_SIZE - 1), 0: only(31)})
    again = step(compute, StepPlan(segments=plan.segments))
    assert masked.result().tokens == [31, free[1], VOCAB_SIZE - 1]
    assert again.result().tokens == free


def test_a_write_past_the_end_of_a_row_is_refused(compute):
    write = RowWrite(0, compute.context_len, [1, 2])
    with pytest.raises(IndexError):
        compute.runner.forward(StepPlan(token_writes=[write], segments=[Segment(0, 0, 1, 0)]))


@pytest.mark.parametrize("family", ["qwen3", "deepseek_v3"])
def test_the_padded_triton_path_gives_what_the_cpu_path_gives(family, tmp_path, monkeypatch):
    folder = save_checkpoint(tmp_path, family, num_hidden_layers=1, first_k_dense_replace=0)
    prompts = [random_prompt(length, length) for length in (3, 19)]
    params = SamplingParams(max_tokens=3, temperature=0.8, top_k=9, logprobs=1, prompt_logprobs=0)
    if not CUDA:  # the interpreter would take minutes
        monkeypatch.setattr("baton.engine.compute.load.measure_costs", lambda *runners: None)
    outputs = []
    for path, device in ((nullcontext(), "cpu"), (triton_path(), DEVICE)):
        with path:
            compute = load(folder, engine={"device": device}, **SETTINGS)
            poison(compute)
            outputs.append(generate(compute, prompts, params, chunk=13))
    for expected, got in zip(*outputs, strict=True):
        assert got.tokens == expected.tokens
        wanted = [report.logprob for report in expected.scores + expected.logprobs]
        assert [r.logprob for r in got.scores + got.logprobs] == pytest.approx(wanted, abs=1e-3)
