"""Renders a Hugging Face chat template. It comes from a model file, so it runs in a sandbox, on a budget."""

import datetime
import json
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError, safe_range

from kilnlm_runtime.conversation import Message, for_template
from kilnlm_runtime.errors import PromptError

MAX_CHARACTERS = 1 << 25
MAX_STEPS = 1_000_000  # calls made, and numbers taken from `range`


class ChatTemplate:
    def __init__(self, source: str, constants: Mapping[str, str]) -> None:
        self._sandbox, self._lock = _Sandbox(), threading.Lock()
        self._defaults = {"add_generation_prompt": True, "tools": None, "documents": None, **constants}
        try:
            self._template = self._sandbox.from_string(source)
        except Exception as error:  # a syntax error, or nesting too deep for Python
            raise _broken(error) from None

    def prompt(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any],
        continue_final_message: bool = False,
        escape: Callable[[str], str] = str,
    ) -> str:
        """With `continue_final_message`, the text stops where the last message's content does."""
        if not continue_final_message:
            return self._prompt(messages, variables, escape)
        last, mark = for_template(messages[-1:])[0], os.urandom(8).hex()
        marked = [*messages[:-1], {**messages[-1], "content": f"{last['content']}{mark} "}]
        text = self._prompt(marked, {**variables, "add_generation_prompt": False}, escape)
        before, found, after = text.rpartition(mark)
        if not found:
            raise PromptError(
                "The chat template leaves out the last message's content, so it cannot be continued. "
                "Leave out `continue_final_message`."
            )
        return before if after.startswith(" ") else before.rstrip()  # the template trims its messages

    def _prompt(
        self, messages: Sequence[Message], variables: Mapping[str, Any], escape: Callable[[str], str]
    ) -> str:
        try:
            return self.render(for_template(messages), variables, escape)
        except PromptError as error:
            if not isinstance(error.__context__, TypeError) or not any("tool_calls" in m for m in messages):
                raise
        # Most templates take a call's arguments as an object, but some join them to other text.
        return self.render(for_template(messages, parse_arguments=False), variables, escape)

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any],
        escape: Callable[[str], str] = str,
    ) -> str:
        """`escape` is applied to every string that comes from the caller."""
        given = _map_strings({**variables, "messages": messages}, escape)
        pieces, size = [], 0
        with self._lock:
            self._sandbox.steps = 0
            try:
                for piece in self._template.generate(self._defaults | given):
                    pieces.append(piece)
                    size += len(piece)
                    if size > MAX_CHARACTERS:
                        raise SecurityError("its output is too long")
            except PromptError:
                raise
            except Exception as error:  # a template can raise whatever an expression can
                raise _broken(error) from None
        return "".join(pieces)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def __init__(self) -> None:
        extensions: list[Any] = ["jinja2.ext.loopcontrols", _GenerationTag]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        self.steps = 0
        self.filters["tojson"] = _to_json
        self.globals.update(raise_exception=_refuse, strftime_now=_format_now, range=self._range)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._spend(1)
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "**":
            too_large = abs(right) > 64 or abs(left) > 1 << 64
        else:
            pairs = ((left, right), (right, left))
            too_large = any(isinstance(a, Sequence) and len(a) * b > MAX_CHARACTERS for a, b in pairs)
        if too_large:
            raise SecurityError(f"the result of `{operator}` is too large")
        return super().call_binop(context, operator, left, right)

    def _range(self, *bounds: int) -> range:
        numbers = safe_range(*bounds)
        self._spend(len(numbers))
        return numbers

    def _spend(self, steps: int) -> None:
        self.steps += steps
        if self.steps > MAX_STEPS:
            raise SecurityError("it runs for too long")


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


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {_map_strings(key, change): _map_strings(item, change) for key, item in value.items()}
    if isinstance(value, Sequence):
        return [_map_strings(item, change) for item in value]
    return value
