"""Turns chat messages into a prompt. What a client writes stays text, never a control token."""

import inspect
import re
import secrets
from contextlib import suppress
from typing import Any

import msgspec

from baton.router.api import Call, Chat, JsonObject, Message, parse_json
from baton.router.errors import RequestError
from baton.router.message_parser import Thinking
from baton.router.tokenizer import Tokenizer
from baton.router.tool_formats import THINK_CLOSE, THINK_OPEN, format_of


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._apply = tokenizer.pretrained.apply_chat_template
        self._source = str(tokenizer.pretrained.chat_template or "")
        self._reserved = inspect.signature(self._apply).parameters.keys() - {"documents"}
        self.tool_format = format_of(self._source)
        # A control token in a client's text gets a cut inside it, and the parts are encoded apart.
        self._cut = secrets.token_hex(16)
        controls = [text for text, i in tokenizer.added.items() if i in tokenizer.special]
        self._control = re.compile("|".join(map(re.escape, controls)) or "(?!)")

    def encode(self, chat: Chat, limit: int) -> tuple[list[int], Thinking]:
        text = self._render(chat)
        tokens = []
        for part in text.split(self._cut):
            tokens += self._tokenizer.encode(part, add_special_tokens=False, limit=limit)
            if len(tokens) > limit:
                break
        ending = text[-64:].rstrip()
        if THINK_CLOSE not in self._source or ending.endswith(THINK_CLOSE):
            return tokens, Thinking.NO
        if ending.endswith(THINK_OPEN):
            return tokens, Thinking.BEGUN
        return tokens, Thinking.NO if chat.continue_final_message else Thinking.MAY

    def _render(self, chat: Chat) -> str:
        if not self._source:
            raise RequestError("this model has no chat template; send a prompt", param="messages")
        if chat.tools and chat.tool_choice != "none" and self.tool_format is None:
            message = "this model's chat template has no Hermes, Llama 3 or Granite tool format"
            raise RequestError(message, param="tools")
        if reserved := self._reserved & chat.chat_template_kwargs.keys():
            message = f"chat_template_kwargs may not set {min(reserved)!r}"
            raise RequestError(message, param="chat_template_kwargs")
        generation_prompt = chat.add_generation_prompt
        if generation_prompt is None:
            generation_prompt = not chat.continue_final_message
        tools = chat.tools if chat.tool_choice != "none" else []
        try:
            text: str = self._apply(
                [self._message(message) for message in chat.messages],
                tools=self._defuse(msgspec.to_builtins(tools)) or None,
                add_generation_prompt=generation_prompt,
                continue_final_message=chat.continue_final_message,
                tokenize=False,
                **self._defuse(chat.chat_template_kwargs),
            )
        except RequestError:
            raise
        except Exception as error:  # a template is a program, and may raise anything
            cause = str(error).replace(self._cut, "")[:500]
            message = f"the model's chat template refused these messages: {cause}"
            raise RequestError(message, param="messages") from None
        return text

    def _message(self, message: Message) -> JsonObject:
        content = message.content or ""
        if isinstance(content, list):
            content = "\n".join(part.text or "" for part in content)
        fields = {name: value for name, value in msgspec.structs.asdict(message).items() if value}
        fields["role"] = "system" if message.role == "developer" else message.role
        fields["content"] = content
        calls, form = message.tool_calls, self.tool_format
        if calls:
            fields["tool_calls"] = [_call(call) for call in calls]
        fields.update(self._defuse(fields))
        if calls and form and "tool_calls" not in self._source:  # the template would drop them
            written = [form.head(c.function.name) + c.function.arguments + "}" for c in calls]
            joined = (form.between or "; ").join(self._defuse(written))
            fields["content"] += form.opening + joined + form.closing
        return fields

    def _defuse(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._control.sub(lambda found: found[0][0] + self._cut + found[0][1:], value)
        if isinstance(value, dict):
            return {self._defuse(key): self._defuse(item) for key, item in value.items()}
        return [self._defuse(item) for item in value] if isinstance(value, list) else value


def _call(call: Call) -> JsonObject:
    """Templates expect arguments as an object. A model may have written ones that are not."""
    arguments: JsonObject | str = call.function.arguments
    with suppress(RequestError):
        arguments = parse_json(call.function.arguments or "{}", "arguments")
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}
