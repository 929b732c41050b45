"""The same two workloads on kilnlm and on llama.cpp. Each runs from a given position, and can be repeated."""

from collections.abc import Sequence
from typing import Protocol

from kilnlm_runtime.engine.engine import Engine, Row, sequence_rows


class Runner(Protocol):
    def prefill(self, tokens: Sequence[int], start: int) -> int:
        """Returns the next token."""

    def decode(self, token: int, start: int, steps: int) -> None:
        """Greedily."""


class KilnRunner:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def prefill(self, tokens: Sequence[int], start: int) -> int:
        self._engine.reserve(1)
        self._engine.slots.keep(0, start)
        self._engine.slots.mark(0)  # the next round starts here again
        return self._engine.prefill(sequence_rows(tokens, start=start))

    def decode(self, token: int, start: int, steps: int) -> None:
        self._engine.decode([Row(token, 0, start)], steps)
