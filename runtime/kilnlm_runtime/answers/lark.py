"""Collects the rules of a grammar in llguidance's Lark."""

import json
import re
from collections.abc import Callable, Collection, Iterable

from kilnlm_runtime.answers.shapes import Budget


class Rules:
    def __init__(self, literal: Callable[[str], str], refused: Collection[str] = ()) -> None:
        """`literal` gives the Lark for a text, which may name control tokens."""
        self.literal, self.budget, self._refused = literal, Budget(), refused
        self.doubted: dict[str, None] = {}
        self._names: dict[str, str] = {}
        self._lines: list[str] = []

    def __str__(self) -> str:
        return "\n".join(self._lines)

    def define(self, name: str, choices: Iterable[str]) -> None:
        self._lines.append(f"{name}: " + " | ".join(choice.strip() or '""' for choice in choices))
        self.budget.spend(len(self._lines[-1]) // 16)

    def either(self, choices: Iterable[str], kind: str = "rule") -> str:
        body = " | ".join(choice.strip() or '""' for choice in choices)
        if (key := kind + body) not in self._names:
            self._names[key] = f"{kind}_{len(self._names)}"
            self.define(self._names[key], [body])
        return self._names[key]

    def terminal(self, body: str) -> str:
        return self.either([body], "TEXT")

    def takes(self, expression: str) -> bool:
        """For a caller's pattern or bounds. Yes, until a trial of the `doubted` has refused it."""
        self.doubted[expression] = None
        return expression not in self._refused


def any_of(texts: Iterable[str]) -> str:
    return f"({' | '.join(map(json.dumps, texts))})"


def escaped(text: str) -> str:
    """ASCII text, for a regex between slashes."""
    return re.sub(r"\W", lambda match: f"\\x{ord(match[0]):02x}", text)
