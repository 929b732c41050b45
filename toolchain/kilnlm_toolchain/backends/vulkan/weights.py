"""The archive's parameters: a step's weights, in order of first use, in pieces that one allocation holds."""

from collections.abc import Iterator

import numpy as np

from kilnlm_runtime.devices.vulkan.contract import MATRICES_PARAMETER
from kilnlm_toolchain.backends.interface import Parameter
from kilnlm_toolchain.backends.tiles import TiledWeights
from kilnlm_toolchain.backends.vulkan import formats
from kilnlm_toolchain.ir.step import Step
from kilnlm_toolchain.ir.tensors import Weight, WeightSource

PIECE_BYTES = 1 << 30  # what every device can allocate. A larger matrix is a piece by itself.


class WeightLayout:
    def __init__(self, step: Step) -> None:
        self._tiled = TiledWeights(step, formats.TILE, formats.pack, formats.packed_size)
        self.offsets: dict[Weight, int] = {}  # in its piece
        self.piece_of: dict[Weight, int] = {}
        self.sizes = [0]
        for tensor in step.tensors:
            size = self._tiled.size(tensor)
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
            yield from self._tiled.blocks(tensor, source)


def piece_name(piece: int) -> str:
    return f"weights.{piece}"
