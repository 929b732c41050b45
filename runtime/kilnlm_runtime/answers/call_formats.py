"""How each family of models writes a tool call."""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from kilnlm_runtime.answers import notations

NAME = r"[A-Za-z0-9_.:/-]{1,128}"  # of a tool
ARGUMENTS_FIRST = ('{"arguments": ', ', "name": "')  # before the arguments, and before the name
_ID = re.compile("[A-Za-z0-9]{9}")


class Either:
    """The first choice is the usual one."""

    def __init__(self, *choices: "str | Pieces") -> None:
        self.choices = [(choice,) if isinstance(choice, str) else choice for choice in choices]


# Text stands for itself, and a pattern for whatever it matches.
Pieces = tuple[str | re.Pattern[str] | Either, ...]


@dataclass(frozen=True)
class CallFormat:
    """Calls read: opening, call, then separator and call any number of times, then closing.

    A call reads: before_name, the name, before_arguments, the arguments, after_arguments.
    """

    sign: str  # in the template's own rendering of a call to `probe`, less all white space
    # The text with which the first call starts, and enough of it that prose about calls has none.
    triggers: tuple[str, ...]  # NAME stands for each tool's
    before_name: Pieces = ()
    before_arguments: Pieces = ()
    after_arguments: Pieces = ()
    opening: Pieces = ()
    separator: Pieces | None = None  # None: one call in a turn
    closing: Pieces = ()
    notation: notations.Notation | None = None  # of the arguments, if not JSON
    unmarked: bool = False  # a call is bare JSON: known by a tool's name, at the start of the answer
    either_order: bool = False  # a call is a JSON object, whose arguments may come before its name
    acceptable: Callable[[dict[str, Any]], dict[str, Any]] = dict  # mends a message for the template

    @cached_property
    def head(self) -> re.Pattern[str]:
        """Finds a call's name and the start of its arguments, in text that fits the format."""
        return re.compile(
            f"{_pattern(self.before_name)}({NAME}){_pattern(self.before_arguments)}{self._start}"
        )

    @property
    def _start(self) -> str:
        return f"(?={re.escape((self.notation or notations.JSON).opening or '<')})"

    def name_first(self, text: str) -> str | None:
        """The text, with its next call turned round if need be. None while that call has not ended."""
        at, head = text.find(ARGUMENTS_FIRST[0]), self.head.search(text)
        if not self.either_order or at < 0 or (head and head.start() < at):
            return text
        rest = text[at + len(ARGUMENTS_FIRST[0]) :]
        end = notations.ObjectEnd().find(rest)
        if not end or not (name := re.match(f'{ARGUMENTS_FIRST[1]}({NAME})"', rest[end:])):
            return None
        return f'{{"name": "{name[1]}", "arguments": {rest[:end]}{rest[end + name.end() :]}'

    def triggers_for(self, names: Sequence[str]) -> list[str]:
        return list({trigger.replace("NAME", name) for trigger in self.triggers for name in names})

    def literals(self) -> str:
        pieces = self.opening + self.before_name + self.before_arguments + self.after_arguments + self.closing
        return " ".join([*_literals(pieces), *(self.notation.quotes if self.notation else ())])

    def write(self, functions: Sequence[dict[str, Any]]) -> str:
        """For a template that leaves earlier calls out."""
        calls = []
        for function in functions:
            given = function["arguments"]
            keyed = self.notation.write(given) if self.notation and isinstance(given, dict) else None
            before = (*self.before_name, function["name"], *self.before_arguments)
            calls.append(
                _usual((*before, keyed or json.dumps(given, ensure_ascii=False), *self.after_arguments))
            )
        return _usual((*self.opening, _usual(self.separator or ()).join(calls), *self.closing))


def _pattern(pieces: Pieces) -> str:
    def one(piece: str | re.Pattern[str] | Either) -> str:
        if isinstance(piece, Either):
            return f"(?:{'|'.join(map(_pattern, piece.choices))})"
        return re.escape(piece) if isinstance(piece, str) else piece.pattern

    return "".join(map(one, pieces))


def _literals(pieces: Pieces) -> list[str]:
    nested = [choice for piece in pieces if isinstance(piece, Either) for choice in piece.choices]
    return [piece for piece in pieces if isinstance(piece, str)] + [
        t for each in nested for t in _literals(each)
    ]


def _usual(pieces: Pieces) -> str:
    return "".join(_usual(p.choices[0]) if isinstance(p, Either) else str(p) for p in pieces)


def _spaced(text: str) -> Either:
    """Part of a JSON object, which a model may also write tight, or on several lines."""
    gap = r"(?: ?|\n[ \t]{0,8})"
    return Either(text, (re.compile(text.replace("{", r"\{ ").replace(" ", gap)),))


def _with_short_ids(message: dict[str, Any]) -> dict[str, Any]:
    def short(given: object) -> str:
        fits = _ID.fullmatch(str(given))
        return fits[0] if fits else hashlib.sha256(ascii(given).encode()).hexdigest()[:9]

    if message["role"] == "tool":
        return message | {"tool_call_id": short(message.get("tool_call_id"))}
    if calls := message.get("tool_calls"):
        return message | {"tool_calls": [call | {"id": short(call.get("id"))} for call in calls]}
    return message


HERMES = CallFormat(  # Qwen 2.5 and 3, Granite 4 and many fine-tunes; also the generic form
    sign='<tool_call>{"name":"probe","arguments":',
    triggers=tuple(f"<tool_call>{gap}{{{next}" for gap in ("", " ", "\n", "\n\n") for next in '" \n'),
    before_name=("<tool_call>", Either("\n", (), " ", "\n\n"), _spaced('{"name": "')),
    before_arguments=(_spaced('", "arguments": '),),
    after_arguments=(Either("}", "\n}"), Either("\n", (), " "), "</tool_call>"),
    separator=(Either("\n", "\n\n", ()),),
)
QWEN_TAGS = CallFormat(  # Qwen 3.5 and Qwen3-Coder
    sign="<tool_call><function=probe>",
    triggers=("<tool_call>\n<function=", "<tool_call><function=", "<function=NAME>\n<parameter="),
    # Qwen3-Coder may skip the first tag.
    before_name=(Either(("<tool_call>", Either("\n", ())), ()), "<function="),
    before_arguments=(">\n",),
    after_arguments=("\n</tool_call>",),
    separator=HERMES.separator,
    notation=notations.TAGS,
)
LLAMA_3 = CallFormat(
    sign='{"name":"probe","parameters":',
    triggers=('{"name": "NAME"', '{"name":"NAME"', '{"type": "function", "name": "NAME"'),
    before_name=(Either('{"name": "', '{"name":"', '{"type": "function", "name": "'),),
    before_arguments=(_spaced('", "parameters": '),),
    after_arguments=("}",),
    unmarked=True,
)
GRANITE_3 = CallFormat(
    sign="<|tool_call|>followedby",
    # 3.1's template asks for the first, and it writes the second.
    triggers=("<|tool_call|>", "<tool_call>[", "<tool_call> ["),
    opening=(Either("<|tool_call|>", "<tool_call>"), Either("[", " [")),
    before_name=('{"name": "',),
    before_arguments=('", "arguments": ',),
    after_arguments=("}",),
    separator=(", ",),
    closing=("]",),
    either_order=True,
)
MISTRAL_LIST = replace(  # Mistral 7B v0.3 and NeMo
    GRANITE_3,
    sign='[TOOL_CALLS][{"name":"probe","arguments":',
    triggers=("[TOOL_CALLS]",),
    opening=("[TOOL_CALLS]", Either("[", " [")),
    after_arguments=(Either("}", (', "id": "', _ID, '"}')),),
    either_order=False,
    acceptable=_with_short_ids,
)
MISTRAL_ARGS = CallFormat(  # Devstral and Ministral 3
    sign="[TOOL_CALLS]probe[ARGS]",
    triggers=("[TOOL_CALLS]",),
    before_name=("[TOOL_CALLS]",),
    before_arguments=("[ARGS]",),
    separator=(),
    acceptable=_with_short_ids,
)
MISTRAL_IDS = replace(  # Mistral Small 3.2
    MISTRAL_ARGS, sign="[TOOL_CALLS]probe[CALL_ID]", before_arguments=("[CALL_ID]", _ID, "[ARGS]")
)
GEMMA_4 = CallFormat(
    sign="<|tool_call>call:probe{",
    triggers=("<|tool_call>call:",),
    before_name=("<|tool_call>call:",),
    after_arguments=("<tool_call|>",),
    separator=(),
    notation=notations.GEMMA,
)
LFM2 = CallFormat(
    sign="Listoftools:",
    triggers=("<|tool_call_start|>[",),
    opening=("<|tool_call_start|>[",),
    separator=(Either(", ", ","),),
    closing=("]<|tool_call_end|>",),
    notation=notations.PYTHON,
)
HARMONY = CallFormat(  # gpt-oss, which names the tool before its channel or after it
    sign="to=functions.probe<|channel|>",
    triggers=("to=functions.",),  # in a header
    before_name=(Either("<|channel|>commentary ", "<|channel|>analysis ", " ", ()), "to=functions."),
    before_arguments=(
        Either((), "<|channel|>commentary", "<|channel|>analysis"),
        Either((Either(" <|constrain|>", "<|constrain|>", " "), Either("json", "code")), ()),
        "<|message|>",
    ),
)

FORMATS = (
    HERMES,
    QWEN_TAGS,
    LLAMA_3,
    GRANITE_3,
    MISTRAL_LIST,
    MISTRAL_ARGS,
    MISTRAL_IDS,
    GEMMA_4,
    LFM2,
    HARMONY,
)
