from functools import cache

import pytest
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer

from baton.router import api, grammar_check
from baton.router.grammar import build_grammar
from baton.router.message_parser import Thinking
from baton.router.tool_formats import GRANITE, HERMES, LLAMA3
from tests.checkpoints import STOP_TOKEN
from tests.router.served import encode, tool_tokenizer

COUNT = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
OBJECT = {"response_format": {"type": "json_object"}}


def tools(**fields):
    return [
        {"type": "function", "function": {"name": "f", "parameters": COUNT} | fields},
        {"type": "function", "function": {"name": 'g"/'}},
    ]


def written(form, *calls):
    texts = [form.head(name) + arguments + "}" for name, arguments in calls]
    return form.opening + (form.between or "; ").join(texts) + form.closing


@cache
def vocabulary():
    return from_tokenizer(tool_tokenizer())


def allowed(fields, texts, form=HERMES, thinking=Thinking.NO):
    body = api.parse({"messages": [{"role": "user", "content": ""}]} | fields, api.Chat)
    grammar = build_grammar(body, thinking, form, tool_tokenizer().get_added_vocab())
    assert LLMatcher.validate_grammar(grammar, vocabulary()) == ""
    matchers = (LLMatcher(vocabulary(), grammar, log_level=0) for _ in texts)
    return [
        m.consume_tokens([*encode(t), STOP_TOKEN]) for m, t in zip(matchers, texts, strict=True)
    ]


@pytest.mark.parametrize(
    ("constraint", "good", "bad"),
    [
        ({"regex": r"\d+/\d+"}, "3/4", "٣/4"),
        ({"regex": "a\nb"}, "a\nb", "ab"),
        ({"choice": ['a "b"', "c | d\n", "🙂", ""]}, "c | d\n", "c"),
        ({"grammar": 'start: "(" start ")" | "x"'}, "((x))", "((x)"),
        ({"json": COUNT}, '{\n  "n": 1\n}', '{"n": "1"}'),
        ({"json": COUNT | {"x-guidance": {"whitespace_pattern": "x"}}}, '{"n": 1}', '{x"n":1}'),
        ({"json_object": True}, '{"a": [1, 2]}', "[1]"),
    ],
)
def test_each_constraint_allows_only_what_it_describes(constraint, good, bad):
    assert allowed({"structured_outputs": constraint}, [good, bad]) == [True, False]


@pytest.mark.parametrize("thinking", [Thinking.NO, Thinking.MAY])
def test_whitespace_is_bounded(thinking):
    texts = ["{ }", "{" + " " * 80 + "}", "{" + "\n" * 80 + "}", "{}" + " " * 80, " " * 80 + "{}"]
    assert allowed(OBJECT, texts, thinking=thinking) == [True] + [False] * 4


def test_a_model_may_reason_before_a_constrained_answer():
    texts = ["{}", "<think>\nHm {</think>\n\n{}", "Hm</think>{}", "<think>Hm</think>Yes"]
    assert allowed(OBJECT, texts, thinking=Thinking.MAY) == [True, True, False, False]
    assert allowed(OBJECT, texts, thinking=Thinking.BEGUN) == [False, False, True, False]


@pytest.mark.parametrize("form", [HERMES, GRANITE, LLAMA3], ids=["hermes", "granite", "llama3"])
def test_tool_choice_decides_which_calls_can_be_written(form):
    f, g, wrong = ("f", '{"n": 1}'), ('g"/', "{}"), ("f", "{}")
    texts = [written(form, *calls) for calls in ([f], [g], [f, g], [wrong])] + ["Hello", "{}"]
    several = form.between is not None
    required = {"tools": tools(), "tool_choice": "required"}
    cases = [
        (required, [1, 1, several, 0, 0, 0]),
        (required | {"parallel_tool_calls": False}, [1, 1, 0, 0, 0, 0]),
        (required | {"tool_choice": tools()[0]}, [1, 0, 0, 0, 0, 0]),
        ({"tools": tools(strict=True)}, [1, 1, several, 0, 1, form is not LLAMA3]),
        ({"tools": tools()} | OBJECT, [1, 1, several, form is LLAMA3, 0, 1]),
    ]
    for fields, expected in cases:
        assert allowed(fields, texts, form) == list(map(bool, expected)), fields


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


CHAIN = {f"{i}": {"$ref": f"#/$defs/{i + 1}"} for i in range(3000)} | {"3000": {}}


@pytest.mark.parametrize(
    ("constraint", "words"),
    [
        ({}, "exactly one"),
        ({"regex": "a", "choice": ["a"]}, "exactly one"),
        ({"regex": "("}, "unclosed group"),
        ({"grammar": "start: missing"}, "missing"),
        ({"json": "{"}, "not a JSON object"),
        ({"json": {"type": "thing"}}, "thing"),
        ({"json": {"uniqueItems": True}}, "uniqueItems"),
        ({"json": {"uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"json": nested(200)}, "more than 64 levels"),
        ({"json": {"const": "a" * 200_000}}, "over the limit of 131072"),
        ({"json": {"$ref": "#/$defs/0", "$defs": CHAIN}}, "nested too deeply"),
    ],
)
def test_an_unusable_grammar_is_refused_before_any_worker_sees_it(served, constraint, words):
    reply = served.http.post(
        "/v1/completions", json={"prompt": "a", "structured_outputs": constraint}
    )
    assert reply.status_code == 400
    assert words in reply.json()["error"]["message"]
    assert not served.worker.submitted


def test_a_slow_grammar_is_refused_and_the_next_one_is_served(served, monkeypatch):
    slow = {"json": {"properties": {str(i): {} for i in range(9000)}}}
    with monkeypatch.context() as patch:
        patch.setattr(grammar_check, "COMPILE_LIMIT_S", 0.01)
        reply = served.http.post(
            "/v1/completions", json={"prompt": "a", "structured_outputs": slow}
        )
    assert "takes over 0.01 s to compile" in reply.json()["error"]["message"]
    served.grpc.complete("a", max_tokens=1, ignore_eos=True, structured_outputs={"regex": "b"})
    assert served.worker.submitted[0].params.stop_token_ids == (STOP_TOKEN,)


@pytest.mark.parametrize(
    ("constraint", "text"),
    [
        ({"choice": ["<|im_end|>x"]}, "<|im_end|>x"),
        ({"regex": r"a<\|im_start\|>"}, "a<|im_start|>"),
        ({"json": {"const": "<|im_end|>"}}, '"<|im_end|>"'),
    ],
)
def test_fixed_text_that_spells_a_control_token_is_written_as_text(constraint, text):
    body = api.parse({"prompt": "x", "structured_outputs": constraint}, api.Completion)
    matcher, tokens = LLMatcher(vocabulary(), build_grammar(body, Thinking.NO, None, {})), []
    while (token := matcher.compute_logit_bias().rindex(200)) != STOP_TOKEN:
        assert matcher.consume_token(token)
        tokens.append(token)
    assert tool_tokenizer().decode(tokens, skip_special_tokens=True) == text
