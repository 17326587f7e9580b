"""The runner computes what transformers does."""

import pytest
import torch
from transformers import Gemma3Config, Gemma3ForConditionalGeneration

from baton.protocol.job import SamplingParams
from tests.checkpoints import (
    FAMILIES,
    SMOL,
    Reference,
    random_prompt,
    save_checkpoint,
    tiny_tokenizer,
)
from tests.engine.compute.driving import generate, load, poison


def assert_matches(compute, reference, prompts, max_tokens, chunk, tolerance=2e-4):
    params = SamplingParams(max_tokens=max_tokens, logprobs=3, prompt_logprobs=2)
    for prompt, output in zip(
        prompts, generate(compute, prompts, params, chunk=chunk), strict=True
    ):
        tokens = prompt + output.tokens
        expected = reference.logprobs(tokens[:-1])
        assert output.tokens == expected[len(prompt) - 1 :].argmax(1).tolist()
        reports = output.scores + output.logprobs
        assert [len(each.top_ids) for each in reports] == [2] * (len(prompt) - 1) + [3] * max_tokens
        for row, token, report in zip(expected, tokens[1:], reports, strict=True):
            got = [report.logprob, *report.top_logprobs, *report.top_logprobs]
            best = row.topk(len(report.top_ids)).values
            wanted = row[[token, *report.top_ids]].tolist() + best.tolist()
            assert got == pytest.approx(wanted, abs=tolerance)


def assert_tiny_matches(folder, **settings):
    compute = load(folder, kv={"blocks": 128}, **settings)
    poison(compute)
    prompts = [random_prompt(length, length) for length in (1, 15, 16, 17, 330, 151)]
    assert_matches(compute, Reference(folder), prompts, max_tokens=20, chunk=150)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_transformers(family, tmp_path):
    assert_tiny_matches(save_checkpoint(tmp_path, family))


YARN = {"rope_type": "yarn", "rope_theta": 1e4, "original_max_position_embeddings": 512}
AS_IN_MEMORY = {"save_options": {"save_original_format": False}}
VARIANTS = {
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "shards": ("mixtral", {"save_options": {"max_shard_size": "100KB"}}),
    "stacked mixtral": ("mixtral", AS_IN_MEMORY | {"sliding_window": 20}),
    "stacked qwen": ("qwen3_moe", AS_IN_MEMORY | {"norm_topk_prob": True}),
    "stacked granite": ("granitemoe", AS_IN_MEMORY | {"attention_bias": True}),
    "sparse step": ("qwen3_moe", {"decoder_sparse_step": 2, "mlp_only_layers": []}),
    "some windows": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1},
    ),
    "unused window": ("qwen3", {"sliding_window": 21, "attention_bias": True}),
    "one kv head": ("mistral", {"num_key_value_heads": 1, "sliding_window": None}),
    "halves rotated": ("deepseek_v3", AS_IN_MEMORY | {"rope_interleave": False, "n_group": 2}),
    "ungrouped": ("deepseek_v2", {"topk_method": "greedy", "q_lora_rank": 16}),
    "linear rope": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0}}),
    "yarn options": (
        "qwen3",
        {
            "rope_parameters": YARN
            | {"factor": 8.0, "beta_fast": 8, "mscale": 1.0, "mscale_all_dim": 0.7}
            | {"truncate": False}
        },
    ),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_config_feature_and_file_layout_matches_transformers(variant, tmp_path):
    family, options = VARIANTS[variant]
    assert_tiny_matches(save_checkpoint(tmp_path, family, **options))


def test_a_real_model_matches_transformers():
    prompts = [random_prompt(length, length) for length in (5, 41)]
    assert_matches(load(SMOL), Reference(SMOL), prompts, 5, chunk=32, tolerance=2e-3)


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "mistral"])  # a window
def test_tiny_checkpoints_notice_a_change_anywhere_in_a_long_context(family, tmp_path):
    reference = Reference(save_checkpoint(tmp_path, family))
    prompt = random_prompt(600)
    output = reference.greedy(prompt, 24)
    assert len(set(output)) > 12
    best, second = reference.logprobs(prompt + output)[599:].topk(2).values.T
    assert torch.all(best - second > 1e-4)
    for start in (0, 288):
        changed = prompt[:start] + random_prompt(16, seed=1) + prompt[start + 16 :]
        assert reference.greedy(changed, 24) != output


def test_the_text_model_of_a_gemma_that_also_sees_matches_transformers(tmp_path):
    text = Reference(save_checkpoint(tmp_path, "gemma3_text"))
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = Gemma3Config(text_config=text.model.config, vision_config=vision)
    whole = Gemma3ForConditionalGeneration(config)
    whole.model.language_model.load_state_dict(text.model.model.state_dict())
    for original_names in (True, False):
        folder = tmp_path / str(original_names)
        whole.save_pretrained(folder, save_original_format=original_names)
        tiny_tokenizer().save_pretrained(folder)
        assert_matches(load(folder), text, [random_prompt(60)], max_tokens=4, chunk=50)
