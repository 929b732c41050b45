"""What a chat template knows of tools and reasoning, and a generic form for the tools that it does not."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from kilnlm_runtime.answers.call_formats import FORMATS, HERMES, CallFormat
from kilnlm_runtime.answers.reasoning import STYLES
from kilnlm_runtime.answers.schemas import plain_json
from kilnlm_runtime.chat.conversation import Message, for_template
from kilnlm_runtime.chat.marks import NOTHING, SHAPE, sign, unsigned
from kilnlm_runtime.errors import PromptError
from kilnlm_runtime.tokenizer.tokenizer import Tokenizer

_PROBE_NUMBER = 7654321
_KEYWORDS = ("description", "nullable", "properties", "required", "type")  # of a schema
_INSTRUCTIONS = """You can call these tools:

{tools}

To call one, write:

<tool_call>
{{"name": "the tool's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>

Its result will come in <tool_response></tool_response>. If you need no tool, just answer."""


class Dialect:
    """Learns by trying the tokenizer's present template."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self.template = tokenizer, tokenizer.chat_template
        known = [style for style in STYLES if style.sign in (self.template or "")]
        self.reasoning = next(iter(known or (style for style in STYLES if self._is_token(style.sign))), None)

    def _is_token(self, text: str) -> bool:
        tokens = self._tokenizer.encode(text, add_bos=False)
        return any(self._tokenizer.token_bytes(token, special=True) == text.encode() for token in tokens)

    @cached_property
    def own_format(self) -> CallFormat | None:
        """None unless the template both lists tools and has calls written in a way that we can read."""
        text = self._sample
        return next((format for format in FORMATS if format.sign in text and "A_PROBE" in text), None)

    @cached_property
    def _sample(self) -> str:
        properties = {
            "x": {"type": "integer", "description": "x"},
            "type": {"type": "integer", "description": "A_KEYWORD"},
        }
        parameters = {"type": "object", "properties": properties}
        tool = {"name": "probe", "description": "A_PROBE", "parameters": parameters}
        call = {
            "id": "a" * 9,
            "type": "function",
            "function": {"name": "probe", "arguments": {"x": _PROBE_NUMBER}},
        }
        messages: list[Message] = [
            {"role": "user", "content": "?"},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": "1"},
        ]
        tools = [{"type": "function", "function": tool}]
        try:
            text = self._tokenizer.fitter(has_tools=True).template.render(
                for_template(messages), {"tools": tools}
            )
        except PromptError:
            return ""
        return "".join(unsigned(text).split())

    @property
    def call_format(self) -> CallFormat:
        return self.own_format or HERMES

    def adapt(
        self, messages: list[Message], variables: Mapping[str, Any]
    ) -> tuple[list[Message], Mapping[str, Any]]:
        """The messages and the variables that show this template the tools, the calls and their results."""
        tools = variables.get("tools")
        if not tools and not any(m["role"] == "tool" or "tool_calls" in m for m in messages):
            return messages, variables
        if self.own_format is None:
            return _generic(messages, tools), {**variables, "tools": None}
        messages = [self.own_format.acceptable(dict(m)) for m in messages]
        if str(_PROBE_NUMBER) not in self._sample:
            messages = [_with_calls_as_text(message, self.own_format) for message in messages]
        if tools and "A_KEYWORD" not in self._sample:
            variables = {**variables, "tools": _without_keywords_as_names(tools)}
        return messages, variables


def _generic(messages: list[Message], tools: Sequence[Any] | None) -> list[Message]:
    runs: list[list[Message]] = []
    for previous, message in zip([{}, *messages], messages, strict=False):
        turn = _as_plain_turn(message)
        if previous.get("role") != "tool" or turn["role"] != "user":
            runs.append([])
        runs[-1].append(turn)
    turns: list[Message] = [{**run[0], "content": "\n".join(turn["content"] for turn in run)} for run in runs]
    if not tools:
        return turns
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    instructions = sign(SHAPE, _INSTRUCTIONS).format(tools=listed)
    if turns[0]["role"] in ("system", "developer"):
        instructions = f"{turns.pop(0)['content']}\n\n{instructions}"
    return [{"role": "system", "content": instructions}, *turns]


def _as_plain_turn(message: Message) -> Message:
    if message["role"] == "tool":
        frame = sign(SHAPE, "<tool_response>\n{}\n</tool_response>")
        return {"role": "user", "content": frame.format(message["content"])}
    return _with_calls_as_text(message, HERMES)


def _with_calls_as_text(message: Message, format: CallFormat) -> Message:
    turn = dict(message)
    if calls := turn.pop("tool_calls", None):
        functions = plain_json([call["function"] for call in calls], "messages")
        # The format's marks stand around all the calls, or around each.
        groups = [functions] if format.opening else [[function] for function in functions]
        written = [sign(rf"\A(?:{SHAPE})|(?:{SHAPE})\Z", format.write(group)) for group in groups]
        turn["content"] = "\n".join(filter(None, [turn["content"], *written]))
    return turn


def _without_keywords_as_names(value: Any, are_names: bool = False) -> Any:
    """Gemma 4's template leaves out a parameter whose name is a keyword of schemas."""
    if isinstance(value, list):
        return list(map(_without_keywords_as_names, value))
    if not isinstance(value, dict):
        return value
    return {
        key + NOTHING * (are_names and key in _KEYWORDS): _without_keywords_as_names(
            item, not are_names and key == "properties"
        )
        for key, item in value.items()
    }
