"""A checkpoint's tensors, rearranged without being read until a block of rows is asked for."""

import bisect
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np


@dataclass(frozen=True)
class LazyTensor:
    """Rows run along the last axis, but a vector has one for each element. A wrong shape is a ValueError."""

    shape: tuple[int, ...]
    dtype: str
    read: Callable[[int, int], np.ndarray]

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1] or self.shape)

    def values(self) -> np.ndarray:
        return self.read(0, self.rows).astype(np.float32).reshape(self.shape)

    def changed(self, change: Callable[[np.ndarray], np.ndarray]) -> "LazyTensor":
        """For small tensors: it reads the whole at once."""
        return held(change(self.values()))

    def reordered(self, order: np.ndarray) -> "LazyTensor":
        if len(order) != self.rows:
            raise ValueError(f"{self.shape} does not have {len(order)} rows")
        return self._taken(order, self.shape)

    def taken(self, rows: np.ndarray) -> "LazyTensor":
        return self._taken(rows, (len(rows), self.shape[-1]))

    def with_columns(self, order: np.ndarray) -> "LazyTensor":
        if self.shape[-1:] != order.shape:
            raise ValueError(f"{self.shape} does not have {len(order)} columns")
        return replace(self, read=lambda start, stop: self.read(start, stop)[:, order])

    def split(self, alternating: bool = False) -> list["LazyTensor"]:
        """The two halves of each expert's rows, or its even and its odd ones."""
        experts, rows, columns = self.shape
        index = np.arange(self.rows).reshape((experts, -1, 2) if alternating else (experts, 2, -1))
        halves = np.moveaxis(index, 2 if alternating else 1, 0)
        return [self._taken(half.ravel(), (experts, rows // 2, columns)) for half in halves]

    def transposed(self) -> "LazyTensor":
        """Each expert's matrix."""
        experts, rows, columns = self.shape

        def expert(number: int) -> LazyTensor:
            def read(start: int, stop: int) -> np.ndarray:
                return self.read(number * rows, (number + 1) * rows).T[start:stop]

            return LazyTensor((columns, rows), self.dtype, read)

        return stacked([expert(number) for number in range(experts)])

    def _taken(self, index: np.ndarray, shape: tuple[int, ...]) -> "LazyTensor":
        def read(start: int, stop: int) -> np.ndarray:
            wanted = index[start:stop]
            return self.read(int(wanted.min()), int(wanted.max()) + 1)[wanted - wanted.min()]

        return LazyTensor(shape, self.dtype, read)


Tensors = dict[str, LazyTensor]  # by GGUF's names


def held(values: np.ndarray) -> LazyTensor:
    rows = values.astype(np.float32).reshape(-1, values.shape[-1] if values.ndim > 1 else 1)
    return LazyTensor(values.shape, "F32", lambda start, stop: rows[start:stop])


def stacked(experts: Sequence[LazyTensor]) -> LazyTensor:
    (shape,) = {each.shape for each in experts}
    return replace(end_to_end(experts), shape=(len(experts), *shape))


def end_to_end(parts: Sequence[LazyTensor]) -> LazyTensor:
    """The rows of one after those of another."""
    ((columns, dtype),) = {(each.shape[-1], each.dtype) for each in parts}
    *starts, rows = itertools.accumulate((each.rows for each in parts), initial=0)

    def read(start: int, stop: int) -> np.ndarray:
        touched = slice(bisect.bisect_right(starts, start) - 1, bisect.bisect_left(starts, stop))
        pieces = zip(parts[touched], starts[touched], strict=True)
        return np.concatenate(
            [each.read(max(start - at, 0), min(stop - at, each.rows)) for each, at in pieces]
        )

    return LazyTensor((rows, columns), dtype, read)


def side_by_side(left: LazyTensor, right: LazyTensor) -> LazyTensor:
    if (left.shape, left.dtype) != (right.shape, right.dtype):
        raise ValueError(f"{left.shape} in {left.dtype} is not {right.shape} in {right.dtype}")
    shape = (left.rows, 2 * left.shape[-1])
    return LazyTensor(shape, left.dtype, lambda *rows: np.hstack([left.read(*rows), right.read(*rows)]))


def swapped_axes(first: int, second: int, inner: int = 1, outer: int = 1) -> np.ndarray:
    """The order that turns [outer][first][second][inner] into [outer][second][first][inner]."""
    return (
        np.arange(outer * first * second * inner).reshape(outer, first, second, inner).swapaxes(1, 2).ravel()
    )
