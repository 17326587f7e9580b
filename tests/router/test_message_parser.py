import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton.router.message_parser import MessageParser, Thinking
from baton.router.tool_formats import GRANITE, HERMES, LLAMA3

F = '{"name": "f", "arguments": {"a": "}\\"<tool_call>", "b": [1, {}]}}'
ARGUMENTS = '{"a": "}\\"<tool_call>", "b": [1, {}]}'


def parse(pieces, form, thinking=Thinking.MAY, max_calls=9):
    parser = MessageParser(thinking, form, {"f", "g"}, max_calls)
    content, reasoning, calls = "", "", []
    for piece, last in [*((piece, False) for piece in pieces), ("", True)]:
        text, thought, deltas = parser.feed(piece, last=last)
        content, reasoning = content + text, reasoning + thought
        for delta in deltas:
            if delta.id:
                calls.append([delta.name, ""])
            calls[delta.index][1] += delta.arguments
    return content, reasoning, calls


@pytest.mark.parametrize(
    ("form", "text", "content", "calls"),
    [
        (HERMES, f"Sure.\n<tool_call>\n{F}\n</tool_call>\n", "Sure.", [["f", ARGUMENTS]]),
        (HERMES, f"<tool_call>{F}</tool_call>\n<tool_call>{F}", "", [["f", ARGUMENTS]] * 2),
        (HERMES, '<tool_call>{"arguments": {"x": 1}, "name": "g"}', "", [["g", '{"x": 1}']]),
        (HERMES, '<tool_call>{"name": "g", "arguments": "{\\"x\\": 1}"}', "", [["g", '{"x": 1}']]),
        (HERMES, '<tool_call>{"name": "g", "arguments": {"x": "cu', "", [["g", '{"x": "cu']]),
        (GRANITE, f'<|tool_call|>[{F}, {{"name": "g"}}]', "", [["f", ARGUMENTS], ["g", "{}"]]),
        (GRANITE, f"<tool_call>[{F}]", "", [["f", ARGUMENTS]]),
        (LLAMA3, '{"name": "f", "parameters": {"x": 1}}', "", [["f", '{"x": 1}']]),
        (LLAMA3, '<|python_tag|>{"type": "function", "name": "f"}', "", [["f", "{}"]]),
    ],
)
def test_calls_are_found_in_each_format(form, text, content, calls):
    assert parse([text], form) == parse(text, form) == (content, "", calls)


@pytest.mark.parametrize("form", [HERMES, GRANITE, LLAMA3, None])
@pytest.mark.parametrize(
    "text",
    [
        " a < b <tool_ca \n",
        "Write <tool_call> to call.",
        'So <tool_call>\n{"name": "unknown", "arguments": {}}\n</tool_call>',
        '{"name": "Ada", "born": 1815} is JSON',
        "<thin",
    ],
)
def test_what_is_not_a_call_stays_content(form, text):
    assert parse([text], form) == parse(text, form) == (text, "", [])


def test_reasoning_is_split_off_and_a_call_inside_it_is_not_made():
    thought = f"Maybe <tool_call>{F}</tool_call>"
    assert parse(f"<think>\n{thought}\n</think>\n\nNo.", HERMES) == ("No.", thought, [])
    assert parse("cut short", None, Thinking.BEGUN) == ("", "cut short", [])
    assert parse("<think>a</think>", None, Thinking.NO) == ("<think>a</think>", "", [])


def test_calls_past_the_most_allowed_are_dropped():
    assert parse(f"<|tool_call|>[{F}, {F}]", GRANITE, max_calls=1) == ("", "", [["f", ARGUMENTS]])


FRAGMENTS = [*'{}[]",:\\ \n<x', "<think>", "</think>", "<tool_call>", "</tool_call>", F, '"name"']
FRAGMENTS += ['"f"', '"arguments"', "<|tool_call|>", '{"name": "g", ']


@given(
    st.lists(st.sampled_from(FRAGMENTS), max_size=14), st.sampled_from([HERMES, GRANITE, LLAMA3])
)
def test_the_result_does_not_depend_on_how_the_text_is_cut(pieces, form):
    text = "".join(pieces)
    assert parse([text], form) == parse(text, form) == parse(pieces, form)


JSON = st.recursive(
    st.none() | st.integers() | st.text('"\\{}[]< a', max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text('"}a'), inner, max_size=2),
    max_leaves=5,
)


@given(
    st.dictionaries(st.sampled_from(["name", "x"]), JSON),
    st.sampled_from([HERMES, GRANITE, LLAMA3]),
)
def test_any_arguments_come_through_unchanged(arguments, form):
    text = form.opening + form.head("f") + json.dumps(arguments) + "}" + form.closing
    assert parse(text, form) == ("", "", [["f", json.dumps(arguments)]])
