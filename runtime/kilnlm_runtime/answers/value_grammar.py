"""Writes the Lark for a tool's arguments in a model's notation. An object's keys may come in any order."""

import itertools
import json
import operator
import re
from typing import Any

from kilnlm_runtime.answers.lark import Rules, any_of, escaped
from kilnlm_runtime.answers.notations import ESCAPED_QUOTES, JSON, Notation
from kilnlm_runtime.answers.shapes import Schema, Shapes, others
from kilnlm_runtime.answers.text_grammar import TextGrammar, in_quotes, without

_SPACE = r"( ?|\n[ \t]{0,40})"  # on one line or indented, but with no room to pad for ever
_COMMA = f"/,{_SPACE}/"
# A rule's parameter has a bit for each key that has come, and above those a count of the optional keys.
_BITS, _COUNT, _MOST_COUNTED = 56, "[56:64]", 255
_STARTS = {"array": r"\[", "object": r"\{", "integer": r"\-0-9", "number": r"\-0-9"}

_BOUNDS = {"minimum": operator.ge, "maximum": operator.le}
_BOUNDS |= {"exclusiveMinimum": operator.gt, "exclusiveMaximum": operator.lt}
_MANTISSAS, _EXPONENTS = {r"1(\.0)?": 1, r"[1-9](\.[0-9]+)?": 10}, range(-40, 41)  # each with its largest


class ValueGrammar:
    def __init__(self, rules: Rules, notation: Notation) -> None:
        self._rules, self._notation, self._inner = rules, notation, notation.inner or notation
        self._names: dict[tuple[str, Notation, object], str] = {}
        self._waiting: list[tuple[str, Any, Notation]] = []  # so that no schema can exhaust the stack
        self._objects = 0

    def arguments(self, shapes: Shapes) -> str:
        self._shapes, self._text = shapes, TextGrammar(self._rules, shapes)
        objects = [shape for shape in shapes.of(shapes.root) if shape["type"] == "object"]
        start = self._rules.either([self._object(shape, self._notation) for shape in objects or [{}]])
        while self._waiting:
            name, schema, notation = self._waiting.pop()
            if not (choices := shapes.of(schema)):
                shapes.give_up("a required value that nothing fits")
            write = self._bare if notation.after_value else self._written
            self._rules.define(name, write(choices or shapes.of(True)))
        return start

    def _value(self, schema: Any, notation: Notation) -> str:
        text = json.dumps(schema)
        self._rules.budget.spend(len(text) // 256)
        key = (text, notation, self._shapes if '"$ref"' in text else self._shapes.strict)
        if key not in self._names:
            self._names[key] = f"value_{len(self._names)}"
            self._waiting.append((self._names[key], schema, notation))
        return self._names[key]

    def _written(self, shapes: list[Schema]) -> list[str]:
        choices = []
        for shape in shapes:
            if shape["type"] == "string":
                choices += self._text.quoted(shape, self._inner)
            elif shape["type"] in ("boolean", "null"):
                choices.append(self._rules.terminal(self._words(shape)))
            elif shape["type"] == "array":
                choices.append(self._array(shape))
            elif shape["type"] == "object":
                choices.append(self._object(shape, self._inner))
            else:
                choices.append(self._rules.either([self._text.scalar(shape), *self._with_exponents(shape)]))
        return choices

    def _with_exponents(self, shape: Schema) -> list[str]:
        """llguidance allows none to a number with bounds, so that 1e-7 would end as 1."""
        if shape["type"] != "number" or len(shape) == 1 or shape.keys() & {"enum", "multipleOf"}:
            return []
        self._rules.budget.spend(len(_EXPONENTS))
        tests = [(test, shape[key]) for key, test in _BOUNDS.items() if key in shape]

        def fits(number: str) -> bool:
            return all(test(float(number), bound) for test, bound in tests)

        forms = []
        for sign, (digits, last) in itertools.product(("", "-"), _MANTISSAS.items()):
            powers = [n for n in _EXPONENTS if fits(f"{sign}1e{n}") and fits(f"{sign}{last}e{n}")]
            if spelled := "|".join(f"{'-' if n < 0 else '[+]?'}0?{abs(n)}" for n in powers):
                forms.append(f"/{sign}{digits}[eE]({spelled})/")
        return [self._rules.terminal(" | ".join(forms))] if forms else []

    def _words(self, shape: Schema) -> str:
        values = shape.get("enum", [None] if shape["type"] == "null" else [True, False])
        return any_of([*map(json.dumps, values), *(() if self._inner is JSON else map(repr, values))])

    def _bare(self, shapes: list[Schema]) -> list[str]:
        """A terminal holds the closing too, or the text would take the start of that for its own."""
        closing, choices = json.dumps(self._notation.after_value), []
        held = f"/{without(self._notation.after_value.rstrip(), also_first=True)}/"
        starts = "".join(_STARTS.get(shape["type"], "") for shape in shapes)
        if self._shapes.strict and starts:  # text could pass for a value that breaks its own rules
            held += f" & /([^{starts}](?s:.*))?/"
        for shape in shapes:
            if shape["type"] == "string":
                inner = f"({self._text.bare(shape)} & {held})"
                choices.append(self._rules.terminal(f"{inner} {closing}"))
            elif shape["type"] in ("boolean", "null"):
                choices.append(self._rules.terminal(f"{self._words(shape)} {closing}"))
            else:
                choices.append(f"{self._written([shape])[0]} {closing}")
        return choices

    def _array(self, shape: Schema) -> str:
        least, most, rest = shape.get("minItems", 0), shape.get("maxItems"), shape.get("items", True)
        first = shape.get("prefixItems", [])
        if not self._shapes.of(rest):
            most = len(first) if most is None else min(most, len(first))
        first, tail = (first or [rest])[:most], ""
        if most is None or most > len(first):
            counts = (max(least - len(first), 0), "" if most is None else max(least, most) - len(first))
            tail = f"({_COMMA} {self._value(rest, self._inner)}){{{counts[0]},{counts[1]}}}"
        for at in reversed(range(len(first))):
            item = f"{_COMMA * (at > 0)} {self._value(first[at], self._inner)} {tail}"
            tail = self._rules.either([item, ""] if at >= least else [item])
        return rf"/\[{_SPACE}/ {tail} /{_SPACE}\]/"

    def _object(self, shape: Schema, notation: Notation) -> str:
        required = list(dict.fromkeys(map(str, shape.get("required", ()))))
        listed = dict.fromkeys(required, others(shape)) | shape.get("properties", {})
        names = required + [name for name in list(listed)[len(required) :] if self._shapes.of(listed[name])]
        fewest, most = shape.get("minProperties", 0) - len(required), shape.get("maxProperties")
        most = None if most is None else max(most - len(required), fewest, 0)
        if len(required) > _BITS or max(fewest, most or 0) > _MOST_COUNTED:
            self._shapes.give_up(f"over {_BITS} required keys, or a count of keys over {_MOST_COUNTED}")
            required, fewest, most = required[:_BITS], 0, None
        values = notation if notation.after_value else self._inner
        entries = [f"{self._key(name, notation)} {self._value(listed[name], values)}" for name in names]
        # Left open, an object invites a small model to invent keys until the context is full.
        invited = shape.keys() & {"additionalProperties", "patternProperties"} or not shape.get("properties")
        is_open = (invited or fewest > len(names) - len(required)) and self._shapes.of(others(shape))
        unlisted = (
            f"{self._other_key(shape, list(listed), notation)} {self._value(others(shape), values)}"
            if is_open
            else ""
        )
        self._objects += 1
        entry, counted, after = (f"{word}_{self._objects}::" for word in ("entry", "counted", "after"))
        room = "true" if most is None else f"lt({_COUNT}, {most})"
        choices = [f"{unlisted} {counted}_ %if {room}"] if unlisted else []
        for bit, each in enumerate(entries):
            if bit < len(required):
                choices.append(f"{each} {after}set_bit({bit}) %if bit_clear({bit})")
            elif bit < _BITS:
                choices.append(f"{each} {counted}set_bit({bit}) %if and(bit_clear({bit}), {room})")
            else:  # which may then come twice
                choices.append(f"{each} {counted}_ %if {room}")
        if notation.after_value:
            opening, comma, closing = "", "", json.dumps(notation.closing)
        else:
            opening, comma = f"/{escaped(notation.opening)}{_SPACE}/", _COMMA
            closing = f"/{_SPACE}{escaped(notation.closing)}/"
        if not choices or (most == 0 and not required):
            return f"{opening} {closing}"
        whole = f"is_ones([0:{len(required)}])" if required else "true"
        unused = "true" if unlisted or len(names) > _BITS else f"not(is_ones([0:{len(names)}]))"
        self._rules.define(f"{entry}_", choices)
        self._rules.define(f"{counted}_", [after + (f"incr({_COUNT})" if fewest > 0 or most else "_")])
        more = f"{comma} {entry}_ %if or(not({whole}), and({unused}, {room}))"
        self._rules.define(f"{after}_", [more, f"{closing} %if and({whole}, ge({_COUNT}, {max(fewest, 0)}))"])
        return f"{opening} ({entry}0{'' if required or fewest > 0 else f' | {closing}'})"

    def _key(self, name: str, notation: Notation) -> str:
        choices = (
            [json.dumps(name)]
            if not notation.quotes or re.fullmatch(notation.bare_key or "(?!)", name)
            else []
        )
        for quote in notation.quotes:
            if quote in ESCAPED_QUOTES:
                choices.append(json.dumps(in_quotes(quote, name)))
            else:
                choices.append(self._text.between(quote, json.dumps(name)))
        return self._keyed(choices, notation)

    def _other_key(self, shape: Schema, listed: list[str], notation: Notation) -> str:
        patterns, rule = list(shape.get("patternProperties", ())), shape.get("propertyNames", {})
        if len(patterns) == 1 and not shape.get("additionalProperties"):
            rule = {"allOf": [rule, {"pattern": patterns[0]}]}
        if patterns and (listed or len(patterns) > 1 or shape.get("additionalProperties")):
            self._shapes.give_up("`patternProperties` beside other properties")
        texts = self._shapes.of({"type": "string", "allOf": [rule]}) or [{"type": "string"}]
        inner = f"({' | '.join(map(self._text.bare, texts))})" + (f" & ~{any_of(listed)}" if listed else "")
        choices = [self._rules.terminal(f"{inner} & /{notation.bare_key}/")] if notation.bare_key else []
        if listed:  # with escapes, it could spell a listed key
            choices += [self._text.unescaped(quote, inner) for quote in notation.quotes]
        else:
            choices += [choice for text in texts for choice in self._text.quoted(text, notation)]
        return self._keyed(choices, notation)

    def _keyed(self, choices: list[str], notation: Notation) -> str:
        key = self._rules.either(choices)
        if notation.after_value:
            return f"{json.dumps(notation.before_key)} {key} {json.dumps(notation.colon)}"
        return f"{key} /{notation.colon} ?/"
