"""Clients that keep their connections, never retry, and check every reply."""

import itertools
import json
import threading
import time
from contextlib import contextmanager

import httpx

from baton.client import Client

_PROMPTS = [[(7 * i + first) % 400 + 5 for i in range(40)] for first in range(3)]
_FIELDS = {"max_tokens": 48, "temperature": 0, "ignore_eos": True}
_CALM_PAUSE_S = 1.5


class Traffic:
    """Two HTTP and two gRPC clients. The first replies, from a calm cluster, are the right ones."""

    def __init__(self, host, key, model):
        self._host, self._key, self._fields = host, key, _FIELDS | {"model": model}
        self._salts = itertools.count()  # no prefix hits, so every request's KV moves
        self.served, self.faults = 0, []
        self._connection = 0
        self._busy, self._over = threading.Event(), threading.Event()
        with self._http() as ask:
            self._expected = [ask(prompt) for prompt in _PROMPTS]
        assert len(set(self._expected)) == len(_PROMPTS)
        self._clients = [
            threading.Thread(target=self._send, args=[front], daemon=True)
            for front in (self._http, self._grpc) * 2
        ]
        for client in self._clients:
            client.start()

    @contextmanager
    def busy(self):
        """With no pause between requests, so that a disruption finds some under way."""
        self._busy.set()
        self.await_replies()
        yield
        self.await_replies()
        self._busy.clear()

    def await_replies(self, count=6):
        goal = self.served + count
        while self.served < goal:
            assert not self.faults, self.faults[:3]
            time.sleep(0.05)

    def reconnect(self):
        """Each client opens a new connection, after its present request."""
        self._connection += 1

    def close(self):
        self._over.set()
        self._busy.set()
        for client in self._clients:
            client.join()
        assert not self.faults, self.faults[:3]

    def _send(self, front):
        cases = itertools.cycle(zip(_PROMPTS, self._expected, strict=True))
        while not self._over.is_set():
            with front() as ask:
                connection = self._connection
                while connection == self._connection and not self._over.is_set():
                    self._check(ask, *next(cases))
                    self._busy.wait(_CALM_PAUSE_S)

    def _check(self, ask, prompt, expected):
        try:
            assert (text := ask(prompt)) == expected, f"{text!r} is not {expected!r}"
            self.served += 1
        except Exception as error:
            self.faults.append(f"{time.strftime('%X')} {error!r}")

    def _request(self):
        return self._fields | {"cache_salt": str(next(self._salts))}

    @contextmanager
    def _http(self):
        def ask(prompt):
            body = self._request() | {"prompt": prompt, "stream": True}
            reply = client.post("/v1/completions", json=body)
            *events, last = reply.text.removesuffix("\n\n").split("\n\n")
            assert last == "data: [DONE]", reply.text
            chunks = (json.loads(event.removeprefix("data: ")) for event in events)
            return "".join(chunk["choices"][0]["text"] for chunk in chunks)

        url, headers = f"http://{self._host}:8000", {"Authorization": f"Bearer {self._key}"}
        with httpx.Client(base_url=url, headers=headers, timeout=60, trust_env=False) as client:
            yield ask

    @contextmanager
    def _grpc(self):
        with Client(f"{self._host}:50051", api_key=self._key) as client:
            yield lambda prompt: client.complete(prompt, timeout=60, **self._request()).text
