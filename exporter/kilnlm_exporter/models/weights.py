"""How a forward pass gets its weights, and how running it shows which tensors a file must hold."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import msgspec
import numpy as np

from kilnlm_toolchain.tensors import Weight, WeightSource, read_floats

Shape = tuple[int, ...]  # outermost first
Shapes = dict[str, Shape]


class Derived(NamedTuple):
    """A vector that is computed at export: `compute` takes the file's vector `origin`, if it has one."""

    name: str
    size: int
    origin: str
    compute: Callable[[Any], np.ndarray]
    needs_origin: bool = True


class Weights:
    """The values of `Survey.source`, by name."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values

    def need(self, name: str, *shape: int) -> Any:
        return self._values[name]

    def find(self, name: str, *shape: int) -> Any:
        """A tensor that a file may leave out."""
        return self._values.get(name)

    def derive(self, vector: Derived) -> Any:
        return self._values[vector.name]

    def allow_fused(self, name: str, parts: Shapes) -> None:
        """A file may hold the rows of `parts` in one tensor instead."""


class Survey(Weights):
    """Notes what is asked of a file that has the tensors `names`, and answers with descriptions."""

    def __init__(self, names: Collection[str]) -> None:
        self.required: Shapes = {}
        self.optional: Shapes = {}
        self._names = names
        self._given: Shapes = {}
        self._derived: list[Derived] = []
        self._parts: dict[str, tuple[str, int]] = {}  # the fused tensor, and the part's start in it

    def need(self, name: str, *shape: int) -> Weight:
        if name not in self._parts:
            self.required[name] = shape
        return self._give(name, shape)

    def find(self, name: str, *shape: int) -> Weight | None:
        if name not in self._parts:
            self.optional[name] = shape
        return self._give(name, shape) if name in self._names or name in self._parts else None

    def derive(self, vector: Derived) -> Weight:
        (self.required if vector.needs_origin else self.optional)[vector.origin] = (vector.size,)
        self._derived.append(vector)
        return Weight(vector.name, 1, vector.size, "F32")

    def allow_fused(self, name: str, parts: Shapes) -> None:
        if name in self._names and not any(part in self._names for part in parts.keys() - {name}):
            start = 0
            for part, shape in parts.items():
                self._parts[part] = name, start
                start += shape[0]
            self.required[name] = (start, *shape[1:])

    def source(self, file: WeightSource) -> WeightSource:
        """The weights that the forward pass reads, out of a file that has passed its checks."""
        vectors = {
            vector.name: vector.compute(
                read_floats(file, vector.origin)[0] if vector.origin in file.tensors else None
            )
            for vector in self._derived
        }
        matrices = {}
        for name, shape in self._given.items():
            whole, start = self._parts.get(name, (name, 0))
            if name in self._parts and len(shape) == 1:
                vectors[name] = read_floats(file, whole)[0, start : start + shape[0]]
            else:
                matrices[name] = whole, start, math.prod(shape[:-1])
        return WithVectors(_RowRanges(file, matrices), vectors)

    def _give(self, name: str, shape: Shape) -> Weight:
        self._given[name] = shape
        return Weight(name, math.prod(shape[:-1]), shape[-1], "F32")


class _RowRanges:
    """Each tensor is given by one of the source's, its first row there, and its count of rows."""

    def __init__(self, source: WeightSource, ranges: Mapping[str, tuple[str, int, int]]) -> None:
        self._source, self._ranges = source, ranges
        self.tensors = {
            name: msgspec.structs.replace(source.tensors[whole], name=name, rows=rows)
            for name, (whole, _, rows) in ranges.items()
        }

    def read(self, name: str, start: int, stop: int) -> np.ndarray:
        whole, first, _ = self._ranges[name]
        return self._source.read(whole, first + start, first + stop)


class WithVectors:
    """A tensor source, with some F32 vectors added or replaced."""

    def __init__(self, source: WeightSource, vectors: Mapping[str, np.ndarray]) -> None:
        self._source = source
        self._vectors = {name: values.astype(np.float32) for name, values in vectors.items()}
        self.tensors = dict(source.tensors)
        self.tensors |= {name: Weight(name, 1, len(values), "F32") for name, values in vectors.items()}

    def read(self, name: str, start: int, stop: int) -> np.ndarray:
        if name in self._vectors:
            return self._vectors[name].view(np.uint8)[None][start:stop].copy()
        return self._source.read(name, start, stop)
