import json
import os
import shutil
import subprocess
import sys

import pytest
from transformers import AutoConfig

from baton.engine.models.families import read_architecture
from baton.engine.models.resolve import resolve_draft, resolve_model
from baton.protocol.errors import UserError
from tests import checkpoints
from tests.checkpoints import SMOL, STOP_TOKEN, save_checkpoint


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_checkpoint(
        tmp_path_factory.mktemp("model"), save_options={"max_shard_size": "200KB"}
    )


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def resolve(folder):
    return resolve_model(str(folder), random_weights=False)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_hub_model_is_pinned_offline_and_without_torch():
    pinned = resolve(SMOL)
    assert len(pinned.revision) == 40
    assert (pinned.vocab_size, pinned.context_len, pinned.stop_token_ids) == (49152, 8192, (2,))
    script = f"""
import sys
from baton.engine.models.resolve import resolve_model, UserError
spec = resolve_model("{SMOL}@{pinned.revision}", random_weights=False)
print(spec.digest, "torch" in sys.modules)
try:
    resolve_model("{SMOL}-typo", random_weights=False)
except UserError as error:
    print(error)
"""
    env = os.environ | {"HF_HUB_OFFLINE": "1"}
    found, refusal = subprocess.check_output([sys.executable, "-c", script], env=env).splitlines()
    assert found.decode() == f"{pinned.digest} False"
    assert f"{SMOL}-typo" in refusal.decode()


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gpt2"}, "model_type is 'gpt2'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"quantization_config": {"quant_method": "fp8"}}, "weight_block_size"),
        ({"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "factor"),
        ({"rope_parameters": {"mrope_section": [2, 3, 3]}}, "mrope_section"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(folder, changes, named):
    edit(folder / "config.json", **changes)
    with pytest.raises(UserError, match=named):
        resolve(folder)


@pytest.mark.parametrize("pattern", ["config.json", "tokenizer.json", "model-00002-*"])
def test_a_missing_file_is_named(folder, pattern):
    (path,) = folder.glob(pattern)
    path.unlink()
    with pytest.raises(UserError, match=path.name):
        resolve(folder)


@pytest.mark.parametrize("pattern", ["config.json", "generation_config.json", "model-00002-*"])
@pytest.mark.parametrize("kept", [0, 0.001, 0.9])
def test_a_truncated_file_is_named(folder, pattern, kept):
    (path,) = folder.glob(pattern)
    os.truncate(path, int(path.stat().st_size * kept))
    with pytest.raises(UserError, match=path.name):
        resolve(folder)


def test_a_path_that_is_no_folder_is_not_sent_to_the_hub(folder):
    for path in (folder / "absent", folder / "config.json"):
        with pytest.raises(UserError, match=r"is not a folder$"):
            resolve(path)


def test_the_digest_follows_content_and_not_place_or_formatting(original, folder):
    config = folder / "config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig", newline="\r\n")
    digests = [resolve(folder).digest]
    assert digests == [resolve(original).digest]
    shutil.copy(original / "config.json", config)
    edit(config, rms_norm_eps=1e-3)
    digests.append(resolve(folder).digest)
    edit(folder / "tokenizer.json", added_tokens=[])
    digests.append(resolve(folder).digest)
    (shard,) = folder.glob("model-00002-*")
    shard.write_bytes(shard.read_bytes()[:-1] + b"\x01")
    assert len({*digests, resolve(folder).digest}) == 4


def test_stop_tokens_and_defaults_come_from_the_generation_config(folder):
    path = folder / "generation_config.json"
    edit(path, eos_token_id=[7, 9, 7], temperature=0.6, top_k=20, top_p=None)
    spec = resolve(folder)
    assert (spec.stop_token_ids, spec.sampling_defaults) == (
        (7, 9),
        {"temperature": 0.6, "top_k": 20},
    )
    edit(path, do_sample=False)
    assert resolve(folder).sampling_defaults["temperature"] == 0
    path.unlink()
    assert (resolve(folder).stop_token_ids, resolve(folder).sampling_defaults) == (
        (STOP_TOKEN,),
        {},
    )


def test_a_draft_must_share_the_tokenizer(original, folder):
    target = resolve(original)
    assert resolve_draft(str(folder), target).source == str(folder)
    with pytest.raises(UserError, match="different tokenizer"):
        resolve_draft(SMOL, target)


@pytest.mark.parametrize("family", checkpoints.FAMILIES)
@pytest.mark.parametrize(
    "older_keys",
    [
        {},
        {"use_sliding_window": True, "num_hidden_layers": 30},
        {"rope_theta": 5e5, "rope_scaling": {"type": "yarn", "factor": 4.0}},
    ],
)
def test_absent_and_older_keys_mean_what_they_mean_to_transformers(family, older_keys, tmp_path):
    sizes = (
        "_size",
        "_dim",
        "_rank",
        "_heads",
        "_layers",
        "_experts",
        "_tok",
        "_embeddings",
        "_group",
    )
    keys = checkpoints.SHAPE | checkpoints.FAMILIES[family]
    keys = {key: value for key, value in keys.items() if key.endswith(sizes)} | older_keys
    (tmp_path / "config.json").write_text(json.dumps(keys | {"model_type": family}))
    AutoConfig.from_pretrained(tmp_path).to_json_file(tmp_path / "full.json", use_diff=False)
    sparse = read_architecture(tmp_path)
    (tmp_path / "full.json").replace(tmp_path / "config.json")
    assert sparse == read_architecture(tmp_path)
