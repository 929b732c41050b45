"""The archive's one parameter: every weight of a step, in order of first use."""

from collections.abc import Iterator

import numpy as np

from kilnlm_toolchain.backend import Parameter
from kilnlm_toolchain.cuda import formats
from kilnlm_toolchain.step import Embed, Step, linears
from kilnlm_toolchain.tensors import Weight, WeightSource, row_blocks

PARAMETER = "weights"
ALIGNMENT = 256  # a span of floats, so a vector's padding reaches as far as a matrix's


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


class WeightLayout:
    def __init__(self, step: Step) -> None:
        self._matrices = {linear.matrix for op in step.ops for linear in linears(op)}
        self._matrices |= {op.table for op in step.ops if isinstance(op, Embed)}
        self.offsets: dict[Weight, int] = {}
        self.size = 0
        for tensor in step.tensors:
            self.offsets[tensor] = self.size
            self.size += aligned(self._size(tensor))

    def parameter(self, source: WeightSource) -> Parameter:
        blocks = (block for tensor in self.offsets for block in self.blocks(tensor, source))
        return Parameter(PARAMETER, self.size, blocks)

    def blocks(self, tensor: Weight, source: WeightSource) -> Iterator[np.ndarray]:
        for start, stop in row_blocks(tensor, formats.TILE):
            raw = source.read(tensor.name, start, stop)
            yield formats.pack(tensor, raw) if tensor in self._matrices else raw
        yield np.zeros(-self._size(tensor) % ALIGNMENT, np.uint8)

    def _size(self, tensor: Weight) -> int:
        return formats.packed_size(tensor) if tensor in self._matrices else tensor.size
