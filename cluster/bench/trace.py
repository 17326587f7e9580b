"""Reads a trace in Mooncake's format: a JSON object a line, each one a request."""

from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from baton.cluster.bench.traffic import MAX_REQUESTS, MAX_TOKENS, Arrival
from baton.protocol.errors import UserError

_Length = Annotated[int, Meta(ge=1, le=MAX_TOKENS)]


class _Line(Struct):
    timestamp: Annotated[float, Meta(ge=0, le=1e15)]  # in milliseconds
    input_length: _Length
    output_length: _Length
    hash_ids: list[int]


def read_trace(path: Path, part_tokens: int) -> list[Arrival]:
    """Its requests in order of time, with the first at 0."""
    lines: list[_Line] = []
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            for number, text in enumerate(file, 1):
                if text.strip():
                    lines.append(_parse(text, part_tokens, f"{path}, line {number}"))
                if len(lines) > MAX_REQUESTS:
                    raise UserError(f"{path} holds more than {MAX_REQUESTS:,} requests")
    except OSError as error:
        raise UserError(f"cannot read the trace {path}: {error.strerror}") from None
    if not lines:
        raise UserError(f"{path} holds no requests")
    lines.sort(key=lambda line: line.timestamp)
    start = lines[0].timestamp
    return [
        Arrival((it.timestamp - start) / 1000, it.input_length, it.output_length, it.hash_ids)
        for it in lines
    ]


def _parse(text: str, part_tokens: int, place: str) -> _Line:
    try:
        line = msgspec.json.decode(text, type=_Line, strict=False)  # 512.0 is a length too
    except (msgspec.DecodeError, RecursionError) as error:
        raise UserError(f"{place}: {error}. Each line must be one request, in UTF-8.") from None
    if len(line.hash_ids) != (needed := -(-line.input_length // part_tokens)):
        raise UserError(
            f"{place}: {line.input_length} tokens need {needed} hash_ids, not {len(line.hash_ids)}."
            f" If an id stands for other than {part_tokens} tokens, say so with block=TOKENS."
        )
    return line
