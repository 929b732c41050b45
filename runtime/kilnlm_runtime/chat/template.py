"""Renders a Hugging Face chat template. It comes from a model file, so it runs in a sandbox, on a budget."""

import datetime
import json
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import SecurityError

from kilnlm_runtime.chat.conversation import Message, with_parsed_arguments
from kilnlm_runtime.chat.sandbox import MAX_CHARACTERS, Sandbox
from kilnlm_runtime.errors import PromptError

MAX_NESTING = 64


class ChatTemplate:
    def __init__(self, source: str, constants: Mapping[str, str]) -> None:
        extensions = ["jinja2.ext.loopcontrols", _GenerationTag]
        self._sandbox = Sandbox(
            {"tojson": _to_json}, trim_blocks=True, lstrip_blocks=True, extensions=extensions
        )
        self._sandbox.globals.update(raise_exception=_refuse, strftime_now=_format_now)
        self._defaults = {"add_generation_prompt": True, "tools": None, "documents": None, **constants}
        try:
            self._template = self._sandbox.metered_template(source)
        except Exception as error:  # a syntax error, or nesting too deep for Python
            raise _broken(error) from None

    def render(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any],
        continue_final_message: bool = False,
        escape: Callable[[str], str] = str,
        check: Callable[[], None] = lambda: None,
    ) -> str:
        """`escape` is applied to every string that comes from the caller. `check` may raise, to cancel."""
        mark = str(secrets.randbits(64))
        if continue_final_message:
            messages = [*messages[:-1], {**messages[-1], "content": f"{messages[-1]['content']}{mark} "}]
            variables = {**variables, "add_generation_prompt": False}

        def checked_escape(text: str) -> str:
            check()
            return escape(text)

        def attempt(messages: Sequence[Message]) -> str:
            return self._render(_map_strings({**variables, "messages": messages}, checked_escape), check)

        try:
            text = attempt([with_parsed_arguments(message) for message in messages])
        except PromptError as error:
            if not isinstance(error.__context__, TypeError) or not any("tool_calls" in m for m in messages):
                raise
            text = attempt(messages)  # most templates take a call's arguments as an object, but some as text
        return _up_to(mark, text) if continue_final_message else text

    def _render(self, variables: Mapping[str, Any], check: Callable[[], None]) -> str:
        cancellations = []

        def watched_check() -> None:
            try:
                check()
            except Exception as error:
                cancellations.append(error)
                raise

        self._sandbox.budget.renew(watched_check)
        pieces, size = [], 0
        try:
            for piece in self._template.generate({**self._defaults, **variables}):
                pieces.append(piece)
                size += len(piece)
                if size > MAX_CHARACTERS:
                    raise SecurityError("its output is too long")
        except Exception as error:  # a template can raise whatever an expression can
            if isinstance(error, PromptError) or error in cancellations:
                raise
            raise _broken(error) from None
        return "".join(pieces)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _up_to(mark: str, text: str) -> str:
    before, found, after = text.rpartition(mark)
    if not found:
        raise PromptError(
            "The chat template leaves out the last message's content, so it cannot be continued. "
            "Leave out `continue_final_message`."
        )
    return before if after.startswith(" ") else before.rstrip()  # the template trims its messages


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Unlike Jinja's own filter, it leaves HTML characters and the order of keys alone."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _format_now(pattern: str) -> str:
    return datetime.datetime.now().strftime(pattern)


def _refuse(reason: str) -> NoReturn:
    raise PromptError(f"The model's chat template refuses this conversation: {reason}")


def _broken(error: Exception) -> PromptError:
    return PromptError(
        f"The chat template failed: {error}. Give a plain prompt, or supply another template "
        "(--chat-template, or `tokenizer.chat_template`)."
    )


def _map_strings(value: Any, change: Callable[[str], str], depth: int = 0) -> Any:
    if isinstance(value, str):
        return change(value)
    if depth > MAX_NESTING:
        raise PromptError(
            f"A message, a tool or a template variable is nested more than {MAX_NESTING} deep. Flatten it."
        )
    if isinstance(value, Mapping):
        return {
            _map_strings(key, change, depth + 1): _map_strings(item, change, depth + 1)
            for key, item in value.items()
        }
    if isinstance(value, Sequence):
        return [_map_strings(item, change, depth + 1) for item in value]
    return value
