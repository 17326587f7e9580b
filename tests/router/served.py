"""A real router and fake workers on a background loop, for tests that act as clients."""

import asyncio
import threading
import time
from copy import deepcopy
from functools import cache

import httpx
import openai
import uvloop
from prometheus_client.parser import text_string_to_metric_families

from baton.client import Client
from baton.protocol.model import ModelSpec
from baton.protocol.settings import Settings
from baton.router.app import Router
from tests.checkpoints import STOP_TOKEN, VOCAB_SIZE, tiny_tokenizer
from tests.router.fake_worker import FakeWorker, counting

SECRET = "cluster-secret"
TOOL_TEMPLATE = (
    "{% if tools %}Call in <tool_call> tags: {{ tools | tojson }}\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking %}<think>\n{% endif %}{% endif %}"
)


@cache
def tool_tokenizer():
    """The tiny tokenizer, with Qwen's markers for reasoning and tool calls."""
    tokenizer = deepcopy(tiny_tokenizer())
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.chat_template = TOOL_TEMPLATE
    return tokenizer


def encode(text):
    return tool_tokenizer().encode(text)


def spec_of(folder, **fields):
    plain = {
        "name": "tiny",
        "revision": None,
        "random_weights": True,
        "digest": "",
        "vocab_size": VOCAB_SIZE,
        "context_len": 4096,
        "stop_token_ids": (STOP_TOKEN,),
        "sampling_defaults": {"top_k": 20},
    }
    return ModelSpec(source=str(folder), **plain | fields)


@cache
def _loop():
    loop = uvloop.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def start(coroutine):
    return asyncio.run_coroutine_threadsafe(coroutine, _loop())


def run(coroutine):
    return start(coroutine).result(60)


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


class Served:
    def __init__(self, folder, add_services=None, workers=1, **settings):
        settings = Settings.model_validate({"http_port": 0, "grpc_port": 0} | settings)

        async def begin():
            self.router = Router(spec_of(folder, context_len=40_960), settings, secret=SECRET)
            await self.router.start(add_services)
            self.workers = [await FakeWorker(f"w{i}", SECRET).start() for i in range(workers)]
            self.router.set_workers([worker.record for worker in self.workers])

        run(begin())
        wait_until(lambda: len(self.router.loads()) == workers)
        self.url = f"http://127.0.0.1:{self.router.http_port}"
        self.address = f"127.0.0.1:{self.router.grpc_port}"
        self.http = httpx.Client(base_url=self.url, timeout=30, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)
        self.grpc = Client(self.address)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for client in (self.http, self.openai, self.grpc):
            client.close()
        run(self.router.close())
        for worker in self.workers:
            run(worker.stop())

    @property
    def worker(self):
        return self.workers[0]

    def reset(self):
        wait_until(lambda: not self.value("baton_open_requests") and not self.worker.running)
        self.worker.script, self.worker.held, self.worker.step_s = counting, False, 0.0
        self.worker.submitted.clear()

    def say(self, text):
        """Have the model write this text and stop."""
        tokens = [*encode(text), STOP_TOKEN]
        self.worker.script = lambda job: tokens[len(job.tokens) - job.prompt_len :]

    def value(self, name, **labels):
        return self.router.registry.get_sample_value(name, labels)

    def scrape(self):
        return list(text_string_to_metric_families(self.http.get("/metrics").text))
