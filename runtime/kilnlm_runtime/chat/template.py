"""Renders a Hugging Face chat template. It comes from a model file, so it runs in a sandbox, on a budget."""

import datetime
import json
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import SecurityError

from kilnlm_runtime.chat.conversation import Arguments, Message
from kilnlm_runtime.chat.marks import unsigned
from kilnlm_runtime.chat.sandbox import MAX_CHARACTERS, Sandbox
from kilnlm_runtime.errors import PromptError

_TAKING_TURNS = "alternate"  # in a template's complaint


class ChatTemplate:
    def __init__(self, source: str, constants: Mapping[str, str], sign: Callable[[str], str] = str) -> None:
        """`sign` is applied to every string of the template's own."""
        extensions = ["jinja2.ext.loopcontrols", _GenerationTag]
        self._sandbox = _Joining(
            {"tojson": _to_json}, trim_blocks=True, lstrip_blocks=True, extensions=extensions
        )
        self._sandbox.globals.update(raise_exception=_refuse, strftime_now=_format_now)
        self._defaults: dict[str, Any] = {"add_generation_prompt": True, "tools": None, "documents": None}
        self._defaults |= {name: sign(text) for name, text in constants.items()}
        self.wants_turns = bool(re.search(rf"raise_exception\([^)]*{_TAKING_TURNS}", source))
        try:
            tree = self._sandbox.parse(source)
            for data in tree.find_all(nodes.TemplateData):
                data.data = sign(data.data)
            for constant in tree.find_all(nodes.Const):
                constant.value = sign(constant.value) if isinstance(constant.value, str) else constant.value
            self._template = self._sandbox.metered_template(tree)
        except Exception as error:  # a syntax error, or nesting too deep for Python
            raise _broken(error) from None

    def render(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any],
        continue_final_message: bool = False,
        check: Callable[[], None] = lambda: None,
        shape: Callable[[Message], Message] = lambda message: message,
    ) -> str:
        """`check` may raise, to cancel. `shape` may turn a message's text into parts."""
        mark = str(secrets.randbits(64))
        if continue_final_message:
            messages = [*messages[:-1], {**messages[-1], "content": f"{messages[-1]['content']}{mark} "}]
            variables = {**variables, "add_generation_prompt": False}
        text = self._render({**variables, "messages": list(map(shape, messages))}, check)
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


class _Joining(Sandbox):
    """Templates add to a text what they take for one, such as a parameter's default. It goes in as JSON."""

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "+" and isinstance(left, str) and isinstance(right, int | float | list | dict | None):
            self.budget.weigh(right)
            right = right.text if isinstance(right, Arguments) else _to_json(right)
        return super().call_binop(context, operator, left, right)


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


def _refuse(reason: Any) -> str:
    # Agents cannot take strict turns: a user may speak after a tool's result. Such templates write it well.
    if _TAKING_TURNS in str(reason):
        return ""
    raise PromptError(f"The model's chat template refuses this conversation: {unsigned(str(reason))}")


def _broken(error: Exception) -> PromptError:
    return PromptError(
        f"The chat template failed: {unsigned(str(error))}. Give a plain prompt, or supply another template "
        "(--chat-template, or `tokenizer.chat_template`)."
    )
