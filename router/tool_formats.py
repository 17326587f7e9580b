"""How each model family writes tool calls. Parsing, grammars and chat history all read this."""

import json
from dataclasses import dataclass

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"


@dataclass(frozen=True)
class ToolFormat:
    """Calls are JSON objects, written `opening CALL between CALL ... closing`."""

    markers: tuple[str, ...]  # any of these announces calls
    opening: str  # if empty, a reply that begins with an object may be a call
    between: str | None  # None if a reply holds one call at most
    closing: str
    arguments_key: str = "arguments"

    def head(self, name: str) -> str:
        """A call, up to its arguments."""
        return f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{self.arguments_key}": '


HERMES = ToolFormat(
    ("<tool_call>",), "<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>"
)
GRANITE = ToolFormat(("<|tool_call|>", "<tool_call>"), "<|tool_call|>[", ", ", "]")
LLAMA3 = ToolFormat(("<|python_tag|>",), "", None, "", "parameters")


def format_of(chat_template: str) -> ToolFormat | None:
    if "<|tool_call|>" in chat_template:
        return GRANITE
    if "<tool_call>" in chat_template and "<function=" not in chat_template:
        return HERMES
    if "<|start_header_id|>" in chat_template and "ipython" in chat_template:
        return LLAMA3
    return None
