"""Projections, with the norm before them and the bias, gate, residual or argmax after them fused in.

A task is a tile of rows times a run of panels. A worker normalises each tile for itself, which takes
less time than a phase for it would.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from kilnlm_toolchain.backends.cpu.formats import FORMATS, PANEL
from kilnlm_toolchain.backends.cpu.kernels.argmax import offer_logits
from kilnlm_toolchain.backends.cpu.kernels.frame import Frame
from kilnlm_toolchain.backends.cpu.kernels.matmul import multiply
from kilnlm_toolchain.backends.cpu.kernels.numerics import capped, gated
from kilnlm_toolchain.backends.cpu.kernels.operands import prepare
from kilnlm_toolchain.backends.cpu.kernels.panels import SUM_BYTES
from kilnlm_toolchain.backends.cpu.kernels.tasks import tasks
from kilnlm_toolchain.backends.cpu.language import LINE, Variable, kernel, loop, prefetch, stack_memory, when
from kilnlm_toolchain.backends.cpu.machine import Form, machine, row_bytes
from kilnlm_toolchain.backends.cpu.settings import Knobs
from kilnlm_toolchain.backends.cpu.values import F32, Value, ceil_div, constant, minimum, select
from kilnlm_toolchain.backends.cpu.weights import locate_panel
from kilnlm_toolchain.ir.schedule import FEW_ROWS
from kilnlm_toolchain.ir.step import Gate
from kilnlm_toolchain.module.entry_points import Output


@dataclass(frozen=True)
class Matrix:
    type: str
    rows: int
    biased: bool
    form: Form  # of the activations that it multiplies

    @property
    def panels(self) -> int:
        return -(-self.rows // PANEL)


@dataclass(frozen=True)
class Projection:
    """All that is compiled into a projection. Layers that are alike share one function."""

    columns: int
    epsilon: float | None  # of the norm, if there is one
    matrices: tuple[Matrix, ...]
    knobs: tuple[Knobs, ...]  # for 1, 2 to 8, and more rows
    gate: Gate | None = None
    residual: bool = False
    cap: float = 0.0  # on logits

    @property
    def panels(self) -> int:
        return self.matrices[0].panels if self.gate else sum(matrix.panels for matrix in self.matrices)

    def stride(self, matrix: Matrix) -> int:
        """From one panel's strip to the next panel's."""
        formats = [FORMATS[each.type] for each in (self.matrices if self.gate else [matrix])]
        return sum(format.blocks(self.columns) * format.block_bytes for format in formats)


class _Tile:
    """The rows that a worker has prepared, and how to multiply them."""

    def __init__(self, frame: Frame, projection: Projection, rows: Value) -> None:
        self.frame, self.projection, self._all_rows = frame, projection, rows
        self.start = self.rows = rows  # set for each task

    def knob(self, read: Callable[[Knobs], int]) -> Value:
        one, few, many = map(read, self.projection.knobs)
        return select(self._all_rows.equals(1), one, select(self._all_rows <= FEW_ROWS, few, many))

    def operands(self, form: Form) -> Value:
        return self.frame.private + machine().operands[form]

    def ready_output(self, out: Value, matrix: Matrix, panel: Value) -> None:
        """An encoder's rows outgrow the CPU's caches, and stores that miss would be served one by one."""
        if machine().encodes:
            for row in loop(0, self.rows):
                target = self.frame.shared + out + (self.start + row) * row_bytes(matrix.rows)
                for at in range(0, SUM_BYTES, LINE):
                    prefetch(target + panel * SUM_BYTES + at)

    def multiply(self, matrix: Matrix, weights: Value, panel: Value, buffer: int = 0) -> Value:
        """`weights` is the matrix's offset. Returns the place of the sums."""
        sums = self.frame.private + machine().sums[buffer]
        blocks = constant(FORMATS[matrix.type].blocks(self.projection.columns))
        strips = locate_panel(
            self.frame.weights + weights, panel, matrix.panels, self.projection.stride(matrix)
        )
        arguments = (strips.first, strips.gap, blocks, self.operands(matrix.form), self.rows, sums)
        chosen, ahead = (
            self.knob(lambda knobs: knobs.variant == "gemv"),
            self.knob(lambda knobs: knobs.prefetch),
        )
        for alone in (True, False):
            with when(chosen.equals(alone)):
                multiply(alone, matrix.form, matrix.type, *arguments, ahead)
        return sums


def _panels(
    frame: Frame, projection: Projection, first: Value, x: Value, norm: Value, panels: Value
) -> Iterator[tuple[_Tile, Value]]:
    """The phase of a projection over the rows from `first` on: each tile and panel that this worker gets."""
    rows = frame.rows - first
    tile = _Tile(frame, projection, rows)
    tiles = ceil_div(rows, tile.knob(lambda knobs: knobs.row_tile))
    run = tile.knob(lambda knobs: knobs.tile // PANEL)
    runs = ceil_div(panels, run)
    prepared = Variable(-1)
    for task in tasks(frame, tiles * runs):
        index = task // runs
        tile.start = first + rows * index // tiles
        tile.rows = first + rows * (index + 1) // tiles - tile.start
        with when(~prepared.value.equals(index)):
            prepared.value = index
            source = frame.shared + x + tile.start * row_bytes(projection.columns)
            weight = None if projection.epsilon is None else frame.weights + norm
            for form in sorted({matrix.form for matrix in projection.matrices}):
                out = tile.operands(form)
                prepare(source, tile.rows, weight, out, projection.columns, projection.epsilon or 0, form)
        start = task % runs * run
        for panel in loop(start, minimum(start + run, panels)):
            yield tile, panel


def _result(frame: Frame, matrix: Matrix, sums: Value, row: Value, bias: Value, panel: Value) -> Value:
    values = (sums + row * SUM_BYTES).load(F32[PANEL])
    return values + (frame.weights + bias + panel * SUM_BYTES).load(F32[PANEL]) if matrix.biased else values


@kernel
def project(
    place: Value, projection: Projection, first: Value, x: Value, norm: Value, *offsets: Value
) -> None:
    """`offsets` holds a matrix's, its bias's and its output's, for each matrix."""
    frame = Frame(place)
    linears = [offsets[at : at + 3] for at in range(0, len(offsets), 3)]
    for tile, panel in _panels(frame, projection, first, x, norm, constant(projection.panels)):
        if projection.gate:
            _gated(tile, panel, linears, projection.gate)
            continue
        start = 0
        for matrix, (weights, bias, out) in zip(projection.matrices, linears, strict=True):
            own = panel - start
            with when((own >= 0) & (own < matrix.panels)):
                tile.ready_output(out, matrix, own)
                sums = tile.multiply(matrix, weights, own)
                for row in loop(0, tile.rows):
                    target = (
                        frame.shared + out + (tile.start + row) * row_bytes(matrix.rows) + own * SUM_BYTES
                    )
                    values = _result(frame, matrix, sums, row, bias, own)
                    target.store(values + target.load(F32[PANEL]) if projection.residual else values)
            start += matrix.panels


def _gated(tile: _Tile, panel: Value, linears: Sequence[Sequence[Value]], gate: Gate) -> None:
    frame, matrices = tile.frame, tile.projection.matrices
    (_, gate_bias, out), *second = linears
    tile.ready_output(out, matrices[0], panel)
    gates, *ups = (tile.multiply(matrix, linears[i][0], panel, buffer=i) for i, matrix in enumerate(matrices))
    for row in loop(0, tile.rows):
        opening = _result(frame, matrices[0], gates, row, gate_bias, panel)
        target = frame.shared + out + (tile.start + row) * row_bytes(matrices[0].rows) + panel * SUM_BYTES
        up = _result(frame, matrices[1], ups[0], row, second[0][1], panel) if ups else None
        target.store(gated(gate, opening, up))


@kernel
def head(place: Value, projection: Projection, x: Value, norm: Value, weights: Value, bias: Value) -> None:
    frame = Frame(place)
    (matrix,) = projection.matrices
    for tile, panel in _panels(frame, projection, frame.first, x, norm, ceil_div(frame.vocabulary, PANEL)):
        sums = tile.multiply(matrix, weights, panel)
        for row in loop(0, tile.rows):
            logits = capped(_result(frame, matrix, sums, row, bias, panel), projection.cap)
            wanted = frame.output.equals(Output.LOGITS) | frame.output.equals(Output.SAMPLES)
            with when(wanted):
                target = frame.logits + 4 * ((tile.start + row - frame.first) * matrix.rows + panel * PANEL)
                _store_within(target, logits, matrix.rows - panel * PANEL)
            with when(~wanted):
                offer_logits(frame, tile.start + row, logits, panel * PANEL)


def _store_within(target: Value, values: Value, room: Value) -> None:
    with when(room >= PANEL):
        target.store(values)
    with when(room < PANEL):
        spare = stack_memory(SUM_BYTES)
        spare.store(values)
        for index in loop(0, room):
            (target + 4 * index).store((spare + 4 * index).load(F32))
