"""One description of each weight format, from which `pack` writes it and shaders/formats.glsl reads it."""

from enum import IntEnum
from functools import reduce
from typing import NamedTuple

import numpy as np

from kilnlm_toolchain.backends.vulkan import grids
from kilnlm_toolchain.ir.tensors import Weight
from kilnlm_toolchain.weights import blocks
from kilnlm_toolchain.weights.codebooks import CODEBOOKS
from kilnlm_toolchain.weights.grids import GRIDS, Grid, levels, read

TILE, BLOCK = 16, 32  # rows, and columns


class Steps(IntEnum):
    """The small integers that multiply a block's scale, and its minimum."""

    NONE = 0
    ONE = 1  # a signed byte
    TWO = 2  # one for each half
    WITH_MINIMUM = 3  # a byte for each
    NIBBLES = 4  # both, for each half
    SIX_BITS = 5  # for each half: a byte with their low nibbles, and a nibble with the rest

    @property
    def bits(self) -> int:
        return (0, 8, 16, 16, 16, 12)[self]


class Format(NamedTuple):
    low: int  # bits of a weight
    high: int = 0
    zero: int = 0  # the code of the level 0
    steps: Steps = Steps.NONE
    scale_bits: int = 16  # an exponent, a half, or a half and the minimum's
    levels: tuple[int, ...] = ()  # if codes pick from a table
    unit: float = 1.0  # of the levels
    grid: Grid = Grid(8, 0, 0, 0, 0)  # if that has all of a block's bits

    @property
    def step_bits(self) -> int:
        return self.grid.bits or self.steps.bits

    @property
    def span(self) -> int:
        """The blocks that share a scale."""
        return 8 if self.steps else 1


FORMATS = {
    "F32": Format(32, scale_bits=0),
    "F16": Format(16, scale_bits=0),
    "BF16": Format(16, scale_bits=0),
    "Q8_0": Format(8),
    "Q4_0": Format(4, zero=8),
    "Q5_0": Format(4, 1, zero=16),
    "Q4_1": Format(4, scale_bits=32),
    "Q5_1": Format(4, 1, scale_bits=32),
    "Q2_K": Format(2, steps=Steps.NIBBLES, scale_bits=32),
    "Q3_K": Format(2, 1, zero=4, steps=Steps.SIX_BITS),
    "Q4_K": Format(4, steps=Steps.WITH_MINIMUM, scale_bits=32),
    "Q5_K": Format(4, 1, steps=Steps.WITH_MINIMUM, scale_bits=32),
    "Q6_K": Format(4, 2, zero=32, steps=Steps.TWO),
    "IQ4_NL": Format(4, levels=blocks.IQ4_LEVELS),
    "IQ4_XS": Format(4, steps=Steps.ONE, levels=blocks.IQ4_LEVELS),
    "MXFP4": Format(4, scale_bits=8, levels=blocks.FP4_LEVELS, unit=0.5),
    **{
        book.name: Format(
            0,
            steps=Steps(book.scales),
            levels=levels(book.name),
            unit=book.unit,
            grid=GRIDS[book.name],
        )
        for book in CODEBOOKS
    },
}


def block_count(columns: int) -> int:
    return -(-columns // BLOCK)


def packed_size(matrix: Weight) -> int:
    format, count = FORMATS[matrix.type], block_count(matrix.columns)
    row_bits = count * (BLOCK * (format.low + format.high) + format.step_bits)
    return -(-matrix.rows // TILE) * TILE * (row_bits + count // format.span * format.scale_bits) // 8


def pack(matrix: Weight, raw: np.ndarray) -> np.ndarray:
    """Some of a matrix's rows, from a tile's first on, as uint8 [tile, its bytes]."""
    format, count = FORMATS[matrix.type], block_count(matrix.columns)
    row_bytes = Weight(matrix.name, 1, count * BLOCK, matrix.type).row_bytes
    rows = np.pad(raw, ((0, -len(raw) % TILE), (0, row_bytes - raw.shape[1])))
    if format.low > 8:
        return _plane(rows, 16)
    if format.grid.bits:
        parts = read(matrix.type, rows)
        bits = grids.block_bits(matrix.type, parts).reshape(-1, TILE, count, format.grid.bits).swapaxes(1, 2)
        packed = np.packbits(bits.reshape(len(bits), -1), axis=1, bitorder="little")
        return np.concatenate([packed, _plane(parts.scale.reshape(len(rows), -1, 2), 2)], 1)
    layout = blocks.LAYOUTS[matrix.type]
    fields = layout.split(rows)
    codes = layout.codes(fields).reshape(len(rows), count, 8)
    planes = [_plane(_bits(codes, format.low), min(4 * format.low, 16))]
    if format.high:
        planes.append(_plane(_bits(codes >> format.low, format.high), 4 * format.high))
    scale = [fields[name] for name in ("scale", "minimum", "exponent") if name in fields]
    steps = _step_planes(matrix.type, fields)
    return np.concatenate([*planes, *steps, _plane(np.concatenate(scale, 2), format.scale_bits // 8)], 1)


def declarations(types: list[str]) -> dict[str, str]:
    """The settings that formats.glsl needs for those types."""
    tables: list[int] = []
    constants = []
    for type in dict.fromkeys(types):
        format = FORMATS[type]
        table = len(tables) if format.levels else -1
        tables += _table(type)
        values = format.low, format.high, str(type == "BF16").lower(), format.zero, table, format.steps.value
        sizes = format.step_bits, format.scale_bits, format.span, format.unit, f"Grid{tuple(format.grid)}"
        constants.append(f"const Format {type} = Format({', '.join(map(str, [*values, *sizes]))});")
    table_settings = {"LEVELS": f"{{{', '.join(map('{}u'.format, tables))}}}"} if tables else {}
    return {"FORMATS": " ".join(constants), **table_settings}


def table_bytes(types: list[str]) -> int:
    """The shared memory that their levels and grids take."""
    return 4 * sum(len(_table(type)) for type in set(types))


def _table(type: str) -> list[int]:
    return [level & 255 for level in FORMATS[type].levels] + (grids.words(type) if type in GRIDS else [])


def _plane(rows: np.ndarray, item_bytes: int) -> np.ndarray:
    """As [tile][item][row]."""
    items = np.ascontiguousarray(rows).reshape(len(rows), -1).view(f"V{item_bytes}")
    turned = np.ascontiguousarray(items.reshape(len(rows) // TILE, TILE, -1).transpose(0, 2, 1))
    return turned.reshape(len(turned), -1).view(np.uint8)


def _bits(codes: np.ndarray, width: int) -> np.ndarray:
    """The lowest `width` bits of each byte of a block's 8 words, in so many words."""
    kept = codes & np.uint32((2**width - 1) * blocks.EACH_BYTE)
    return reduce(np.bitwise_or, (kept[..., at : at + width] << at for at in range(0, 8, width)))


def _step_planes(type: str, fields: dict[str, np.ndarray]) -> list[np.ndarray]:
    kind = FORMATS[type].steps
    if kind == Steps.NONE:
        return []
    if kind == Steps.NIBBLES:
        return [_plane(fields["steps"], 2)]
    if kind == Steps.WITH_MINIMUM:
        return [_plane(np.stack(blocks.steps_and_minimums(fields["steps"]), 3), 2)]
    steps = blocks.signed_steps(type, fields)
    if kind != Steps.SIX_BITS:
        return [_plane(steps, kind.bits // 8)]
    first, second = steps[..., ::2] + 32, steps[..., 1::2] + 32
    rest = _plane(first >> 4 | second >> 4 << 2, 1)
    return [_plane(first & 15 | second << 4, 1), rest[:, ::2] | rest[:, 1::2] << 4]
