"""Where each weight lies in the one parameter that holds them all.

Weights follow the order of their use, so a step reads the parameter from end to end. The panels of a
gated projection's two matrices alternate, as one task needs both. Vectors are F32, padded to a panel.
"""

from collections.abc import Iterator

import numpy as np

from kilnlm_toolchain.backend import Parameter
from kilnlm_toolchain.cpu.formats import FORMATS, PANEL, panel_bytes, panel_count
from kilnlm_toolchain.step import Embed, Project, Step, linears, parts
from kilnlm_toolchain.tensors import Tensor, TensorSource, row_blocks

PARAMETER = "weights"
_SLACK = 64  # the embedding lookup loads a whole vector to get one lane


def padded(width: int) -> int:
    return width + -width % PANEL


class WeightLayout:
    def __init__(self, step: Step) -> None:
        self.offsets: dict[Tensor, int] = {}
        self._groups: list[tuple[Tensor, ...]] = []  # a vector, a matrix, or matrices that alternate
        self._end = 0
        for op in sorted(step.ops, key=lambda op: isinstance(op, Embed)):  # a tied table lies with the head
            matrices = (op.table,) if isinstance(op, Embed) else tuple(x.matrix for x in linears(op))
            for vector in parts(op, Tensor):
                if vector not in matrices:
                    self._place((vector,), 4 * padded(vector.columns))
            gated = isinstance(op, Project) and op.gate
            for group in [matrices] if gated else [(matrix,) for matrix in matrices]:
                self._place(group, panel_count(group[0]) * sum(map(panel_bytes, group)))
        self._matrices = {x.matrix for op in step.ops for x in linears(op)}
        self._matrices |= {op.table for op in step.ops if isinstance(op, Embed)}
        self.size = self._end + _SLACK

    def _place(self, group: tuple[Tensor, ...], size: int) -> None:
        if group[0] not in self.offsets:
            for index, tensor in enumerate(group):
                self.offsets[tensor] = self._end + sum(map(panel_bytes, group[:index]))
            self._groups.append(group)
            self._end += size

    def parameter(self, source: TensorSource) -> Parameter:
        return Parameter(PARAMETER, self.size, self._blocks(source))

    def _blocks(self, source: TensorSource) -> Iterator[np.ndarray]:
        for group in self._groups:
            first = group[0]
            if first not in self._matrices:
                yield np.pad(source.read(first.name, 0, 1)[0], (0, 4 * (-first.columns % PANEL)))
                continue
            for start, stop in row_blocks(first, PANEL):
                panels = [FORMATS[m.type].pack(source.read(m.name, start, stop), m.columns) for m in group]
                yield panels[0] if len(panels) == 1 else np.concatenate(panels, axis=1)
        yield np.zeros(_SLACK, np.uint8)
