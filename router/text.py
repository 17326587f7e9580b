"""Streamed text: no character is split, no part of a stop string leaks, and the cost is linear."""

from codecs import utf_8_decode
from collections.abc import Sequence

from baton.router.tokenizer import Tokenizer


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, hidden: frozenset[int], *, new_text: bool) -> None:
        """With `new_text` the tokens begin a text of their own. Otherwise they continue one."""
        self._tokenizer = tokenizer
        self._pieces = tokenizer.pieces
        self._hidden = hidden
        self._new_text = new_text
        self._partial = b""

    def step(self, token: int) -> str:
        if token in self._hidden:
            return ""
        piece = self._pieces[token]
        if self._new_text:
            self._new_text = False
            piece = self._tokenizer.decode([token]) if isinstance(piece, str) else piece
        if isinstance(piece, str) and not self._partial:
            return piece
        data = self._partial + self._tokenizer.token_bytes(token)
        text, used = utf_8_decode(data, "replace", False)
        self._partial = data[used:]
        return text

    def flush(self) -> str:
        return self._partial.decode(errors="replace")


class StopScanner:
    """Passes text on, holding back any end of it that might grow into a stop string."""

    def __init__(self, stops: Sequence[str], *, include: bool) -> None:
        self._stops = stops
        self._include = include
        self._first_chars = {stop[0] for stop in stops}
        self._held = ""
        self.stopped = False

    def feed(self, text: str) -> str:
        text, self._held = self._held + text, ""
        if self._first_chars.isdisjoint(text):
            return text
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            end, start = min(found)  # the first to be complete, however the text was cut up
            self.stopped = True
            return text[: end if self._include else start]
        for start, char in enumerate(text):
            if char in self._first_chars:
                tail = text[start:]
                if any(stop.startswith(tail) for stop in self._stops):
                    self._held = tail
                    return text[:start]
        return text

    def flush(self) -> str:
        return self._held
