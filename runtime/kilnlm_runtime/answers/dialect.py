"""What a chat template knows of tools and reasoning, and a generic form for the tools that it does not."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from kilnlm_runtime.answers.call_formats import FORMATS, HERMES, CallFormat
from kilnlm_runtime.answers.reasoning import STYLES
from kilnlm_runtime.answers.schemas import plain_json
from kilnlm_runtime.answers.tools import Tools
from kilnlm_runtime.chat.conversation import Message, for_template, with_parsed_arguments
from kilnlm_runtime.errors import PromptError
from kilnlm_runtime.tokenizer.tokenizer import Tokenizer

_PROBE_NUMBER = 7654321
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
        parameters = {"type": "object", "properties": {"x": {"type": "integer", "description": "x"}}}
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
        return self._try(messages, tools=[{"type": "function", "function": tool}])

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
        messages = list(map(self.own_format.acceptable, for_template(messages)))
        if str(_PROBE_NUMBER) not in self._sample:
            messages = [_with_calls_as_text(message, self.own_format) for message in messages]
        return messages, {"tools": tools.shown} if tools else {}

    def _generic(self, messages: list[dict[str, Any]], tools: Tools | None) -> list[dict[str, Any]]:
        runs: list[list[dict[str, Any]]] = []
        for previous, message in zip([{}, *messages], messages, strict=False):
            turn = _as_plain_turn(message)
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
    return _with_calls_as_text(message, HERMES)


def _with_calls_as_text(message: Message, format: CallFormat) -> dict[str, Any]:
    turn = dict(with_parsed_arguments(message))
    if calls := turn.pop("tool_calls", None):
        written = format.write(plain_json([call["function"] for call in calls], "messages"))
        turn["content"] = f"{turn['content']}\n{written}" if turn["content"] else written
    return turn
