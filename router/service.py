"""The one request path behind both fronts. It gives the dispatcher its clock, links and clients."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from hashlib import sha256
from random import Random
from time import monotonic

from baton.protocol.messages import Update, WorkerRecord
from baton.protocol.model import ModelSpec
from baton.protocol.settings import Settings
from baton.router.admission import Admission, Ticket
from baton.router.api import Body, Chat, Completion, Detokenization
from baton.router.dispatch import Dispatcher
from baton.router.errors import Fault, RequestError
from baton.router.grammar_check import GrammarChecker
from baton.router.links import Link
from baton.router.metrics import Metrics
from baton.router.prepare import Prepared, Preparer
from baton.router.reply import Reply, Stream
from baton.router.request import Choice, Failover, Failure, Request, Token
from baton.router.tokenizer import Tokenizer

_log = logging.getLogger(__name__)

_INLINE_BYTES = 2048  # a request this small is prepared sooner than a thread would wake
_LATE_GAP_SHARE = 0.01  # a good reply's 99th-percentile gap meets the target


def new_request_id() -> str:
    return secrets.token_hex(12)


class Service:
    tokenizer: Tokenizer
    _preparer: Preparer

    def __init__(self, spec: ModelSpec, settings: Settings, secret: str) -> None:
        self.spec, self.settings, self._secret = spec, settings, secret
        self.dispatcher = Dispatcher(settings, Random())
        self.metrics = Metrics(settings.targets)
        self.links: dict[str, Link] = {}
        self.model_name = spec.name if spec.revision is None else spec.source  # with no @commit
        self.draining = self._stopped = False
        self.open_requests = 0
        self._admission = Admission(settings.admission.max_waiting)
        self._checker = GrammarChecker()
        self._replies: dict[Reply, asyncio.Timeout] = {}
        self._streams: dict[Choice, tuple[Reply, Stream, Ticket]] = {}
        self._limit = min(spec.context_len, settings.engine.context_len or spec.context_len)
        gauges: dict[str, tuple[str, Callable[[], float]]] = {
            "open_requests": ("Requests being served", lambda: self.open_requests),
            "waiting_choices": ("Admitted, with no token yet", lambda: self._admission.waiting),
            "queued_prompts": ("Not yet given to a worker", lambda: len(self.dispatcher.queue)),
            "queued_prompt_tokens": ("Their tokens", lambda: self.dispatcher.queue.tokens),
            "linked_workers": ("Workers with a link", lambda: len(self.dispatcher.fleet.workers)),
            "indexed_blocks": ("Known cached blocks", lambda: len(self.dispatcher.fleet.index)),
            "router_ready": ("1 if requests can be served", lambda: self.ready),
        }
        for name, (about, read) in gauges.items():
            self.metrics.gauge(name, about).set_function(read)

    def load_tokenizer(self) -> None:
        self.tokenizer = Tokenizer(self.spec.folder(weights=False))
        self._preparer = Preparer(self.spec, self.settings.limits, self.tokenizer)

    @property
    def ready(self) -> bool:
        return self.dispatcher.ready and not self.draining

    @property
    def max_tokens(self) -> int:
        """Of prompt and output together."""
        return min(self._limit, self.dispatcher.fleet.max_job_tokens or self._limit)

    def set_workers(self, records: Sequence[WorkerRecord]) -> None:
        listed = {record.id: record for record in records}
        for worker_id in self.links.keys() - listed.keys():
            self.links.pop(worker_id).task.cancel()
        patience_s = 2 * self.settings.failover.silence_s
        for worker_id in listed.keys() - self.links.keys():
            self.links[worker_id] = Link(
                listed[worker_id], self._secret, patience_s, self._on_updates, self._on_down
            )
        self.dispatcher.set_workers(listed, monotonic())
        self._pump()

    def tick(self) -> None:
        self.dispatcher.tick(monotonic())
        self._pump()

    def drop_stalled_clients(self, elapsed_s: float) -> None:
        for reply, patience in self._replies.items():
            if not reply.reading and not patience.expired():
                reply.stalled_s += elapsed_s
                if reply.stalled_s > self.settings.limits.client_stall_s:
                    patience.reschedule(0)

    def stop_serving(self) -> None:
        self.draining = self._stopped = True
        for reply in self._replies:
            reply.fail(_shutting_down())

    async def close(self) -> None:
        tasks = [link.task for link in self.links.values()]
        self.set_workers([])
        await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.to_thread(self._checker.close)

    def refused(self, error: RequestError, request_id: str) -> None:
        """Record a request that a front has answered with an error."""
        self.metrics.requests.labels(error.fault).inc()
        if error.fault in (Fault.UNAVAILABLE, Fault.INTERNAL, Fault.SLOW_CLIENT):
            _log.warning("request failed: %s", error.fault, extra={"request_id": request_id})

    def check_model(self, name: str | None) -> None:
        if name and name not in (self.model_name, self.spec.name):
            message = f"the model {name[:200]!r} is not served here; {self.model_name!r} is"
            raise RequestError(message, Fault.UNKNOWN_MODEL, param="model")

    async def tokenize(self, body: Chat | Completion, tenant: bytes) -> list[int]:
        if body.prompt_count != 1:
            raise RequestError("tokenize takes one prompt", param="prompt")
        async with self._admitted(body, tenant, 1):
            prompts, _ = await asyncio.to_thread(self._preparer.tokenize, body, self.max_tokens)
        return prompts[0]

    async def detokenize(self, body: Detokenization, tenant: bytes) -> str:
        if len(body.tokens) > self.max_tokens:
            message = f"there are {len(body.tokens)} tokens, over the limit of {self.max_tokens}"
            raise RequestError(message, Fault.TOO_LONG, param="tokens")
        self._preparer.check_tokens(body.tokens, "tokens")
        async with self._admitted(body, tenant, 1):
            return await asyncio.to_thread(self.tokenizer.decode, body.tokens)

    @asynccontextmanager
    async def generate(
        self, body: Chat | Completion, tenant: bytes, request_id: str, size_bytes: int
    ) -> AsyncIterator[Reply]:
        """Leaving the block, in any way, cancels whatever is unfinished."""
        began, choices = monotonic(), body.n * body.prompt_count
        if choices > (most := self.settings.limits.choices):
            message = f"the request asks for {choices} choices, over the limit of {most}"
            raise RequestError(message, param="n")
        async with self._admitted(body, tenant, choices, body.priority) as ticket:
            prepared = await self._prepare(body, size_bytes)
            reply = self._submit(prepared, ticket, request_id, began)
            self._replies[reply] = patience = asyncio.timeout(None)
            try:
                async with patience:
                    yield reply
            except TimeoutError:
                raise RequestError("the client stopped reading", Fault.SLOW_CLIENT) from None
            except asyncio.CancelledError:
                self.refused(RequestError("the client has gone", Fault.CANCELLED), request_id)
                raise
            finally:
                del self._replies[reply]
                for stream in reply.streams:
                    self._cancel(stream.choice)
                    del self._streams[stream.choice]
                self._account(reply)

    @asynccontextmanager
    async def _admitted(
        self, body: Body, tenant: bytes, choices: int, priority: int = 0
    ) -> AsyncIterator[Ticket]:
        self.check_model(body.model)
        if self._stopped:
            raise _shutting_down()
        ticket = self._admission.admit(tenant, choices, priority, len(self.links))
        self.open_requests += 1
        try:
            yield ticket
        finally:
            self.open_requests -= 1
            self._admission.release(ticket, ticket.places)

    async def _prepare(self, body: Chat | Completion, size_bytes: int) -> Prepared:
        given_ids = isinstance(body, Completion) and body.gives_ids and not body.echo
        constrained = body.response_format or body.structured_outputs
        if size_bytes <= _INLINE_BYTES or (given_ids and not constrained):
            prepared = self._preparer.prepare(body, self.max_tokens)
        else:
            prepared = await asyncio.to_thread(self._preparer.prepare, body, self.max_tokens)
        if grammar := prepared.params[0][0].grammar:
            await self._checker.check(grammar)
        return prepared

    def _submit(self, prepared: Prepared, ticket: Ticket, request_id: str, began: float) -> Reply:
        body, now = prepared.body, monotonic()
        scope = sha256(ticket.tenant + body.cache_salt.encode()).digest()
        choices = []
        for prompt, params in zip(prepared.prompts, prepared.params, strict=True):
            request = Request(request_id, prompt, params, scope, body.priority, ticket.tenant)
            choices += self.dispatcher.submit(request, now)
        streams = [Stream(i, choice, prepared, self.tokenizer) for i, choice in enumerate(choices)]
        reply = Reply(request_id, streams, began, self._cancel)
        self._streams.update({stream.choice: (reply, stream, ticket) for stream in streams})
        self._pump()
        return reply

    def _cancel(self, choice: Choice) -> None:
        if not choice.done:
            self.dispatcher.cancel(choice)
            self._send_commands()

    def _on_updates(self, worker_id: str, updates: list[Update]) -> None:
        if worker_id not in self.links:  # its link is being closed
            return
        now = monotonic()
        for update in updates:
            self.dispatcher.receive(worker_id, update, now)
        self._pump()

    def _on_down(self, worker_id: str) -> None:
        self.dispatcher.link_down(worker_id, monotonic())
        self._pump()

    def _send_commands(self) -> None:
        for worker_id, commands in self.dispatcher.take_commands().items():
            self.links[worker_id].send(commands)

    def _pump(self) -> None:
        self._send_commands()
        now, streams, observe_gap = monotonic(), self._streams, self.metrics.gap.observe
        gap_target_s, max_unread = self.settings.targets.gap_s, self.settings.limits.unread_tokens
        for event in self.dispatcher.take_events():
            reply, stream, ticket = streams[event.choice]
            if not isinstance(event, Token):
                self._setback(reply, event)
                continue
            if stream.last_at:
                observe_gap(gap_s := now - stream.last_at)
                stream.late_gaps += gap_s > gap_target_s
            else:
                stream.first_at = now
                self._first_token(reply, event.choice, ticket, now)
            stream.last_at = now
            reply.pile.append(event)
            reply.wake()
            if len(reply.pile) > max_unread and not reply.reading and not reply.error:
                message = f"the client fell more than {max_unread} tokens behind"
                reply.fail(RequestError(message, Fault.SLOW_CLIENT))

    def _first_token(self, reply: Reply, choice: Choice, ticket: Ticket, now: float) -> None:
        self._admission.release(ticket, 1)
        self._admission.recent_wait_s = now - reply.began
        self.metrics.first_token.observe(now - reply.began)
        local = choice.timing.prefill_worker == choice.timing.decode_worker
        self.metrics.routes.labels("local" if local else "handoff").inc()

    def _setback(self, reply: Reply, event: Failure | Failover) -> None:
        if isinstance(event, Failure):
            reply.fail(event.error)
            return
        self.metrics.failovers.labels(event.cause).inc()
        extra = {"request_id": reply.id}
        _log.info("moving a request from %s: %s", event.worker_id, event.cause, extra=extra)

    def _account(self, reply: Reply) -> None:
        metrics, usage = self.metrics, reply.usage()
        if usage.completion_tokens or not reply.unfinished:
            metrics.tokens.labels("prompt").inc(usage.prompt_tokens)
            metrics.tokens.labels("cached").inc(usage.cached_tokens)
            metrics.tokens.labels("output").inc(usage.completion_tokens)
        if reply.unfinished:
            return
        metrics.requests.labels("ok").inc()
        metrics.duration.observe(monotonic() - reply.began)
        deadline = reply.began + self.settings.targets.first_token_s
        if all(
            stream.first_at <= deadline and stream.late_gaps <= _LATE_GAP_SHARE * stream.count
            for stream in reply.streams
        ):
            metrics.good.inc()
        _log.debug("request finished: %s", usage, extra={"request_id": reply.id})


def _shutting_down() -> RequestError:
    return RequestError("this router is shutting down", Fault.UNAVAILABLE, retry_after_s=1)
