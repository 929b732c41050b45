"""Checks a conversation in OpenAI's shapes, and gives it the shapes that chat templates are written for."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeGuard

from kilnlm_runtime.errors import PromptError

Message = Mapping[str, Any]

_SHAPE = 'Give a list of {"role": "user", "content": "..."}.'
_CALL_SHAPE = 'Give a list of {"function": {"name": "...", "arguments": "{...}"}}.'
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # clients and templates use all three


def check_messages(messages: Any) -> None:
    for_template(messages)


def for_template(messages: Any) -> list[dict[str, Any]]:
    """Every message gets text as its content. Keys that hold nothing go, as templates test for presence."""
    if not _is_list(messages) or not messages:
        raise PromptError(f"The conversation is empty, or not a list. {_SHAPE}")
    return [_message(number, message) for number, message in enumerate(messages)]


def with_parsed_arguments(message: Message) -> Message:
    """A message from `for_template`, with each call's JSON text turned into an object."""
    if "tool_calls" not in message:
        return message
    return {
        **message,
        "tool_calls": [{**c, "function": _parsed(c["function"])} for c in message["tool_calls"]],
    }


def _message(number: int, given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise PromptError(f"Message {number} has no text under `role`. {_SHAPE}")
    message = {key: value for key, value in given.items() if value is not None}
    if calls := message.pop("tool_calls", None):
        if not _is_list(calls) or not all(map(_is_call, calls)):
            raise PromptError(f"Message {number} has malformed `tool_calls`. {_CALL_SHAPE}")
        message["tool_calls"] = [_call(call) for call in calls]
    if reasoning := next((message[key] for key in _REASONING_KEYS if key in message), None):
        message |= {"reasoning_content": reasoning, "thinking": reasoning}
    content = message.get("content", "" if calls or reasoning else None)
    if _is_list(content) and all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise PromptError(f"Message {number} has no text under `content`. {_SHAPE}")
    return message | {"content": content}


def _is_list(value: Any) -> TypeGuard[Sequence[Any]]:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _is_call(call: Any) -> bool:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    return isinstance(function, Mapping) and isinstance(function.get("name"), str)


def _call(call: Message) -> dict[str, Any]:
    function = call.get("function", call)
    arguments = function.get("arguments") or "{}"
    return {"type": "function", **call, "function": {**function, "arguments": arguments}}


def _parsed(function: Message) -> Message:
    with suppress(TypeError, ValueError, RecursionError):  # an object already, or a call that was cut short
        return {**function, "arguments": json.loads(function["arguments"])}
    return function
