"""How a forward pass gets its weights, and how running it shows which tensors a file must hold."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import msgspec
import numpy as np

from kilnlm_toolchain.ir.tensors import Weight, WeightSource, read_floats

Shape = tuple[int, ...]  # outermost first
Shapes = dict[str, Shape]


class Derived(NamedTuple):
    """A vector that is computed at export, from the file's tensor `origin` of the given shape.

    If that is `optional` and absent, so is the vector, unless `without` stands in for the tensor.
    """

    name: str
    shape: Shape
    origin: str | None
    compute: Callable[[np.ndarray], np.ndarray] = np.asarray
    optional: bool = False
    without: np.ndarray | None = None


def constant(name: str, values: np.ndarray) -> Derived:
    return Derived(name, values.shape, None, without=values)


class _Part(NamedTuple):
    """Runs of `length` rows of the tensor `whole`, the first at `start` and the rest `period` apart."""

    whole: str
    start: int
    length: int
    period: int

    def rows(self, start: int, stop: int) -> np.ndarray:
        run, within = np.divmod(np.arange(start, stop), self.length)
        return self.start + run * self.period + within


class Weights:
    """The values of `Survey.source`, by name."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values

    def need(self, name: str, *shape: int) -> Any:
        return self._values[name]

    def find(self, name: str, *shape: int) -> Any:
        """A tensor that a file may leave out."""
        return self._values.get(name)

    def has(self, name: str) -> bool:
        return name in self._values

    def table(self, name: str, origin: str, rows: int, columns: int) -> Any:
        """The first `rows` of the tensor `origin`, which may be padded."""
        return self._values[name]

    def derive(self, vector: Derived) -> Any:
        return self._values.get(vector.name)

    def allow_fused(self, name: str, parts: Shapes, groups: int = 1, always: bool = False) -> None:
        """A file may hold the rows of `parts` as one tensor: a share of each in turn, `groups` times."""


class Survey(Weights):
    """Notes what is asked of a file that has the tensors `names`, and answers with descriptions."""

    def __init__(self, names: Collection[str]) -> None:
        self.required: Shapes = {}
        self.optional: Shapes = {}
        self._names = names
        self._given: dict[str, Weight] = {}
        self._derived: dict[str, Derived] = {}
        self._parts: dict[str, _Part] = {}
        self._padded: set[str] = set()

    def need(self, name: str, *shape: int) -> Weight:
        if name not in self._parts:
            self.required[name] = shape
        return self._given.setdefault(name, Weight(name, math.prod(shape[:-1]), shape[-1], "F32"))

    def find(self, name: str, *shape: int) -> Weight | None:
        if name not in self._parts:
            self.optional[name] = shape
        if not self.has(name):
            return None
        return self._given.setdefault(name, Weight(name, math.prod(shape[:-1]), shape[-1], "F32"))

    def has(self, name: str) -> bool:
        return name in self._names or name in self._parts

    def table(self, name: str, origin: str, rows: int, columns: int) -> Weight:
        self._parts[name], self.required[origin] = _Part(origin, 0, rows, rows), (rows, columns)
        self._padded.add(origin)
        return self.need(name, rows, columns)

    def unpadded(self, shapes: Shapes) -> Shapes:
        """A file's shapes, without the rows that its tables have to spare."""
        return shapes | {
            name: (min(shapes[name][0], self.required[name][0]), *shapes[name][1:])
            for name in self._padded
            if shapes.get(name)
        }

    def derive(self, vector: Derived) -> Weight | None:
        if vector.origin:
            (self.optional if vector.optional else self.required)[vector.origin] = vector.shape
        if vector.optional and vector.origin not in self._names and vector.without is None:
            return None
        self._derived[vector.name] = vector
        return Weight(vector.name, 1, math.prod(vector.shape), "F32")

    def allow_fused(self, name: str, parts: Shapes, groups: int = 1, always: bool = False) -> None:
        if always or (name in self._names and not any(part in self._names for part in parts.keys() - {name})):
            lengths = {part: math.prod(shape[:-1] or shape) // groups for part, shape in parts.items()}
            period, start = sum(lengths.values()), 0
            for part, length in lengths.items():
                self._parts[part] = _Part(name, start, length, period)
                start += length
            shape = next(iter(parts.values()))
            self.required[name] = (groups, period, shape[2]) if shape[2:] else (groups * period, *shape[1:])

    def source(self, file: WeightSource) -> WeightSource:
        """The weights that the forward pass reads, out of a file that has passed its checks."""
        vectors, others = {}, {}
        for vector in self._derived.values():
            origin = vector.origin or ""
            held: Any = read_floats(file, origin) if origin in file.tensors else vector.without
            vectors[vector.name] = vector.compute(np.reshape(held, vector.shape)).ravel()
        for name, tensor in self._given.items():
            part = self._parts.get(name)
            if part and name.endswith(".bias"):
                vectors[name] = read_floats(file, part.whole)[0, part.rows(0, tensor.columns)]
            else:
                others[name] = msgspec.structs.replace(
                    tensor, type=file.tensors[part.whole if part else name].type
                )
        return WithVectors(_WithParts(file, others, self._parts), vectors)


class _WithParts:
    def __init__(self, source: WeightSource, tensors: dict[str, Weight], parts: dict[str, _Part]) -> None:
        self._source, self.tensors, self._parts = source, tensors, parts

    def read(self, name: str, start: int, stop: int) -> np.ndarray:
        if name not in self._parts:
            return self._source.read(name, start, stop)
        rows = self._parts[name].rows(start, stop)
        return self._source.read(self._parts[name].whole, int(rows[0]), int(rows[-1]) + 1)[rows - rows[0]]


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
