"""The archive's one parameter: every weight of a step, in order of first use."""

from collections.abc import Iterator

import msgspec
import numpy as np

from kilnlm_toolchain.backends.cuda import formats
from kilnlm_toolchain.backends.interface import Parameter
from kilnlm_toolchain.ir.step import Experts, Step
from kilnlm_toolchain.ir.table import matrices_of
from kilnlm_toolchain.ir.tensors import Weight, WeightSource, row_blocks

PARAMETER = "weights"
ALIGNMENT = 256  # a span of floats, so a vector's padding reaches as far as a matrix's


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


class WeightLayout:
    def __init__(self, step: Step) -> None:
        # How many matrices each one stacks. Every expert starts a tile.
        self._stacked = {
            matrix: op.count if isinstance(op, Experts) else 1
            for op in step.all_ops
            for matrix in matrices_of(op)
        }
        self.offsets: dict[Weight, int] = {}
        self.size = 0
        for tensor in step.tensors:
            self.offsets[tensor] = self.size
            self.size += aligned(self._size(tensor))

    def parameter(self, source: WeightSource) -> Parameter:
        blocks = (block for tensor in self.offsets for block in self.blocks(tensor, source))
        return Parameter(PARAMETER, self.size, blocks)

    def blocks(self, tensor: Weight, source: WeightSource) -> Iterator[np.ndarray]:
        one = self._one(tensor)
        for first in range(0, tensor.rows, one.rows):
            for start, stop in row_blocks(one, formats.TILE):
                raw = source.read(tensor.name, first + start, first + stop)
                yield formats.pack(tensor, raw) if tensor in self._stacked else raw
        yield np.zeros(-self._size(tensor) % ALIGNMENT, np.uint8)

    def _one(self, tensor: Weight) -> Weight:
        return msgspec.structs.replace(tensor, rows=tensor.rows // self._stacked.get(tensor, 1))

    def _size(self, tensor: Weight) -> int:
        if tensor not in self._stacked:
            return tensor.size
        return self._stacked[tensor] * formats.packed_size(self._one(tensor))
