"""Each weight format, described once: its fields, and how a kernel unpacks 32 columns of it.

Layout. A matrix is cut into panels of 32 rows, a panel into two strips of 16, and a strip into the format's
blocks of columns. `weights.py` says where the strips lie.

    strip: [block][field][unit of the field][row of the strip][2 or 4 bytes]

That is GGML's own bytes, transposed so that one vector load takes the same unit from neighbouring rows.
Quants of 3, 5 and 6 bits are also regrouped, as odd_bits.py describes, and IQ1 to IQ3 as points.py does.
It loses nothing, and is the same for every CPU and schedule. It adds only padding, and a few bits to IQ1.
"""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from kilnlm_toolchain.backends.cpu import odd_bits
from kilnlm_toolchain.backends.cpu.isa import Isa
from kilnlm_toolchain.backends.cpu.points import Points
from kilnlm_toolchain.backends.cpu.values import F32, I8, I16, I32, Value, constant, select
from kilnlm_toolchain.ir.tensors import Weight
from kilnlm_toolchain.weights.blocks import FP4_LEVELS, IQ4_LEVELS, LAYOUTS, Layout
from kilnlm_toolchain.weights.codebooks import CODEBOOKS, Codebook
from kilnlm_toolchain.weights.grids import levels, read

PANEL, STRIP = 32, 16  # rows
SLICE = 32  # columns that share a scale of the activations
WORDS = SLICE // 4
WIDE_BLOCK = 256  # or so many do, on x86, if the format has `steps`

_LOW_1, _LOW_2, _LOW_4 = 0x01010101, 0x03030303, 0x0F0F0F0F


@dataclass(frozen=True)
class Field:
    name: str
    size: int  # bytes in each row's block
    unit: int = 4
    repack: Callable[[np.ndarray], list[np.ndarray]] | None = None  # from GGML's units to those stored


@dataclass(frozen=True)
class Factors:
    """A slice's weights are `scale * (quant - zero) + offset`. Of two scales or offsets, each covers half."""

    scales: Sequence[Value]
    offsets: Sequence[Value] = ()


@dataclass(frozen=True)
class Steps:
    """The integers by which a slice multiplies its block's scale, and its block's minimum."""

    scales: Sequence[Value]
    minimum: Value | None = None


@dataclass(frozen=True)
class Format:
    name: str
    columns: int  # in a block
    fields: tuple[Field, ...]  # in GGML's order

    @property
    def block_bytes(self) -> int:
        """Of a whole strip."""
        return STRIP * sum(field.size for field in self.fields)

    def blocks(self, columns: int) -> int:
        return -(-columns // self.columns)

    def pack(self, raw: np.ndarray, columns: int) -> np.ndarray:
        """GGML's rows as uint8 [panel, strip, bytes]. Rows and columns are padded with zeros."""
        strips, blocks = 2 * -(-len(raw) // PANEL), self.blocks(columns)
        padded = (strips * STRIP, blocks * self.block_bytes // STRIP)
        if raw.shape != padded:
            raw = np.pad(raw, [(0, padded[0] - raw.shape[0]), (0, padded[1] - raw.shape[1])])
        rows = raw.reshape(strips, STRIP, blocks, -1)
        packed = np.empty((strips, blocks, self.block_bytes), np.uint8)
        start = 0
        for field in self.fields:
            units = rows[..., start : start + field.size].view(f"<u{field.unit}")
            place = packed[..., STRIP * start : STRIP * (start + field.size)].view(units.dtype)
            place = place.reshape(strips, blocks, -1, STRIP, copy=False).transpose(2, 0, 1, 3)
            units = units.transpose(3, 0, 2, 1)
            if field.repack:
                np.stack(field.repack(np.ascontiguousarray(units)), out=place)
            else:
                place[...] = units
            start += field.size
        return packed.reshape(strips // 2, 2, -1)


@dataclass(frozen=True)
class Strips:
    """The same place in both strips of a panel."""

    first: Value
    gap: Value  # from there to the second

    def __add__(self, size: Value | int) -> "Strips":
        return Strips(self.first + size, self.gap)

    def of_row(self, row: Value | int) -> Value:
        return self.first + self.gap * (row // STRIP)


@dataclass(frozen=True)
class Block:
    """Reads one block of a panel: a vector's worth of its rows, from `row` on."""

    format: Format
    isa: Isa
    place: Strips
    row: Value | int
    codes: dict[Value, list[Value]] = dataclasses.field(default_factory=dict)  # of points, by slice

    def _unit(self, name: str, index: Value | int) -> Value:
        fields = self.format.fields
        at = next(i for i, field in enumerate(fields) if field.name == name)
        start = STRIP * sum(field.size for field in fields[:at])
        return self.place.of_row(self.row) + (start + (index * STRIP + self.row % STRIP) * fields[at].unit)

    def word(self, name: str, index: Value | int = 0) -> Value:
        return self._unit(name, index).load(I32[self.isa.lanes])

    def small(self, name: str) -> Value:
        """A field of one or two bytes, unsigned."""
        (unit,) = (field.unit for field in self.format.fields if field.name == name)
        return self._unit(name, 0).load((I8 if unit == 1 else I16)[self.isa.lanes]).to(I32, signed=False)

    def half(self, name: str, index: Value | int = 0) -> Value:
        return self.isa.widen_halves(self._unit(name, index).load(I16[self.isa.lanes]))


@dataclass(frozen=True)
class FloatFormat(Format):
    # The weights of one unit of the block: one column's, or two neighbours'.
    unpack: Callable[[Block, Value], list[Value]]

    @property
    def columns_per_unit(self) -> int:
        return SLICE * self.fields[0].unit // self.fields[0].size


@dataclass(frozen=True)
class QuantFormat(Format):
    """Its functions take a slice's index within the block."""

    bits: int
    zero: int
    word: Callable[[Block, Value, int], Value]  # the quants of four of the slice's columns, a byte each
    factors: Callable[[Block, Value], Factors]
    scales: int = 1  # in a slice
    steps: Callable[[Block, Value], Steps] | None = None
    points: Points | None = None

    def pack(self, raw: np.ndarray, columns: int) -> np.ndarray:
        own = self.points.pack(read(self.name, raw)).reshape(len(raw), -1) if self.points else raw
        return super().pack(own, columns)

    @property
    def slices(self) -> int:
        return self.columns // SLICE

    def words(self, block: Block, index: Value) -> list[Value]:
        return [self.word(block, index, word) for word in range(WORDS)]


def _bf16(block: Block, unit: Value) -> list[Value]:
    pair = block.word("values", unit)
    return [(pair << 16).bits_as(F32), (pair & 0xFFFF0000).bits_as(F32)]


def _nibbles(block: Block, index: Value, word: int) -> Value:
    """Byte j of a slice holds its columns j and j + 16."""
    return block.word("low", index * 4 + word % 4) >> word // 4 * 4 & _LOW_4


def _odd_word(bits: int) -> Callable[[Block, Value, int], Value]:
    def unpack(block: Block, index: Value, word: int) -> Value:
        return odd_bits.unpack(bits, lambda at: block.word("quants", index * bits + at), word)

    return unpack


def _q8_0(block: Block, _: Value, word: int) -> Value:
    return block.word("low", word) ^ _LOW_1 << 7


def _looked_up(levels: Sequence[int], zero: int = 0) -> Callable[[Block, Value, int], Value]:
    table = [level + zero for level in levels]
    return lambda block, index, word: block.isa.look_up(table, _nibbles(block, index, word))


def _q2_k(block: Block, index: Value, word: int) -> Value:
    """Each 32 bytes hold four slices, from the low bits up."""
    return block.word("low", index // 4 * WORDS + word) >> (index % 4 * 2).to(I32) & _LOW_2


def _q3_k(block: Block, index: Value, word: int) -> Value:
    return odd_bits.unpack_threes(lambda at: block.word("quants", index * 3 + at), word)


def _q4_k(block: Block, index: Value, word: int) -> Value:
    """Each 32 bytes hold two slices: one in the low nibbles, and the next in the high."""
    both, shift = block.word("low", index // 2 * WORDS + word), (index % 2 * 4).to(I32)
    # VNNI multiplies whole bytes, so the high nibbles stay where they are, under a smaller scale.
    return both & constant(_LOW_4, I32) << shift if block.isa.vnni else both >> shift & _LOW_4


def _scale(block: Block, _: Value) -> Factors:
    return Factors([block.half("scale")])


def _scale_and_minimum(block: Block, _: Value) -> Factors:
    return Factors([block.half("scale")], [block.half("minimum")])


def _k_steps(block: Block, index: Value) -> Steps:
    """Three words hold a 6-bit scale and minimum for each of eight slices."""
    scales, minimums, rest = (block.word("steps", word) for word in range(3))

    def six_bits(first: Value, low_of_last: Value) -> Value:
        four = select(index < 4, first, low_of_last & _LOW_4 | first >> 2 & _LOW_2 << 4)
        return four >> (index % 4 * 8).to(I32) & 63

    return Steps([six_bits(scales, rest)], six_bits(minimums, rest >> 4))


def _k_factors(block: Block, index: Value) -> Factors:
    assert isinstance(block.format, QuantFormat) and block.format.steps
    steps = block.format.steps(block, index)
    offsets = [] if steps.minimum is None else [block.half("minimum") * -1 * steps.minimum.to(F32)]
    return Factors([block.half("scale") * step.to(F32) for step in steps.scales], offsets)


def _q4_k_factors(block: Block, index: Value) -> Factors:
    factors = _k_factors(block, index)
    if not block.isa.vnni:
        return factors
    return Factors(
        [factors.scales[0] * select((index % 2).equals(0), constant(1, F32), 1 / 16)], factors.offsets
    )


def _q6_k_steps(block: Block, index: Value) -> Steps:
    packed = block.word("steps", index // 2)
    return Steps([(packed << (24 - 8 * i - index % 2 * 16).to(I32)).signed_shift(24) for i in range(2)])


def _q2_k_factors(block: Block, index: Value) -> Factors:
    """A byte for each half of a slice: the scale in its low nibble, and the minimum in its high."""
    packed = block.word("steps", index // 2) >> (index % 2 * 16).to(I32)
    scale, minimum = block.half("scale"), block.half("minimum") * -1
    nibbles = [(packed >> shift & 15).to(F32) for shift in range(0, 16, 4)]
    return Factors([scale * each for each in nibbles[::2]], [minimum * each for each in nibbles[1::2]])


def _q3_k_factors(block: Block, index: Value) -> Factors:
    """Sixteen 6-bit scales: their low nibbles in two words, and their top bits in a third."""
    low = block.word("steps", index // 2 % 2) >> (index // 4 * 4).to(I32) & _LOW_4
    four = low | (block.word("steps", 2) >> (index // 2 * 2).to(I32) & _LOW_2) << 4
    pair = (four >> (index % 2 * 16 + shift).to(I32) & 63 for shift in (0, 8))
    return Factors([block.half("scale") * (each - 32).to(F32) for each in pair])


def _iq4_xs_factors(block: Block, index: Value) -> Factors:
    low = block.word("steps") >> (index * 4).to(I32) & 15
    high = block.small("high_steps") >> (index * 2).to(I32) & 3
    return Factors([block.half("scale") * ((low | high << 4) - 32).to(F32)])


def _power_of_two(block: Block, _: Value) -> Factors:
    """Halved, as the levels are doubled."""
    return Factors([(block.small("exponent") << 23).bits_as(F32) * 0.5])


def _grid_format(book: Codebook) -> QuantFormat:
    points, table = Points(book.name), [level + book.zero for level in levels(book.name)]

    def word(block: Block, index: Value, word: int) -> Value:
        if index not in block.codes:
            block.codes[index] = points.codes(block.isa, block.word, index)
        return block.isa.look_up(table, block.codes[index][word])

    def factors(block: Block, index: Value) -> Factors:
        scale = block.half("scale") * book.unit
        return Factors([scale * (step * 2 + 1).to(F32) for step in points.steps(block.word, index)])

    fields = tuple(Field(name, size, min(size, 4)) for name, size in points.fields.items())
    bits = (2 * book.zero).bit_length()
    return QuantFormat(book.name, 256, fields, bits, book.zero, word, factors, book.scales, points=points)


def _quantised(name: str, *arguments: Any, **options: Any) -> QuantFormat:
    """It has GGML's fields, except that two with bits of the codes become one, "quants"."""
    layout, fields = LAYOUTS[name], {}
    for field, size in layout.fields.items():
        if layout.high and field in ("low", "high"):
            both = layout.fields["low"] + layout.fields["high"]
            fields["quants"] = Field("quants", both, repack=partial(_regrouped, layout))
        else:
            fields[field] = Field(field, size, min(size, 4))
    return QuantFormat(
        name, 8 * layout.fields["low"] // layout.low.width, (*fields.values(),), *arguments, **options
    )


def _regrouped(layout: Layout, units: np.ndarray) -> list[np.ndarray]:
    first, second = (name for name in layout.fields if name in ("low", "high"))
    words = dict(zip((first, second), np.split(units, [layout.fields[first] // 4]), strict=True))
    return odd_bits.pack(layout.bits, layout.code_words(words))


_iq4, _fp4 = _looked_up(IQ4_LEVELS, 128), _looked_up(FP4_LEVELS, 16)

_ALL: tuple[FloatFormat | QuantFormat, ...] = (
    FloatFormat("F32", 32, (Field("values", 128),), lambda b, unit: [b.word("values", unit).bits_as(F32)]),
    FloatFormat("F16", 32, (Field("values", 64, unit=2),), lambda b, unit: [b.half("values", unit)]),
    FloatFormat("BF16", 32, (Field("values", 64),), _bf16),
    _quantised("Q8_0", 8, 128, _q8_0, _scale),
    _quantised("IQ4_NL", 8, 128, _iq4, _scale),
    _quantised("IQ4_XS", 8, 128, _iq4, _iq4_xs_factors),
    _quantised("MXFP4", 5, 16, _fp4, _power_of_two),
    _quantised("Q4_0", 4, 8, _nibbles, _scale),
    _quantised("Q4_1", 4, 0, _nibbles, _scale_and_minimum),
    _quantised("Q5_0", 5, 16, _odd_word(5), _scale),
    _quantised("Q5_1", 5, 0, _odd_word(5), _scale_and_minimum),
    _quantised("Q2_K", 2, 0, _q2_k, _q2_k_factors, scales=2),
    _quantised("Q3_K", 3, 4, _q3_k, _q3_k_factors, scales=2),
    _quantised("Q4_K", 4, 0, _q4_k, _q4_k_factors, steps=_k_steps),
    _quantised("Q5_K", 5, 0, _odd_word(5), _k_factors, steps=_k_steps),
    _quantised("Q6_K", 6, 32, _odd_word(6), _k_factors, scales=2, steps=_q6_k_steps),
    *map(_grid_format, CODEBOOKS),
)
FORMATS = {format.name: format for format in _ALL}


def panel_count(matrix: Weight) -> int:
    return -(-matrix.rows // PANEL)


def strip_bytes(matrix: Weight) -> int:
    format = FORMATS[matrix.type]
    return format.blocks(matrix.columns) * format.block_bytes


def packed_bytes(tensor: Weight) -> int:
    """Without the rows that fill its last panel."""
    return tensor.rows * strip_bytes(tensor) // STRIP
