"""The float GEMM for many rows on AVX2, whose 16 registers have room for few unpacked weights.

So the sums of up to six rows and one strip stay in registers, while the strip streams past them. Together,
the passes over a strip prefetch the next one.
"""

from collections.abc import Sequence

from kilnlm_toolchain.backends.cpu.formats import PANEL, SLICE, STRIP, Block, FloatFormat, Strips
from kilnlm_toolchain.backends.cpu.isa import X86
from kilnlm_toolchain.backends.cpu.kernels.operands import FLOAT_SLICE_BYTES
from kilnlm_toolchain.backends.cpu.language import Variable, loop, prefetch, when
from kilnlm_toolchain.backends.cpu.machine import machine
from kilnlm_toolchain.backends.cpu.values import F32, Value, ceil_div, constant, minimum, multiply_add

_ROWS = 6
_LANES = 8
_UNROLLED = 4  # units


def hold_sums(format: FloatFormat, panel: Strips, blocks: Value, x: Value, rows: Value, sums: Value) -> None:
    units = SLICE // format.columns_per_unit
    stride = ceil_div(constant(format.block_bytes // units), ceil_div(rows, _ROWS))

    def one_pass(start: Value, first: Value, count: int, coming: Variable) -> None:
        totals = [[Variable(constant(0, F32[_LANES])) for _ in range(2)] for _ in range(count)]
        for index in loop(0, blocks):
            strip = Strips(panel.of_row(start) + index * format.block_bytes, panel.gap)
            for unit in (group + n for group in loop(0, units, _UNROLLED) for n in range(_UNROLLED)):
                prefetch(coming.value)
                coming.value += stride
                _add_unit(format, strip, unit, x + (index * rows + first) * FLOAT_SLICE_BYTES, totals)
        for r, pair in enumerate(totals):
            for v, total in enumerate(pair):
                (sums + 4 * ((first + r) * PANEL + start + v * _LANES)).store(total.value)

    for start in loop(0, PANEL, STRIP):
        coming = Variable(panel.of_row(start) + blocks * format.block_bytes)
        for first in loop(0, rows, _ROWS):
            pairs = ceil_div(minimum(rows - first, _ROWS), 2)
            for count in range(2, _ROWS + 1, 2):
                with when(pairs.equals(count // 2)):
                    one_pass(start, first, count, coming)


def _add_unit(
    format: FloatFormat, strip: Strips, unit: Value, x: Value, totals: Sequence[Sequence[Variable]]
) -> None:
    isa = machine().isa
    assert isinstance(isa, X86)
    for k in range(format.columns_per_unit):
        columns = [format.unpack(Block(format, isa, strip, row), unit)[k] for row in (0, _LANES)]
        for r, pair in enumerate(totals):
            value = (x + r * FLOAT_SLICE_BYTES + 4 * (unit * format.columns_per_unit + k)).load(F32)
            for column, total in zip(columns, pair, strict=True):
                total.value = isa.settled(multiply_add(column, value, total.value))
