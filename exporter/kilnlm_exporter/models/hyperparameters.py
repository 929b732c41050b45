"""Typed access to a model's metadata. Faults are collected, so that one refusal can name them all."""

import math
from collections.abc import Mapping
from typing import Any

from kilnlm_exporter.gguf.header import quoted

_LARGEST = (1 << 31) - 1


class Hyperparameters:
    """Keys are given without the architecture's prefix. A key with no default is required."""

    def __init__(self, metadata: Mapping[str, Any], architecture: str, problems: list[str]) -> None:
        self.metadata, self.architecture, self.problems = metadata, architecture, problems
        self.complete = True  # until a value has to be made up
        self.used: dict[str, Any] = {}  # the part of the metadata that has been read

    def get(self, key: str, default: Any = None) -> Any:
        """An array with the same value for every layer counts as that value."""
        value = self._whole(key, default)
        if isinstance(value, list) and value and value.count(value[0]) == len(value):
            return value[0]
        return value

    def integer(self, key: str, default: int | None = None, least: int = 1, most: int = _LARGEST) -> int:
        return self._integer(key, self.get(key, default), least, most)

    def integers(self, key: str, defaults: list[int | None], least: int = 1) -> list[int]:
        """A number for each layer."""
        given = self.get(key)
        if given is None:
            each = defaults
        else:
            each = (
                given if isinstance(given, list) and len(given) == len(defaults) else [given] * len(defaults)
            )
        return [self._integer(key, value, least, _LARGEST) for value in each]

    def array(self, key: str, length: int, least: int = 0, most: int = _LARGEST) -> tuple[int, ...]:
        """The first `length` numbers of an array."""
        given = self._whole(key, None)
        if not isinstance(given, list) or len(given) < length:
            return (self._invalid(key, given, f"an array of {length} numbers"),) * length
        return tuple(self._integer(key, value, least, most) for value in given[:length])

    def outside(self, name: str, default: int) -> int:
        """A number whose key lacks the architecture's prefix."""
        if name in self.metadata:
            self.used[name] = self.metadata[name]
        return self._integer(name, self.used.get(name, default), 1, _LARGEST)

    def flags(self, key: str, depth: int) -> list[bool] | None:
        """A truth value for each layer, if the key holds an array of them."""
        given = self._whole(key, None)
        if not isinstance(given, list) or not all(value in (0, 1) for value in given):
            return None
        if len(given) != depth:
            self._invalid(key, given, f"one value for each of {depth} layers")
            return None
        return [bool(value) for value in given]

    def real(self, key: str, default: float | None = None, above: float = 0.0) -> float:
        value = self.get(key, default)
        if type(value) in (int, float) and math.isfinite(value) and value > above:
            return float(value)
        return above + self._invalid(key, value, f"a number above {above:g}")

    def scale(self, key: str, default: float = 1.0) -> float:
        """A factor for which 0 means the same as none."""
        return self.real(key) if self.get(key) else default

    def cap(self, key: str, default: float = 0.0) -> float:
        """A bound, for which 0 means none."""
        return self.real(key, default) if self.get(key, default) else 0.0

    def expect(self, key: str, *supported: Any) -> None:
        """Refuse a key that is present with any other value."""
        value = self.get(key, supported[0])
        if value not in supported:
            self.refuse(f"{self.architecture}.{key} = {quoted(value)} is not supported")

    def refuse(self, reason: str) -> None:
        if reason not in self.problems:
            self.problems.append(reason)

    def _whole(self, key: str, default: Any) -> Any:
        name = f"{self.architecture}.{key}"
        if name in self.metadata:
            self.used[name] = self.metadata[name]
        return self.used.get(name, default)

    def _integer(self, key: str, value: Any, least: int, most: int) -> int:
        if type(value) is int and least <= value <= most:
            return value
        return self._invalid(key, value, f"a whole number from {least} to {most:,}")

    def _invalid(self, key: str, value: Any, wanted: str) -> int:
        fault = "is missing" if value is None else f"is {quoted(value)}, not {wanted}"
        self.refuse(f"{self.architecture}.{key} {fault}")
        self.complete = False
        return 1
