"""What a router costs, measured against a worker that computes nothing.

    python -m benchmarks.fronts [NAME...]

The router has a process of its own, so its CPU time is known apart from the clients' and the
worker's. Each line gives the wall-clock rate, and the rate that one core of router would sustain.
"""

import asyncio
import json
import multiprocessing
import statistics
import sys
import tempfile
import time
from functools import partial
from random import Random

import psutil
import uvloop
from tokenizers import Tokenizer, models, pre_tokenizers

from baton.client import AsyncClient, CallError
from baton.protocol.job import SamplingParams
from baton.protocol.messages import Update
from baton.protocol.model import ModelSpec
from baton.protocol.settings import Settings
from baton.router.app import Router
from baton.router.dispatch import Dispatcher
from baton.router.request import Request
from tests.router.fake_worker import FakeWorker
from tests.router.parts import DECODE, PREFILL, greeting, load

VOCAB = 151_936
SECRET = "benchmark"
TEMPLATE = "{% for m in messages %}t2 {{ m.content.split('</think>')[-1] }} t3 {% endfor %}"
SCHEMA = {"type": "object", "properties": {name: {"type": "string"} for name in "abcdefgh"}}


def ids(count):
    return list(range(100, 100 + count))


def words(count):
    return " ".join(f"t{token}" for token in ids(count))


def chat(count):
    return [{"role": "user", "content": words(count)}]


# name: (front, clients, requests for each, fields)
CASES = {
    "http-stream": ("http", 256, 4, {"prompt": ids(128), "max_tokens": 256}),
    "http-one-stream": ("http", 1, 4, {"prompt": ids(128), "max_tokens": 2048}),
    "http-whole": ("http", 256, 4, {"prompt": ids(128), "max_tokens": 256, "stream": False}),
    "http-chat": ("http", 256, 2, {"messages": chat(128), "max_tokens": 256}),
    "http-stop": ("http", 256, 2, {"prompt": ids(128), "max_tokens": 256, "stop": ["t1x", "\n"]}),
    "http-logprobs": ("http", 64, 2, {"prompt": ids(128), "max_tokens": 256, "logprobs": 5}),
    "http-chat-logprobs": (
        *("http", 64, 2),
        {"messages": chat(128), "max_tokens": 256, "logprobs": True, "top_logprobs": 5},
    ),
    "grpc-stream": ("grpc", 256, 1, {"prompt": ids(128), "max_tokens": 256}),
    "http-first-token": ("http", 1, 300, {"prompt": ids(1024), "max_tokens": 1}),
    "grpc-first-token": ("grpc", 1, 300, {"prompt": ids(1024), "max_tokens": 1}),
    "http-long-ids": ("http", 1, 30, {"prompt": ids(32_000), "max_tokens": 1}),
    "http-long-text": ("http", 1, 30, {"prompt": words(32_000), "max_tokens": 1}),
    "http-schema": (
        *("http", 1, 100),
        {"prompt": ids(128), "max_tokens": 1, "structured_outputs": {"json": SCHEMA}},
    ),
}


def save_tokenizer(folder):
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.WordLevel({f"t{i}": i for i in range(VOCAB)}, unk_token="t1"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="t0", chat_template=TEMPLATE
    )
    tokenizer.save_pretrained(folder)


async def serve(folder, record, ports):
    spec = ModelSpec(
        name="words",
        source=folder,
        revision=None,
        random_weights=True,
        digest="",
        vocab_size=VOCAB,
        context_len=40_960,
        stop_token_ids=(0,),
        sampling_defaults={},
    )
    router = Router(spec, Settings(http_port=0, grpc_port=0), secret=SECRET)
    await router.start()
    router.set_workers([record])
    while not router.ready:
        await asyncio.sleep(0.01)
    ports.put((router.http_port, router.grpc_port))
    await asyncio.Event().wait()


def router_process(folder, record, ports):
    save_tokenizer(folder)
    uvloop.run(serve(folder, record, ports))


def http_request(fields):
    path = "/v1/chat/completions" if "messages" in fields else "/v1/completions"
    body = json.dumps({"stream": True} | fields)
    return f"POST {path} HTTP/1.1\r\nhost: x\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()


async def http_client(port, requests, fields):
    """A bare socket: a real client library would use more CPU than the router does."""
    request = http_request(fields)
    ending = b"[DONE]\n\n\r\n0\r\n\r\n" if fields.get("stream", True) else b"}}}"
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    waits = []
    for _ in range(requests):
        began = time.perf_counter()
        writer.write(request)
        head = await reader.readuntil(b"\r\n\r\n")
        if not head.startswith(b"HTTP/1.1 200"):
            raise RuntimeError(await reader.read(1000))
        tail = await reader.read(1 << 16)
        waits.append(time.perf_counter() - began)
        while not tail.endswith(ending):
            tail = tail[-32:] + await reader.read(1 << 16)
    writer.close()
    return waits


async def grpc_client(port, requests, fields):
    waits = []
    async with AsyncClient(f"127.0.0.1:{port}") as client:
        for _ in range(requests):
            began, first = time.perf_counter(), None
            async for _ in client.generate(**fields):
                first = first or time.perf_counter()
            waits.append(first - began)
    return waits


async def refused_over_http(port, fields):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(http_request(fields))
    status = (await reader.readline()).split()[1]
    writer.close()
    return {b"429": True, b"200": False}[status]


async def refused_over_grpc(client, fields):
    try:
        return not [piece async for piece in client.generate(**fields)]
    except CallError as error:
        if error.retry_after_s is None:
            raise
        return True


async def measure_refusals(worker, front, ask, capacity=50, seconds=5):
    """Offer ten times the requests a second that the worker finishes."""
    fields, refusals, served = {"prompt": ids(1024), "max_tokens": 1}, [], []
    worker.step_s, worker.step_jobs = 1 / capacity, 1

    async def one():
        began = time.perf_counter()
        (refusals if await ask(fields) else served).append(time.perf_counter() - began)

    async with asyncio.TaskGroup() as tasks:
        start = time.perf_counter()
        for i in range(10 * capacity * seconds):
            await asyncio.sleep(start + i / (10 * capacity) - time.perf_counter())
            tasks.create_task(one())
    worker.step_jobs = None
    cuts = statistics.quantiles(refusals, n=100)
    print(
        f"{front}: {len(served)} served, {len(refusals)} refused in {cuts[49] * 1e3:.1f} ms "
        f"(p99 {cuts[98] * 1e3:.1f}, worst {max(refusals) * 1e3:.1f})"
    )


async def measure_fronts(names, folder):
    # Tokens vary as a model's would, so the router meets a whole vocabulary.
    random = Random(0)
    worker = FakeWorker(
        "w0", SECRET, lambda job: random.choices(range(4, VOCAB), k=job.params.max_tokens)
    )
    await worker.start()
    context = multiprocessing.get_context("spawn")
    ports = context.Queue()
    child = context.Process(target=router_process, args=(folder, worker.record, ports), daemon=True)
    child.start()
    try:
        http_port, grpc_port = await asyncio.to_thread(ports.get, timeout=120)
        process = psutil.Process(child.pid)
        for name in names:
            if name == "overload":
                await measure_refusals(worker, "http", partial(refused_over_http, http_port))
                async with AsyncClient(f"127.0.0.1:{grpc_port}") as calls:
                    await measure_refusals(worker, "grpc", partial(refused_over_grpc, calls))
                continue
            front, clients, requests, fields = CASES[name]
            client, port = (http_client, http_port) if front == "http" else (grpc_client, grpc_port)
            # Steps no quicker than the router, or tokens would pile up and share their writes.
            worker.step_s = 0.005 if clients > 1 else 0.001 * (fields["max_tokens"] > 1)
            await client(port, 1, fields | {"max_tokens": 1})
            began, cpu_s = time.perf_counter(), sum(process.cpu_times()[:2])
            waits = await asyncio.gather(*(client(port, requests, fields) for _ in range(clients)))
            wall_s, cpu_s = time.perf_counter() - began, sum(process.cpu_times()[:2]) - cpu_s
            worker.submitted.clear()
            tokens = clients * requests * fields["max_tokens"]
            wait_ms = statistics.median(wait for own in waits for wait in own) * 1e3
            print(
                f"{name:20} {tokens / wall_s:9,.0f} tokens/s {tokens / cpu_s:9,.0f} a core-second"
                f"  first token {wait_ms:7.2f} ms",
                flush=True,
            )
    finally:
        child.kill()
        await worker.stop()


def measure_placement(workers=1000, requests=2000):
    """Prompts of 4,096 tokens: a quarter that all share, then a part that a few workers hold."""
    random = Random(0)
    dispatcher = Dispatcher(Settings(), random)
    params, hello = [SamplingParams(max_tokens=100)], greeting("any")
    stems = [ids(1024) + random.choices(range(VOCAB), k=2048) for _ in range(200)]
    for i in range(workers):
        cached = Request("", [*stems[i // 2 % len(stems)], 0], params).hashes(hello)
        roles = PREFILL if i % 2 else DECODE
        update = Update(greeting=greeting(f"w{i}"), load=load(roles), cached=cached)
        dispatcher.receive(f"w{i}", update, 0)
        dispatcher.take_commands()
    times = []
    for _ in range(requests):
        request = Request("", random.choice(stems) + random.choices(range(VOCAB), k=1024), params)
        request.hashes(hello)
        began = time.perf_counter()
        dispatcher.submit(request, 0)
        times.append(time.perf_counter() - began)
        dispatcher.take_commands()
    print(f"placement: {statistics.median(times) * 1e6:.0f} µs a request, among {workers} workers")


def main():
    known = [*CASES, "overload", "placement"]
    names = sys.argv[1:] or known
    if unknown := {*names} - {*known}:
        sys.exit(f"no case {min(unknown)}; choose from {', '.join(known)}")
    if fronts := [name for name in names if name != "placement"]:
        with tempfile.TemporaryDirectory() as folder:
            uvloop.run(measure_fronts(fronts, folder))
    if "placement" in names:
        measure_placement()


if __name__ == "__main__":
    main()
