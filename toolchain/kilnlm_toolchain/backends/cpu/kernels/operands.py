"""Normalise a tile of rows into a worker's private scratch, in the form that a weight format multiplies.

    floats:      [slice of 32 columns][row][32 x f32]
    pairs:       [slice of 32 columns][row][32 x bf16]
    halves:      [block of 256 columns][row][256 x i16, unused, scale f32]
    bytes:       [slice of 32 columns][row][32 x i8, scale f32, sum f32, correction i32, that of the first 16]
    short_sums:  as bytes, then a short correction for the whole slice and for each half
    nibbles:     as bytes, but each as `16 * high + low`: the lows in their place, and the highs at the end
    blocks:      [block of 256 columns][row][256 x i8, each slice's sum i16, scale f32, unused, 16 starts]

A slice's scale maps its largest magnitude to 127. `sum` is of the values that the bytes stand for.
A correction is -128 times the bytes' sum: what a dot product starts from, for weights whose zero is 128.
A short one is 2 x i16, for each pair of bytes in a word. It is for a zero of 16, and a half's for one of 32.
A block's starts are such corrections for each half of a slice and a zero of 32: short ones without VNNI.
Where the machine `lifts`, a correction also has ROUNDER's bits, so that a dot product reads as a float.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass

from kilnlm_toolchain.backends.cpu.formats import SLICE, WIDE_BLOCK, WORDS
from kilnlm_toolchain.backends.cpu.isa import SHORT_ZEROS, X86, Bytes
from kilnlm_toolchain.backends.cpu.kernels.numerics import (
    ROUNDER,
    in_halves,
    inverse_rms,
    largest_magnitude,
    load_slice,
    nearest,
    reduce_each,
    to_length,
    total,
)
from kilnlm_toolchain.backends.cpu.language import Variable, kernel, loop, opaque, stack_memory
from kilnlm_toolchain.backends.cpu.machine import OPERAND_BYTES, Form, machine, operand_columns, row_bytes
from kilnlm_toolchain.backends.cpu.values import (
    F32,
    I8,
    I16,
    I32,
    Value,
    constant,
    maximum,
    minimum,
    multiply_add,
    select,
)

FLOAT_SLICE_BYTES = OPERAND_BYTES["floats"]
_SCALE, _SUM, _CORRECTION, _FIRST_CORRECTION, _HIGH = range(SLICE, SLICE + 20, 4)
_SHORT_WHOLE, _SHORT_HALVES = _HIGH, _HIGH + 4
_SUMS, _BLOCK_SCALE, _STARTS = WIDE_BLOCK, WIDE_BLOCK + 16, WIDE_BLOCK + 32


def quantize(values: Value) -> tuple[Value, Value]:
    """A slice as integers up to 127, and their scale."""
    largest = largest_magnitude(values)
    return nearest(values, 127 / maximum(largest, 1e-30)), largest * (1 / 127)


def _correction(sums: Value) -> Value:
    return sums * -128 + constant(ROUNDER, F32).bits_as(I32) if machine().lifts else sums * -128


@dataclass(frozen=True)
class QuantizedSlice:
    place: Value

    @property
    def scale(self) -> Value:
        return (self.place + _SCALE).load(F32)

    def sums(self, count: int) -> list[Value]:
        """Of the values, in so many parts: none, one or two."""
        if count < 2:
            return [(self.place + _SUM).load(F32) for _ in range(count)]
        first = (self.place + _FIRST_CORRECTION).load(I32).signed_shift(7).to(F32) * self.scale * -1
        return [first, (self.place + _SUM).load(F32) - first]

    def parts(self, count: int) -> list[Bytes]:
        """The bytes whole, or in two halves."""
        whole, first = (
            machine().isa.spread((self.place + at).load(I32)) for at in (_CORRECTION, _FIRST_CORRECTION)
        )
        sums = {0: whole} if count == 1 else {0: first, SLICE // 2: whole - first}
        shorts = [_SHORT_WHOLE] if count == 1 else [_SHORT_HALVES, _SHORT_HALVES + 4]
        return [
            Bytes(self.place + at, sum, self.place + (_HIGH + at), self.place + short, WORDS // count)
            for (at, sum), short in zip(sums.items(), shorts, strict=True)
        ]

    def write(self, values: Value, form: Form) -> None:
        quants, scale = quantize(values)
        first, second = (total(quants.shuffle(range(at, at + SLICE // 2))) for at in (0, SLICE // 2))
        narrow = quants.to(I8)
        if form == "nibbles":  # both from -8 to 8
            high = (quants + 8).signed_shift(4).to(I8)
            (self.place + _HIGH).store(high)
            narrow -= high * 16
        if form == "short_sums":
            sums = quants.to(I16)
            for step in (1, 2, 2):  # the two bytes of a pair, then the words of each half
                sums = _add_neighbours(sums, step)
            (self.place + _SHORT_HALVES).store(sums * (-2 * SHORT_ZEROS // WORDS))
            whole = sums.shuffle([0, 1]) + sums.shuffle([2, 3])
            (self.place + _SHORT_WHOLE).store(whole * (-SHORT_ZEROS // WORDS))
        self.place.store(narrow)
        (self.place + _SCALE).store(scale)
        (self.place + _SUM).store((first + second).to(F32) * scale)
        (self.place + _CORRECTION).store(_correction(first + second))
        (self.place + _FIRST_CORRECTION).store(first * -128)


@dataclass(frozen=True)
class QuantizedBlock:
    place: Value

    @property
    def scale(self) -> Value:
        return (self.place + _BLOCK_SCALE).load(F32)

    def start(self, half: Value) -> Value:
        return machine().isa.spread((self.place + _STARTS + 4 * half).load(I32))

    def two_sums(self, pair: int) -> Value:
        return machine().isa.spread((self.place + (_SUMS + 4 * pair)).load(I32))

    def write(self, slices: Callable[[Value], Value]) -> None:
        """`slices` gives the values from a column on."""
        isa, kept = machine().isa, stack_memory(4 * WIDE_BLOCK)
        assert isinstance(isa, X86)
        magnitudes = Variable(constant(0, I32[SLICE]))
        for column in loop(0, WIDE_BLOCK, SLICE):
            (kept + 4 * column).store(values := slices(column))
            magnitudes.value = maximum(magnitudes.value, values.bits_as(I32) & 0x7FFFFFFF)
        largest = largest_magnitude(magnitudes.value.bits_as(F32))
        (self.place + _BLOCK_SCALE).store(largest * (1 / 127))
        factor, words = 127 / maximum(largest, 1e-30), I32[isa.lanes]
        for at in loop(0, WIDE_BLOCK, words.size):
            quants = nearest((kept + 4 * at).load(F32[words.size]), factor).to(I8)
            (self.place + at).store(quants)
            (kept + at).store(isa.dot_bytes(constant(0x01010101, words), quants, None))
        sums = kept.load(I32[WIDE_BLOCK // 4] if isa.vnni else I16[WIDE_BLOCK // 2])
        for _ in range(2):
            sums = _add_neighbours(sums, 1 if isa.vnni else 2)
        (self.place + _STARTS).store(sums * -32)
        while sums.type.lanes > WIDE_BLOCK // SLICE:
            sums = _add_neighbours(sums, 1)
        (self.place + _SUMS).store(sums.to(I16))


def _add_neighbours(values: Value, step: int) -> Value:
    lanes = [at for at in range(values.type.lanes) if not at & step]
    return values.shuffle(lanes) + values.shuffle([at + step for at in lanes])


@kernel
def prepare(
    x: Value, rows: Value, norm: Value | None, out: Value, width: int, epsilon: float, form: Form
) -> None:
    if machine().encodes and form == "bytes" and norm is None:
        return _prepare_together(x, rows, out, width)
    for row in loop(0, rows):
        source = x + row * row_bytes(width)
        factor = None if norm is None else inverse_rms(source, width, epsilon)

        def normed(column: Value, source: Value = source, factor: Value | None = factor) -> Value:
            values = load_slice(source, column, width)
            if norm is None or factor is None:
                return values
            return values * factor * (norm + 4 * column).load(F32[SLICE])

        for column in loop(0, width, operand_columns(form)):
            place = out + (column // operand_columns(form) * rows + row) * OPERAND_BYTES[form]
            if form == "blocks":
                QuantizedBlock(place).write(lambda at, column=column: normed(column + at))  # type: ignore[misc]
            elif form == "halves":
                _write_halves(place, normed, column, minimum(column + WIDE_BLOCK, width))
            else:
                write_slice(place, normed(column), form)


def _write_halves(place: Value, slices: Callable[[Value], Value], start: Value, end: Value) -> None:
    squares = Variable(constant(0, F32[SLICE]))
    for column in loop(start, end, SLICE):
        values = slices(column)
        squares.value = multiply_add(values, values, squares.value)
    factor = to_length(total(squares.value))
    (place + (OPERAND_BYTES["halves"] - 4)).store(1 / factor)
    for column in loop(start, end, SLICE):
        (place + 2 * (column - start)).store(nearest(slices(column), factor).to(I16))


def _prepare_together(x: Value, rows: Value, out: Value, width: int) -> None:
    """The same bytes. It takes a slice of a row for each lane, and their reductions share their steps."""
    lanes, size = machine().isa.lanes, OPERAND_BYTES["bytes"]
    factors, tails = stack_memory(4 * lanes), stack_memory(16 * lanes)

    def cut(values: Value, start: int = 0, stop: int = SLICE) -> list[Value]:
        return [values.shuffle(range(at, at + lanes)) for at in range(start, stop, lanes)]

    for first in loop(0, rows, lanes):
        own = [minimum(first + at, rows - 1) for at in range(lanes)]
        for index in loop(0, width // SLICE):
            sources = [x + row * row_bytes(width) + index * (4 * SLICE) for row in own]
            places = [out + (index * rows + row) * size for row in own]
            magnitudes = [in_halves(cut(each.load(I32[SLICE]) & 0x7FFFFFFF), maximum) for each in sources]
            largest = reduce_each(magnitudes, maximum).bits_as(F32)
            opaque(factors).store(127 / maximum(largest, 1e-30))
            halves: list[list[Value]] = [[], []]
            for at, (source, place) in enumerate(zip(sources, places, strict=True)):
                quants = nearest(source.load(F32[SLICE]), (factors + 4 * at).load(F32))
                place.store(quants.to(I8))
                for half, start in zip(halves, (0, SLICE // 2), strict=True):
                    half.append(in_halves(cut(quants, start, start + SLICE // 2), operator.add))
            early, late = (reduce_each(half, operator.add) for half in halves)
            scale = largest * (1 / 127)
            floats = scale, (early + late).to(F32) * scale
            words = [*(each.bits_as(I32) for each in floats), _correction(early + late), early * -128]
            pairs = [a.shuffle(range(2 * lanes), b) for a, b in (words[:2], words[2:])]
            order = [word * lanes + at for at in range(lanes) for word in range(4)]
            opaque(tails).store(pairs[0].shuffle(order, pairs[1]))
            for at, place in enumerate(places):
                (place + _SCALE).store((tails + 16 * at).load(I32[4]))


def write_slice(place: Value, values: Value, form: Form) -> None:
    if form == "floats":
        place.store(values)
    elif form == "pairs":
        bits = values.bits_as(I32)
        rounded = select(values.equals(values), bits + 0x7FFF + (bits >> 16 & 1), 0x7FC00000)
        place.store((rounded >> 16).to(I16))
    else:
        QuantizedSlice(place).write(values, form)
