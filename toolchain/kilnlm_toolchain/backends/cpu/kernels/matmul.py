"""One panel of a matrix times a tile of prepared rows: `sums[row][32] = x[row] . panel`.

`gemv` keeps one row's sums in registers and streams the weights past them. `gemm` unpacks a piece of
the panel into registers once and streams all the rows past it, so it suits any count of rows from two up.
Without VNNI, x86 has a quantised `gemm` of its own, in short_sums.py. See also wide_blocks.py and halves.py.
Both read the panel once, block by block, and prefetch `ahead` bytes on in each strip, or at least a block.
"""

from collections.abc import Iterator, Sequence

from kilnlm_toolchain.backends.cpu.formats import (
    FORMATS,
    PANEL,
    SLICE,
    STRIP,
    WORDS,
    Block,
    Factors,
    FloatFormat,
    QuantFormat,
    Strips,
)
from kilnlm_toolchain.backends.cpu.isa import X86, Quants
from kilnlm_toolchain.backends.cpu.kernels.halves import multiply_halves
from kilnlm_toolchain.backends.cpu.kernels.held_sums import hold_sums
from kilnlm_toolchain.backends.cpu.kernels.operands import QuantizedSlice
from kilnlm_toolchain.backends.cpu.kernels.panels import (
    SUM_BYTES,
    FactorsOf,
    add_scaled,
    factors_of,
    in_pairs,
    prefetch_share,
    store_all,
)
from kilnlm_toolchain.backends.cpu.kernels.short_sums import multiply_short
from kilnlm_toolchain.backends.cpu.kernels.wide_blocks import multiply_blocks
from kilnlm_toolchain.backends.cpu.language import (
    LINE,
    Variable,
    in_groups,
    kernel,
    loop,
    prefetch,
    when,
)
from kilnlm_toolchain.backends.cpu.machine import OPERAND_BYTES, Form, machine
from kilnlm_toolchain.backends.cpu.values import F32, I1, I32, Value, constant, maximum, multiply_add
from kilnlm_toolchain.ir.schedule import FEW_ROWS

_ROWS_TOGETHER = 2  # independent chains hide the latency of a multiply-add


def _share(block: Strips, ahead: Value, size: int, index: Value | int, count: int) -> list[Value]:
    """The lines to prefetch during one of the `count` pieces of work on a block, as a burst would stall."""
    start = block + (maximum(ahead, size) + index * (size // count))
    return [(start + at).of_row(row) for at in range(0, size // count, LINE) for row in (0, STRIP)]


class _Unpacked:
    """One slice of a vector's worth of rows, in registers."""

    def __init__(self, format: QuantFormat, block: Block, index: Value, factors: Factors) -> None:
        words, each = format.words(block, index), WORDS // format.scales
        self._parts = [
            Quants(words[at : at + each], format.bits, format.zero) for at in range(0, WORDS, each)
        ]
        self._factors = factors

    def add_products(self, rows: Sequence[QuantizedSlice], sums: Sequence[Value]) -> list[Value]:
        dots = [
            machine().isa.dots(quants, [row.parts(len(self._parts))[part] for row in rows])
            for part, quants in enumerate(self._parts)
        ]
        each_row = zip(zip(*dots, strict=True), rows, sums, strict=True)
        return [add_scaled(own, self._factors, row, sum) for own, row, sum in each_row]


def _stream_block(
    format: QuantFormat,
    views: Sequence[Block],
    x: Sequence[QuantizedSlice],
    totals: Sequence[Variable],
    ahead: Value,
) -> None:
    """For 16 registers: each word is unpacked when its turn comes, and never kept."""
    isa, each = machine().isa, WORDS // format.scales
    assert isinstance(isa, X86)

    def words(index: Value, first: int) -> Iterator[list[Value]]:
        lines = _share(views[0].place, ahead, format.block_bytes, index, format.slices)
        for word in range(first, first + each):
            for line in lines[len(lines) * word // WORDS : len(lines) * (word + 1) // WORDS]:
                prefetch(line)
            yield [format.word(view, index, word) for view in views]

    indices = [constant(index) for index in range(format.slices)]
    # All at once, so that the slices share what they unpack.
    factors = [[format.factors(view, index) for view in views] for index in indices]
    for index, operand, own_factors in zip(indices, x, factors, strict=True):
        dots = [
            isa.stream_dots(words(index, part * each), format.bits, format.zero, [row])[0]
            for part, row in enumerate(operand.parts(format.scales))
        ]
        for factor, total, *own in zip(own_factors, totals, *dots, strict=True):
            total.value = isa.settled(add_scaled(own, factor, operand, total.value))


def _slice_bytes(format: FloatFormat | QuantFormat) -> int:
    return OPERAND_BYTES[machine().form(format.name, by_slice=True)]


def _operand(
    format: QuantFormat, x: Value, block: Value, part: Value | int, rows: Value, row: Value
) -> QuantizedSlice:
    """One row's activations for a slice of a block."""
    return QuantizedSlice(x + ((block * format.slices + part) * rows + row) * _slice_bytes(format))


class _Terms:
    """What a float format's instruction multiplies at a time: a column, or a pair of BF16 columns."""

    def __init__(self, format: FloatFormat) -> None:
        self._format, self._paired = format, machine().form(format.name) == "pairs"
        self.count = SLICE // 2 if self._paired else SLICE  # in a slice
        self.slice_bytes = 4 * self.count

    def weights(self, block: Block, first: Value, count: int) -> list[Value]:
        if self._paired:
            return [block.word("values", first + term) for term in range(count)]
        per_unit = self._format.columns_per_unit
        units = (first // per_unit + unit for unit in range(count // per_unit))
        return [column for unit in units for column in self._format.unpack(block, unit)]

    def activation(self, place: Value) -> Value:
        return place.load(I32 if self._paired else F32).splat(machine().isa.lanes)

    def add(self, weights: Value, activation: Value, sum: Value) -> Value:
        return (machine().isa.dot_pairs if self._paired else multiply_add)(weights, activation, sum)


def multiply(alone: bool, form: Form, type: str, *arguments: Value) -> None:
    """By `gemv` if each row is to go `alone`, and else by `gemm`. They give the same bits."""
    if form == "blocks":
        multiply_blocks(type, alone, *arguments)
    elif form == "halves":
        multiply_halves(type, *arguments)
    else:
        (gemv if alone else gemm)(type, *arguments)


@kernel
def gemv(
    type: str, strip: Value, gap: Value, blocks: Value, x: Value, rows: Value, sums: Value, ahead: Value
) -> None:
    format, isa, panel = FORMATS[type], machine().isa, Strips(strip, gap)
    if isinstance(format, QuantFormat) and isa.lanes == 4:  # eight vectors unpacked at once would spill
        if isa.sums_short:
            multiply_short(format, panel, blocks, x, rows, sums, ahead)
        else:
            _stream_rows(format, panel, blocks, x, rows, sums, ahead, together=1)
        return
    starts = range(0, PANEL, isa.lanes)
    chain = isa.lanes // 2  # terms of a float format that are unrolled
    for row in loop(0, rows):
        totals = [Variable(constant(0, F32[isa.lanes])) for _ in starts]
        for index in loop(0, blocks):
            place = panel + index * format.block_bytes
            views = [Block(format, isa, place, start) for start in starts]
            if isinstance(format, QuantFormat) and isa.registers == 16 and not format.points:
                operands = [_operand(format, x, index, part, rows, row) for part in range(format.slices)]
                _stream_block(format, views, operands, totals, ahead)
            elif isinstance(format, QuantFormat):
                for part in in_pairs(format.slices):
                    prefetch_share(place, ahead, format.block_bytes, part, format.slices)
                    operand = _operand(format, x, index, part, rows, row)
                    for view, sum in zip(views, totals, strict=True):
                        unpacked = _Unpacked(format, view, part, format.factors(view, part))
                        (sum.value,) = unpacked.add_products([operand], [sum.value])
            else:
                terms = _Terms(format)
                for first in loop(0, terms.count, chain):
                    prefetch_share(place, ahead, format.block_bytes, first // chain, terms.count // chain)
                    values = x + (index * rows + row) * terms.slice_bytes + 4 * first
                    columns = [terms.weights(view, first, chain) for view in views]
                    for k in range(chain):  # in `gemm`'s order, so that the bits are the same
                        for weights, sum in zip(columns, totals, strict=True):
                            sum.value = terms.add(weights[k], terms.activation(values + 4 * k), sum.value)
        for start, sum in zip(starts, totals, strict=True):
            (sums + row * SUM_BYTES + 4 * start).store(sum.value)


@kernel
def gemm(
    type: str, strip: Value, gap: Value, blocks: Value, x: Value, rows: Value, sums: Value, ahead: Value
) -> None:
    """With an odd count of rows it may also multiply what follows the last, into a spare row of `sums`."""
    format, panel = FORMATS[type], Strips(strip, gap)
    if isinstance(format, QuantFormat) and machine().isa.sums_short:
        multiply_short(format, panel, blocks, x, rows, sums, ahead)
        return
    streamed = constant(1, I1)
    if isinstance(format, FloatFormat) and machine().isa.lanes == 8:
        streamed = rows <= FEW_ROWS
        with when(~streamed):
            hold_sums(format, panel, blocks, x, rows, sums)
    with when(streamed):
        _stream_rows(format, panel, blocks, x, rows, sums, ahead, _ROWS_TOGETHER)


def _stream_rows(
    format: FloatFormat | QuantFormat,
    panel: Strips,
    blocks: Value,
    x: Value,
    rows: Value,
    sums: Value,
    ahead: Value,
    together: int,
) -> None:
    for row in loop(0, rows + 1):
        (sums + row * SUM_BYTES).store(constant(0, F32[PANEL]))
    for index in loop(0, blocks):
        place = panel + index * format.block_bytes
        if isinstance(format, QuantFormat):
            factors = factors_of(format, place) if machine().isa.lanes == 16 else format.factors
            for part in loop(0, format.slices):
                prefetch_share(place, ahead, format.block_bytes, part, format.slices)
                operands = x + (index * format.slices + part) * rows * _slice_bytes(format)
                _add_quantized_slice(format, place, part, factors, operands, rows, sums, together)
        else:
            _add_float_slice(format, place, x + index * rows * _slice_bytes(format), rows, sums, ahead)


def _add_quantized_slice(
    format: QuantFormat,
    place: Strips,
    part: Value,
    factors: FactorsOf,
    x: Value,
    rows: Value,
    sums: Value,
    count: int,
) -> None:
    isa = machine().isa
    vectors = isa.quant_registers // WORDS
    doubled = "avx512vnni" in isa.features and format.scales == 1  # elsewhere more sums would spill
    for start in loop(0, PANEL, vectors * isa.lanes):
        starts = [start + vector * isa.lanes for vector in range(vectors)]
        views = [Block(format, isa, place, at) for at in starts]
        slices = [_Unpacked(format, view, part, factors(view, part)) for view in views]
        for together in in_groups(rows, count, 2 * count if doubled else count):
            operands = [QuantizedSlice(x + row * _slice_bytes(format)) for row in together]
            places = [[sums + row * SUM_BYTES + 4 * at for row in together] for at in starts]
            results = [
                weights.add_products(operands, [target.load(F32[isa.lanes]) for target in targets])
                for weights, targets in zip(slices, places, strict=True)
            ]
            store_all(places, results)


def _add_float_slice(
    format: FloatFormat, place: Strips, x: Value, rows: Value, sums: Value, ahead: Value
) -> None:
    isa, terms = machine().isa, _Terms(format)
    vectors = 2
    depth = isa.registers // 2 // vectors
    for column in loop(0, terms.count, depth):
        prefetch_share(place, ahead, format.block_bytes, column // depth, terms.count // depth)
        for start in loop(0, PANEL, vectors * isa.lanes):
            starts = [start + vector * isa.lanes for vector in range(vectors)]
            columns = [terms.weights(Block(format, isa, place, at), column, depth) for at in starts]
            for first in loop(0, rows, _ROWS_TOGETHER):
                together = [first + r for r in range(_ROWS_TOGETHER)]
                places = [[sums + row * SUM_BYTES + 4 * at for row in together] for at in starts]
                results = [[target.load(F32[isa.lanes]) for target in targets] for targets in places]
                for k in range(depth):
                    for r, row in enumerate(together):
                        value = terms.activation(x + row * terms.slice_bytes + 4 * column + 4 * k)
                        for v in range(vectors):
                            results[v][r] = terms.add(columns[v][k], value, results[v][r])
                store_all(places, results)
