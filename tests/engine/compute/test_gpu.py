"""What only a GPU shows: rounding in bfloat16, graphs, and a finished warm-up."""

import pytest
import torch
import triton

from baton.protocol.errors import UserError
from baton.protocol.job import SamplingParams
from tests.checkpoints import Reference, random_prompt, save_checkpoint
from tests.engine.compute.driving import generate, load, poison

pytestmark = pytest.mark.gpu

MODERATE = {
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "head_dim": 128,
    "vocab_size": 9001,
}
EXPERTS = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 256}
LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
MODELS = {
    "qwen3": MODERATE,
    "qwen3_moe": MODERATE | EXPERTS,
    "gemma3_text": MODERATE | {"head_dim": 256, "num_hidden_layers": 3, "sliding_window": 300},
    "deepseek_v3": MODERATE | LATENT | {"head_dim": 64, "num_key_value_heads": 8},
}
ON_GPU = {"device": "cuda", "dtype": "bfloat16"}


@pytest.mark.parametrize("family", MODELS)
def test_logprobs_are_as_close_to_float32_as_those_of_transformers(family, tmp_path, monkeypatch):
    folder = save_checkpoint(tmp_path, family, **MODELS[family])
    compute = load(folder, engine=ON_GPU, kv={"blocks": 256}, scheduler={"max_sequences": 32})
    poison(compute)
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **k: compiled.append(k["repr"])
    )
    exact, rounded = (Reference(folder, t, "cuda") for t in (torch.float32, torch.bfloat16))
    params = SamplingParams(max_tokens=48, temperature=1.0, logprobs=0, prompt_logprobs=0)

    for lengths, chunk in (([70], 64), ([1, 63, 64, 65, 700, 1500], 300), ([3000, 900], 3500)):
        prompts = [random_prompt(length, length) for length in lengths]
        ours, theirs, decoded = [], [], []
        for prompt, output in zip(
            prompts, generate(compute, prompts, params, chunk=chunk), strict=True
        ):
            tokens = prompt + output.tokens
            want, peer = (
                model.logprobs(tokens[:-1]).gather(1, torch.tensor(tokens[1:])[:, None])[:, 0]
                for model in (exact, rounded)
            )
            ours.append(torch.tensor([r.logprob for r in output.scores + output.logprobs]) - want)
            theirs.append(peer - want)
            decoded.append(torch.arange(len(want)) >= len(prompt))
        for part in (torch.cat(decoded), ~torch.cat(decoded)):
            error, allowed = (torch.cat(each)[part].abs().mean() for each in (ours, theirs))
            print(f"{family} {lengths}: {error:.4f}, transformers {allowed:.4f}")
            assert error <= 2 * allowed
    assert not compiled


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_fp8_loses_little_more_than_rounding_its_weights_and_kv_does(family, tmp_path):
    folder = save_checkpoint(tmp_path, family, **MODELS[family] | {"moe_intermediate_size": 256})
    small = {"max_sequences": 8, "step_tokens": 256}
    fp8 = {"kv": {"blocks": 64, "dtype": "fp8"}, "scheduler": small}
    computes = (
        load(folder),
        load(folder, engine={"quantization": "fp8"}, **fp8),
        load(folder, engine=ON_GPU | {"quantization": "fp8"}, **fp8),
    )
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    for length, chunk in ((100, 1), (400, 150)):  # a single token takes other kernels
        outputs = [
            generate(each, [random_prompt(length)], params, chunk=chunk) for each in computes
        ]
        exact, host, gpu = (torch.tensor([s.logprob for s in each.scores]) for (each,) in outputs)
        error, allowed = ((each - exact).abs().mean() for each in (gpu, host))
        print(f"{family} in chunks of {chunk}: {error:.4f}, on the CPU {allowed:.4f}")
        unrelated = (exact - exact.roll(1)).abs().mean()
        assert error <= 1.5 * allowed < unrelated


def test_a_pool_that_does_not_fit_is_refused(tmp_path):
    folder = save_checkpoint(tmp_path, "qwen3", **MODELS["qwen3"])
    with pytest.raises(UserError, match=r"kv\.blocks"):
        load(folder, engine=ON_GPU, kv={"blocks": 10**7}, scheduler={"max_sequences": 32})
