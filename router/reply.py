"""One client's reply: tokens pile up here, and the client's own task turns them into text.

So a slow or broken client holds only its own bounded pile, and delays no one else.
"""

import asyncio
from collections.abc import Callable, Sequence

from msgspec import Struct
from msgspec.structs import asdict

from baton.protocol.job import FinishReason, TokenLogprobs
from baton.router.api import Chat, JsonObject
from baton.router.errors import RequestError
from baton.router.message_parser import CallDelta
from baton.router.prepare import Prepared
from baton.router.request import Choice, Token
from baton.router.text import Detokenizer, StopScanner
from baton.router.tokenizer import Tokenizer


class Delta(Struct, gc=False):
    """What one token adds to a choice."""

    index: int
    text: str
    token: int | None  # None if the request only scores its prompt
    logprobs: TokenLogprobs | None
    finish: str | None
    reasoning: str = ""
    calls: Sequence[CallDelta] = ()


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


class Stream:
    """The text of one choice."""

    def __init__(
        self, index: int, choice: Choice, prepared: Prepared, tokenizer: Tokenizer
    ) -> None:
        body = prepared.body
        self.index, self.choice = index, choice
        self.echo = prepared.echoes[index // body.n]
        self.count = 0
        self.finish: str | None = None
        self.first_at = self.last_at = 0.0  # when tokens arrived
        self.late_gaps = 0
        self._body = body
        self._scores_only = body.max_tokens == 0 and not isinstance(body, Chat)
        new_text = isinstance(body, Chat) and not body.continue_final_message
        # A grammar describes the tokens' bytes, so none of them may be trimmed.
        new_text &= choice.params.grammar is None
        self._detokenizer = Detokenizer(tokenizer, prepared.hidden, new_text=new_text)
        stops = [body.stop] if isinstance(body.stop, str) else body.stop
        self._scanner = (
            StopScanner(stops, include=body.include_stop_str_in_output) if stops else None
        )
        self._parser = prepared.new_parser() if prepared.new_parser else None

    def step(self, token: Token) -> Delta:
        if self._scores_only:
            self.finish = FinishReason.LENGTH
            return Delta(self.index, "", None, None, self.finish)
        self.count += 1
        finish = token.finish
        if finish is None:
            text = self._detokenizer.step(token.id)
        else:
            shown = finish is FinishReason.LENGTH or self._body.include_stop_str_in_output
            text = self._detokenizer.step(token.id) if shown else ""
            text += self._detokenizer.flush()
        if self._scanner and self.count >= self._body.min_tokens:
            text = self._scanner.feed(text)
            if self._scanner.stopped:
                finish = FinishReason.STOP
            elif finish:
                text += self._scanner.flush()
        self.finish = finish
        if self._parser is None:
            return Delta(self.index, text, token.id, token.logprobs, finish)
        text, reasoning, calls = self._parser.feed(text, last=finish is not None)
        if finish is FinishReason.STOP and self._parser.call_count:
            self.finish = "tool_calls"
        return Delta(self.index, text, token.id, token.logprobs, self.finish, reasoning, calls)


class Reply:
    def __init__(
        self, request_id: str, streams: list[Stream], began: float, cancel: Callable[[Choice], None]
    ) -> None:
        self.id, self.streams, self.began = request_id, streams, began
        self.pile: list[Token] = []
        self.error: RequestError | None = None
        self.unfinished = len(streams)
        self.reading = False  # the client's task is waiting for tokens, not for the client
        self.stalled_s = 0.0
        self._by_choice = {stream.choice: stream for stream in streams}
        self._cancel = cancel
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None

    def wake(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter is not None and not waiter.done():
            waiter.set_result(None)

    def fail(self, error: RequestError) -> None:
        self.error = self.error or error
        for stream in self.streams:
            self._cancel(stream.choice)
        self.wake()

    async def read(self) -> list[Delta]:
        """A delta for each token that has arrived, once there is one. Call while `unfinished`."""
        self.reading, self.stalled_s = True, 0.0
        deltas: list[Delta] = []
        while not deltas:
            if not self.pile:
                if self.error:
                    raise self.error
                self._waiter = self._loop.create_future()
                await self._waiter
            pile, self.pile = self.pile, []
            for token in pile:
                stream = self._by_choice[token.choice]
                if stream.finish is None:  # else it is past a stop string
                    deltas.append(stream.step(token))
                    if stream.finish is not None:
                        self.unfinished -= 1
                        self._cancel(token.choice)
        self.reading = False
        return deltas

    def usage(self) -> Usage:
        """A prompt counts once, however many choices continue it."""
        firsts = {s.choice.request: s.choice for s in reversed(self.streams)}.values()
        return Usage(
            prompt_tokens=sum(len(choice.request.prompt) for choice in firsts),
            completion_tokens=sum(stream.count for stream in self.streams),
            cached_tokens=sum(choice.cached_tokens for choice in firsts),
        )

    def timing(self, index: int) -> JsonObject:
        stream = self.streams[index]
        return asdict(stream.choice.timing) | {
            "first_token_s": stream.first_at - self.began,
            "decode_s": stream.last_at - stream.first_at,
        }
