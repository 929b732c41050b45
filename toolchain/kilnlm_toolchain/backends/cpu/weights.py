"""Where each weight lies in the one parameter that holds them all.

    matrix: [band of up to 32 panels][first or second strip][panel of the band][strip]

So a worker reads two long streams at once, and a core's prefetcher keeps more lines under way than for one.
Weights follow the order of their use. The strips of a gated projection's two matrices alternate, as one task
needs both. Experts follow one another, each laid out as a matrix. Vectors are F32, padded to a panel.
"""

import itertools
from collections.abc import Iterator

import msgspec
import numpy as np

from kilnlm_toolchain.backends.cpu.formats import FORMATS, PANEL, STRIP, Strips, panel_count, strip_bytes
from kilnlm_toolchain.backends.cpu.values import Value, minimum
from kilnlm_toolchain.backends.interface import Parameter
from kilnlm_toolchain.ir.step import Embed, Experts, Op, Project, Step, linears, parts
from kilnlm_toolchain.ir.tensors import Weight, WeightSource, row_blocks

PARAMETER = "weights"
_BAND = 32  # panels
SLACK = 64  # the embedding lookup loads a whole vector to get one lane


def padded(width: int) -> int:
    return width + -width % PANEL


def locate_panel(matrix: Value, panel: Value, panels: Value | int, stride: Value | int) -> Strips:
    """`stride` is the bytes of a strip, or of one from each matrix that alternates."""
    band_start = panel // _BAND * _BAND
    return Strips(matrix + (band_start + panel) * stride, minimum(panels - band_start, _BAND) * stride)


def _matrix_groups(op: Op) -> list[tuple[Weight, ...]]:
    if isinstance(op, Embed):
        return [(op.table,)]
    matrices = tuple(x.matrix for x in (op.linears if isinstance(op, Experts) else linears(op)))
    if isinstance(op, Experts):
        return [matrices[:-1], matrices[-1:]]
    return [matrices] if isinstance(op, Project) and op.gate else [(matrix,) for matrix in matrices]


class WeightLayout:
    def __init__(self, step: Step) -> None:
        self.offsets: dict[Weight, int] = {}
        # A vector, a matrix, or matrices that alternate, with their bytes.
        self.groups: dict[tuple[Weight, ...], int] = {}
        self._heights: dict[Weight, int] = {}  # the rows of a matrix, or of each of its experts
        self._end = 0
        # A tied table lies with the head.
        for op in sorted(step.all_ops, key=lambda op: isinstance(op, Embed)):
            groups, count = _matrix_groups(op), op.count if isinstance(op, Experts) else 1
            for vector in parts(op, Weight):
                if not any(vector in group for group in groups):
                    self._place((vector,), 4 * padded(vector.columns))
            for group in groups:
                self._heights[group[0]] = height = group[0].rows // count
                self._place(group, count * padded(height) // STRIP * sum(map(strip_bytes, group)))
        self.size = self._end + SLACK

    def _place(self, group: tuple[Weight, ...], size: int) -> None:
        if group[0] not in self.offsets:
            for index, tensor in enumerate(group):
                self.offsets[tensor] = self._end + sum(map(strip_bytes, group[:index]))
            self.groups[group] = size
            self._end += size

    def is_matrix(self, group: tuple[Weight, ...]) -> bool:
        return group[0] in self._heights

    def parameter(self, source: WeightSource) -> Parameter:
        return Parameter(PARAMETER, self.size, self._blocks(source))

    def _blocks(self, source: WeightSource) -> Iterator[np.ndarray]:
        for group in self.groups:
            first = group[0]
            if not (height := self._heights.get(first)):
                yield np.pad(source.read(first.name, 0, 1)[0], (0, 4 * (-first.columns % PANEL)))
                continue
            for expert, row in itertools.product(
                range(0, first.rows, height), range(0, height, _BAND * PANEL)
            ):
                start, band = (
                    expert + row,
                    msgspec.structs.replace(first, rows=min(_BAND * PANEL, height - row)),
                )
                strips = np.empty((2, panel_count(band), sum(map(strip_bytes, group))), np.uint8)
                for low, high in row_blocks(band, PANEL):
                    packed = [
                        FORMATS[m.type].pack(source.read(m.name, start + low, start + high), m.columns)
                        for m in group
                    ]
                    place = strips.swapaxes(0, 1)[low // PANEL :][: len(packed[0])]
                    np.concatenate(packed, axis=2, out=place)
                yield strips
        yield np.zeros(SLACK, np.uint8)
