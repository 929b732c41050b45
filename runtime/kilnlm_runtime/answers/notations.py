"""The ways in which models write a call's arguments, and reading each back as JSON.

A grammar has checked the text by then, so a reader only has to tell its parts apart.
"""

import json
import re
from dataclasses import dataclass
from typing import Any

from kilnlm_runtime.answers.plain_schemas import Schema, branches, is_plain_text

_JSON_STRING = r'"(?:[^"\\]|\\.)*"'
_AS_JSON = {
    "True": "true",
    "False": "false",
    "None": "null",
    "(": "{",
    ")": "}",
    ",": ", ",
    ":": ": ",
    " ": "",
}


@dataclass(frozen=True)
class Keyed:
    """Named values that are not JSON. One that the notation cannot hold to its schema is JSON after all."""

    opening: str
    key: str  # with {} for the name
    after_value: str
    separator: str
    closing: str
    quote: str = ""  # around text, which has no escapes. With none, only the schema tells text from the rest
    nests: bool = False  # objects inside are written in the same way
    sorted_keys: bool = False

    def read(self, text: str, schema: Schema) -> tuple[str, int] | None:
        """The arguments as JSON and the length of their text, once that has ended."""
        if self.quote or text.startswith("{"):
            return self._transcribe(text)
        before, after = map(re.escape, self.key.split("{}"))
        entry, entries, at = (
            re.compile(f"{before}(.+?){after}(.*?){re.escape(self.after_value)}", re.S),
            [],
            0,
        )
        while match := entry.match(text, at):
            name, value, at = match[1], match[2], match.end()
            entries.append(
                f"{_string(name)}: {_unquoted(value, branches(schema['properties'][name], schema))}"
            )
        return (f"{{{', '.join(entries)}}}", at) if text.startswith("</", at) else None

    def write(self, arguments: dict[str, Any]) -> str:
        entries = (
            self.key.format(name) + _string(value) + self.after_value for name, value in arguments.items()
        )
        return self.opening + self.separator.join(entries) + self.closing

    def _transcribe(self, text: str) -> tuple[str, int] | None:
        quote, pieces, depth = re.escape(self.quote or "\0"), [], 0
        words = rf'{quote}(?P<text>.*?){quote}|{_JSON_STRING}|(?P<open>{quote}|")|(?P<key>[\w.-]+)[:=]|\w+|.'
        for word in re.finditer(words, text, re.S):
            if word.lastgroup == "open":
                return None
            if word.lastgroup:
                pieces.append(_string(word[word.lastgroup]) + ": " * (word.lastgroup == "key"))
            else:
                pieces.append(_AS_JSON.get(word[0], word[0]))
                depth += (pieces[-1] == "{") - (pieces[-1] == "}")
                if depth == 0:
                    return "".join(pieces), word.end()
        return None


TAGS = Keyed("", "<parameter={}>\n", "\n</parameter>\n", "", "")
PYTHON = Keyed("(", "{}=", "", ", ", ")", quote="'")
GEMMA = Keyed("{", "{}:", "", ",", "}", quote='<|"|>', nests=True, sorted_keys=True)


class ObjectEnd:
    """Follows a JSON object, piece by piece."""

    def __init__(self) -> None:
        self._depth, self._in_string, self._escaped = 0, False, False

    def find(self, piece: str) -> int | None:
        """The index after the object's last brace, if that is in this piece."""
        for index, character in enumerate(piece):
            if self._escaped or character == "\\":
                self._escaped = not self._escaped
            elif character == '"':
                self._in_string = not self._in_string
            elif not self._in_string and character in "{}":
                self._depth += 1 if character == "{" else -1
                if self._depth == 0:
                    return index + 1
        return None


def is_bare_text(choices: list[Schema]) -> bool:
    """Whether a value with these branches is text, or else null, in a notation with no quotes."""
    others = [choice for choice in choices if choice.get("type") != "null"]
    return bool(others) and all(map(is_plain_text, others))


def _unquoted(value: str, choices: list[Schema]) -> str:
    null = value in ("None", "null") and any(choice.get("type") == "null" for choice in choices)
    return _string(value) if is_bare_text(choices) and not null else _AS_JSON.get(value, value)


def _string(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
