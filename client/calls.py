"""The calls of `baton.v1.Inference`, blocking and async. Keywords are the request's own fields."""

import json
import os
from collections.abc import AsyncGenerator, Generator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from baton.client.connection import Connection
from baton.protocol.errors import UserError
from baton.protocol.v1 import inference_pb2 as pb
from baton.protocol.v1.inference_pb2_grpc import InferenceStub

Prompt = str | Sequence[int] | Sequence[str] | Sequence[Mapping[str, Any]]


def _request(kind: Any, prompt: Prompt, fields: dict[str, Any]) -> Any:
    """A prompt is a text, token ids, several texts or chat messages."""
    if isinstance(prompt, str):
        name = "prompt"
    elif prompt and isinstance(prompt[0], str | Mapping):
        name = "prompts" if isinstance(prompt[0], str) else "messages"
    else:
        name = "prompt_token_ids"
    if isinstance(fields.get("stop"), str):  # protobuf would make a stop of each character
        fields["stop"] = [fields["stop"]]
    constraint = fields.get("structured_outputs")
    if isinstance(constraint, Mapping) and isinstance(constraint.get("json"), Mapping):
        fields["structured_outputs"] = {**constraint, "json": json.dumps(constraint["json"])}
    return _message(kind, **{name: prompt}, **fields)


def _message(kind: Any, **fields: Any) -> Any:
    try:
        return kind(**fields)
    except (TypeError, ValueError) as error:
        raise UserError(f"not a valid {kind.__name__}: {error}") from None


def _join(pieces: list[pb.GenerateResponse]) -> pb.GenerateResponse:
    if any(piece.index for piece in pieces):
        raise UserError("complete() returns one choice; use generate() for several")
    whole = pb.GenerateResponse()
    for piece in pieces:
        whole.MergeFrom(piece)
    whole.text = "".join(piece.text for piece in pieces)
    whole.reasoning_content = "".join(piece.reasoning_content for piece in pieces)
    del whole.tool_calls[:]
    for call in (call for piece in pieces for call in piece.tool_calls):
        if call.id:
            whole.tool_calls.append(call)
        else:
            whole.tool_calls[call.index].arguments += call.arguments
    return whole


class _Base:
    def __init__(
        self,
        address: str = "127.0.0.1:50051",
        *,
        api_key: str | None = None,
        tls: bool | str | Path = False,
    ) -> None:
        """The key defaults to `BATON_API_KEY`. `tls` is true, or the path of a CA to trust."""
        self._connection = Connection(address, api_key or os.environ.get("BATON_API_KEY"), tls)
        self._metadata = self._connection.metadata
        self._channel = self._open()
        self._stub: Any = InferenceStub(self._channel)

    def _open(self) -> Any:
        raise NotImplementedError


class Client(_Base):
    def _open(self) -> Any:
        return self._connection.channel()

    def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **fields: Any
    ) -> Generator[pb.GenerateResponse, None, None]:
        """The reply, piece by piece. Closing the generator cancels the request."""
        request = _request(pb.GenerateRequest, prompt, fields)
        call = self._stub.Generate(request, timeout=timeout, metadata=self._metadata)
        try:
            with self._connection.errors():
                yield from call
        finally:
            call.cancel()

    def complete(self, prompt: Prompt, **fields: Any) -> pb.GenerateResponse:
        """The whole reply, as one message."""
        return _join(list(self.generate(prompt, **fields)))

    def tokenize(self, prompt: Prompt, **fields: Any) -> list[int]:
        request = _request(pb.TokenizeRequest, prompt, fields)
        with self._connection.errors():
            return list(self._stub.Tokenize(request, metadata=self._metadata).tokens)

    def detokenize(self, tokens: Sequence[int]) -> str:
        request = _message(pb.DetokenizeRequest, tokens=tokens)
        with self._connection.errors():
            return str(self._stub.Detokenize(request, metadata=self._metadata).prompt)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_Base):
    """Like `Client`. Make it on the loop that will use it."""

    def _open(self) -> Any:
        return self._connection.async_channel()

    async def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **fields: Any
    ) -> AsyncGenerator[pb.GenerateResponse, None]:
        request = _request(pb.GenerateRequest, prompt, fields)
        call = self._stub.Generate(request, timeout=timeout, metadata=self._metadata)
        try:
            with self._connection.errors():
                async for piece in call:
                    yield piece
        finally:
            call.cancel()

    async def complete(self, prompt: Prompt, **fields: Any) -> pb.GenerateResponse:
        return _join([piece async for piece in self.generate(prompt, **fields)])

    async def tokenize(self, prompt: Prompt, **fields: Any) -> list[int]:
        request = _request(pb.TokenizeRequest, prompt, fields)
        with self._connection.errors():
            return list((await self._stub.Tokenize(request, metadata=self._metadata)).tokens)

    async def detokenize(self, tokens: Sequence[int]) -> str:
        request = _message(pb.DetokenizeRequest, tokens=tokens)
        with self._connection.errors():
            return str((await self._stub.Detokenize(request, metadata=self._metadata)).prompt)

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
