"""Tool calls with a real model that was trained for them."""

import json

import openai
import pytest

from e2e.in_process import InProcess
from tests.checkpoints import GRANITE
from tests.router.parts import BOTH

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get a city's weather", "parameters": CITY}
TOOLS = [{"type": "function", "function": WEATHER}]
QUESTION = [{"role": "user", "content": "What is the weather in Boston?"}]


@pytest.fixture(scope="module")
def granite():
    with InProcess(GRANITE, BOTH, kv={"blocks": 128}) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def chat(granite):
    with openai.OpenAI(base_url=str(granite.http.base_url.join("v1")), api_key="none") as client:
        yield client.chat.completions


def test_a_streamed_call_and_its_result_make_the_round_trip(chat):
    fields = {"model": GRANITE, "tools": TOOLS, "temperature": 0, "max_tokens": 40}
    with chat.stream(messages=QUESTION, **fields) as events:
        [choice] = events.get_final_completion().choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Boston"}

    result = {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 23, "sky": "sunny"}'}
    answer = chat.create(messages=[*QUESTION, choice.message, result], **fields).choices[0].message
    assert "23" in answer.content and not answer.tool_calls


def test_a_named_tool_is_called_when_the_model_would_rather_chat(granite):
    tool = WEATHER | {"parameters": json.dumps(CITY | {"additionalProperties": False})}
    hello = [{"role": "user", "content": "Hello from Paris!"}]
    reply = granite.client.complete(
        hello, tools=[tool], tool_name="get_weather", temperature=0, max_tokens=40
    )
    [call] = reply.tool_calls
    assert (reply.text, reply.finish_reason, call.name) == ("", "tool_calls", "get_weather")
    assert json.loads(call.arguments).keys() == {"city"}
