"""On the CPU: one stream and 16 through a cluster, beside transformers' `generate`.

python -m benchmarks.cpu_streams
"""

import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from e2e.cluster import FORCED_HANDOFF, Cluster
from tests.checkpoints import SMOL, Reference, random_prompt

PROMPT_TOKENS, OUTPUT_TOKENS, REPEATS = 32, 128, 3


def tokens_per_s(generate, streams):
    """The median rate, prefill included, over fresh prompts."""
    rates = []
    with ThreadPoolExecutor(streams) as threads:
        for repeat in range(REPEATS + 1):
            seeds = range(1000 * streams + 100 * repeat, 1000 * streams + 100 * repeat + streams)
            prompts = [random_prompt(PROMPT_TOKENS, seed) for seed in seeds]
            began = time.perf_counter()
            tokens = sum(map(len, threads.map(generate, prompts)))
            rates.append(tokens / (time.perf_counter() - began))
    return median(rates[1:])


def main():
    reference = Reference(SMOL)
    theirs = tokens_per_s(lambda prompt: reference.greedy(prompt, OUTPUT_TOKENS), 1)
    print(f"transformers, 1 stream: {theirs:.1f} tokens/s")
    fields = {"max_tokens": OUTPUT_TOKENS, "temperature": 0, "ignore_eos": True}
    with (
        Cluster(SMOL, FORCED_HANDOFF | {"engine.device": "cpu"}) as cluster,
        cluster.client() as client,
    ):
        for streams in (1, 16):
            ours = tokens_per_s(lambda prompt: client.complete(prompt, **fields).token_ids, streams)
            print(f"Baton, {streams} at once: {ours:.1f} tokens/s")


if __name__ == "__main__":
    main()
