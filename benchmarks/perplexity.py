"""Measures what FP8 costs in perplexity, on the language reference that ships with Python.

python -m benchmarks.perplexity MODEL [--passages N]
"""

import argparse
import math
from pydoc_data.topics import topics

from tokenizers import Tokenizer

from baton.engine.compute.load import Compute, load_compute
from baton.engine.models.resolve import resolve_model
from baton.engine.plan import RowSetup, RowWrite, Segment, StepPlan
from baton.protocol.job import SamplingParams
from baton.protocol.settings.worker import WorkerSettings

LENGTH = 512
PRECISIONS = {
    "as stored": ("auto", "auto"),
    "FP8 weights": ("fp8", "auto"),
    "FP8 KV": ("auto", "fp8"),
    "both": ("fp8", "fp8"),
}


def perplexity(compute: Compute, passages: list[list[int]]) -> float:
    logprobs = []
    for tokens in passages:
        plan = StepPlan(
            setups=[RowSetup(0, LENGTH, SamplingParams(max_tokens=1))],
            token_writes=[RowWrite(0, 0, tokens)],
            block_writes=[RowWrite(0, 0, list(range(LENGTH // compute.block_size)))],
            segments=[Segment(0, 0, LENGTH, 0)],
            scored={0: LENGTH - 1},
        )
        compute.runner.forward(plan)
        logprobs += [score.logprob for score in compute.runner.sample({}).result().scores[0]]
    return math.exp(-sum(logprobs) / len(logprobs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--passages", type=int, default=16, help=f"of {LENGTH} tokens each")
    arguments = parser.parse_args()
    spec = resolve_model(arguments.model, random_weights=False)
    tokenizer = Tokenizer.from_file(str(spec.folder(weights=False) / "tokenizer.json"))
    texts = [tokenizer.encode(text).ids[:LENGTH] for text in dict.fromkeys(topics.values())]
    passages = [tokens for tokens in texts if len(tokens) == LENGTH][: arguments.passages]
    for name, (weights, kv) in PRECISIONS.items():
        settings = WorkerSettings.model_validate(
            {"engine": {"quantization": weights}, "kv": {"dtype": kv, "blocks": 32}}
        )
        compute = load_compute(spec, settings, gpu_share=1.0, progress=lambda text: None)
        print(f"{name:12}{perplexity(compute, passages):8.3f}", flush=True)


if __name__ == "__main__":
    main()
