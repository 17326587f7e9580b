"""The `baton.v1.Inference` service, and the guard in front of every other gRPC service."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from itertools import groupby
from typing import Any

import grpc
from google.protobuf.message import Message
from msgspec.structs import asdict

from baton.protocol.job import TokenLogprobs
from baton.protocol.v1 import inference_pb2 as pb
from baton.protocol.v1.inference_pb2_grpc import InferenceServicer
from baton.router import api
from baton.router.access import Access
from baton.router.api import Chat, Completion, JsonObject
from baton.router.errors import Fault, RequestError
from baton.router.reply import Delta, Reply
from baton.router.service import Service, new_request_id

_log = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[Any, Any]

_CODES = {
    Fault.INVALID: grpc.StatusCode.INVALID_ARGUMENT,
    Fault.TOO_LONG: grpc.StatusCode.INVALID_ARGUMENT,
    Fault.TOO_LARGE: grpc.StatusCode.INVALID_ARGUMENT,
    Fault.BAD_KEY: grpc.StatusCode.UNAUTHENTICATED,
    Fault.UNKNOWN_MODEL: grpc.StatusCode.NOT_FOUND,
    Fault.SLOW_CLIENT: grpc.StatusCode.ABORTED,
    Fault.OVERLOADED: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Fault.CANCELLED: grpc.StatusCode.CANCELLED,
    Fault.INTERNAL: grpc.StatusCode.INTERNAL,
    Fault.UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
}
_NOT_ADMIN = ("/baton.v1.Inference/", "/grpc.health.", "/grpc.reflection.")
_INPUTS = ("prompt", "prompt_token_ids", "prompts", "messages")
_MAX_DETAILS = 600  # characters; escaped, they must fit in 8 KB of metadata
# gRPC accepts one call for each turn of the loop. Were all streams to write in the same turn, new
# calls would queue for seconds on a busy router.
_WRITES_PER_TURN = 4
_TOKENS_PER_MESSAGE = 256  # with logprobs, well under the 4 MB that a client takes by default


def _authorization(metadata: Any) -> str:
    return next((value for key, value in metadata or () if key == "authorization"), "")


class AdminGuard(grpc.aio.ServerInterceptor):
    """A service needs the admin key unless it is known not to."""

    def __init__(self, access: Access) -> None:
        self._access = access

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        try:
            if not handler_call_details.method.startswith(_NOT_ADMIN):
                self._access.check_admin(_authorization(handler_call_details.invocation_metadata))
        except RequestError as error:
            message = str(error)

            async def refuse(requests: Any, context: Any) -> None:
                await context.abort(grpc.StatusCode.UNAUTHENTICATED, message)

            return grpc.stream_stream_rpc_method_handler(refuse)
        return await continuation(handler_call_details)


class GrpcFront(InferenceServicer):
    def __init__(self, service: Service, access: Access) -> None:
        self._service, self._access = service, access
        self._turns = asyncio.Semaphore(_WRITES_PER_TURN)

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:  # type: ignore[override]
        async with (
            self._call(context) as (tenant, request_id),
            self._service.generate(_body(request), tenant, request_id, request.ByteSize()) as reply,
        ):
            await context.send_initial_metadata((("x-request-id", request_id),))
            begun: set[int] = set()
            while reply.unfinished:
                deltas = sorted(await reply.read(), key=lambda delta: delta.index)
                responses = []
                for index, group in groupby(deltas, key=lambda delta: delta.index):
                    run = list(group)
                    for start in range(0, len(run), _TOKENS_PER_MESSAGE):
                        response = self._response(reply, run[start : start + _TOKENS_PER_MESSAGE])
                        if index not in begun:
                            begun.add(index)
                            await self._add_prompt(response, reply)
                        responses.append(response)
                if not reply.unfinished:
                    responses[-1].usage.CopyFrom(pb.Usage(**asdict(reply.usage())))
                async with self._turns:
                    await asyncio.sleep(0)
                for response in responses:
                    await context.write(response)

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        async with self._call(context) as (tenant, _):
            tokens = await self._service.tokenize(_body(request), tenant)
            return pb.TokenizeResponse(tokens=tokens, max_model_len=self._service.max_tokens)

    async def Detokenize(
        self, request: pb.DetokenizeRequest, context: Context
    ) -> pb.DetokenizeResponse:
        async with self._call(context) as (tenant, _):
            body = api.Detokenization(tokens=list(request.tokens))
            return pb.DetokenizeResponse(prompt=await self._service.detokenize(body, tenant))

    @asynccontextmanager
    async def _call(self, context: Context) -> AsyncIterator[tuple[bytes, str]]:
        """Gives the tenant and the request's id, and turns errors into a status."""
        request_id = new_request_id()
        try:
            yield self._access.tenant(_authorization(context.invocation_metadata())), request_id
            return
        except RequestError as refusal:
            error = refusal
        except grpc.aio.InternalError:  # a write to a client that has gone
            error = RequestError("the client has gone", Fault.CANCELLED)
        except Exception:
            _log.exception("request failed", extra={"request_id": request_id})
            error = RequestError(f"internal error in request {request_id}", Fault.INTERNAL)
        self._service.refused(error, request_id)
        if error.fault is Fault.CANCELLED:
            raise asyncio.CancelledError
        trailers = [("x-request-id", request_id)]
        if error.retry_after_s:
            trailers.append(("grpc-retry-pushback-ms", str(error.retry_after_s * 1000)))
        await context.abort(_CODES[error.fault], str(error)[:_MAX_DETAILS], tuple(trailers))

    def _response(self, reply: Reply, deltas: list[Delta]) -> pb.GenerateResponse:
        response = pb.GenerateResponse(index=deltas[0].index)
        for delta in deltas:
            response.text += delta.text
            if delta.token is not None:
                response.token_ids.append(delta.token)
                if delta.logprobs:
                    response.logprobs.append(self._logprob(delta.token, delta.logprobs))
            if delta.reasoning:
                response.reasoning_content += delta.reasoning
            for call in delta.calls:
                response.tool_calls.add(**asdict(call))
            if delta.finish:
                response.finish_reason = delta.finish
                response.timing.CopyFrom(pb.Timing(**reply.timing(delta.index)))
        return response

    async def _add_prompt(self, response: pb.GenerateResponse, reply: Reply) -> None:
        stream = reply.streams[response.index]
        response.text = stream.echo + response.text
        request = stream.choice.request
        if request.prompt_logprobs:
            scores = map(self._logprob, request.prompt[1:], request.prompt_logprobs)
            await asyncio.to_thread(response.prompt_logprobs.extend, scores)

    def _logprob(self, token: int, logprobs: TokenLogprobs) -> pb.Logprob:
        label = self._service.tokenizer.label
        entry = pb.Logprob(token_id=token, token=label(token), logprob=logprobs.logprob)
        for other, logprob in zip(logprobs.top_ids, logprobs.top_logprobs, strict=True):
            entry.top.add(token_id=other, token=label(other), logprob=logprob)
        return entry


def _fields(message: Message) -> JsonObject:
    """The fields that are set. `MessageToDict` does this too, but slowly for long lists of ids."""
    fields: JsonObject = {}
    for field, value in message.ListFields():
        if isinstance(value, Message):
            value = _fields(value)
        elif field.name == "logit_bias":
            value = {str(token): bias for token, bias in value.items()}
        elif field.is_repeated:
            value = list(map(_fields, value) if field.message_type else value)
        fields[field.name] = value
    return fields


def _body(request: pb.GenerateRequest | pb.TokenizeRequest) -> Chat | Completion:
    """Reshape a request as the JSON that would ask for the same over HTTP."""
    fields = _fields(request)
    given = [name for name in _INPUTS if name in fields]
    if len(given) != 1:
        raise RequestError(f"give exactly one of {', '.join(_INPUTS)}")
    if given != ["messages"]:
        fields["prompt"] = fields.pop(given[0])
    elif "logprobs" in fields:
        fields |= {"logprobs": True, "top_logprobs": fields["logprobs"]}
    for message in fields.get("messages", ()):
        message.setdefault("content", "")  # protobuf cannot tell empty from absent
        calls = message.get("tool_calls", ())
        message["tool_calls"] = [{"id": call.get("id", ""), "function": call} for call in calls]
    for index, tool in enumerate(fields.get("tools", ())):
        if "parameters" in tool:
            tool["parameters"] = api.parse_json(tool["parameters"], "a tool's parameters")
        fields["tools"][index] = {"type": "function", "function": tool}
    if "tool_name" in fields:
        fields["tool_choice"] = {"type": "function", "function": {"name": fields.pop("tool_name")}}
    if text := fields.get("chat_template_kwargs"):
        fields["chat_template_kwargs"] = api.parse_json(text, "chat_template_kwargs")
    return api.parse_generation(fields)
