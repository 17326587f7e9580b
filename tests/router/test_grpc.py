"""The gRPC front, through the Python client."""

import json

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from baton.client import CallError
from tests.router.served import encode, tool_tokenizer, wait_until

HELLO = [{"role": "user", "content": "Hello"}]
WEATHER = {"name": "weather", "parameters": json.dumps({"type": "object"})}


def test_text_ids_and_messages_all_stream_a_reply_that_ends_with_usage(served):
    served.say("naïve 你好 🙂")
    for prompt in ("Hello", [30, 31], HELLO):
        pieces = list(served.grpc.generate(prompt))
        assert "".join(piece.text for piece in pieces) == "naïve 你好 🙂"
        assert [piece.HasField("usage") for piece in pieces][:-1] == [False] * (len(pieces) - 1)
        assert pieces[-1].finish_reason == "stop"
        assert pieces[-1].usage.prompt_tokens == served.worker.submitted[-1].prompt_len
        assert pieces[-1].timing.decode_worker == "w0"


def test_both_fronts_make_the_same_job_of_the_same_fields(served):
    fields = {
        "max_tokens": 4,
        "min_tokens": 1,
        "temperature": 0,
        "top_k": 0,
        "top_p": 0.9,
        "min_p": 0.1,
        "seed": -7,
        "presence_penalty": 0.3,
        "frequency_penalty": 0.2,
        "repetition_penalty": 1.1,
        "logit_bias": {17: 2.5},
        "stop_token_ids": [9],
        "ignore_eos": True,
        "logprobs": 0,
        "prompt_logprobs": 1,
        "structured_outputs": {"regex": "a+"},
        "priority": -2,
        "cache_salt": "salt",
    }
    served.grpc.complete("Hello", **fields)
    served.http.post("/v1/completions", json={"prompt": "Hello"} | fields).raise_for_status()
    first, second = (
        (j.tokens, j.params, j.cache_scope, j.priority) for j in served.worker.submitted
    )
    assert first == second


def test_logprobs_echo_and_several_choices(served):
    pieces = list(
        served.grpc.generate(["The quick", "a"], n=2, max_tokens=600, logprobs=2, echo=True)
    )
    for index in range(4):
        own = [piece for piece in pieces if piece.index == index]
        tokens = [token for piece in own for token in piece.token_ids]
        assert len(tokens) == 600
        assert [e.logprob for piece in own for e in piece.logprobs] == [-t / 64 for t in tokens]
        prompt = "The quick" if index < 2 else "a"
        assert own[0].text.startswith(prompt)
        assert [entry.token_id for entry in own[0].prompt_logprobs] == encode(prompt)[1:]


def test_a_tool_call_makes_the_round_trip(served):
    served.say('<think>Hm</think><tool_call>{"name": "weather", "arguments": {"a": 1}}</tool_call>')
    reply = served.grpc.complete(HELLO, tools=[WEATHER], tool_name="weather")
    assert "weather" in served.worker.submitted[0].params.grammar
    [call] = reply.tool_calls
    assert (call.name, call.arguments, reply.reasoning_content) == ("weather", '{"a": 1}', "Hm")
    served.grpc.complete([*HELLO, {"role": "assistant", "tool_calls": [call]}], tools=[WEATHER])
    assert '"arguments": {"a": 1}' in tool_tokenizer().decode(served.worker.submitted[1].tokens)


def test_a_deadline_cancels_the_job(served):
    served.worker.held = True
    with pytest.raises(CallError) as raised:
        served.grpc.complete("Hello", timeout=1)
    assert raised.value.code is grpc.StatusCode.DEADLINE_EXCEEDED
    wait_until(lambda: served.worker.submitted and not served.worker.running)


@pytest.mark.parametrize(
    ("prompt", "fields", "code", "words"),
    [
        ([], {}, "INVALID_ARGUMENT", "exactly one of"),
        ([9999], {}, "INVALID_ARGUMENT", "token id 9999"),
        ("a", {"temperature": float("nan")}, "INVALID_ARGUMENT", "temperature"),
        ("a", {"tools": [WEATHER]}, "INVALID_ARGUMENT", "'tools' is not supported"),
        (HELLO, {"tools": [{"name": "f", "parameters": "{"}]}, "INVALID_ARGUMENT", "parameters"),
        ("a", {"structured_outputs": {"regex": "é" * 9000 + "("}}, "INVALID_ARGUMENT", "cannot be"),
        ("a", {"model": "other"}, "NOT_FOUND", "'other' is not served"),
    ],
)
def test_a_bad_request_gets_a_status_that_names_the_cause(served, prompt, fields, code, words):
    with pytest.raises(CallError, match=words) as raised:
        served.grpc.complete(prompt, **fields)
    assert raised.value.code.name == code


def test_health_and_reflection_are_served(served):
    with grpc.insecure_channel(served.address) as channel:
        status = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status
        assert status == health_pb2.HealthCheckResponse.SERVING
        database = ProtoReflectionDescriptorDatabase(channel)
        assert "baton.v1.Inference" in database.get_services()
        assert database.FindFileContainingSymbol("baton.v1.GenerateRequest")
