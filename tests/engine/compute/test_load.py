import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.engine.compute.load import load_compute
from baton.engine.models.resolve import resolve_model
from baton.engine.models.weights import RandomWeights, Span
from baton.protocol.errors import UserError
from baton.protocol.job import SamplingParams
from baton.protocol.settings.worker import WorkerSettings
from tests.checkpoints import VOCAB_SIZE, random_prompt, save_checkpoint
from tests.engine.compute.driving import generate, load

GREEDY = SamplingParams(max_tokens=8)
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def folder(tmp_path):
    return save_checkpoint(tmp_path / "model")


def edit_tensors(folder, changes):
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()} | changes
    save_file({k: v for k, v in tensors.items() if v is not None}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({UP: None}, f"lacks the tensor {UP}"),
        ({UP: torch.zeros(64, 96)}, r"shape \[64, 96\], but its config implies \[96, 64\]"),
        ({UP: torch.zeros(96, 64, dtype=torch.int8)}, "torch.int8"),
        ({UP: torch.zeros(96, 64, dtype=torch.float8_e4m3fn)}, "float8_e4m3fn"),
        ({f"{UP}_scale_inv": torch.ones(1, 1)}, "needs it as torch.float8_e4m3fn"),
        ({"model.layers.0.self_attn.q_proj.bias": torch.zeros(64)}, "no place for.*q_proj.bias"),
    ],
)
def test_a_checkpoint_that_differs_from_its_config_is_refused(folder, changes, message):
    edit_tensors(folder, changes)
    with pytest.raises(UserError, match=message):
        load(folder)


def test_a_folder_that_changed_since_it_was_resolved_is_refused(folder):
    spec = resolve_model(str(folder), random_weights=False)
    edit_tensors(folder, {UP: torch.zeros(96, 64)})
    with pytest.raises(UserError, match="not those that the cluster started with"):
        load_compute(spec, WorkerSettings(), gpu_share=1, progress=print)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"engine": {"context_len": 4097}}, "engine.context_len=4097"),
        ({"kv": {"blocks": 10**12}}, "kv.blocks"),
        ({"kv": {"cpu_bytes": 100}}, "kv.cpu_bytes=100"),
    ],
)
def test_settings_that_cannot_be_met_are_refused_by_name(folder, settings, message):
    with pytest.raises(UserError, match=message):
        load(folder, **settings)


def test_a_model_larger_than_memory_is_refused_before_it_loads(folder):
    config = folder / "config.json"
    config.write_text(config.read_text().replace('"vocab_size": 523', '"vocab_size": 99999999999'))
    with pytest.raises(UserError, match="weights take"):
        load(folder, random_weights=True)


def test_the_smallest_settings_still_serve(folder):
    (expected,) = generate(load(folder), [[5]], SamplingParams(max_tokens=1))
    tiny = load(
        folder,
        engine={"context_len": 2},
        kv={"blocks": 2, "block_size": 1},
        scheduler={"max_sequences": 1, "step_tokens": 1},
    )
    assert generate(tiny, [[5]], SamplingParams(max_tokens=1))[0].tokens == expected.tokens


def test_fingerprints_agree_only_when_kv_can_be_exchanged(folder, tmp_path):
    own = load(folder).fingerprint
    assert load(save_checkpoint(tmp_path / "copy"), kv={"blocks": 9}).fingerprint == own
    others = [
        load(save_checkpoint(tmp_path / "other", seed=1)),
        load(folder, random_weights=True),
        load(folder, kv={"block_size": 32}),
        load(folder, engine={"dtype": "bfloat16"}),
        load(folder, engine={"quantization": "fp8"}),
        load(folder, kv={"dtype": "fp8"}),
    ]
    assert len({own, *(other.fingerprint for other in others)}) == 7


def test_the_region_is_the_pool(folder):
    ((region, kv),) = load(folder, kv={"blocks": 5}).shards
    assert (region.address, region.gpu, region.heads) == (kv.data_ptr(), None, 2)
    assert kv.shape == (5, region.block_bytes) == (5, 2 * 2 * 2 * 16 * 16 * 4)


def test_random_weights_need_no_files_and_are_the_same_on_every_worker(tmp_path):
    folder = save_checkpoint(tmp_path, "qwen3_moe")
    (folder / "model.safetensors").unlink()
    params = SamplingParams(max_tokens=3, logprobs=2)
    first, second = (generate(load(folder, random_weights=True), [[7]], params) for _ in range(2))
    assert first == second
    weights = RandomWeights(torch.device("cpu"), torch.float32, quantize=False)
    square = [Span.whole(99)] * 2
    assert weights.take("model.norm.weight", Span.whole(4)).tolist() == [1] * 4
    assert weights.take("model.embed_tokens.weight", *square).std() == pytest.approx(1, rel=0.05)
    assert weights.take(UP, *square).std() == pytest.approx(0.02, rel=0.05)


@pytest.mark.parametrize("vocab_size", [VOCAB_SIZE - 11, VOCAB_SIZE + 500])
def test_a_draft_model_has_its_own_kv_and_its_targets_vocabulary(folder, tmp_path, vocab_size):
    draft = save_checkpoint(tmp_path / "draft", "qwen3", vocab_size=vocab_size)
    speculation = {"method": "draft", "draft_model": str(draft)}
    compute = load(folder, speculation=speculation, kv={"blocks": 16})
    ((_, kv),) = compute.shards
    before = kv.clone()
    prompts = [[*random_prompt(40, seed), VOCAB_SIZE - 1] for seed in range(2)]
    outputs = generate(compute, prompts, GREEDY, runner=compute.draft)
    assert all(token < VOCAB_SIZE for output in outputs for token in output.tokens)
    assert torch.equal(kv, before)
