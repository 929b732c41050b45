"""The ways in which models write a call's arguments, and reading each back as JSON.

A grammar has checked the text by then, so a reader only has to tell its parts apart.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from kilnlm_runtime.answers.shapes import Schema, Shapes, type_of

ESCAPED_QUOTES = ('"', "'")  # text in any other has no escapes
_AS_JSON = {"True": "true", "False": "false", "None": "null", "(": "{", ")": "}"}
_AS_JSON |= {",": ", ", ":": ": ", "=": ": "}
_ESCAPE = re.compile(r"""(?:\\u[0-9a-fA-F]{4})+|\\x[0-9a-fA-F]{2}|\\["'\\/bfnrt]""")


@dataclass(frozen=True)
class Notation:
    """An object reads: opening, entries with commas between them, closing.

    An entry reads: before_key, the key, colon, the value, after_value.
    """

    opening: str = "{"
    before_key: str = ""
    colon: str = ":"
    after_value: str = ""  # with one, there are no commas, and only the schema tells text from the rest
    closing: str = "}"
    quotes: tuple[str, ...] = ('"',)
    bare_key: str = ""  # a pattern for the keys that need no quotes
    inner: "Notation | None" = None  # of the values, if they differ

    def read(self, text: str, schema: Schema) -> tuple[str, int] | None:
        """The arguments as JSON and the length of their text, once that has ended."""
        if not self.after_value:
            return self._transcribe(text)
        entry = re.compile(f"{self.before_key}(.*?){self.colon}(.*?){self.after_value}", re.S)
        entries, at = [], 0
        while match := entry.match(text, at):
            entries.append(match)
            at = match.end()
        if not text.startswith(self.closing, at):
            return None
        typed = (f"{_json(e[1])}: {_typed(e[2], Shapes(schema).of_argument(e[1]))}" for e in entries)
        return f"{{{', '.join(typed)}}}", at + len(self.closing)

    def write(self, arguments: dict[str, Any]) -> str:
        entries = (
            self.before_key + name + self.colon + _json(value) + self.after_value
            for name, value in arguments.items()
        )
        return self.opening + ("" if self.after_value else ", ").join(entries) + self.closing

    def _transcribe(self, text: str) -> tuple[str, int] | None:
        quote = "|".join(map(re.escape, self.quotes))
        inside = r"""(?<=["'])(?:\\.|[^\\])*?|(?<!["']).*?"""
        key = f"(?P<key>{self.bare_key})(?={self.colon})|" if self.bare_key else ""
        words = rf"(?P<quote>{quote})(?P<text>{inside})(?P=quote)|(?P<open>{quote})|{key}\w+(?:\s+\w+)*|\S"
        pieces, depth = [], 0
        for word in re.finditer(words, text, re.S):
            if word.lastgroup == "open":
                return None
            if word["quote"] in ESCAPED_QUOTES:
                pieces.append(_json(_unescaped(word["text"], word["quote"])))
            elif word.lastgroup:
                pieces.append(_json(word[word.lastgroup]))
            else:
                pieces.append(_AS_JSON.get(word[0], word[0]))
                depth += (pieces[-1] in ("{", "[")) - (pieces[-1] in ("}", "]"))
            if depth == 0:
                return "".join(pieces), word.end()
        return None


JSON = Notation()
_LITERALS = Notation(quotes=ESCAPED_QUOTES)  # Python's or JSON's
PYTHON = replace(
    _LITERALS, opening="(", colon="=", closing=")", bare_key=r"[A-Za-z0-9_.$@-]+", inner=_LITERALS
)
GEMMA = Notation(quotes=('<|"|>', *ESCAPED_QUOTES), bare_key=r"""[^:,{}\[\]<"' \t\r\n][^:,{}\[\]<"\n]*""")
TAGS = Notation("", "<parameter=", ">\n", "\n</parameter>\n", "</function>", (), r"[^>\n]+", _LITERALS)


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


def _typed(bare: str, shapes: list[Schema]) -> str:
    """Text, unless it reads as a value of another type that the schema allows."""
    kinds = {shape["type"] for shape in shapes}
    if kinds != {"string"} and (found := _LITERALS._transcribe(f"[{bare}]")) and found[1] == len(bare) + 2:
        written = found[0][1:-1]
        if "string" not in kinds:
            return written
        with suppress(ValueError, RecursionError):
            value = json.loads(written)
            json.dumps(value, allow_nan=False)
            kind = type_of(value)
            fitting = [s for s in shapes if s["type"] in (kind, "number" if kind == "integer" else kind)]
            whole = kind in ("array", "object") or len(bare.split()) == 1  # "1 2" is no 12
            if kind != "string" and whole and any(value in s.get("enum", [value]) for s in fitting):
                return written
    return _json(bare)


def _unescaped(text: str, quote: str) -> str:
    """As in Python, an unknown escape keeps its backslash."""

    def meant(escape: re.Match[str]) -> str:
        special = {"\\'": "'", "\\/": "/" if quote == '"' else "\\/"}.get(escape[0])
        return special or json.loads('"' + escape[0].replace("\\x", "\\u00") + '"')

    return _ESCAPE.sub(meant, text).encode(errors="replace").decode()


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
