"""The archive's parameters: a step's weights, in order of first use, in pieces that one allocation holds."""

from collections.abc import Iterator

import msgspec
import numpy as np

from kilnlm_runtime.devices.vulkan.contract import MATRICES_PARAMETER
from kilnlm_toolchain.backends.interface import Parameter
from kilnlm_toolchain.backends.vulkan import formats
from kilnlm_toolchain.ir.step import Experts, Step
from kilnlm_toolchain.ir.table import matrices_of
from kilnlm_toolchain.ir.tensors import Weight, WeightSource, row_blocks

PIECE_BYTES = 1 << 30  # what every device can allocate. A larger matrix is a piece by itself.
_ALIGNMENT = 256  # so a vector's padding fills its last block


class WeightLayout:
    def __init__(self, step: Step) -> None:
        # How many matrices each one stacks. Every expert starts a tile.
        self._stacked = {
            matrix: op.count if isinstance(op, Experts) else 1
            for op in step.all_ops
            for matrix in matrices_of(op)
        }
        self.offsets: dict[Weight, int] = {}  # in its piece
        self.piece_of: dict[Weight, int] = {}
        self.sizes = [0]
        for tensor in step.tensors:
            size = self._size(tensor) + -self._size(tensor) % _ALIGNMENT
            if self.sizes[-1] and self.sizes[-1] + size > PIECE_BYTES:
                self.sizes.append(0)
            self.piece_of[tensor], self.offsets[tensor] = len(self.sizes) - 1, self.sizes[-1]
            self.sizes[-1] += size

    def parameters(self, source: WeightSource) -> list[Parameter]:
        none = np.zeros(4, np.int32)
        pieces = [
            Parameter(piece_name(at), size, self._blocks(at, source)) for at, size in enumerate(self.sizes)
        ]
        return [*pieces, Parameter(MATRICES_PARAMETER, none.nbytes, [none])]

    def _blocks(self, piece: int, source: WeightSource) -> Iterator[np.ndarray]:
        for tensor in (tensor for tensor, at in self.piece_of.items() if at == piece):
            one = self._one(tensor)
            for first in range(0, tensor.rows, one.rows):
                for start, stop in row_blocks(one, formats.TILE):
                    raw = source.read(tensor.name, first + start, first + stop)
                    yield formats.pack(tensor, raw) if tensor in self._stacked else raw
            yield np.zeros(-self._size(tensor) % _ALIGNMENT, np.uint8)

    def _one(self, tensor: Weight) -> Weight:
        return msgspec.structs.replace(tensor, rows=tensor.rows // self._stacked.get(tensor, 1))

    def _size(self, tensor: Weight) -> int:
        if tensor not in self._stacked:
            return tensor.size
        return self._stacked[tensor] * formats.packed_size(self._one(tensor))


def piece_name(piece: int) -> str:
    return f"weights.{piece}"
