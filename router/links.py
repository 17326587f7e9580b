"""The stream to one worker. It reconnects by itself for as long as the worker is listed."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

import grpc

from baton.protocol import link
from baton.protocol.messages import Command, Inspection, Update, WorkerRecord

_log = logging.getLogger(__name__)

_RETRY_S = 0.25
_COMMANDS_PER_MESSAGE = 32  # keeps a message of the longest prompts under the link's limit
# Each channel makes its own connection, so a new one never inherits a dead one or its backoff.
_OPTIONS = [*link.CHANNEL_OPTIONS, ("grpc.use_local_subchannel_pool", 1)]


class Link:
    def __init__(
        self,
        record: WorkerRecord,
        secret: str,
        patience_s: float,
        on_updates: Callable[[str, list[Update]], None],
        on_down: Callable[[str], None],
    ) -> None:
        """A connection that is silent for `patience_s` is made afresh."""
        self._record, self._patience_s = record, patience_s
        self._metadata = ((link.SECRET_KEY, secret), (link.WORKER_ID_KEY, record.id))
        self._on_updates, self._on_down = on_updates, on_down
        self._channel: grpc.aio.Channel | None = None
        self._outbox: list[Command] = []
        self._posted = asyncio.Event()
        self._silent_s = 0.0
        self._problem = ""
        self.task = asyncio.create_task(self._run())

    def send(self, commands: list[Command]) -> None:
        self._outbox += commands
        self._posted.set()

    async def inspect(self, timeout_s: float) -> Inspection | None:
        if self._channel is None:
            return None
        method = self._channel.unary_unary(f"/{link.SERVICE}/{link.INSPECT}", bytes, bytes)
        call = method(b"", metadata=self._metadata, timeout=timeout_s)
        # Awaiting the call itself would raise CancelledError if the link closed meanwhile.
        if await call.code() is not grpc.StatusCode.OK:
            return None
        return link.decode_inspection(await call)

    async def _run(self) -> None:
        while True:
            async with grpc.aio.insecure_channel(self._record.address, _OPTIONS) as channel:
                attach = channel.stream_stream(f"/{link.SERVICE}/{link.ATTACH}", bytes, bytes)
                call = attach(metadata=self._metadata)
                self._channel, self._silent_s = channel, 0.0
                self._outbox.clear()
                parts = (self._read(call), self._write(call), self._watch())
                tasks = [asyncio.create_task(part) for part in parts]
                try:
                    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                finally:
                    self._channel = None
                    for task in tasks:
                        task.cancel()
                    await asyncio.gather(*tasks, return_exceptions=True)
                self._report(done.pop())
                self._on_down(self._record.id)
            await asyncio.sleep(_RETRY_S)

    async def _read(self, call: grpc.aio.StreamStreamCall[Any, bytes]) -> None:
        while isinstance(message := await call.read(), bytes):
            self._silent_s, self._problem = 0.0, ""
            self._on_updates(self._record.id, link.decode_updates(message))

    async def _write(self, call: grpc.aio.StreamStreamCall[Any, bytes]) -> None:
        while await self._posted.wait():
            self._posted.clear()
            while self._outbox:
                commands = self._outbox[:_COMMANDS_PER_MESSAGE]
                del self._outbox[:_COMMANDS_PER_MESSAGE]
                await call.write(link.encode(commands))

    async def _watch(self) -> None:
        # Counting short sleeps leaves out any time for which the router itself was paused.
        while self._silent_s < self._patience_s:
            await asyncio.sleep(1)
            self._silent_s += 1

    def _report(self, ended: asyncio.Task[None]) -> None:
        error = None if ended.cancelled() else ended.exception()
        problem = "it ended or fell silent"
        if isinstance(error, grpc.aio.AioRpcError):
            problem = error.code().name
        elif error is not None and not isinstance(error, asyncio.InvalidStateError):
            _log.error("the link to %s broke", self._record.id, exc_info=error)
        if problem != self._problem:
            _log.info("the link to %s is down: %s", self._record.id, problem)
        self._problem = problem
