"""IQ1, IQ2 and IQ3 as their files have them: each run of 4 or 8 weights is a point of the type's grid.

A weight's level follows from its coordinate and a flag, which is its sign, or for IQ1 that of a small shift.
32 weights have 32, 28, 4 or 1 flags. With 28, every eighth is the parity of the seven before it.
"""

from functools import cache
from typing import Any, NamedTuple

import gguf
import numpy as np

_WITH_PARITY = np.array([bits | bits.bit_count() % 2 << 7 for bits in range(128)], np.uint8)


class Grid(NamedTuple):
    """In the order of `Grid` in Vulkan's formats.glsl. The counts are for 32 weights."""

    point_size: int  # weights
    index_bits: int
    flags: int
    steps: int
    step_bits: int

    @property
    def bits(self) -> int:
        return 32 // self.point_size * self.index_bits + self.flags + self.steps * self.step_bits

    @property
    def coordinate_bits(self) -> int:
        return 16 // self.point_size

    @property
    def signed(self) -> bool:
        return self.flags >= 28


class Parts(NamedTuple):
    """Of blocks of 256 weights. Each but the first is [block, run of 32 weights, item]."""

    scale: np.ndarray  # the bytes of an f16
    indices: np.ndarray
    flags: np.ndarray  # a bit for every weight, in bytes
    steps: np.ndarray


def _quant(type: str) -> Any:
    return getattr(gguf.quants, type)


GRIDS = {
    "IQ1_S": Grid(8, 11, 1, 1, 3),
    "IQ1_M": Grid(8, 11, 4, 2, 3),
    "IQ2_XXS": Grid(8, 8, 28, 1, 4),
    "IQ2_XS": Grid(8, 9, 28, 2, 4),
    "IQ2_S": Grid(8, 10, 32, 2, 4),
    "IQ3_XXS": Grid(4, 8, 28, 1, 4),
    "IQ3_S": Grid(4, 9, 32, 1, 4),
}


def levels(type: str) -> tuple[int, ...]:
    """Of each coordinate, and from 8 on with the flag set."""
    values = (*_quant(type).grid_map, *[0] * 8)[:8]
    if not GRIDS[type].signed:
        return tuple(8 * value + shift for shift in (1, -1) for value in values)
    return tuple(sign * value for sign in (1, -1) for value in values)


@cache
def points(type: str) -> np.ndarray:
    """As [index, coordinate]."""
    quant = _quant(type)
    quant.init_grid()
    return np.searchsorted(quant.grid_map, quant.grid[0, 0])


def read(type: str, raw: np.ndarray) -> Parts:
    """From a file's rows."""
    blocks = raw.reshape(-1, gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type]][1])

    def field(start: int, size: int, unit: str = "u1") -> np.ndarray:
        return np.ascontiguousarray(blocks[:, start : start + size]).view(unit)

    scale, high = field(0, 2), np.zeros(1, "u2")
    match type:
        case "IQ1_S":
            low, rest = field(2, 32), field(34, 16, "u2")
            high, steps, flags = _cut(rest, 3, 4), rest >> 12 & 7, (rest >> 15).repeat(4, 1) * 255
        case "IQ1_M":
            low, tops, rest = field(0, 32), _cut(field(32, 16), 4, 2), field(48, 8, "u2")
            high, steps, flags = tops & 7, _cut(rest, 3, 4), (tops >> 3) * 255
            scale = (rest >> 12 << np.arange(0, 16, 4, dtype="u2")).sum(1, "u2", keepdims=True).view("u1")
        case "IQ2_XXS":
            pairs = field(2, 64, "u4")
            low, rest = pairs[:, ::2].copy().view("u1"), pairs[:, 1::2]
            steps, flags = rest >> 28, _WITH_PARITY[_cut(rest, 7, 4)]
        case "IQ2_XS":
            both = field(2, 64, "u2")
            low, steps, flags = both & 511, _cut(field(66, 8), 4, 2), _WITH_PARITY[both >> 9]
        case "IQ2_S":
            low, flags = field(2, 32), field(34, 32)
            high, steps = _cut(field(66, 8), 2, 4), _cut(field(74, 8), 4, 2)
        case "IQ3_XXS":
            low, rest = field(2, 64), field(66, 32, "u4")
            steps, flags = rest >> 28, _WITH_PARITY[_cut(rest, 7, 4)]
        case "IQ3_S":
            low, flags = field(2, 64), field(74, 32)
            high, steps = _cut(field(66, 8), 1, 8), _cut(field(106, 4), 4, 2)
    indices, shape = low | high.astype("u2") << 8, (len(blocks), 8, -1)
    return Parts(scale, indices.reshape(shape), *(x.astype("u1").reshape(shape) for x in (flags, steps)))


def _cut(units: np.ndarray, bits: int, count: int) -> np.ndarray:
    pieces = [units >> bits * index & 2**bits - 1 for index in range(count)]
    return np.stack(pieces, -1).reshape(len(units), -1)
