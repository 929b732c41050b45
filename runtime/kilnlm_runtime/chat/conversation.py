"""Checks a conversation in OpenAI's shapes, and gives it the shapes that chat templates are written for."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeGuard

from kilnlm_runtime.errors import PromptError
from kilnlm_runtime.tokenizer.pipelines import check_unicode

Message = Mapping[str, Any]

MAX_NESTING = 140  # levels of JSON: a tool whose schema nests 64 objects has 133

_SHAPE = 'Give a list of {"role": "user", "content": "..."}.'
_CALL_SHAPE = 'Give a list of {"function": {"name": "...", "arguments": "{...}"}}.'
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # clients and templates use all three


class Arguments(dict[str, Any]):
    """Most templates take a call's arguments as an object, but some join them to a text."""

    text: str


def for_template(messages: Any) -> list[dict[str, Any]]:
    """Every message gets text as its content. Keys that hold nothing go, as templates test for presence."""
    if not is_list(messages) or not messages:
        raise PromptError(f"The conversation is empty, or not a list. {_SHAPE}")
    return [_message(number, message) for number, message in enumerate(messages)]


def in_call_order(messages: Sequence[Message]) -> list[Message]:
    """Puts each result after its call, in the calls' order: most templates match them by place alone."""
    turns: list[tuple[Message, dict[int, Message]]] = []
    waiting: dict[str, list[tuple[dict[int, Message], int]]] = {}  # by id, which some clients repeat
    for message in messages:
        if message["role"] == "tool" and (places := waiting.get(str(message.get("tool_call_id")))):
            results, place = places.pop()
            results[place] = message
            continue
        turns.append((message, results := {}))
        if calls := message.get("tool_calls"):
            waiting |= {str(call.get("id")): [] for call in calls}
            for place, call in reversed(list(enumerate(calls))):
                waiting[str(call.get("id"))].append((results, place))
        elif message["role"] == "assistant":  # a result that comes after an answer is news
            waiting = {}
    ordered: list[Message] = []
    for message, results in turns:
        if results:  # calls that have no result go last
            places_and_calls = sorted(enumerate(message["tool_calls"]), key=lambda c: c[0] not in results)
            message = {**message, "tool_calls": [call for _, call in places_and_calls]}
        ordered += [message, *(results[place] for place in sorted(results))]
    return ordered


def check_strings(value: Any, check: Callable[[], None], depth: int = 0) -> None:
    """Refuses lone surrogates, with which a caller could sign a mark. `check` may raise, to cancel."""
    if isinstance(value, Arguments):
        check_unicode(value.text)  # which may hold more, under a repeated key
    if isinstance(value, str):
        check()
        check_unicode(value)
    elif depth > MAX_NESTING:
        raise PromptError(
            f"A message, a tool or a template variable is nested more than {MAX_NESTING} deep. Flatten it."
        )
    elif isinstance(value, Mapping | Sequence):
        for item in [*value, *value.values()] if isinstance(value, Mapping) else value:
            check_strings(item, check, depth + 1)


def _message(number: int, given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise PromptError(f"Message {number} has no text under `role`. {_SHAPE}")
    message = {key: value for key, value in given.items() if value is not None}
    if calls := message.pop("tool_calls", None):
        if not is_list(calls) or not all(map(_is_call, calls)):
            raise PromptError(f"Message {number} has malformed `tool_calls`. {_CALL_SHAPE}")
        message["tool_calls"] = [_call(call) for call in calls]
    if reasoning := next((message[key] for key in _REASONING_KEYS if key in message), None):
        message |= {"reasoning_content": reasoning, "thinking": reasoning}
    content = message.get("content", "" if calls or reasoning else None)
    if is_list(content) and all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise PromptError(f"Message {number} has no text under `content`. {_SHAPE}")
    return message | {"content": content}


def is_list(value: Any) -> TypeGuard[Sequence[Any]]:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _is_call(call: Any) -> bool:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    return isinstance(function, Mapping) and isinstance(function.get("name"), str)


def _call(call: Message) -> dict[str, Any]:
    function = call.get("function", call)
    arguments = _parsed(function.get("arguments") or "{}")
    return {"type": "function", **call, "function": {**function, "arguments": arguments}}


def _parsed(given: Any) -> Any:
    try:
        parsed = json.loads(given)
    except (TypeError, ValueError, RecursionError):  # an object already, or a call that was cut short
        return given
    if isinstance(parsed, dict):
        parsed = Arguments(parsed)
        parsed.text = given
    return parsed
