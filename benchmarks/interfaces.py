"""Times each feature through gRPC, HTTP and the CLI, on small and large requests.

    python -m benchmarks.interfaces

The cluster is real and hands off every request, but its model is tiny, so the times are mostly
Baton's own. A feature that costs far more through one interface, or grows faster than its input,
stands out in its row.
"""

import tempfile
import time
from itertools import count
from statistics import median

from e2e.cluster import TINY, Cluster
from tests.checkpoints import save_checkpoint, tiny_tokenizer

SIZES = {"small": (16, 8), "large": (2048, 256)}  # tokens of prompt and of output
REPEATS = 5
SCHEMA = '{"type": "array", "items": {"type": "integer", "maximum": 99}, "minItems": 300}'
FEATURES = {
    "plain": {},
    "chat": {},
    "sampling": {"temperature": 0.8, "top_p": 0.9, "presence_penalty": 0.5},
    "stop strings": {"stop": [f"never {i}" for i in range(16)]},
    "logprobs": {"logprobs": 5},
    "prompt logprobs": {"prompt_logprobs": 5},
    "n=4": {"n": 4, "temperature": 0.8},
    "JSON Schema": {"structured_outputs": {"json": SCHEMA}},
}
COMMANDS = [
    ["status", "--help"],
    ["status"],
    ["status", "--json"],
    ["scale", "--decode", "1"],
    ["doctor"],
]
_FRESH = count()


def prompt(tokens):
    """Of about that many tokens, and in no cache."""
    return f"{next(_FRESH)}" + " the" * (tokens // len(tiny_tokenizer().encode(" the")))


def over_grpc(client, text, chat, fields):
    return list(client.generate([{"role": "user", "content": text}] if chat else text, **fields))


def over_http(cluster, text, chat, fields):
    given = {"messages": [{"role": "user", "content": text}]} if chat else {"prompt": text}
    path = "/v1/chat/completions" if chat else "/v1/completions"
    cluster.http.post(path, json=given | fields | {"stream": True}).raise_for_status()


def over_cli(cluster, text, chat, fields):
    options = ["--max-tokens", fields["max_tokens"], "--temperature", 0, *["--chat"] * chat]
    cluster.ctl("generate", text, *options).check_returncode()


def median_ms(call, make_arguments):
    times = []
    for _ in range(REPEATS):
        arguments, began = make_arguments(), time.perf_counter()
        call(*arguments)
        times.append(time.perf_counter() - began)
    return f"{median(times) * 1e3:8.1f}"


def time_feature(cluster, client, name, size):
    prompt_tokens, output_tokens = SIZES[size]
    fields = {"max_tokens": output_tokens, "temperature": 0, "ignore_eos": True} | FEATURES[name]
    routes = [(over_grpc, client), (over_http, cluster)]
    if not FEATURES[name]:  # `clusterctl generate` has no option for the others
        routes.append((over_cli, cluster))
    times = [
        median_ms(call, lambda to=to: (to, prompt(prompt_tokens), name == "chat", fields))
        for call, to in routes
    ]
    print(f"{name:16} {size:6}", *times, flush=True)


def main():
    with (
        tempfile.TemporaryDirectory() as folder,
        Cluster(save_checkpoint(folder), TINY) as cluster,
        cluster.client() as client,
    ):
        print(f"{'ms':23} {'gRPC':>8} {'HTTP':>8} {'CLI':>8}")
        for name in FEATURES:
            for size in SIZES:
                time_feature(cluster, client, name, size)
        for command in COMMANDS:
            timed = median_ms(lambda *words: cluster.ctl(*words).check_returncode(), command.copy)
            print(f"{' '.join(command):41} {timed}")


if __name__ == "__main__":
    main()
