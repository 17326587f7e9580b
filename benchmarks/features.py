"""What each sampling feature costs a running cluster in throughput, over HTTP.

    python -m benchmarks.features http://127.0.0.1:8000 [--streams 64] [--only plain]

Every feature samples at temperature 1, as the plain run does. To see what speculation costs when it
never hits, compare the plain run between clusters on random weights, whose text never repeats.
"""

import argparse
import asyncio
import random
import time

import aiohttp
import msgspec

RECORD = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "tags": {"type": "array", "items": {"enum": ["red", "green", "blue"]}, "maxItems": 3},
    },
    "required": ["name", "age", "tags"],
    "additionalProperties": False,
}
SCHEMA = {"type": "array", "items": RECORD, "minItems": 100}  # too long to finish early
FEATURES = {
    "plain": {},
    "json_schema": {"structured_outputs": {"json": SCHEMA}},
    "top_p_penalties": {
        "top_p": 0.9,
        "presence_penalty": 0.3,
        "frequency_penalty": 0.3,
        "repetition_penalty": 1.1,
    },
    "top_5_logprobs": {"logprobs": 5},
}


async def stream(http, fields, prompt_tokens, output_tokens):
    body = fields | {
        "prompt": random.choices(range(100, 400), k=prompt_tokens),
        "max_tokens": output_tokens,
        "temperature": 1,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    async with http.post("/v1/completions", json=body) as reply:
        events = (await reply.read()).split(b"\n\n")
    last = [event for event in events if event.startswith(b"data: {")][-1:]
    if reply.status != 200 or b'"usage"' not in last[0]:
        raise SystemExit(f"HTTP {reply.status}: {events[-3:]}")
    return msgspec.json.decode(last[0][6:])["usage"]["completion_tokens"]


async def main(args):
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(args.url, connector=connector) as http:
        first = None
        for name in args.only or FEATURES:
            await stream(http, FEATURES[name], args.prompt_tokens, 4)
            began = time.perf_counter()
            sizes = args.prompt_tokens, args.output_tokens
            streams = (stream(http, FEATURES[name], *sizes) for _ in range(args.streams))
            rate = sum(await asyncio.gather(*streams)) / (time.perf_counter() - began)
            first = first or rate
            print(f"{name:16} {rate:8,.0f} tokens/s {rate / first - 1:+.1%}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("url")
    parser.add_argument("--streams", type=int, default=64)
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--output-tokens", type=int, default=256)
    parser.add_argument("--only", action="append", choices=FEATURES)
    asyncio.run(main(parser.parse_args()))
