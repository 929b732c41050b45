"""Typed access to a model's metadata. Faults are collected, so that one refusal can name them all."""

import math
from collections.abc import Mapping
from typing import Any

from kilnlm_exporter.gguf.header import quoted


class Hyperparameters:
    """Keys are given without the architecture's prefix. A key with no default is required."""

    def __init__(self, metadata: Mapping[str, Any], architecture: str, problems: list[str]) -> None:
        self.metadata, self.architecture, self.problems = metadata, architecture, problems
        self.complete = True  # until a value has to be made up

    def get(self, key: str, default: Any = None) -> Any:
        value = self.metadata.get(f"{self.architecture}.{key}", default)
        if isinstance(value, list) and value and value.count(value[0]) == len(value):
            return value[0]  # the same in every layer
        return value

    def integer(self, key: str, default: int | None = None, least: int = 1, most: int = (1 << 31) - 1) -> int:
        value = self.get(key, default)
        if type(value) is int and least <= value <= most:
            return value
        return self._invalid(key, value, f"one whole number from {least} to {most:,}")

    def real(self, key: str, default: float | None = None, above: float = 0.0) -> float:
        value = self.get(key, default)
        if type(value) in (int, float) and math.isfinite(value) and value > above:
            return float(value)
        return above + self._invalid(key, value, f"a number above {above:g}")

    def expect(self, key: str, *supported: Any) -> None:
        """Refuse a key that is present with any other value."""
        value = self.get(key, supported[0])
        if value not in supported:
            self.problems.append(f"{self.architecture}.{key} = {quoted(value)} is not supported")

    def _invalid(self, key: str, value: Any, wanted: str) -> int:
        fault = "is missing" if value is None else f"is {quoted(value)}, not {wanted}"
        self.problems.append(f"{self.architecture}.{key} {fault}")
        self.complete = False
        return 1
