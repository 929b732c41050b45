"""Writes the Lark grammar of calls to some tools, in a model's format."""

import json
import re
from collections.abc import Callable

from kilnlm_runtime.answers.call_formats import ARGUMENTS_FIRST, CallFormat, Either, Pieces
from kilnlm_runtime.answers.notations import Keyed, is_bare_text
from kilnlm_runtime.answers.plain_schemas import (
    Schema,
    branches,
    is_plain_list,
    is_plain_object,
    is_plain_text,
)
from kilnlm_runtime.answers.schemas import LAYOUT
from kilnlm_runtime.answers.tools import Tools

_DEEPEST = 6  # below this, values are JSON, which also ends a schema that refers to itself
_WORDS = {"boolean": ("true", "false", "True", "False"), "null": ("null", "None")}


class CallGrammar:
    def __init__(self, tools: Tools, format: CallFormat, literal: Callable[[str], str]) -> None:
        """`literal` gives the Lark for a text, which may name control tokens."""
        self._literal, self._names = literal, dict[str, str]()
        named, turned = [], []
        for name, schema in tools.callable.items():
            self._root, self._values = schema, dict[tuple[int, int], str]()
            arguments = (format.notation and self._object(schema, format.notation, 0)) or self._json(schema)
            named.append(f"{self._pieces((name, *format.before_arguments))} {arguments}")
            turned.append(arguments + " " + json.dumps(f'{ARGUMENTS_FIRST[1]}{name}"'))
        orders = [f"{self._pieces(format.before_name)} {self._either(named)}"]
        if format.either_order:
            orders.append(f"{literal(ARGUMENTS_FIRST[0])} {self._either(turned)}")
        call = self._rule(f"{self._either(orders)} {self._pieces(format.after_arguments)}")
        more = f"({self._pieces(format.separator)} {call})*" if format.separator is not None else ""
        calls = f"{call} {more}" if tools.parallel else call
        self.start = f"{self._pieces(format.opening)} {calls} {self._pieces(format.closing)}"

    def rules(self) -> str:
        return "\n".join(f"{name}: {body}" for body, name in self._names.items())

    def _rule(self, body: str, kind: str = "rule") -> str:
        return self._names.setdefault(body.strip() or '""', f"{kind}_{len(self._names)}")

    def _either(self, choices: list[str]) -> str:
        return self._rule(" | ".join(choice.strip() or '""' for choice in choices))

    def _pieces(self, pieces: Pieces) -> str:
        return " ".join(
            self._literal(piece)
            if isinstance(piece, str)
            else self._either(list(map(self._pieces, piece.choices)))
            if isinstance(piece, Either)
            else f"/{piece.pattern}/"
            for piece in pieces
        )

    def _json(self, schema: Schema) -> str:
        if schema is not self._root:  # its references are to the whole, which goes along under another name
            if '"$ref"' in json.dumps(schema):
                text = json.dumps({"allOf": [schema], "$defs": {"whole": self._root}})
                schema = json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/whole'))
            schema = schema | {"x-guidance": LAYOUT}
        return self._rule(f"%json {json.dumps(schema)}")

    def _object(self, schema: Schema, notation: Keyed, depth: int) -> str | None:
        if not is_plain_object(schema):
            return None
        names = list(schema.get("properties", ()))
        # From the last key back: what may follow a key, and what may follow the opening.
        after_one, after_none = "", [""]
        for name in reversed(sorted(names, key=str.lower) if notation.sorted_keys else names):
            value = self._value(schema["properties"][name], notation, depth)
            entry, optional = (
                f"{self._literal(notation.key.format(name))} {value}",
                name not in schema.get("required", ()),
            )
            after_none = [f"{entry} {after_one}", *after_none * optional]
            after_one = self._rule(
                f"({self._literal(notation.separator)} {entry}){'?' * optional} {after_one}"
            )
        return (
            f"{self._literal(notation.opening)} {self._either(after_none)} {self._literal(notation.closing)}"
        )

    def _value(self, schema: Schema, notation: Keyed, depth: int) -> str:
        if (key := (id(schema), depth)) not in self._values:  # many references may lead to one schema
            self._values[key] = (
                self._written(schema, notation, depth) if depth < _DEEPEST else self._json(schema)
            )
        return self._values[key]

    def _written(self, schema: Schema, notation: Keyed, depth: int) -> str:
        choices, written = branches(schema, self._root), []
        for choice in choices:
            if is_plain_text(choice) and (notation.quote or is_bare_text(choices)):
                written.append(self._text(choice, notation.quote, notation.quote or notation.after_value))
                written += [self._json(choice)] if notation.quote == "'" else []  # Python has both quotes
            else:
                written.append(
                    f"{self._not_text(choice, notation, depth)} {self._literal(notation.after_value)}"
                )
        return self._either(written)

    def _not_text(self, schema: Schema, notation: Keyed, depth: int) -> str:
        if len(schema) == 1 and (words := _WORDS.get(str(schema.get("type")))):
            return self._either(list(map(self._literal, words)))
        if schema.keys() == {"enum"} and None in schema["enum"]:
            return self._either([self._json(schema), '"None"'])
        if notation.quote and is_plain_list(schema):
            item, least = self._value(schema["items"], notation, depth + 1), schema.get("minItems", 0)
            more = f"{{{max(least - 1, 0)},{schema['maxItems'] - 1 if 'maxItems' in schema else ''}}}"
            return f'"[" ({item} ({self._literal(notation.separator)} {item}){more}){"?" * (least == 0)} "]"'
        return (notation.nests and self._object(schema, notation, depth + 1)) or self._json(schema)

    def _text(self, schema: Schema, opening: str, closing: str) -> str:
        ending = closing.rstrip("\n")
        if "enum" in schema:
            inner = " | ".join(json.dumps(text) for text in schema["enum"])
        else:
            inner = f"/(?s:.){{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}/"
        inner = f"(({inner}) & ~/(?s:.*){_escaped(ending)}(?s:.*)/)"
        if self._literal(closing) != json.dumps(closing):  # a control token, which no terminal can hold
            return f"{self._literal(opening)} {self._rule(inner, 'TEXT')} {self._literal(closing)}"
        # One terminal, or the text would take the start of its closing for its own.
        return f"{self._literal(opening)} {self._rule(f'{inner} {json.dumps(closing)}', 'TEXT')}"


def _escaped(text: str) -> str:
    return re.sub(r"\W", lambda match: f"\\x{ord(match[0]):02x}", text)
