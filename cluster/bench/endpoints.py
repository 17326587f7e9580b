"""The two ways to send a request. Each notes when chunks come, and does little else meanwhile."""

import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from time import perf_counter
from typing import Protocol

import aiohttp
import msgspec
from msgspec import Struct

from baton.client import AsyncClient
from baton.cluster.bench.outcome import Outcome
from baton.protocol.errors import UserError

_ERROR_CHARACTERS = 300
_CONNECT_S = 30


class Endpoint(Protocol):
    async def stream(self, prompt: list[int], outcome: Outcome) -> None:
        """Send the request and fill in its outcome. Raise `UserError` if it fails."""


class GrpcEndpoint:
    def __init__(self, client: AsyncClient) -> None:
        self._client = client

    async def stream(self, prompt: list[int], outcome: Outcome) -> None:
        tokens, counts = outcome.arrival.output_tokens, (0, 0)
        outcome.sent_s = perf_counter()
        async for piece in self._client.generate(
            prompt, max_tokens=tokens, temperature=0, ignore_eos=True
        ):
            if piece.token_ids:
                outcome.chunks_s.append(perf_counter())
            if piece.HasField("usage"):
                counts = piece.usage.prompt_tokens, piece.usage.completion_tokens
                outcome.cached_tokens = piece.usage.cached_tokens
        _check_counts(outcome, *counts)


class _Choice(Struct):
    text: str | None = None


class _Details(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: _Details | None = None


class _Chunk(Struct):
    choices: tuple[_Choice, ...] = ()
    usage: _Usage | None = None
    error: object = None


class _Model(Struct):
    id: str


class _Models(Struct):
    data: list[_Model]


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


class OpenAiEndpoint:
    def __init__(self, http: aiohttp.ClientSession, url: str, model: str | None) -> None:
        self._http = http
        self._url = url.rstrip("/").removesuffix("/v1")
        self._model = model

    async def find_model(self) -> None:
        if self._model is None:
            async with self._call("GET", "models") as reply:
                models = msgspec.json.decode(await reply.read(), type=_Models).data
            if len(models) != 1:
                raise UserError(f"{self._url} lists {len(models)} models. Name one with --model.")
            self._model = models[0].id

    async def stream(self, prompt: list[int], outcome: Outcome) -> None:
        request = {
            "model": self._model,
            "prompt": prompt,
            "max_tokens": outcome.arrival.output_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        body, rest, usage = msgspec.json.encode(request), b"", None
        outcome.sent_s = perf_counter()
        async with self._call("POST", "completions", body) as reply:
            while data := await reply.content.readany():
                now = perf_counter()
                *lines, rest = (rest + data).split(b"\n")
                for line in lines:
                    if not line.startswith((b"data: {", b"data:{")):
                        continue
                    chunk = _decode_chunk(line[5:])
                    if chunk.choices and chunk.choices[0].text:
                        outcome.chunks_s.append(now)
                    elif chunk.error:
                        raise UserError(f"the stream ended in {chunk.error}"[:_ERROR_CHARACTERS])
                    usage = chunk.usage or usage
        if usage is None:
            raise UserError("the stream ended without its usage")
        if usage.prompt_tokens_details:
            outcome.cached_tokens = usage.prompt_tokens_details.cached_tokens or 0
        _check_counts(outcome, usage.prompt_tokens, usage.completion_tokens)

    @asynccontextmanager
    async def _call(
        self, method: str, path: str, body: bytes | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url = f"{self._url}/v1/{path}"
        try:
            async with self._http.request(method, url, data=body, allow_redirects=False) as reply:
                if reply.status == 401:
                    raise UserError(f"{url} refused the key. Name its variable with --key-env.")
                if reply.status != 200:
                    text = await reply.text(errors="replace")
                    raise UserError(f"HTTP {reply.status} from {url}: {text[:_ERROR_CHARACTERS]}")
                yield reply
        except aiohttp.ClientError as error:
            raise UserError(f"{url}: {error}") from None
        except msgspec.DecodeError as error:
            raise UserError(f"{url} does not answer as OpenAI's API does: {error}") from None


@asynccontextmanager
async def open_grpc(address: str, key: str | None, ca_file: Path | None) -> AsyncIterator[Endpoint]:
    async with AsyncClient(address, api_key=key, tls=ca_file or False) as client:
        yield GrpcEndpoint(client)


@asynccontextmanager
async def open_http(
    url: str, model: str | None, key: str | None, ca_file: Path | None
) -> AsyncIterator[Endpoint]:
    if not url.startswith(("http://", "https://")):
        raise UserError(f"--url must be like http://127.0.0.1:8000, not {url!r}")
    try:
        tls = ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise UserError(f"cannot read the certificate {ca_file}: {error.strerror}") from None
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, ssl=tls),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_S),
        headers={"Content-Type": "application/json"}
        | ({"Authorization": f"Bearer {key.strip()}"} if key else {}),
    ) as http:
        endpoint = OpenAiEndpoint(http, url, model)
        await endpoint.find_model()
        yield endpoint


def _check_counts(outcome: Outcome, prompt_tokens: int, output_tokens: int) -> None:
    """A server that did other work than it was asked for would be timed unfairly."""
    if prompt_tokens != outcome.arrival.prompt_tokens:
        raise UserError("the server counted another number of prompt tokens than were sent")
    if output_tokens != outcome.arrival.output_tokens:
        raise UserError("a reply had other than max_tokens tokens, in spite of ignore_eos")
