"""What the kernels that multiply a panel share: its sums, its slices' factors, and prefetching."""

from collections.abc import Callable, Iterator, Sequence

from kilnlm_toolchain.backends.cpu.formats import PANEL, STRIP, Block, Factors, QuantFormat, Strips
from kilnlm_toolchain.backends.cpu.kernels.numerics import ROUNDER
from kilnlm_toolchain.backends.cpu.kernels.operands import QuantizedSlice
from kilnlm_toolchain.backends.cpu.kernels.streams import read_ahead
from kilnlm_toolchain.backends.cpu.language import loop, stack_memory
from kilnlm_toolchain.backends.cpu.machine import machine
from kilnlm_toolchain.backends.cpu.values import F32, Value, constant, maximum, multiply_add

SUM_BYTES = 4 * PANEL  # of one row
_MOST_FACTORS = 4  # of a slice
FactorsOf = Callable[[Block, Value], Factors]


def prefetch_share(block: Strips, ahead: Value, size: int, index: Value | int, count: int) -> None:
    for row in (0, STRIP):
        read_ahead((block + index * (size // count)).of_row(row), size // count, maximum(ahead, size))


def in_pairs(count: int) -> Iterator[Value]:
    """A loop unrolled by two, since a pair of slices shares its bytes. Unrolled whole, it would spill."""
    for pair in loop(0, -(-count // 2)):
        yield from (2 * pair + odd for odd in range(min(count, 2)))


def factors_of(format: QuantFormat, place: Strips) -> FactorsOf:
    """Those of a block's slices share most of their work, so they are put in a table, all at once."""
    if format.slices == 1:
        return format.factors
    isa, table = machine().isa, stack_memory(format.slices * _MOST_FACTORS * SUM_BYTES)

    def entry(row: Value | int, index: Value | int, number: int) -> Value:
        return table + (index * _MOST_FACTORS + number) * SUM_BYTES + 4 * row

    for row in loop(0, PANEL, isa.lanes):
        slices = [format.factors(Block(format, isa, place, row), constant(i)) for i in range(format.slices)]
        for index, factors in enumerate(slices):
            for number, factor in enumerate([*factors.scales, *factors.offsets]):
                entry(row, index, number).store(factor)

    def look_up(block: Block, index: Value) -> Factors:
        count = format.scales + len(slices[0].offsets)
        found = [entry(block.row, index, number).load(F32[isa.lanes]) for number in range(count)]
        return Factors(found[: format.scales], found[format.scales :])

    return look_up


def add_scaled(dots: Sequence[Value], factors: Factors, row: QuantizedSlice, sum: Value) -> Value:
    """`sum` plus a slice's product, given the integer dot product under each of its scales."""
    if machine().lifts:  # with the same bits, as an f16 scale times ROUNDER is exact
        scaled = multiply_add(dots[0].bits_as(F32), factors.scales[0], factors.scales[0] * -ROUNDER)
    else:
        scaled = dots[0].to(F32) * factors.scales[0]
    for dot, scale in zip(dots[1:], factors.scales[1:], strict=True):
        scaled = multiply_add(dot.to(F32), scale, scaled)
    sum = multiply_add(scaled, row.scale, sum)
    for offset, total in zip(factors.offsets, row.sums(len(factors.offsets)), strict=True):
        sum = multiply_add(offset, total, sum)
    return sum


def store_all(places: Sequence[Sequence[Value]], results: Sequence[Sequence[Value]]) -> None:
    """Stores come last, or LLVM would reload every activation after each."""
    for targets, values in zip(places, results, strict=True):
        for target, value in zip(targets, values, strict=True):
            target.store(value)
