"""One panel of a matrix times a tile of prepared rows: `sums[row][32] = x[row] . panel`.

`gemv` keeps one row's sums in registers and streams the weights past them. `gemm` unpacks a piece of
the panel into registers once and streams all the rows past it, so it suits any count of rows from two up.
Both read the panel once, block by block, and prefetch `ahead` bytes past the block at hand.
"""

from collections.abc import Iterator, Sequence

from kilnlm_toolchain.cpu.formats import FORMATS, PANEL, SLICE, WORDS, Block, FloatFormat, QuantFormat, Slice
from kilnlm_toolchain.cpu.isa import Quants
from kilnlm_toolchain.cpu.kernels.operands import FLOAT_SLICE_BYTES, QuantizedSlice
from kilnlm_toolchain.cpu.machine import QUANTIZED_SLICE_BYTES, machine
from kilnlm_toolchain.cpu.program import LINE, Variable, kernel, loop, prefetch
from kilnlm_toolchain.cpu.values import F32, Value, constant, multiply_add

SUM_BYTES = 4 * PANEL  # of one row
_ROWS_TOGETHER = 2  # independent chains hide the latency of a multiply-add


def _prefetch_share(block: Value, ahead: Value, size: int, index: Value | int, count: int) -> None:
    """Spread a block's prefetches over the `count` pieces of work on it, as a burst would stall."""
    lines = -(-size // (LINE * count))
    for line in range(lines):
        prefetch(block + size + ahead + index * (size // count) + line * LINE)


def _add_products(weights: Slice, rows: Sequence[QuantizedSlice], sums: Sequence[Value]) -> list[Value]:
    parts, quants = len(weights.scales), weights.quants
    words = WORDS // parts
    dots = [
        machine().isa.dots(
            Quants(quants.words[part * words : (part + 1) * words], quants.bits, quants.zero),
            [row.parts(parts)[part] for row in rows],
        )
        for part in range(parts)
    ]
    results = []
    for r, (row, sum) in enumerate(zip(rows, sums, strict=True)):
        scaled = dots[0][r].to(F32) * weights.scales[0]
        for part in range(1, parts):
            scaled = multiply_add(dots[part][r].to(F32), weights.scales[part], scaled)
        sum = multiply_add(scaled, row.scale, sum)
        results.append(sum if weights.offset is None else multiply_add(weights.offset, row.sum, sum))
    return results


def _in_pairs(count: int) -> Iterator[Value]:
    """A loop unrolled by two, since a pair of slices shares its bytes. Unrolled whole, it would spill."""
    for pair in loop(0, -(-count // 2)):
        yield from (2 * pair + odd for odd in range(min(count, 2)))


def _float_columns(format: FloatFormat, block: Block, first: Value, count: int) -> list[Value]:
    per_unit = format.columns_per_unit
    units = (first // per_unit + unit for unit in range(count // per_unit))
    return [column for unit in units for column in format.unpack(block, unit)]


@kernel
def gemv(panel: Value, blocks: Value, x: Value, rows: Value, sums: Value, ahead: Value, type: str) -> None:
    format, isa = FORMATS[type], machine().isa
    if isinstance(format, QuantFormat) and isa.lanes == 4:  # eight vectors unpacked at once would spill
        _stream_rows(format, panel, blocks, x, rows, sums, ahead, together=1)
        return
    starts = range(0, PANEL, isa.lanes)
    chain = min(8, isa.lanes)  # columns of a float format that are summed in one chain
    for row in loop(0, rows):
        totals = [Variable(constant(0, F32[isa.lanes])) for _ in starts]
        for index in loop(0, blocks):
            place = panel + index * format.block_bytes
            views = [Block(format, isa, place, start) for start in starts]
            if isinstance(format, QuantFormat):
                for part in _in_pairs(format.slices):
                    _prefetch_share(place, ahead, format.block_bytes, part, format.slices)
                    at = (index * format.slices + part) * rows + row
                    operand = QuantizedSlice(x + at * QUANTIZED_SLICE_BYTES)
                    for view, sum in zip(views, totals, strict=True):
                        (sum.value,) = _add_products(format.unpack(view, part), [operand], [sum.value])
            else:
                for first in loop(0, SLICE, chain):
                    _prefetch_share(place, ahead, format.block_bytes, first // chain, SLICE // chain)
                    values = x + (index * rows + row) * FLOAT_SLICE_BYTES + 4 * first
                    for view, sum in zip(views, totals, strict=True):
                        run = constant(0, F32[isa.lanes])
                        for k, column in enumerate(_float_columns(format, view, first, chain)):
                            run = multiply_add(column, (values + 4 * k).load(F32), run)
                        sum.value += run
        for start, sum in zip(starts, totals, strict=True):
            (sums + row * SUM_BYTES + 4 * start).store(sum.value)


@kernel
def gemm(panel: Value, blocks: Value, x: Value, rows: Value, sums: Value, ahead: Value, type: str) -> None:
    """With an odd count of rows it also multiplies whatever follows the last, into a spare row of `sums`."""
    _stream_rows(FORMATS[type], panel, blocks, x, rows, sums, ahead, _ROWS_TOGETHER)


def _stream_rows(
    format: FloatFormat | QuantFormat,
    panel: Value,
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
            for part in loop(0, format.slices):
                _prefetch_share(place, ahead, format.block_bytes, part, format.slices)
                operands = x + (index * format.slices + part) * rows * QUANTIZED_SLICE_BYTES
                _add_quantized_slice(format, place, part, operands, rows, sums, together)
        else:
            _add_float_slice(format, place, x + index * rows * FLOAT_SLICE_BYTES, rows, sums, ahead)


def _add_quantized_slice(
    format: QuantFormat, place: Value, part: Value, x: Value, rows: Value, sums: Value, count: int
) -> None:
    isa = machine().isa
    vectors = isa.quant_registers // WORDS
    for start in loop(0, PANEL, vectors * isa.lanes):
        starts = [start + vector * isa.lanes for vector in range(vectors)]
        slices = [format.unpack(Block(format, isa, place, at), part) for at in starts]
        for first in loop(0, rows, count):
            together = [first + r for r in range(count)]
            operands = [QuantizedSlice(x + row * QUANTIZED_SLICE_BYTES) for row in together]
            places = [[sums + row * SUM_BYTES + 4 * at for row in together] for at in starts]
            results = [
                _add_products(weights, operands, [target.load(F32[isa.lanes]) for target in targets])
                for weights, targets in zip(slices, places, strict=True)
            ]
            _store_all(places, results)


def _add_float_slice(
    format: FloatFormat, place: Value, x: Value, rows: Value, sums: Value, ahead: Value
) -> None:
    isa = machine().isa
    vectors = 2
    depth = isa.registers // 2 // vectors
    for column in loop(0, SLICE, depth):
        _prefetch_share(place, ahead, format.block_bytes, column // depth, SLICE // depth)
        for start in loop(0, PANEL, vectors * isa.lanes):
            starts = [start + vector * isa.lanes for vector in range(vectors)]
            columns = [_float_columns(format, Block(format, isa, place, at), column, depth) for at in starts]
            for first in loop(0, rows, _ROWS_TOGETHER):
                together = [first + r for r in range(_ROWS_TOGETHER)]
                places = [[sums + row * SUM_BYTES + 4 * at for row in together] for at in starts]
                results = [[target.load(F32[isa.lanes]) for target in targets] for targets in places]
                for k in range(depth):
                    for r, row in enumerate(together):
                        value = (x + row * FLOAT_SLICE_BYTES + 4 * column + 4 * k).load(F32)
                        for v in range(vectors):
                            results[v][r] = multiply_add(columns[v][k], value, results[v][r])
                _store_all(places, results)


def _store_all(places: Sequence[Sequence[Value]], results: Sequence[Sequence[Value]]) -> None:
    """Stores come last, or LLVM would reload every activation after each."""
    for targets, values in zip(places, results, strict=True):
        for target, value in zip(targets, values, strict=True):
            target.store(value)
