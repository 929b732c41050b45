"""Writes the Lark for a string in a call's arguments: bare, or in a notation's quotes."""

import json
import re

from llguidance import regex_to_lark

from kilnlm_runtime.answers.lark import Rules, any_of, escaped
from kilnlm_runtime.answers.notations import ESCAPED_QUOTES, JSON, Notation
from kilnlm_runtime.answers.schemas import FORMATS, LAYOUT
from kilnlm_runtime.answers.shapes import Schema, Shapes

_HEX = "[0-9a-fA-F]"
_UNICODE = (
    rf"u([0-9a-cefA-CEF]{_HEX}{{3}}|[dD][0-7]{_HEX}{{2}}|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}})"
)
_JSON_CHARACTER = rf'[^"\\\x00-\x1f]|\\(["\\\/bfnrt]|{_UNICODE})'


class TextGrammar:
    def __init__(self, rules: Rules, shapes: Shapes) -> None:
        self._rules, self._shapes = rules, shapes

    def quoted(self, shape: Schema, notation: Notation) -> list[str]:
        return [self._in(quote, shape, notation) for quote in notation.quotes]

    def bare(self, shape: Schema) -> str:
        """A terminal for the text itself."""
        parts = [f"/(?s:.){_lengths(shape)}/"]
        parts += [any_of(shape["enum"])] if "enum" in shape else []
        parts += [f"/{FORMATS[shape['format']]}/"] if shape.get("format") in FORMATS else []
        if pattern := shape.get("pattern"):
            self._rules.budget.spend(len(pattern))
            if self._rules.takes(found := f"/{regex_to_lark(_anywhere(pattern), 'dw')}/"):
                parts.append(found)
            else:
                self._shapes.give_up(f"the pattern {pattern}")
        return " & ".join(parts)

    def unescaped(self, quote: str, inner: str) -> str:
        """Those texts of the terminal `inner` that need no escape, in quotes."""
        held = rf"[^{quote}\\\x00-\x1f]*" if quote in ESCAPED_QUOTES else without(quote)
        return self.between(quote, f"({inner} & /{held}/)")

    def between(self, quote: str, inner: str) -> str:
        mark = self._rules.literal(quote)
        if mark != json.dumps(quote):  # a control token, which no terminal can hold
            return f"{mark} {self._rules.terminal(inner)} {mark}"
        # One terminal, or the text would take the start of its closing for its own.
        return self._rules.terminal(f"{mark} {inner} {mark}")

    def scalar(self, shape: Schema) -> str:
        """As JSON. If llguidance refuses it, then without its pattern, or else with nothing but its type."""
        shape = {key: value for key, value in shape.items() if key != "format" or value in FORMATS}
        for kept in (shape, {k: v for k, v in shape.items() if k != "pattern"}, {"type": shape["type"]}):
            if self._rules.takes(body := f"%json {json.dumps(kept | {'x-guidance': LAYOUT})}"):
                break
            self._shapes.give_up(json.dumps(shape))
        return self._rules.either([body])

    def _in(self, quote: str, shape: Schema, notation: Notation) -> str:
        if quote not in ESCAPED_QUOTES:
            return self.unescaped(quote, self.bare(shape))
        if shape.keys() == {"type", "enum"}:
            return self._rules.terminal(any_of(in_quotes(quote, text) for text in shape["enum"]))
        if shape.keys() & {"enum", "pattern"} or shape.get("format") in FORMATS:
            if quote == '"':
                return self.scalar(shape)
            if self._shapes.strict or "enum" in shape:
                return self.unescaped(quote, self.bare(shape))
            # The pattern then sees an escape as it is written, which most that allow its meaning allow too.
            return self.between(quote, rf"({self.bare(shape)} & /([^{quote}\\]|\\(?s:.))*/)")
        if notation is JSON:
            return self.between(quote, f"/({_JSON_CHARACTER}){_lengths(shape)}/")
        known = rf"""[^{quote}\\]|\\(["'\\bfnrt]|x{_HEX}{{2}}|{_UNICODE})"""
        inner = rf"""/({known}|\\[^"'\\bfnrtxu]){{{shape.get("minLength", 0)},}}/"""
        if "maxLength" in shape:  # an unknown escape is two characters
            inner = rf"({inner} & /({known}|\\){_lengths(shape)}/)"
        return self.between(quote, inner)


def in_quotes(quote: str, text: str) -> str:
    """As JSON or Python writes it. A text that holds a double quote gets single ones from `repr`."""
    return json.dumps(text, ensure_ascii=False) if quote == '"' else "'" + repr(f'"{text}')[2:]


def without(mark: str, also_first: bool = False) -> str:
    """A regex for texts that lack the mark, whose first character comes only once in it.

    `also_first` bars the rest of the mark at their start. A `~` beside a length exhausts llguidance.
    """
    first, stretch = escaped(mark[0]), ""
    for character in map(escaped, reversed(mark[1:])):
        stretch = f"([^{first}{character}][^{first}]*{stretch and f'|{character}{stretch}'})?"
    return f"{stretch if also_first else f'[^{first}]*'}({first}{stretch})*"


def _anywhere(pattern: str) -> str:
    """A schema's pattern need only be found somewhere in the text. Each branch has anchors of its own."""
    branches, depth = [list[str]()], 0
    for word in re.findall(r"\\.|\[(?:\\.|[^\\\]])*\]?|.", pattern, re.S):
        depth += (word == "(") - (word == ")")
        if word == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(word)
    return "|".join(
        "(?s:.*)" * (words[:1] != ["^"]) + f"({''.join(words)})" + "(?s:.*)" * (words[-1:] != ["$"])
        for words in branches
    )


def _lengths(shape: Schema) -> str:
    least, most = shape.get("minLength", 0), shape.get("maxLength")
    return f"{{{least},{'' if most is None else max(least, most)}}}"
