"""What a chat template knows of tools and reasoning, and a generic form for the tools that it does not."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from kilnlm_runtime.answers.call_formats import FORMATS, HERMES, CallFormat
from kilnlm_runtime.answers.schemas import plain_json
from kilnlm_runtime.answers.tools import Tools
from kilnlm_runtime.conversation import Message, for_template, with_parsed_arguments
from kilnlm_runtime.errors import PromptError
from kilnlm_runtime.tokenizer import Tokenizer

_REASONING_MARKS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
_INSTRUCTIONS = """You can call these tools:

{tools}

To call one, write:

<tool_call>
{{"name": "the tool's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>

Its result will come in <tool_response>. If you need no tool, just answer."""


class Dialect:
    """Learns by trying the tokenizer's present template."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self.template = tokenizer, tokenizer.chat_template
        known = (pair for pair in _REASONING_MARKS if pair[1] in (self.template or "") or self.token(pair[1]))
        self.reasoning_marks = next(known, None)

    def token(self, text: str) -> int | None:
        """The one token that spells the text, if there is one."""
        tokens = self._tokenizer.encode(text, add_bos=False)
        return next(
            (t for t in tokens if self._tokenizer.token_bytes(t, special=True) == text.encode()), None
        )

    @cached_property
    def own_format(self) -> CallFormat | None:
        """None unless the template both lists tools and writes calls in a way that we can read."""
        parameters = {"type": "object", "properties": {"x": {"type": "integer", "description": "x"}}}
        tool = {"name": "probe", "description": "A_PROBE", "parameters": parameters}
        call = {"id": "a" * 9, "type": "function", "function": {"name": "probe", "arguments": {"x": 1}}}
        messages: list[Message] = [
            {"role": "user", "content": "?"},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": "1"},
        ]
        text = self._try(messages, tools=[{"type": "function", "function": tool}])
        return next((format for format in FORMATS if format.sign in text and "A_PROBE" in text), None)

    @property
    def call_format(self) -> CallFormat:
        return self.own_format or HERMES

    def adapt(
        self, messages: Sequence[Message], tools: Tools | None
    ) -> tuple[Sequence[Message], dict[str, Any]]:
        """The messages and the variables that show this template the tools, the calls and their results."""
        if not tools and not _uses_tools(messages):
            return messages, {}
        if self.own_format is None:
            return self._generic(for_template(messages), tools), {}
        if self.own_format.short_ids:
            messages = [_with_short_ids(message) for message in for_template(messages)]
        return messages, {"tools": tools.shown} if tools else {}

    def _generic(self, messages: list[dict[str, Any]], tools: Tools | None) -> list[dict[str, Any]]:
        runs: list[list[dict[str, Any]]] = []
        for previous, message in zip([{}, *messages], messages, strict=False):
            turn = _as_plain_turn(with_parsed_arguments(message))
            # Many templates insist that the user and the assistant take turns.
            if previous.get("role") != "tool" or turn["role"] != "user":
                runs.append([])
            runs[-1].append(turn)
        turns = [run[0] | {"content": "\n".join(turn["content"] for turn in run)} for run in runs]
        if tools:
            listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools.shown)
            instructions = _INSTRUCTIONS.format(tools=listed)
            if turns[0]["role"] == "system":
                turns[0]["content"] += "\n\n" + instructions
            elif self._has_system_role:
                turns.insert(0, {"role": "system", "content": instructions})
            else:
                turns[0]["content"] = f"{instructions}\n\n{turns[0]['content']}"
        return turns

    @cached_property
    def _has_system_role(self) -> bool:
        return "A_PROBE" in self._try(
            [{"role": "system", "content": "A_PROBE"}, {"role": "user", "content": "?"}]
        )

    def _try(self, messages: list[Message], **variables: Any) -> str:
        try:
            tokens = self._tokenizer.encode_chat(messages, variables)
        except PromptError:
            return ""
        return "".join(self._tokenizer.decode(tokens, special=True).split())


def _uses_tools(messages: Any) -> bool:
    return isinstance(messages, Sequence) and any(
        isinstance(message, Mapping) and (message.get("role") == "tool" or message.get("tool_calls"))
        for message in messages
    )


def _as_plain_turn(message: Message) -> dict[str, Any]:
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
    turn, lines = dict(message), [message["content"]] if message["content"] else []
    for call in turn.pop("tool_calls", ()):
        written = {"name": call["function"]["name"], "arguments": call["function"]["arguments"]}
        lines += [
            "<tool_call>",
            json.dumps(plain_json(written, "messages"), ensure_ascii=False),
            "</tool_call>",
        ]
    return turn | {"content": "\n".join(lines)}


def _with_short_ids(message: dict[str, Any]) -> dict[str, Any]:
    def short(given: object) -> str:
        fits = re.fullmatch("[A-Za-z0-9]{9}", str(given))
        return fits[0] if fits else hashlib.sha256(ascii(given).encode()).hexdigest()[:9]

    if message["role"] == "tool":
        return message | {"tool_call_id": short(message.get("tool_call_id"))}
    if "tool_calls" in message:
        return message | {
            "tool_calls": [call | {"id": short(call.get("id"))} for call in message["tool_calls"]]
        }
    return message
