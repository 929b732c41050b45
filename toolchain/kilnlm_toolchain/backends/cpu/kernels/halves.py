"""A tower's F16 and BF16 matrices on x86, which multiplies 16-bit integers up to twice as fast as floats.

Each block of 256 columns, of weights or of activations, is scaled to the same length and rounded. That keeps
about as many digits as f16, and bounds their dot product. Weights are rounded anew for each tile of rows.

    rounded:  [pair of columns][row of the panel][2 x i16]
"""

from kilnlm_toolchain.backends.cpu.formats import (
    FORMATS,
    PANEL,
    SLICE,
    STRIP,
    WIDE_BLOCK,
    Block,
    FloatFormat,
    Strips,
)
from kilnlm_toolchain.backends.cpu.kernels.cache_product import Product, multiply
from kilnlm_toolchain.backends.cpu.kernels.numerics import in_halves, paired, to_length
from kilnlm_toolchain.backends.cpu.kernels.panels import SUM_BYTES
from kilnlm_toolchain.backends.cpu.language import LINE, Variable, kernel, loop, prefetch_range, stack_memory
from kilnlm_toolchain.backends.cpu.machine import OPERAND_BYTES, machine
from kilnlm_toolchain.backends.cpu.values import F32, Value, ceil_div, constant, minimum, multiply_add

_SLICES, _PAIRS = WIDE_BLOCK // SLICE, SLICE // 2


@kernel
def multiply_halves(type: str, *arguments: Value) -> None:
    """It may also multiply what follows the last row, up to a multiple of 8."""
    strip, gap, slices, x, rows, sums, _ = arguments
    format, size, together = FORMATS[type], OPERAND_BYTES["halves"], machine().isa.registers // 4
    assert isinstance(format, FloatFormat)
    rounded, scales = stack_memory(WIDE_BLOCK // 2 * SUM_BYTES), stack_memory(SUM_BYTES)
    product, groups = Product("two i16", together, size, SUM_BYTES, "both"), ceil_div(rows, together)
    share = ceil_div(constant(_SLICES * format.block_bytes // LINE), groups) * LINE
    for row in loop(0, groups * together):
        (sums + row * SUM_BYTES).store(constant(0, F32[PANEL]))
    for first in loop(0, slices, _SLICES):
        place, count = Strips(strip, gap) + first * format.block_bytes, minimum(slices - first, _SLICES)
        for start in loop(0, PANEL, machine().isa.lanes):
            _round(format, place, count, start, rounded + 4 * start, scales + 4 * start)
        for group in loop(0, groups):
            for own in (0, STRIP):
                prefetch_range((place + (count * format.block_bytes + group * share)).of_row(own), share)
            operands, out = (
                x + (first // _SLICES * rows + group * together) * size,
                group * together * SUM_BYTES,
            )
            multiply(product, operands, rounded, count * _PAIRS, scales, sums + out, None, None)


def _round(
    format: FloatFormat, place: Strips, slices: Value, start: Value, out: Value, scales: Value
) -> None:
    """A vector's worth of the panel's rows."""
    isa, units = machine().isa, 2 // format.columns_per_unit

    def columns(pair: Value) -> list[Value]:
        view = Block(format, isa, place, start)  # a strip's units go on from slice to slice
        return [column for unit in range(units) for column in format.unpack(view, pair * units + unit)]

    squares = [Variable(constant(0, F32[isa.lanes])) for _ in range(4)]
    for pair in loop(0, slices * _PAIRS, 2):
        for sum, column in zip(squares, columns(pair) + columns(pair + 1), strict=True):
            sum.value = multiply_add(column, column, sum.value)
    factor = to_length(in_halves([sum.value for sum in squares], lambda a, b: a + b))
    scales.store(1 / factor)
    for pair in loop(0, slices * _PAIRS):
        low, high = columns(pair)
        (out + pair * SUM_BYTES).store(paired(low, high, factor))
