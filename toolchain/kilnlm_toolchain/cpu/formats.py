"""Each weight format, described once: its fields, and how a kernel unpacks 32 columns of it.

Layout. A matrix is cut into panels of 32 rows, and a panel into the format's blocks of columns:

    matrix: [panel][block][field][unit of the field][row of the panel][2 or 4 bytes]

That is GGML's own bytes, transposed so that one vector load takes the same unit from neighbouring rows.
It loses nothing, adds nothing but padding, and is the same for every CPU and schedule.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from kilnlm_toolchain.cpu.isa import Isa, Quants
from kilnlm_toolchain.cpu.values import F32, I16, I32, Value, select
from kilnlm_toolchain.tensors import Tensor

PANEL = 32  # rows
SLICE = 32  # columns that share a scale of the activations
WORDS = SLICE // 4

_LOW_1, _LOW_2, _LOW_4 = 0x01010101, 0x03030303, 0x0F0F0F0F
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


@dataclass(frozen=True)
class Field:
    name: str
    size: int  # bytes in each row's block
    unit: int = 4
    rearrange: Callable[[np.ndarray], np.ndarray] | None = None  # applied to each unit when packing


@dataclass(frozen=True)
class Slice:
    """32 columns of some rows: `scale * quant + offset`. With two scales, each covers half."""

    quants: Quants
    scales: Sequence[Value]
    offset: Value | None = None


@dataclass(frozen=True)
class Format:
    name: str
    columns: int  # in a block
    fields: tuple[Field, ...]  # in GGML's order

    @property
    def block_bytes(self) -> int:
        """Of a whole panel."""
        return PANEL * sum(field.size for field in self.fields)

    def blocks(self, columns: int) -> int:
        return -(-columns // self.columns)

    def pack(self, raw: np.ndarray, columns: int) -> np.ndarray:
        """GGML's rows as uint8 [panels, bytes]. Rows and columns are padded with zeros."""
        panels, blocks = -(-len(raw) // PANEL), self.blocks(columns)
        padded = (panels * PANEL, blocks * self.block_bytes // PANEL)
        if raw.shape != padded:
            raw = np.pad(raw, [(0, padded[0] - raw.shape[0]), (0, padded[1] - raw.shape[1])])
        rows = raw.reshape(panels, PANEL, blocks, -1)
        packed = np.empty((panels, blocks, self.block_bytes), np.uint8)
        start = 0
        for field in self.fields:
            units = rows[..., start : start + field.size].view(f"<u{field.unit}")
            units = units if field.rearrange is None else field.rearrange(units)
            place = packed[..., PANEL * start : PANEL * (start + field.size)].view(units.dtype)
            place.reshape(panels, blocks, -1, PANEL, copy=False)[...] = units.transpose(0, 2, 3, 1)
            start += field.size
        return packed.reshape(panels, -1)


@dataclass(frozen=True)
class Block:
    """Reads one block of a panel: a vector's worth of its rows, from `row` on."""

    format: Format
    isa: Isa
    place: Value
    row: Value | int

    def _unit(self, name: str, index: Value | int) -> Value:
        fields = self.format.fields
        at = next(i for i, field in enumerate(fields) if field.name == name)
        start = PANEL * sum(field.size for field in fields[:at])
        return self.place + self.row * fields[at].unit + (start + index * PANEL * fields[at].unit)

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
    unpack: Callable[[Block, Value], Slice]  # given the slice's index within the block

    @property
    def slices(self) -> int:
        return self.columns // SLICE


def _bf16(block: Block, unit: Value) -> list[Value]:
    pair = block.word("values", unit)
    return [(pair << 16).bits_as(F32), (pair & 0xFFFF0000).bits_as(F32)]


def _nibbles(block: Block) -> list[Value]:
    """Byte j holds columns j and j + 16."""
    return [block.word("low", word % 4) >> word // 4 * 4 & _LOW_4 for word in range(WORDS)]


def _five_bits(block: Block) -> list[Value]:
    high = block.word("high")
    moved = [high << 4 - word if word < 4 else high >> word - 4 for word in range(WORDS)]
    return [low | bit & _LOW_1 << 4 for low, bit in zip(_nibbles(block), moved, strict=True)]


def _bits_to_bytes(bits: np.ndarray) -> np.ndarray:
    """Move column 4w + b's bit to bit w of byte b, where one shift lines it up with word w."""
    moved = np.zeros_like(bits)
    for byte in range(4):
        spread = bits >> byte & 0x11111111
        spread = (spread | spread >> 3) & _LOW_2
        spread = (spread | spread >> 6) & 0x000F000F
        moved |= ((spread | spread >> 12) & 0xFF) << 8 * byte
    return moved


def _q8_0(block: Block, _: Value) -> Slice:
    words = [block.word("values", word) ^ _LOW_1 << 7 for word in range(WORDS)]
    return Slice(Quants(words, 8, zero=128), [block.half("scale")])


def _iq4_nl(block: Block, _: Value) -> Slice:
    words = [block.isa.look_up([level + 128 for level in _IQ4_LEVELS], word) for word in _nibbles(block)]
    return Slice(Quants(words, 8, zero=128), [block.half("scale")])


def _k_nibbles(block: Block, index: Value) -> list[Value]:
    """Each 32 bytes hold two slices: one in the low nibbles, and the next in the high."""
    shift = (index % 2 * 4).to(I32)
    return [block.word("low", index // 2 * WORDS + word) >> shift & _LOW_4 for word in range(WORDS)]


def _k_slice(block: Block, index: Value, quants: Quants) -> Slice:
    """Three words hold a 6-bit scale and minimum for each of eight slices."""
    scales, minimums, rest = (block.word("scales", word) for word in range(3))

    def six_bits(first: Value, low_of_last: Value) -> Value:
        four = select(index < 4, first, low_of_last & _LOW_4 | first >> 2 & _LOW_2 << 4)
        return (four >> (index % 4 * 8).to(I32) & 63).to(F32)

    offset = block.half("minimum") * -1 * six_bits(minimums, rest >> 4)
    return Slice(quants, [block.half("scale") * six_bits(scales, rest)], offset)


def _q5_k(block: Block, index: Value) -> Slice:
    high = [(block.word("high", word) >> index.to(I32) & _LOW_1) << 4 for word in range(WORDS)]
    words = [low | bit for low, bit in zip(_k_nibbles(block, index), high, strict=True)]
    return _k_slice(block, index, Quants(words, 5))


def _q6_k(block: Block, index: Value) -> Slice:
    """Each half of a block has 64 bytes of nibbles and 32 of bit pairs, for its four slices."""
    half, quarter = index // 4, index % 4
    words = []
    for word in range(WORDS):
        low = block.word("low", (2 * half + quarter % 2) * WORDS + word) >> (quarter // 2 * 4).to(I32)
        high = block.word("high", half * WORDS + word) >> (2 * quarter).to(I32)
        words.append(low & _LOW_4 | high << 4 & _LOW_2 << 4)
    packed, scale = block.word("scales", index // 2), block.half("scale")
    signed = [(packed << (24 - 8 * i - index % 2 * 16).to(I32)).signed_shift(24) for i in range(2)]
    return Slice(Quants(words, 6, zero=32), [scale * byte.to(F32) for byte in signed])


_SCALE, _MINIMUM = Field("scale", 2, unit=2), Field("minimum", 2, unit=2)
_LOW, _HIGH = Field("low", 16), Field("high", 4, rearrange=_bits_to_bytes)
_K_HEAD, _K_LOW = (_SCALE, _MINIMUM, Field("scales", 12)), Field("low", 128)

FORMATS: dict[str, FloatFormat | QuantFormat] = {
    format.name: format
    for format in (
        FloatFormat(
            "F32", 32, (Field("values", 128),), lambda b, unit: [b.word("values", unit).bits_as(F32)]
        ),
        FloatFormat("F16", 32, (Field("values", 64, unit=2),), lambda b, unit: [b.half("values", unit)]),
        FloatFormat("BF16", 32, (Field("values", 64),), _bf16),
        QuantFormat("Q8_0", 32, (_SCALE, Field("values", 32)), _q8_0),
        QuantFormat("IQ4_NL", 32, (_SCALE, _LOW), _iq4_nl),
        QuantFormat(
            "Q4_0", 32, (_SCALE, _LOW), lambda b, _: Slice(Quants(_nibbles(b), 4, 8), [b.half("scale")])
        ),
        QuantFormat(
            "Q4_1",
            32,
            (_SCALE, _MINIMUM, _LOW),
            lambda b, _: Slice(Quants(_nibbles(b), 4), [b.half("scale")], b.half("minimum")),
        ),
        QuantFormat(
            "Q5_0",
            32,
            (_SCALE, _HIGH, _LOW),
            lambda b, _: Slice(Quants(_five_bits(b), 5, 16), [b.half("scale")]),
        ),
        QuantFormat(
            "Q5_1",
            32,
            (_SCALE, _MINIMUM, _HIGH, _LOW),
            lambda b, _: Slice(Quants(_five_bits(b), 5), [b.half("scale")], b.half("minimum")),
        ),
        QuantFormat(
            "Q4_K", 256, (*_K_HEAD, _K_LOW), lambda b, i: _k_slice(b, i, Quants(_k_nibbles(b, i), 4))
        ),
        QuantFormat("Q5_K", 256, (*_K_HEAD, Field("high", 32), _K_LOW), _q5_k),
        QuantFormat("Q6_K", 256, (_K_LOW, Field("high", 64), Field("scales", 16), _SCALE), _q6_k),
    )
}


def panel_count(matrix: Tensor) -> int:
    return -(-matrix.rows // PANEL)


def panel_bytes(matrix: Tensor) -> int:
    format = FORMATS[matrix.type]
    return format.blocks(matrix.columns) * format.block_bytes
