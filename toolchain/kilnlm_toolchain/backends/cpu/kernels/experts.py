"""A mixture of experts. Rows are grouped by expert, so each expert that any of them chose is read once.

A tile is up to EXPERT_TILE pairs of one group; `routing.py` says what those are.

    inputs:  [row][slice]                     each row's normalised input, as `operands.py` prepares it
    hidden:  [tile][slice][pair of the tile]  the gated values, prepared for the last matrix

A panel of the first matrices gives exactly one slice of `hidden`, so no phase is spent on rounding it.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from kilnlm_toolchain.backends.cpu.formats import FORMATS, PANEL
from kilnlm_toolchain.backends.cpu.kernels.frame import Frame
from kilnlm_toolchain.backends.cpu.kernels.matmul import multiply
from kilnlm_toolchain.backends.cpu.kernels.numerics import gated, load_slice
from kilnlm_toolchain.backends.cpu.kernels.operands import prepare, write_slice
from kilnlm_toolchain.backends.cpu.kernels.panels import SUM_BYTES
from kilnlm_toolchain.backends.cpu.kernels.project import Matrix
from kilnlm_toolchain.backends.cpu.kernels.routing import group, group_count, group_pairs, pair
from kilnlm_toolchain.backends.cpu.kernels.tasks import tasks
from kilnlm_toolchain.backends.cpu.language import kernel, loop, when
from kilnlm_toolchain.backends.cpu.machine import (
    EXPERT_TILE,
    OPERAND_BYTES,
    Form,
    machine,
    operand_count,
    row_bytes,
)
from kilnlm_toolchain.backends.cpu.values import (
    F32,
    I8,
    Value,
    ceil_div,
    constant,
    maximum,
    minimum,
    multiply_add,
)
from kilnlm_toolchain.backends.cpu.weights import locate_panel
from kilnlm_toolchain.ir.step import Gate

# Tasks for each worker. Those of the first phase are uneven, as groups are.
_OPENING_TASKS, _CLOSING_TASKS = 16, 4


@dataclass(frozen=True)
class Mixture:
    """All that is compiled into a layer's experts. A matrix is one expert's."""

    count: int
    used: int
    epsilon: float | None  # of the norm, if there is one
    matrices: tuple[Matrix, ...]  # gate, perhaps up, and down
    gate: Gate
    residual: bool

    @property
    def width(self) -> int:
        return self.matrices[-1].rows

    @property
    def input_forms(self) -> list[Form]:
        return sorted({matrix.form for matrix in self.matrices[:-1]})


class _Tile:
    def __init__(self, frame: Frame, mixture: Mixture, expert: Value, start: Value, rows: Value) -> None:
        self._frame, self._mixture, self.expert, self.start, self.rows = frame, mixture, expert, start, rows
        pair_bytes = mixture.matrices[0].panels * OPERAND_BYTES[mixture.matrices[-1].form]
        self.hidden = frame.shared + machine().expert_hidden + start * pair_bytes

    def multiply(self, which: int, weights: Value, x: Value, panel: Value) -> Value:
        """A matrix whose first expert is at `weights`; -1 is the last. Returns the place of the sums."""
        frame, matrices = self._frame, self._mixture.matrices
        matrix, columns = matrices[which], matrices[0].rows if which < 0 else self._mixture.width
        formats = [FORMATS[each.type] for each in (matrices[-1:] if which < 0 else matrices[:-1])]
        stride = sum(format.blocks(columns) * format.block_bytes for format in formats)
        own = frame.weights + weights + self.expert * (2 * matrix.panels * stride)
        strips, sums = (
            locate_panel(own, panel, matrix.panels, stride),
            frame.private + machine().sums[which % 2],
        )
        blocks, ahead = constant(FORMATS[matrix.type].blocks(columns)), constant(machine().isa.prefetch_bytes)
        for alone, chosen in ((True, self.rows.equals(1)), (False, self.rows > 1)):
            with when(chosen):
                arguments = strips.first, strips.gap, blocks, x, self.rows, sums, ahead
                multiply(alone, matrix.form, matrix.type, *arguments)
        return sums

    def result(self, which: int, sums: Value, bias: Value, panel: Value, index: Value) -> Value:
        matrix, values = self._mixture.matrices[which], (sums + index * SUM_BYTES).load(F32[PANEL])
        if not matrix.biased:
            return values
        biases = self._frame.weights + bias + self.expert * (4 * matrix.rows)
        return values + load_slice(biases, panel * PANEL, matrix.rows)


@kernel
def experts(
    place: Value,
    mixture: Mixture,
    first: Value,
    x: Value,
    norm: Value,
    routes: Value,
    out: Value,
    *offsets: Value,
) -> None:
    """`offsets` holds each matrix's and its bias's."""
    frame, width = Frame(place), mixture.width
    for task in tasks(frame, frame.rows - first + 1):
        with when(task.equals(0)):
            group_pairs(place, first, routes, mixture.count, mixture.used)
        with when(task > 0):
            row = first + task - 1
            for form in mixture.input_forms:
                source, target = frame.shared + x + row * row_bytes(width), _input(frame, width, form, row)
                weight = None if mixture.epsilon is None else frame.weights + norm
                prepare(source, constant(1), weight, target, width, mixture.epsilon or 0, form)
    _open(frame, mixture, first, *offsets[:-2])
    _close(frame, mixture, first, out, *offsets[-2:])


def _input(frame: Frame, width: int, form: Form, row: Value) -> Value:
    return (
        frame.shared
        + machine().expert_inputs[form]
        + row * (operand_count(form, width) * OPERAND_BYTES[form])
    )


def _tiles(frame: Frame, mixture: Mixture, index: Value) -> Iterator[_Tile]:
    expert, start, pairs = group(frame, index)
    for at in loop(0, pairs, EXPERT_TILE):
        yield _Tile(frame, mixture, expert, start + at, minimum(pairs - at, EXPERT_TILE))


def _open(frame: Frame, mixture: Mixture, first: Value, *offsets: Value) -> None:
    """A task is a group and a run of panels. How many groups there are may only be read inside one."""
    gate, *_, down = mixture.matrices
    most = minimum((frame.rows - first) * mixture.used, mixture.count)
    run = minimum(maximum(most * gate.panels // (_OPENING_TASKS * frame.workers), 1), gate.panels)
    runs = ceil_div(constant(gate.panels), run)
    for task in tasks(frame, most * runs):
        with when(task // runs < group_count(frame)):
            for tile in _tiles(frame, mixture, task // runs):
                operands = {form: _gather(frame, tile, mixture.width, form) for form in mixture.input_forms}
                for panel in loop(task % runs * run, minimum((task % runs + 1) * run, gate.panels)):
                    sums = [
                        tile.multiply(i, offsets[2 * i], operands[mixture.matrices[i].form], panel)
                        for i in range(len(mixture.matrices) - 1)
                    ]
                    for index in loop(0, tile.rows):
                        both = (
                            tile.result(i, own, offsets[2 * i + 1], panel, index)
                            for i, own in enumerate(sums)
                        )
                        target = tile.hidden + (panel * tile.rows + index) * OPERAND_BYTES[down.form]
                        write_slice(target, gated(mixture.gate, *both), down.form)


def _gather(frame: Frame, tile: _Tile, width: int, form: Form) -> Value:
    operands, size = frame.private + machine().operands[form], OPERAND_BYTES[form]
    for index in loop(0, tile.rows):
        source = _input(frame, width, form, pair(frame, tile.start + index)[0])
        for part in loop(0, operand_count(form, width)):
            (operands + (part * tile.rows + index) * size).store((source + part * size).load(I8[size]))
    return operands


def _close(frame: Frame, mixture: Mixture, first: Value, out: Value, weights: Value, bias: Value) -> None:
    """A task is a run of panels of all groups, so no other adds to its part of the output."""
    panels = mixture.matrices[-1].panels
    run = maximum(constant(panels) // (_CLOSING_TASKS * frame.workers), 1)

    def target(row: Value, panel: Value) -> Value:
        return frame.shared + out + row * row_bytes(mixture.width) + panel * SUM_BYTES

    for task in tasks(frame, ceil_div(constant(panels), run)):
        own = task * run, minimum((task + 1) * run, panels)
        if not mixture.residual:
            for row in loop(first, frame.rows):
                for panel in loop(*own):
                    target(row, panel).store(constant(0, F32[PANEL]))
        for number in loop(0, group_count(frame)):
            for tile in _tiles(frame, mixture, number):
                for panel in loop(*own):
                    sums = tile.multiply(-1, weights, tile.hidden, panel)
                    for index in loop(0, tile.rows):
                        row, weight = pair(frame, tile.start + index)
                        values, place = tile.result(-1, sums, bias, panel, index), target(row, panel)
                        place.store(multiply_add(values, weight, place.load(F32[PANEL])))
