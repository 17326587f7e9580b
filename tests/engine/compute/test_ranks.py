"""Several ranks, each a real process, compute what one does."""

import os
import subprocess
import sys
from contextlib import closing

import psutil
import pytest
import torch

from baton.engine.plan import Segment
from baton.protocol.errors import UserError
from baton.protocol.job import SamplingParams
from tests.checkpoints import random_prompt, save_checkpoint
from tests.engine.compute.driving import generate, load, place, poison

PROMPTS = [[*random_prompt(length, length), 0, 261, 262, 522] for length in (1, 70)]
PARAMS = SamplingParams(max_tokens=12, temperature=0.7, top_p=0.9, prompt_logprobs=0)
MODELS = {
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}, {}),
    "one kv head": ("gemma3_text", {"num_key_value_heads": 1}, {}),
    "divided experts": ("granitemoe", {}, {}),
    "whole experts": ("deepseek_v3", {}, {"expert_parallel": True}),
    "fp8": ("mixtral", {"hidden_size": 256, "intermediate_size": 256}, {"quantization": "fp8"}),
}


@pytest.fixture(autouse=True)
def keep_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("model", MODELS)
def test_two_ranks_give_the_tokens_and_the_kv_of_one(model, tmp_path):
    family, config, engine = MODELS[model]
    folder = save_checkpoint(tmp_path, family, **config)
    one = load(folder, kv={"blocks": 16}, engine=engine)
    with closing(load(folder, ranks=2, kv={"blocks": 16}, engine=engine)) as two:
        assert two.fingerprint == one.fingerprint
        for _, kv in (*one.shards, *two.shards):
            kv.zero_()
        expected, outputs = (generate(each, PROMPTS, PARAMS, chunk=32) for each in (one, two))
        for want, got in zip(expected, outputs, strict=True):
            assert got.tokens == want.tokens
            scores = [score.logprob for score in want.scores]
            assert [score.logprob for score in got.scores] == pytest.approx(scores, abs=1e-3)
        ((whole, all_kv),) = one.shards
        by_head = all_kv.view(torch.float32).view(16, whole.heads, -1)
        for region, kv in two.shards:
            own = by_head.narrow(1, region.first_head, region.heads).flatten(1)
            torch.testing.assert_close(kv.view(torch.float32), own, atol=1e-3, rtol=0)


def test_a_step_that_samples_nothing_has_written_every_ranks_kv(tmp_path):
    with closing(load(save_checkpoint(tmp_path), ranks=4, kv={"blocks": 2})) as compute:
        assert [region.first_head for region, _ in compute.shards] == [0, 0, 1, 1]
        poison(compute)
        plan, (row,) = place(compute, [random_prompt(31)], [SamplingParams(max_tokens=1)])
        plan.token_writes[0].values.append(5)
        plan.segments.append(Segment(row, 0, 32, 0))
        compute.runner.forward(plan)
        compute.runner.sample({}).result()
        assert all(kv.view(torch.float32).isfinite().all() for _, kv in compute.shards)


@pytest.mark.parametrize(
    ("ranks", "config", "reason"),
    [
        (3, {}, "4 attention heads"),
        (2, {"num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 16}, "3 KV heads"),
        (4, {"intermediate_size": 90}, "90 units"),
    ],
)
def test_an_impossible_degree_is_refused_with_the_reason(tmp_path, ranks, config, reason):
    with pytest.raises(UserError, match=reason):
        load(save_checkpoint(tmp_path, "qwen3", **config), ranks=ranks)


def test_a_failed_load_leaves_no_rank_behind(tmp_path):
    before = psutil.Process().children()
    with pytest.raises(UserError, match="weights take"):
        folder = save_checkpoint(tmp_path)
        config = folder / "config.json"
        config.write_text(config.read_text().replace(": 523", ": 99999999999"))
        load(folder, ranks=2, random_weights=True)
    assert psutil.Process().children() == before


@pytest.mark.parametrize("victim", [0, 1])
def test_idle_ranks_listen_on_loopback_and_die_together(tmp_path, victim):
    script = (
        "import sys; from tests.engine.compute.driving import load;"
        "compute = load(sys.argv[1], ranks=2); print(flush=True); input()"
    )
    command = [sys.executable, "-c", script, save_checkpoint(tmp_path)]
    env = os.environ | {"TMPDIR": str(tmp_path)}
    with psutil.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first:
        first.stdout.readline()
        ranks = [first, *first.children()]
        assert len(ranks) == 2
        assert not any(tmp_path.glob("baton*"))  # which a kill of both would leave behind
        assert {link.laddr.ip for rank in ranks for link in rank.net_connections()} == {"127.0.0.1"}
        ranks[victim].kill()
        assert first.stdout.read() == b""  # both hold it open, so it ends when both have gone
        assert first.wait() != 0
