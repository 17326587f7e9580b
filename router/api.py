"""What a client may ask for. Both fronts parse into these, so they accept just the same.

A field that is not known here might change the answer, so it is refused.
"""

import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from baton.protocol.job import MAX_LOGIT_BIASES, MAX_STOP_TOKEN_IDS, MAX_TOP_LOGPROBS
from baton.router.errors import RequestError

# These cannot change an answer.
_IGNORED = {"user", "metadata", "store", "service_tier", "prompt_cache_key", "safety_identifier"}

JsonObject = dict[str, Any]
Count = Annotated[int, Meta(ge=0, lt=1 << 31)]
Alternatives = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Bias = Annotated[float, Meta(ge=-100, le=100)]
Stop = Annotated[str, Meta(min_length=1, max_length=256)]


class Body(Struct, kw_only=True, forbid_unknown_fields=True):
    model: str | None = None


class StreamOptions(Struct):
    include_usage: bool | None = None


class JsonSchemaFormat(Struct):
    schema: JsonObject


class ResponseFormat(Struct, forbid_unknown_fields=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaFormat | None = None


class StructuredOutputs(Struct, forbid_unknown_fields=True):
    json: JsonObject | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Annotated[list[str], Meta(min_length=1)] | None = None
    grammar: str | None = None


class Generation(Body, kw_only=True):
    max_tokens: Count | None = None
    min_tokens: Count = 0
    n: Annotated[int, Meta(ge=1)] = 1
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=1 << 31)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    seed: int | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    logit_bias: Annotated[dict[int, Bias], Meta(max_length=MAX_LOGIT_BIASES)] = {}
    stop: Stop | Annotated[list[Stop], Meta(max_length=16)] = []
    stop_token_ids: Annotated[list[int], Meta(max_length=MAX_STOP_TOKEN_IDS)] = []
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    prompt_logprobs: Alternatives | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    priority: Annotated[int, Meta(ge=-100, le=100)] = 0
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    return_token_ids: bool = False
    return_timing: bool = False

    @property
    def prompt_count(self) -> int:
        return 1


class Completion(Generation, kw_only=True):
    prompt: str | Annotated[list[int | str | list[int]], Meta(min_length=1)]
    add_special_tokens: bool = True
    logprobs: Alternatives | None = None
    echo: bool = False
    best_of: int | None = None
    suffix: Annotated[str, Meta(max_length=0)] = ""

    @property
    def gives_ids(self) -> bool:
        """Whether `prompt` is one list of token ids."""
        return isinstance(self.prompt, list) and isinstance(self.prompt[0], int)

    @property
    def prompt_count(self) -> int:
        return 1 if self.gives_ids or isinstance(self.prompt, str) else len(self.prompt)

    @property
    def prompts(self) -> list[str | list[int]]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        if len(set(map(type, self.prompt))) > 1:
            raise RequestError("prompt mixes token ids, texts and lists", param="prompt")
        prompts: list[Any] = [self.prompt] if self.gives_ids else self.prompt
        return prompts


class Part(Struct):
    type: str
    text: str | None = None

    def __post_init__(self) -> None:
        if self.type != "text":
            raise ValueError(f"content of type {self.type[:32]!r} is not supported, only text")
        if self.text is None:
            raise ValueError("a text part needs `text`")


class CalledFunction(Struct):
    name: str
    arguments: str = ""


class Call(Struct):
    function: CalledFunction
    id: str = ""


class Message(Struct):
    """Clients send replies back whole, so fields that are not known here are dropped."""

    role: Annotated[str, Meta(pattern=r"^\w{1,32}\Z")]
    content: str | list[Part] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Call] | None = None
    tool_call_id: str | None = None

    def __post_init__(self) -> None:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs `content`")


class Function(Struct, omit_defaults=True):
    name: Annotated[str, Meta(min_length=1, max_length=128)]
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class Tool(Struct):
    type: Literal["function"]
    function: Function


class Chat(Generation, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: Annotated[list[Tool], Meta(max_length=128)] = []
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: JsonObject = {}
    modalities: list[Literal["text"]] = []


class Detokenization(Body, kw_only=True):
    tokens: list[int]


B = TypeVar("B", bound=Body)


def parse_json(text: str | bytes, what: str) -> JsonObject:
    try:
        return msgspec.json.decode(text, type=JsonObject)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise RequestError(f"{what} is not a JSON object: {error}") from None


def parse(fields: JsonObject, kind: type[B]) -> B:
    """Check a request's fields. A null counts as absent."""
    given = {name: v for name, v in fields.items() if v is not None and name not in _IGNORED}
    if unknown := given.keys() - kind.__struct_fields__:
        name = min(unknown)[:100]
        raise RequestError(f"the parameter {name!r} is not supported", param=name)
    try:
        return msgspec.convert(given, kind, str_keys=True)
    except msgspec.ValidationError as error:
        named = re.search(r"`\$\.(\w+)|field `(\w+)`$", str(error))
        param = named and (named[1] or named[2])
        message, value = str(error).replace("`$.", "`"), given.get(param or "")
        if isinstance(value, int | float):
            message += f", which was {value}"
        raise RequestError(message, param=param) from None


def parse_generation(fields: JsonObject) -> Chat | Completion:
    return parse(fields, Chat) if fields.get("messages") is not None else parse(fields, Completion)
