"""Splits an assistant's text into reasoning, content and tool calls, as it streams.

The result does not depend on how the text is cut up. What looks like a call and turns out not to
name a known tool is kept as content. transformers' parser gives a call only once it is complete.
"""

import re
import secrets
from collections.abc import Callable, Collection, Generator
from contextlib import suppress
from enum import Enum, auto
from typing import TypeVar

import msgspec
from msgspec import Struct

from baton.router.tool_formats import THINK_CLOSE, THINK_OPEN, ToolFormat

T = TypeVar("T")
Reading = Generator[None, None, T]  # yields whenever it needs more text
Sink = Callable[[str], object]

_SPACE = re.compile(r"\s*")
_PLAIN = re.compile(r"[^<]*[^<\s]|.?", re.S)  # every marker begins with <
_ANYTHING = re.compile(".*", re.S)
_BETWEEN_CALLS = re.compile(r"[\s,;\[\]]*")
_BETWEEN_VALUES = re.compile(r"[\s,:]*")
_SCALAR = re.compile(r"[^\s,}]*")
_JSON_PART = re.compile(r'[^"\\{}\[\]]+|.?', re.S)
_CHAR = re.compile(".?", re.S)


class Thinking(Enum):
    NO = auto()
    MAY = auto()
    BEGUN = auto()  # the prompt has opened it


class CallDelta(Struct):
    index: int
    arguments: str = ""
    id: str = ""  # with the name, in a call's first delta
    name: str = ""


class MessageParser:
    def __init__(
        self, thinking: Thinking, form: ToolFormat | None, names: Collection[str], max_calls: int
    ) -> None:
        self.call_count = 0
        self._names, self._max_calls = names, max_calls
        self._unread, self._ended = "", False
        self._doubtful: list[str] | None = None  # the text of what may yet prove to be a call
        self._content: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[CallDelta] = []
        self._reading = self._message(thinking, form)

    def feed(self, text: str, *, last: bool) -> tuple[str, str, list[CallDelta]]:
        """The content, reasoning and calls that have become certain."""
        self._unread += text
        self._ended = last
        next(self._reading, None)
        found = "".join(self._content), "".join(self._reasoning), self._calls.copy()
        for part in (self._content, self._reasoning, self._calls):
            part.clear()
        return found

    def _message(self, thinking: Thinking, form: ToolFormat | None) -> Reading[None]:
        space = yield from self._run(_SPACE)
        if thinking is Thinking.BEGUN or (
            thinking is Thinking.MAY and (yield from self._accept(THINK_OPEN))
        ):
            yield from self._run(_SPACE)
            yield from self._until((THINK_CLOSE,), self._reasoning.append)
            yield from self._run(_SPACE)
            space = ""
        if form is None:
            self._content.append(space)
            while text := (yield from self._take(_ANYTHING)):
                self._content.append(text)
            return
        if not form.opening and (yield from self._peek()) == "{":
            yield from self._call_list(space)
        else:
            self._unread = space + self._unread
        while marker := (yield from self._until(form.markers, self._content.append)):
            yield from self._call_list(marker)

    def _call_list(self, lead: str) -> Reading[None]:
        self._doubtful = [lead]
        while True:
            yield from self._run(_BETWEEN_CALLS)
            if (yield from self._peek()) != "{":
                break
            if not (yield from self._call()):
                break
            self._doubtful = None
            yield from self._run(_BETWEEN_CALLS)
            yield from self._accept("</tool_call>")
        self._content += self._doubtful or []
        self._doubtful = None

    def _call(self) -> Reading[bool]:
        self._doubtful = self._doubtful or []
        yield from self._accept("{")
        early: list[str] = []  # arguments that come before the name
        sink: Sink = early.append
        named = has_arguments = False
        while True:
            yield from self._run(_BETWEEN_VALUES)
            if (yield from self._peek()) != '"':
                break
            key = yield from self._string()
            yield from self._run(_BETWEEN_VALUES)
            if key in ("arguments", "parameters") and not has_arguments:
                has_arguments = True
                if (yield from self._peek()) == '"':  # JSON inside a string
                    sink((yield from self._string()))
                else:
                    yield from self._value(sink)
            else:
                name = yield from self._string()
                if key == "name" and name in self._names and not named:
                    named, sink = True, self._open_call(name)
                    sink("".join(early))
        if (yield from self._accept("}")) and not has_arguments:
            sink("{}")
        return named

    def _open_call(self, name: str) -> Sink:
        index = self.call_count
        if index == self._max_calls:
            return len  # drops the arguments
        self.call_count += 1
        self._calls.append(CallDelta(index, id=f"call_{secrets.token_hex(12)}", name=name))

        def add_arguments(text: str) -> None:
            if self._calls:
                self._calls[-1].arguments += text
            elif text:
                self._calls.append(CallDelta(index, text))

        return add_arguments

    def _string(self) -> Reading[str]:
        """The next JSON value if it is a string, and otherwise nothing."""
        parts: list[str] = []
        yield from self._value(parts.append)
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode("".join(parts), type=str)
        return ""

    def _value(self, sink: Sink) -> Reading[None]:
        if (yield from self._peek()) not in ('"', "{", "["):
            sink((yield from self._run(_SCALAR)))
            return
        depth, quoted = 0, False
        while part := (yield from self._take(_JSON_PART)):
            sink(part)
            if part == "\\":
                sink((yield from self._take(_CHAR)))
            elif part == '"':
                quoted = not quoted
            elif not quoted:
                depth += (part in "{[") - (part in "}]")
            if not depth and not quoted:
                return

    def _until(self, markers: tuple[str, ...], sink: Sink) -> Reading[str]:
        """Pass text on up to a marker. Return that and the space before it, or "" at the end."""
        while True:
            space = yield from self._run(_SPACE)
            for marker in markers:
                if (yield from self._accept(marker)):
                    return space + marker
            text = yield from self._take(_PLAIN)
            sink(space + text)
            if not text:
                return ""

    def _accept(self, word: str) -> Reading[bool]:
        while len(self._unread) < len(word) and word.startswith(self._unread) and not self._ended:
            yield
        return self._unread.startswith(word) and bool(self._consume(len(word)))

    def _run(self, pattern: re.Pattern[str]) -> Reading[str]:
        parts = []
        while part := (yield from self._take(pattern)):
            parts.append(part)
        return "".join(parts)

    def _take(self, pattern: re.Pattern[str]) -> Reading[str]:
        yield from self._peek()
        match = pattern.match(self._unread)
        return self._consume(match.end() if match else 0)

    def _peek(self) -> Reading[str]:
        while not self._unread and not self._ended:
            yield
        return self._unread[:1]

    def _consume(self, count: int) -> str:
        text, self._unread = self._unread[:count], self._unread[count:]
        if self._doubtful is not None:
            self._doubtful.append(text)
        return text
