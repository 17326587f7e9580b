"""FP8 weights compute as their widened values do, and an FP8 cache stays close to a wide one."""

import json
import shutil
from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.protocol.errors import UserError
from baton.protocol.job import SamplingParams
from tests.checkpoints import Reference, random_prompt, save_checkpoint
from tests.engine.compute.driving import generate, load, poison
from tests.engine.compute.test_accuracy import assert_matches

WIDE = {"hidden_size": 192, "intermediate_size": 320}  # whole blocks and partial ones
PROMPTS = [random_prompt(40), random_prompt(7)]


def quantized_copies(folder, *, kept=(), headroom=1.0):
    """The checkpoint in block-scaled FP8, and those same values widened for transformers."""
    narrow, wide = {}, {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        narrow[name], wide[name] = tensor, tensor.clone()
        if "_proj" not in name or any(part in name for part in kept):
            continue
        values = narrow[name] = torch.empty(tensor.shape, dtype=torch.float8_e4m3fn)
        scales = torch.empty([-(-size // 128) for size in tensor.shape])
        for i, j in torch.ones_like(scales).nonzero().tolist():
            block = slice(128 * i, 128 * i + 128), slice(128 * j, 128 * j + 128)
            scales[i, j] = tensor[block].abs().max() / 448 * headroom
            values[block] = (tensor[block] / scales[i, j]).to(values.dtype)
            wide[name][block] = values[block].float() * scales[i, j]
        narrow[f"{name}_scale_inv"] = scales
    copies = [shutil.copytree(folder, folder.with_name(name)) for name in ("narrow", "wide")]
    for copy, tensors in zip(copies, (narrow, wide), strict=True):
        save_file(tensors, copy / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (copies[0] / "config.json").write_text(json.dumps(config))
    return copies


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_a_block_scaled_checkpoint_keeps_its_own_values_and_scales(family, tmp_path):
    folder = save_checkpoint(tmp_path / "model", family, **WIDE)
    narrow, wide = quantized_copies(folder, kept=["layers.0.self_attn.v_proj"], headroom=1.3)
    assert_matches(load(narrow), Reference(wide), PROMPTS, max_tokens=6, chunk=32)


def test_quantizing_on_load_equals_a_checkpoint_quantized_beforehand(tmp_path):
    folder = save_checkpoint(tmp_path / "model", "qwen3_moe", **WIDE)
    _, wide = quantized_copies(folder)
    compute = load(folder, engine={"quantization": "fp8"})
    assert_matches(compute, Reference(wide), PROMPTS, max_tokens=6, chunk=32)


@pytest.mark.parametrize("family", ["llama", "deepseek_v2"])
def test_an_fp8_cache_is_small_and_close_to_a_wide_one(family, tmp_path):
    folder = save_checkpoint(tmp_path, family)
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    exact, narrow = (load(folder, kv={"dtype": each, "blocks": 8}) for each in ("auto", "fp8"))
    assert narrow.shards[0][0].block_bytes < exact.shards[0][0].block_bytes / 3
    poison(narrow)
    want, got = (
        torch.tensor([score.logprob for score in generate(each, PROMPTS, params)[0].scores])
        for each in (exact, narrow)
    )
    assert 0 < (want - got).abs().mean() < 0.15 * want.std()


def test_ranks_that_would_split_a_block_of_scales_are_refused(tmp_path):
    folder = save_checkpoint(tmp_path, **WIDE)
    with (
        pytest.raises(UserError, match="multiple of 128 columns"),
        closing(load(folder, ranks=2, engine={"quantization": "fp8"})),
    ):
        pass
