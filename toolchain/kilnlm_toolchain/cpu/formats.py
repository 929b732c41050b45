"""Each weight format, described once: its fields, and how a kernel unpacks 32 columns of it.

Layout. A matrix is cut into panels of 32 rows, a panel into two strips of 16, and a strip into the format's
blocks of columns. `weights.py` says where the strips lie.

    strip: [block][field][unit of the field][row of the strip][2 or 4 bytes]

That is GGML's own bytes, transposed so that one vector load takes the same unit from neighbouring rows.
Quants of 5 and 6 bits are also regrouped, as odd_bits.py describes.
It loses nothing, adds nothing but padding, and is the same for every CPU and schedule.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from kilnlm_toolchain.cpu import odd_bits
from kilnlm_toolchain.cpu.isa import Isa
from kilnlm_toolchain.cpu.values import F32, I16, I32, Value, select
from kilnlm_toolchain.tensors import Weight

PANEL, STRIP = 32, 16  # rows
SLICE = 32  # columns that share a scale of the activations
WORDS = SLICE // 4

_LOW_1, _LOW_2, _LOW_4 = 0x01010101, 0x03030303, 0x0F0F0F0F
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


@dataclass(frozen=True)
class Field:
    name: str
    size: int  # bytes in each row's block
    unit: int = 4
    repack: Callable[[np.ndarray], list[np.ndarray]] | None = None  # from GGML's units to those stored


@dataclass(frozen=True)
class Factors:
    """A slice's weights are `scale * (quant - zero) + offset`. With two scales, each covers half."""

    scales: Sequence[Value]
    offset: Value | None = None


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

    def _unit(self, name: str, index: Value | int) -> Value:
        fields = self.format.fields
        at = next(i for i, field in enumerate(fields) if field.name == name)
        start = STRIP * sum(field.size for field in fields[:at])
        return self.place.of_row(self.row) + (start + (index * STRIP + self.row % STRIP) * fields[at].unit)

    def word(self, name: str, index: Value | int = 0) -> Value:
        return self._unit(name, index).load(I32[self.isa.lanes])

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

    @property
    def slices(self) -> int:
        return self.columns // SLICE

    def words(self, block: Block, index: Value) -> list[Value]:
        return [self.word(block, index, word) for word in range(WORDS)]


def _bf16(block: Block, unit: Value) -> list[Value]:
    pair = block.word("values", unit)
    return [(pair << 16).bits_as(F32), (pair & 0xFFFF0000).bits_as(F32)]


def _nibbles(block: Block, _: Value, word: int) -> Value:
    """Byte j holds columns j and j + 16."""
    return block.word("low", word % 4) >> word // 4 * 4 & _LOW_4


def _odd_word(bits: int) -> Callable[[Block, Value, int], Value]:
    def unpack(block: Block, index: Value, word: int) -> Value:
        return odd_bits.unpack(bits, lambda at: block.word("quants", index * bits + at), word)

    return unpack


def _q8_0(block: Block, _: Value, word: int) -> Value:
    return block.word("values", word) ^ _LOW_1 << 7


def _iq4_nl(block: Block, index: Value, word: int) -> Value:
    return block.isa.look_up([level + 128 for level in _IQ4_LEVELS], _nibbles(block, index, word))


def _q4_k(block: Block, index: Value, word: int) -> Value:
    """Each 32 bytes hold two slices: one in the low nibbles, and the next in the high."""
    return block.word("low", index // 2 * WORDS + word) >> (index % 2 * 4).to(I32) & _LOW_4


def _scale(block: Block, _: Value) -> Factors:
    return Factors([block.half("scale")])


def _scale_and_minimum(block: Block, _: Value) -> Factors:
    return Factors([block.half("scale")], block.half("minimum"))


def _k_factors(block: Block, index: Value) -> Factors:
    """Three words hold a 6-bit scale and minimum for each of eight slices."""
    scales, minimums, rest = (block.word("scales", word) for word in range(3))

    def six_bits(first: Value, low_of_last: Value) -> Value:
        four = select(index < 4, first, low_of_last & _LOW_4 | first >> 2 & _LOW_2 << 4)
        return (four >> (index % 4 * 8).to(I32) & 63).to(F32)

    offset = block.half("minimum") * -1 * six_bits(minimums, rest >> 4)
    return Factors([block.half("scale") * six_bits(scales, rest)], offset)


def _q6_k_factors(block: Block, index: Value) -> Factors:
    packed, scale = block.word("scales", index // 2), block.half("scale")
    signed = [(packed << (24 - 8 * i - index % 2 * 16).to(I32)).signed_shift(24) for i in range(2)]
    return Factors([scale * byte.to(F32) for byte in signed])


def _pack_q5(units: np.ndarray) -> list[np.ndarray]:
    """A word with bit c for column c, then nibbles as in Q4_0."""

    def word(index: int) -> np.ndarray:
        fifths = (units[0] >> 4 * index & 15) * 0x00204081 & _LOW_1  # moves bit b to byte b
        return units[1 + index % 4] >> index // 4 * 4 & _LOW_4 | fifths << 4

    return odd_bits.pack(5, [word(index) for index in range(WORDS)])


def _pack_q5_k(units: np.ndarray) -> list[np.ndarray]:
    """32 bytes with bit s for slice s, then nibbles as in Q4_K."""
    high, low = units[:WORDS], units[WORDS:].reshape(4, WORDS, *units.shape[1:])
    slices = (low[index // 2] >> index % 2 * 4 & _LOW_4 | (high >> index & _LOW_1) << 4 for index in range(8))
    return [word for words in slices for word in odd_bits.pack(5, list(words))]


def _pack_q6_k(units: np.ndarray) -> list[np.ndarray]:
    """For each half of the block, 64 bytes of nibbles; then for each half, 32 bytes of bit pairs."""
    runs, stored = units.reshape(6, WORDS, *units.shape[1:]), []
    for half, quarter in itertools.product(range(2), range(4)):
        low = runs[2 * half + quarter % 2] >> quarter // 2 * 4 & _LOW_4
        stored += odd_bits.pack(6, list(low | (runs[4 + half] >> 2 * quarter & _LOW_2) << 4))
    return stored


_SCALE, _MINIMUM = Field("scale", 2, unit=2), Field("minimum", 2, unit=2)
_LOW, _FIVES = Field("low", 16), Field("quants", 20, repack=_pack_q5)
_K_HEAD = (_SCALE, _MINIMUM, Field("scales", 12))
_Q5_K_FIELDS = (*_K_HEAD, Field("quants", 160, repack=_pack_q5_k))
_Q6_K_FIELDS = (Field("quants", 192, repack=_pack_q6_k), Field("scales", 16), _SCALE)

FORMATS: dict[str, FloatFormat | QuantFormat] = {
    format.name: format
    for format in (
        FloatFormat(
            "F32", 32, (Field("values", 128),), lambda b, unit: [b.word("values", unit).bits_as(F32)]
        ),
        FloatFormat("F16", 32, (Field("values", 64, unit=2),), lambda b, unit: [b.half("values", unit)]),
        FloatFormat("BF16", 32, (Field("values", 64),), _bf16),
        QuantFormat("Q8_0", 32, (_SCALE, Field("values", 32)), 8, 128, _q8_0, _scale),
        QuantFormat("IQ4_NL", 32, (_SCALE, _LOW), 8, 128, _iq4_nl, _scale),
        QuantFormat("Q4_0", 32, (_SCALE, _LOW), 4, 8, _nibbles, _scale),
        QuantFormat("Q4_1", 32, (_SCALE, _MINIMUM, _LOW), 4, 0, _nibbles, _scale_and_minimum),
        QuantFormat("Q5_0", 32, (_SCALE, _FIVES), 5, 16, _odd_word(5), _scale),
        QuantFormat("Q5_1", 32, (_SCALE, _MINIMUM, _FIVES), 5, 0, _odd_word(5), _scale_and_minimum),
        QuantFormat("Q4_K", 256, (*_K_HEAD, Field("low", 128)), 4, 0, _q4_k, _k_factors),
        QuantFormat("Q5_K", 256, _Q5_K_FIELDS, 5, 0, _odd_word(5), _k_factors),
        QuantFormat("Q6_K", 256, _Q6_K_FIELDS, 6, 32, _odd_word(6), _q6_k_factors, scales=2),
    )
}


def panel_count(matrix: Weight) -> int:
    return -(-matrix.rows // PANEL)


def strip_bytes(matrix: Weight) -> int:
    format = FORMATS[matrix.type]
    return format.blocks(matrix.columns) * format.block_bytes
