"""Pack matrices into spans of 16 rows by 64 columns. `kernels/formats.cuh` has the layout, and unpacks it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import numpy as np

from kilnlm_toolchain.tensors import Weight

TILE, SPAN = 16, 64
_EACH_BYTE = 0x01010101


@dataclass(frozen=True)
class Format:
    span_bytes: int
    pair: str  # the kernels' type for two weights, as the tensor cores take them
    # From GGML's rows, a whole number of spans, to the planes of each span: arrays of [tile, span, ...].
    planes: Callable[[np.ndarray], list[np.ndarray]]


def tiles(rows: int) -> int:
    return -(-rows // TILE)


def spans(columns: int) -> int:
    return -(-columns // SPAN)


def packed_size(matrix: Weight) -> int:
    return tiles(matrix.rows) * spans(matrix.columns) * FORMATS[matrix.type].span_bytes


def pack(matrix: Weight, raw: np.ndarray) -> np.ndarray:
    """Some of a matrix's rows, from a tile's first on, as uint8 [tile, span, span_bytes]."""
    row_bytes = Weight(matrix.name, 1, spans(matrix.columns) * SPAN, matrix.type).row_bytes
    padding = (0, -len(raw) % TILE), (0, row_bytes - raw.shape[1])  # zero bytes mean zero in every format
    padded = np.pad(raw, padding) if padding != ((0, 0), (0, 0)) else np.ascontiguousarray(raw)
    planes = FORMATS[matrix.type].planes(padded)
    return np.concatenate(
        [np.ascontiguousarray(p).reshape(*p.shape[:2], -1).view(np.uint8) for p in planes], 2
    )


def _arranged(rows: np.ndarray, axes: str, order: str) -> np.ndarray:
    """Split each span of `rows` along `axes`, the letters of formats.cuh, and put those in `order`."""
    sizes = [{"t": 4}.get(axis, 2) for axis in axes]
    split = rows.reshape(len(rows) // TILE, 2, 8, -1, *sizes)
    return split.transpose([f"TrgS{axes}".index(axis) for axis in f"TS{order}"])


def _f32(raw: np.ndarray) -> list[np.ndarray]:
    return [_arranged(raw.view(np.uint64), "htfj", "hfjgtr")]


def _sixteen_bits(raw: np.ndarray) -> list[np.ndarray]:
    return [_arranged(raw.view(np.uint32), "htfj", "hfgtjr")]


def _code_planes(codes: np.ndarray, bits: int) -> list[np.ndarray]:
    """`codes` has an unsigned byte for each weight."""
    words = codes.reshape(len(codes), -1).view(np.uint32)
    if bits == 8:
        return [_paired(_arranged(words, "htf", "hgtfr"))]
    low = (words & 15 * _EACH_BYTE).reshape(len(words), -1, 2, 8)
    planes = [_arranged(low[:, :, 0] | low[:, :, 1] << 4, "tf", "gtfr")]
    if upper := bits - 4:
        fields = _arranged(words >> 4 & (2**upper - 1) * _EACH_BYTE, "htf", "gthfr")
        fields = fields.reshape(*fields.shape[:4], upper, -1)
        planes.append(reduce(np.bitwise_or, (fields[..., n] << upper * n for n in range(8 // upper))))
    return [_paired(plane) for plane in planes]


def _paired(words: np.ndarray) -> np.ndarray:
    """Swap the middle bytes of each word, so that one mask picks two neighbouring columns."""
    words = np.ascontiguousarray(words)
    difference = (words ^ words >> 8) & 0xFF00
    return words ^ difference * 0x101


def _by_row(records: np.ndarray, record_type: type) -> np.ndarray:
    """One record for each row and span, as [tile, span, g, r]."""
    return _arranged(np.ascontiguousarray(records).reshape(len(records), -1).view(record_type), "", "gr")


def _blocks(raw: np.ndarray, *sizes: int) -> list[np.ndarray]:
    """The fields of GGML's blocks, each as [row, block, its size]."""
    fields = np.split(raw.reshape(len(raw), -1, sum(sizes)), np.cumsum(sizes)[:-1], 2)
    return [np.ascontiguousarray(field) for field in fields]


def _fields(packed: np.ndarray, run: int, bits: int) -> np.ndarray:
    """GGML's usual order: the lowest field of `run` bytes, then their next field, and so on."""
    words = packed.view(np.uint64).reshape(len(packed), -1, 1, run // 8)
    shifts = np.arange(0, 8, bits, dtype=np.uint64)[:, None]
    return (words >> shifts & (2**bits - 1) * 0x0101010101010101).reshape(len(packed), -1).view(np.uint8)


def _q8_0(raw: np.ndarray) -> list[np.ndarray]:
    scales, codes = _blocks(raw, 2, 32)
    return [*_code_planes(codes ^ 128, 8), _by_row(scales, np.uint32)]


def _q4_0(raw: np.ndarray) -> list[np.ndarray]:
    scales, nibbles = _blocks(raw, 2, 16)
    return [*_code_planes(_fields(nibbles, 16, 4), 4), _by_row(scales, np.uint32)]


def _q5_0(raw: np.ndarray) -> list[np.ndarray]:
    scales, fifths, nibbles = _blocks(raw, 2, 4, 16)
    upper = np.unpackbits(fifths.reshape(len(raw), -1), 1, bitorder="little")
    return [*_code_planes(_fields(nibbles, 16, 4) | upper * 16, 5), _by_row(scales, np.uint32)]


def _q4_k(raw: np.ndarray) -> list[np.ndarray]:
    factors, first_scales, first_mins, rest, nibbles = _blocks(raw, 4, 4, 4, 4, 128)
    scales = np.concatenate([first_scales & 63, rest & 15 | first_scales >> 6 << 4], 2)
    mins = np.concatenate([first_mins & 63, rest >> 4 | first_mins >> 6 << 4], 2)
    records = np.empty((*factors.shape[:2], 4, 4), np.uint16)
    records[..., :2] = (factors.view(np.uint16) ^ np.array([0, 0x8000], np.uint16))[:, :, None]
    records[..., 2], records[..., 3] = scales.view(np.uint16), mins.view(np.uint16)
    return [*_code_planes(_fields(nibbles, 32, 4), 4), _by_row(records, np.uint64)]


def _q6_k(raw: np.ndarray) -> list[np.ndarray]:
    nibbles, upper, scales, factors = _blocks(raw, 128, 64, 16, 2)
    codes = _fields(nibbles, 64, 4) | _fields(upper, 32, 2) * 16
    return [
        *_code_planes(codes, 6),
        _by_row(scales ^ 128, np.uint32),
        _by_row(np.repeat(factors.view(np.uint16), 4, 2), np.uint16),
    ]


FORMATS = {
    "F32": Format(4096, "Float2", _f32),
    "F16": Format(2048, "Half2", _sixteen_bits),
    "BF16": Format(2048, "Brain2", _sixteen_bits),
    "Q8_0": Format(1088, "Half2", _q8_0),
    "Q4_0": Format(576, "Half2", _q4_0),
    "Q5_0": Format(704, "Half2", _q5_0),
    "Q4_K": Format(640, "Half2", _q4_k),
    "Q6_K": Format(864, "Half2", _q6_k),
}
