"""IQ1, IQ2 and IQ3, in as many bits as their files have. A weight is a point's coordinate and a flag.

    block of 32, as bits: [the index of each point in the type's grid][flags][a step, or one for each half]

The flag is the sign, or for IQ1 that of a small shift. A block has 32 flags, one for each 8 weights, or
just one. With 28, every eighth is the parity of the seven before it.
"""

from functools import cache
from typing import Any, NamedTuple

import gguf
import numpy as np

from kilnlm_toolchain.weights import blocks
from kilnlm_toolchain.weights.codebooks import CODEBOOKS, Codebook

_FLAGS = {"IQ1_S": 1, "IQ1_M": 4, "IQ2_XXS": 28, "IQ2_XS": 28, "IQ2_S": 32, "IQ3_XXS": 28, "IQ3_S": 32}


class Grid(NamedTuple):
    """In the order of `Grid` in shaders/formats.glsl."""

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


def _quant(type: str) -> Any:
    return getattr(gguf.quants, type)


def _grid(book: Codebook) -> Grid:
    (points, size), flags = _quant(book.name).grid_shape, _FLAGS[book.name]
    return Grid(size, points.bit_length() - 1, flags, book.scales, 3 if flags < 28 else 4)


GRIDS = {book.name: _grid(book) for book in CODEBOOKS}


def levels(type: str) -> tuple[int, ...]:
    """Of each coordinate, and from 8 on with the flag set."""
    values = (*_quant(type).grid_map, *[0] * 8)[:8]
    if GRIDS[type].flags < 28:
        return tuple(8 * value + shift for shift in (1, -1) for value in values)
    return tuple(sign * value for sign in (1, -1) for value in values)


@cache
def _points(type: str) -> np.ndarray:
    quant = _quant(type)
    quant.init_grid()
    return np.searchsorted(quant.grid_map, quant.grid[0, 0])


def words(type: str) -> list[int]:
    """Two points in each. Byte i has coordinate i of each of their quads, the first lowest."""
    width = GRIDS[type].coordinate_bits
    quads = _points(type).reshape(-1, 8 // width, 4)
    return (quads << np.arange(0, 8, width)[:, None] + np.arange(0, 32, 8)).sum((1, 2)).tolist()


def block_bits(type: str, fields: dict[str, np.ndarray]) -> np.ndarray:
    """From the widened blocks of `weights.codebooks`, as [row, block, bit]."""
    grid, book = GRIDS[type], next(each for each in CODEBOOKS if each.name == type)
    code_of = np.array(
        [levels(type).index(x - book.zero) for x in book.table[: 2 * len(book.magnitudes)]], "u1"
    )
    widened = np.ascontiguousarray(blocks.LAYOUTS[type].codes(fields)).view(np.uint8)
    codes = code_of[widened].reshape(len(widened), -1, 32)
    places = (np.arange(grid.point_size) * grid.coordinate_bits).astype(np.uint16)
    index_of = np.zeros(1 << 16, np.uint16)
    index_of[(_points(type) << places).sum(1)] = range(1 << grid.index_bits)
    points = (codes & 7).reshape(*codes.shape[:2], -1, grid.point_size)
    flags = codes[..., np.arange(32) % 8 < 7] if grid.flags == 28 else codes[..., :: 32 // grid.flags]
    steps = blocks.signed_steps(type, fields).reshape(*codes.shape[:2], 2)[..., : grid.steps] // 2
    indices = index_of[(points << places).sum(3, dtype=np.uint16)]
    return np.concatenate([_bits(indices, grid.index_bits), flags >> 3, _bits(steps, grid.step_bits)], 2)


def _bits(values: np.ndarray, width: int) -> np.ndarray:
    bits = values[..., None] >> np.arange(width, dtype=np.uint8) & 1
    return bits.astype(np.uint8).reshape(*values.shape[:2], -1)
