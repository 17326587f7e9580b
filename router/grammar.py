"""Turns a request's constraints, and the tool calls that it allows, into one llguidance grammar."""

import json
import re
from collections.abc import Mapping

import msgspec
from llguidance import regex_to_lark

from baton.router.api import Chat, Function, Generation, JsonObject, StructuredOutputs, parse_json
from baton.router.errors import RequestError
from baton.router.message_parser import Thinking
from baton.router.tool_formats import THINK_CLOSE, THINK_OPEN, ToolFormat

MAX_SCHEMA_DEPTH = 64
# One space, or one indented line break. Unbounded, a model can write whitespace for ever.
_WHITESPACE = r"\x20|\x0A[\x20\x09]{0,32}"
_LEXEME = re.compile(r'"(?:\\.|[^"\\])*"|.')
# Otherwise fixed text is tokenized ahead, and text that spells a control token becomes that token.
_NO_FORCING = '%llguidance {"no_forcing": true}'
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


def callable_functions(body: Generation) -> list[Function]:
    if not isinstance(body, Chat) or body.tool_choice == "none":
        return []
    functions = [tool.function for tool in body.tools]
    if not isinstance(body.tool_choice, str):
        functions = [f for f in functions if f.name == body.tool_choice.function.name]
    if not functions and body.tool_choice != "auto":
        raise RequestError("tool_choice asks for a tool that is not in tools", param="tool_choice")
    return functions


def allows_several_calls(chat: Chat) -> bool:
    return chat.parallel_tool_calls and isinstance(chat.tool_choice, str)


def build_grammar(
    body: Generation, thinking: Thinking, form: ToolFormat | None, added: Mapping[str, int]
) -> str | None:
    """None if the reply is free. `added` holds the texts that are tokens of their own."""
    answer, functions = _answer(body), callable_functions(body)
    forced = bool(functions) and isinstance(body, Chat) and body.tool_choice != "auto"
    if not (answer or forced or any(function.strict for function in functions)):
        return None
    parts = [answer | {"name": "answer"}] if answer and not forced else []
    reply, rules = "@answer", []
    if functions and form and isinstance(body, Chat):
        calls = []
        for index, function in enumerate(functions):
            schema = _schema(function.parameters or _NO_ARGUMENTS, lenient=not function.strict)
            parts.append(schema | {"name": f"arguments{index}"})
            # In JSON's own lexemes, or a longer match would shut out an answer that starts alike.
            head = " ".join(map(json.dumps, _LEXEME.findall(form.head(function.name))))
            calls.append(f'{head} @arguments{index} "}}"')
        several = form.between and allows_several_calls(body)
        more = f"({_literal(form.between or '', added)} call)*" if several else ""
        marker = regex_to_lark(re.escape(form.markers[0]).replace("\\<", "<"), "")
        unlike_call = f"(?s:.*){marker}(?s:.*)" if form.opening else r"\s*\{(?s:.*)"
        rules += [
            f"calls: {_literal(form.opening, added)} call {more} {_literal(form.closing, added)}",
            "call: " + " | ".join(calls),
            f"PROSE: /(?s:.+)/ & ~/{unlike_call}/",
        ]
        prose = "PROSE calls?" if form.markers[0] in added and form.opening else "PROSE"
        reply = "calls" if forced else f"calls | {'@answer' if answer else prose}"
    thought = ""
    if thinking is not Thinking.NO and THINK_OPEN in added and THINK_CLOSE in added:
        thought = rf"/(?s:.+)/? <[{added[THINK_CLOSE]}]> /\n{{1,2}}/?"
        if thinking is Thinking.MAY:
            thought = f"(<[{added[THINK_OPEN]}]> {thought})?"
    elif thinking is Thinking.BEGUN:
        thought = json.dumps(THINK_CLOSE)
    whole = {"lark_grammar": "\n".join([_NO_FORCING, f"start: {thought} ({reply})", *rules])}
    return msgspec.json.encode({"grammars": [whole, *parts]}).decode()


def _answer(body: Generation) -> JsonObject | None:
    wanted, form = body.structured_outputs or StructuredOutputs(), body.response_format
    found = []
    if form and form.type == "json_schema":
        if form.json_schema is None:
            raise RequestError("response_format lacks json_schema", param="response_format")
        found.append(_schema(form.json_schema.schema))
    if wanted.json_object or (form and form.type == "json_object"):
        found.append(_schema({"type": "object"}))
    if (schema := wanted.json) is not None:
        found.append(
            _schema(parse_json(schema, "the schema") if isinstance(schema, str) else schema)
        )
    if wanted.regex is not None:
        found.append({"lark_grammar": f"start: /{regex_to_lark(wanted.regex, 'd')}/"})
    if wanted.choice is not None:
        words = " | ".join(json.dumps(word, ensure_ascii=False) for word in wanted.choice)
        found.append({"lark_grammar": f"start: WORD\nWORD: {words}"})
    if wanted.grammar is not None:
        found.append({"lark_grammar": wanted.grammar})
    if len(found) > 1 or (body.structured_outputs and not found):
        message = "give exactly one constraint, in response_format or structured_outputs"
        raise RequestError(message, param="structured_outputs")
    return found[0] if found else None


def _schema(schema: JsonObject, *, lenient: bool = False) -> JsonObject:
    """With `lenient`, keywords that llguidance cannot enforce are passed over, not refused."""
    level: list[object] = [schema]
    for _ in range(MAX_SCHEMA_DEPTH):
        nested = (item for item in level if isinstance(item, dict | list))
        level = [x for item in nested for x in (item.values() if isinstance(item, dict) else item)]
    if level:
        raise RequestError(f"the schema is nested more than {MAX_SCHEMA_DEPTH} levels deep")
    options = {"whitespace_pattern": _WHITESPACE, "lenient": lenient, "coerce_one_of": lenient}
    return {"json_schema": schema | {"x-guidance": options}}


def _literal(text: str, added: Mapping[str, int]) -> str:
    parts = filter(None, re.split("(<[^<>]*>)", text))
    return " ".join(f"<[{added[part]}]>" if part in added else json.dumps(part) for part in parts)
