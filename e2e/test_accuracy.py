"""Through router, prefill worker, NIXL and decode worker, the output is transformers' own.

Each output is checked by one pass of transformers over it: it is the greedy output exactly if every
token is the most likely one after those before it.
"""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoTokenizer

from e2e.cluster import FORCED_HANDOFF, Cluster
from tests.checkpoints import FAMILIES, GRANITE, SMOL, Reference, random_prompt, save_checkpoint

BLOCK, CHUNK = 8, 32
TIGHT = {
    "engine.device": "cpu",
    "kv.block_size": BLOCK,
    "kv.blocks": 24,
    "scheduler.step_tokens": CHUNK,
}
STORY = (
    "The lighthouse keeper climbed the stairs every evening at six. He trimmed the wick, wound the "
    "clock and wrote the weather in a green book. One night in March a small boat came out of the "
    "fog, and the woman at its oars called up to him for water, bread and a map of the coast."
)
MODELS = [SMOL, GRANITE, *(name for name in FAMILIES if name not in ("llama", "granitemoe"))]


def generate_all(cluster, prompts, max_tokens, **fields):
    fields |= {"max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    with cluster.client() as client, ThreadPoolExecutor(len(prompts)) as threads:
        return list(threads.map(lambda prompt: client.complete(prompt, **fields), prompts))


@pytest.mark.parametrize("model", MODELS)
def test_greedy_output_equals_transformers(model, checkpoint):
    if model in FAMILIES:
        model, text = checkpoint(model), random_prompt(60)
    else:
        text = AutoTokenizer.from_pretrained(model).encode(STORY)
    edges = [text[:edge] for size in (BLOCK, CHUNK) for edge in (size - 1, size, size + 1)]
    crowd = [text[start : start + 3 + start] for start in range(1, 17)]
    runs = []

    def run(prompts, max_tokens, **fields):
        replies = generate_all(cluster, prompts, max_tokens, **fields)
        assert [len(reply.token_ids) for reply in replies] == [max_tokens] * len(prompts)
        runs.extend(zip(prompts, replies, strict=True))
        return replies[0]

    with Cluster(model, FORCED_HANDOFF | TIGHT) as cluster:
        for salt, prompt in enumerate(edges):
            alone = run([prompt], 4, cache_salt=str(salt))
            assert alone.usage.cached_tokens == 0
            assert alone.timing.transfer_bytes > 0
            assert alone.timing.prefill_worker != alone.timing.decode_worker
        assert run([text[:50]], 1).usage.cached_tokens == 0
        assert run([text[:53]], 4).usage.cached_tokens == 48
        run(crowd, 24)
        assert cluster.metric("baton_preemptions_total") > 0
        assert cluster.metric("baton_leases_borrowed_total", outcome="confirmed") == 6 + 1 + 16
        cluster.assert_at_rest()

    reference = Reference(model)
    for prompt, reply in runs:
        output = list(reply.token_ids)
        assert (
            reference.logprobs(prompt + output)[len(prompt) - 1 : -1].argmax(-1).tolist() == output
        )


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("family", ["qwen3", "mixtral"])
def test_bfloat16_logprobs_are_as_close_to_float32_as_transformers_own(family, tmp_path):
    shape = {"hidden_size": 512, "intermediate_size": 768, "head_dim": 128, "num_hidden_layers": 4}
    folder = save_checkpoint(tmp_path, family, **shape)
    prompts = [random_prompt(length, seed=length) for length in (5, 63, 64, 65, 300, 513, 1500)]
    settings = {
        "engine.dtype": "bfloat16",
        "kv.blocks": 256,
        "scheduler.step_tokens": 512,
        "scheduler.max_sequences": 8,
    }
    with Cluster(folder, FORCED_HANDOFF | settings) as cluster:
        assert len({row["pid"] for row in cluster.workers()}) == 2
        replies = generate_all(cluster, prompts, 64, logprobs=5)
        assert all(reply.timing.transfer_bytes and reply.timing.attempts == 1 for reply in replies)
        cluster.assert_at_rest()

    exact, rounded = (Reference(folder, dtype, "cuda") for dtype in (torch.float32, torch.bfloat16))
    errors = {"ours": [], "transformers": []}
    for prompt, reply in zip(prompts, replies, strict=True):
        tokens = prompt + list(reply.token_ids)
        ids = torch.tensor([[top.token_id for top in entry.top] for entry in reply.logprobs])
        ours = torch.tensor([[top.logprob for top in entry.top] for entry in reply.logprobs])
        truth, theirs = (
            model.logprobs(tokens)[len(prompt) - 1 : -1].gather(1, ids)
            for model in (exact, rounded)
        )
        errors["ours"].append(ours - truth)
        errors["transformers"].append(theirs - truth)
    by_prompt = [torch.stack(each).abs().mean((1, 2)) for each in errors.values()]
    for summary in (torch.mean, torch.max):  # one wrong reply can hide in the mean
        ours, theirs = map(summary, by_prompt)
        print(f"{family}: {summary.__name__} error {ours:.4f}, and transformers' {theirs:.4f}")
        assert ours <= 2 * theirs
