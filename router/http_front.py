"""The OpenAI-compatible HTTP API, as a bare ASGI application, so that a token passes no layers."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any

from msgspec.json import encode
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from baton.router import api
from baton.router.access import Access
from baton.router.api import Chat, Completion, JsonObject
from baton.router.errors import Fault, RequestError
from baton.router.openai_format import ChatFormat, CompletionFormat, Format, event
from baton.router.reply import Delta
from baton.router.service import Service, new_request_id

_log = logging.getLogger(__name__)

Receive = Callable[[], Awaitable[dict[str, Any]]]
Send = Callable[[dict[str, Any]], Awaitable[None]]

_STATUS = {
    Fault.INVALID: 400,
    Fault.TOO_LONG: 400,
    Fault.BAD_KEY: 401,
    Fault.UNKNOWN_MODEL: 404,
    Fault.SLOW_CLIENT: 408,
    Fault.TOO_LARGE: 413,
    Fault.OVERLOADED: 429,
    Fault.CANCELLED: 499,
    Fault.INTERNAL: 500,
    Fault.UNAVAILABLE: 503,
}
_DEFAULT_COMPLETION_TOKENS = 16  # as in OpenAI's API


class _Exchange:
    """One request and its response."""

    def __init__(
        self, service: Service, scope: dict[str, Any], receive: Receive, send: Send
    ) -> None:
        self._service = service
        self.id = new_request_id()
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.receive, self.send = receive, send
        self.tenant = b""
        self.size_bytes = 0
        self.started = False

    async def start(self, status: int, content_type: str, **headers: object) -> None:
        self.started = True
        headers |= {"content_type": content_type, "x_request_id": self.id}
        if self._service.draining:
            headers["connection"] = "close"
        pairs = [(k.replace("_", "-").encode(), str(v).encode()) for k, v in headers.items() if v]
        await self.send({"type": "http.response.start", "status": status, "headers": pairs})

    async def finish(self, data: bytes) -> None:
        await self.send({"type": "http.response.body", "body": data})

    async def respond(
        self, data: bytes, status: int = 200, kind: str = "application/json", **headers: object
    ) -> None:
        await self.start(status, kind, content_length=len(data), **headers)
        await self.finish(data)

    async def fail(self, error: RequestError, status: int) -> None:
        kind = "server_error" if status >= 500 else "invalid_request_error"
        details = {
            "message": str(error),
            "type": "rate_limit_error" if status == 429 else kind,
            "param": error.param,
            "code": error.fault,
        }
        if self.started:
            await self.finish(event({"error": details}))
        else:
            challenge = "Bearer" if error.fault is Fault.BAD_KEY else None
            body, retry_s = encode({"error": details}), error.retry_after_s
            await self.respond(body, status, retry_after=retry_s, www_authenticate=challenge)


class HttpFront:
    def __init__(
        self, service: Service, access: Access, metrics: Callable[[], Awaitable[bytes]]
    ) -> None:
        self._service, self._access, self._metrics_page = service, access, metrics
        self._created = int(time.time())
        self._posts = {
            "/v1/completions": self._completions,
            "/v1/chat/completions": self._chat,
            "/tokenize": self._tokenize,
            "/detokenize": self._detokenize,
        }

    async def __call__(self, scope: dict[str, Any], receive: Receive, send: Send) -> None:
        exchange = _Exchange(self._service, scope, receive, send)
        try:
            await self._route(exchange, scope["method"], scope["path"])
            return
        except RequestError as refusal:
            error = refusal
        except asyncio.CancelledError:  # the server is closing, and would log a traceback
            return
        except Exception:
            _log.exception("request failed", extra={"request_id": exchange.id})
            error = RequestError(f"internal error in request {exchange.id}", Fault.INTERNAL)
        self._service.refused(error, exchange.id)
        await exchange.fail(error, _STATUS[error.fault])

    async def _route(self, exchange: _Exchange, method: str, path: str) -> None:
        reads = method in ("GET", "HEAD")
        if reads and path == "/health":
            ready = self._service.ready
            return await exchange.respond(encode({"ready": ready}), 200 if ready else 503)
        if reads and path == "/metrics":
            return await exchange.respond(await self._metrics_page(), 200, CONTENT_TYPE_PLAIN_0_0_4)
        authorization = exchange.headers.get(b"authorization", b"").decode(errors="replace")
        exchange.tenant = self._access.tenant(authorization)
        if method == "POST" and path in self._posts:
            return await self._posts[path](exchange, await self._read(exchange))
        if reads and path == "/v1/models":
            return await exchange.respond(encode({"object": "list", "data": [self._model()]}))
        if reads and path.startswith("/v1/models/"):
            self._service.check_model(path.removeprefix("/v1/models/"))
            return await exchange.respond(encode(self._model()))
        error = RequestError(f"there is no {method} {path[:200]}")
        return await exchange.fail(error, 405 if path in self._posts else 404)

    async def _read(self, exchange: _Exchange) -> JsonObject:
        limits, data = self._service.settings.limits, bytearray()
        declared = int(exchange.headers.get(b"content-length", 0))
        try:
            async with asyncio.timeout(limits.client_stall_s):
                while max(declared, len(data)) <= limits.body_bytes:
                    message = await exchange.receive()
                    if message["type"] == "http.disconnect":
                        raise RequestError("the client has gone", Fault.CANCELLED)
                    data += message["body"]
                    if not message["more_body"] and len(data) <= limits.body_bytes:
                        exchange.size_bytes = len(data)
                        return api.parse_json(bytes(data).removeprefix(b"\xef\xbb\xbf"), "the body")
        except TimeoutError:
            problem = f"the body took over {limits.client_stall_s:g} s to arrive"
            raise RequestError(problem, Fault.SLOW_CLIENT) from None
        problem = f"the body is larger than the limit of {limits.body_bytes} bytes"
        raise RequestError(problem, Fault.TOO_LARGE)

    def _model(self) -> JsonObject:
        return {
            "id": self._service.model_name,
            "object": "model",
            "created": self._created,
            "owned_by": "baton",
            "max_model_len": self._service.max_tokens,
        }

    async def _tokenize(self, exchange: _Exchange, fields: JsonObject) -> None:
        tokens = await self._service.tokenize(api.parse_generation(fields), exchange.tenant)
        answer = {"tokens": tokens, "count": len(tokens), "max_model_len": self._service.max_tokens}
        await exchange.respond(encode(answer))

    async def _detokenize(self, exchange: _Exchange, fields: JsonObject) -> None:
        text = await self._service.detokenize(
            api.parse(fields, api.Detokenization), exchange.tenant
        )
        await exchange.respond(encode({"prompt": text}))

    async def _completions(self, exchange: _Exchange, fields: JsonObject) -> None:
        if fields.get("max_tokens") is None:
            fields["max_tokens"] = _DEFAULT_COMPLETION_TOKENS
        await self._generate(exchange, api.parse(fields, Completion))

    async def _chat(self, exchange: _Exchange, fields: JsonObject) -> None:
        await self._generate(exchange, api.parse(fields, Chat))

    async def _generate(self, exchange: _Exchange, body: Chat | Completion) -> None:
        service = self._service
        async with service.generate(
            body, exchange.tenant, exchange.id, exchange.size_bytes
        ) as reply:
            form: Format
            if isinstance(body, Chat):
                form = ChatFormat(body, reply, service.model_name, service.tokenizer)
            else:
                form = CompletionFormat(body, reply, service.model_name, service.tokenizer)
            params = reply.streams[0].choice.params

            async def notice_departure() -> None:
                await exchange.receive()  # all that can still come is a disconnect
                reply.fail(RequestError("the client has gone", Fault.CANCELLED))

            watcher = asyncio.create_task(notice_departure())
            try:
                if not body.stream:
                    deltas: list[Delta] = []
                    while reply.unfinished:
                        deltas += await reply.read()
                    bulky = params.logprobs is not None or params.prompt_logprobs is not None
                    data = (
                        await asyncio.to_thread(form.whole, deltas) if bulky else form.whole(deltas)
                    )
                    await exchange.respond(data)
                    return
                while reply.unfinished:
                    deltas = await reply.read()
                    if params.prompt_logprobs is None:
                        data = form.chunks(deltas)
                    else:
                        data = await asyncio.to_thread(form.chunks, deltas)
                    if not exchange.started:  # only now, so an early error has its own status
                        await exchange.start(
                            200,
                            "text/event-stream",
                            cache_control="no-cache",
                            x_accel_buffering="no",
                        )
                    more = reply.unfinished > 0
                    await exchange.send(
                        {"type": "http.response.body", "body": data, "more_body": more}
                    )
            finally:
                watcher.cancel()
