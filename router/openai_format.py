"""A reply in the OpenAI API's shapes: as chunks, or whole."""

import time
from collections.abc import Sequence

from msgspec.json import encode

from baton.protocol.job import TokenLogprobs
from baton.router.api import Chat, Completion, JsonObject
from baton.router.message_parser import CallDelta
from baton.router.reply import Delta, Reply
from baton.router.tokenizer import Tokenizer

_LEAST_LOGPROB = -9999.0  # JSON has no infinity
_TEXT = "\0text\0"


def event(data: JsonObject) -> bytes:
    return b"data: %b\n\n" % encode(data)


class Format:
    """What the two endpoints share. `_piece` gives a choice's part of a chunk or a whole reply."""

    _ID_PREFIX = "cmpl"
    _CHUNK = _WHOLE = "text_completion"

    def __init__(
        self, body: Chat | Completion, reply: Reply, model: str, tokenizer: Tokenizer
    ) -> None:
        self._body, self._reply, self._tokenizer = body, reply, tokenizer
        self._head: JsonObject = {
            "id": f"{self._ID_PREFIX}-{reply.id}",
            "object": self._CHUNK if body.stream else self._WHOLE,
            "created": int(time.time()),
            "model": model,
        }
        self._tail: JsonObject = {"usage": None} if body.stream_options.include_usage else {}
        self._begun: set[int] = set()
        # By choice: the bytes before and after the text, in a chunk that holds nothing else.
        self._frames: dict[int, list[bytes]] = {}

    def chunks(self, deltas: list[Delta]) -> bytes:
        """A chunk for each delta that has something to say."""
        parts: list[bytes] = []
        for delta in deltas:
            frame = self._frames.get(delta.index)
            if frame is None or delta.finish or delta.reasoning or delta.calls:
                parts.append(self._chunk(self._choice([delta])))
                if frame is None and not (delta.logprobs or self._body.return_token_ids):
                    plain = self._piece([Delta(delta.index, _TEXT, None, None, None)], False)
                    self._frames[delta.index] = self._chunk(plain).split(encode(_TEXT))
            elif delta.text:
                parts += (frame[0], encode(delta.text), frame[1])
        if not self._reply.unfinished:
            if self._tail:
                parts.append(event(self._head | {"choices": [], "usage": self._usage()}))
            parts.append(b"data: [DONE]\n\n")
        return b"".join(parts)

    def whole(self, deltas: list[Delta]) -> bytes:
        by_choice: list[list[Delta]] = [[] for _ in self._reply.streams]
        for delta in deltas:
            by_choice[delta.index].append(delta)
        choices = list(map(self._choice, by_choice))
        return encode(self._head | {"choices": choices, "usage": self._usage()})

    def _chunk(self, choice: JsonObject) -> bytes:
        return event(self._head | {"choices": [choice]} | self._tail)

    def _choice(self, deltas: list[Delta]) -> JsonObject:
        index = deltas[0].index
        first = index not in self._begun
        self._begun.add(index)
        choice, request = self._piece(deltas, first), self._reply.streams[index].choice.request
        if self._body.return_token_ids:
            choice["token_ids"] = [delta.token for delta in deltas if delta.token is not None]
            if first:
                choice["prompt_token_ids"] = request.prompt
        if first and self._body.prompt_logprobs is not None:
            scores = zip(request.prompt[1:], request.prompt_logprobs or (), strict=True)
            choice["prompt_logprobs"] = [None, *(self._entry(*score) for score in scores)]
        if deltas[-1].finish and self._body.return_timing:
            choice["timing"] = self._reply.timing(index)
        return choice

    def _piece(self, deltas: list[Delta], first: bool) -> JsonObject:
        raise NotImplementedError

    def _entry(self, token: int, logprobs: TokenLogprobs) -> JsonObject:
        top = list(map(self._scored, logprobs.top_ids, logprobs.top_logprobs))
        return self._scored(token, logprobs.logprob) | {"top_logprobs": top}

    def _scored(self, token: int, logprob: float) -> JsonObject:
        return {
            "token": self._tokenizer.label(token),
            "logprob": max(logprob, _LEAST_LOGPROB),
            "bytes": list(self._tokenizer.token_bytes(token)),
        }

    def _usage(self) -> JsonObject:
        usage = self._reply.usage()
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }


class CompletionFormat(Format):
    def __init__(self, body: Completion, reply: Reply, model: str, tokenizer: Tokenizer) -> None:
        super().__init__(body, reply, model, tokenizer)
        self._echo, self._scores = body.echo, body.logprobs is not None
        self._offsets = [0] * len(reply.streams)

    def _piece(self, deltas: list[Delta], first: bool) -> JsonObject:
        stream = self._reply.streams[deltas[0].index]
        logprobs = None
        if self._scores:
            scores = [(d.token, d.logprobs) for d in deltas if d.token is not None]
            if first and self._echo:
                request = stream.choice.request
                known = [None, *(request.prompt_logprobs or ())]
                scores[:0] = zip(request.prompt, known, strict=True)
            logprobs = self._logprobs(stream.index, scores)
        return {
            "index": stream.index,
            "text": (stream.echo if first else "") + "".join(delta.text for delta in deltas),
            "logprobs": logprobs,
            "finish_reason": deltas[-1].finish,
        }

    def _logprobs(self, index: int, scores: list[tuple[int, TokenLogprobs | None]]) -> JsonObject:
        label, offsets = self._tokenizer.label, []
        tops: list[dict[str, float] | None] = []
        for token, score in scores:
            offsets.append(self._offsets[index])
            # A character counts where it begins, so continuation bytes add nothing.
            data = self._tokenizer.token_bytes(token)
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in data)
            if score is None:
                tops.append(None)
                continue
            pairs = [*zip(score.top_ids, score.top_logprobs, strict=True), (token, score.logprob)]
            tops.append({label(i): max(logprob, _LEAST_LOGPROB) for i, logprob in pairs})
        return {
            "tokens": [label(token) for token, _ in scores],
            "token_logprobs": [s and max(s.logprob, _LEAST_LOGPROB) for _, s in scores],
            "top_logprobs": tops,
            "text_offset": offsets,
        }


class ChatFormat(Format):
    _ID_PREFIX = "chatcmpl"
    _CHUNK, _WHOLE = "chat.completion.chunk", "chat.completion"

    def _piece(self, deltas: list[Delta], first: bool) -> JsonObject:
        message: JsonObject = {"role": "assistant"} if first else {}
        text = "".join(delta.text for delta in deltas)
        calls = self._calls([call for delta in deltas for call in delta.calls])
        if text or first:
            message["content"] = None if calls and not text else text
        if reasoning := "".join(delta.reasoning for delta in deltas):
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = calls
        scores = [
            self._entry(d.token, d.logprobs) for d in deltas if d.logprobs and d.token is not None
        ]
        return {
            "index": deltas[0].index,
            "delta" if self._body.stream else "message": message,
            "logprobs": {"content": scores} if scores else None,
            "finish_reason": deltas[-1].finish,
        }

    def _calls(self, pieces: Sequence[CallDelta]) -> list[JsonObject]:
        calls: dict[int, JsonObject] = {}
        arguments: dict[int, list[str]] = {}
        for piece in pieces:
            arguments.setdefault(piece.index, []).append(piece.arguments)
            call = calls.setdefault(piece.index, {"function": {}})
            if piece.id:
                call |= {"id": piece.id, "type": "function", "function": {"name": piece.name}}
        for index, call in calls.items():
            call["function"]["arguments"] = "".join(arguments[index])
            if self._body.stream:
                call["index"] = index
        return list(calls.values())
