"""Pack matrices into spans of 16 rows by 64 columns. `kernels/formats.cuh` has the layout, and unpacks it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from kilnlm_toolchain.ir.tensors import Weight
from kilnlm_toolchain.weights.codebooks import CODEBOOKS, Codebook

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
    if bits < 4:
        return [_field_plane(words, 2), *([_field_plane(words >> 2, 1)] if bits == 3 else [])]
    low = (words & 15 * _EACH_BYTE).reshape(len(words), -1, 2, 8)
    nibbles = _paired(_arranged(low[:, :, 0] | low[:, :, 1] << 4, "tf", "gtfr"))
    return [nibbles, _field_plane(words >> 4, bits - 4)] if bits > 4 else [nibbles]


def _field_plane(words: np.ndarray, width: int) -> np.ndarray:
    """The lowest `width` bits of each byte."""
    fields = _arranged(words & (2**width - 1) * _EACH_BYTE, "htf", "gthfr")
    fields = fields.reshape(*fields.shape[:4], width, -1)
    return _paired(reduce(np.bitwise_or, (fields[..., n] << width * n for n in range(8 // width))))


def _lookup_plane(nibbles: np.ndarray) -> np.ndarray:
    """From GGML's 16 bytes for each 32 columns, to codes that pick from a table."""
    words = _arranged(_fields(nibbles, 16, 4).view(np.uint32), "htf", "gtfrh")
    return (words | words >> 12).astype(np.uint16)  # the nibbles of columns 0, 2, 1 and 3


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


def _five_bits(fifths: np.ndarray, nibbles: np.ndarray) -> list[np.ndarray]:
    upper = np.unpackbits(fifths.reshape(len(fifths), -1), 1, bitorder="little")
    return _code_planes(_fields(nibbles, 16, 4) | upper * 16, 5)


def _q5_0(raw: np.ndarray) -> list[np.ndarray]:
    scales, fifths, nibbles = _blocks(raw, 2, 4, 16)
    return [*_five_bits(fifths, nibbles), _by_row(scales, np.uint32)]


def _q4_1(raw: np.ndarray) -> list[np.ndarray]:
    factors, nibbles = _blocks(raw, 4, 16)
    return [*_code_planes(_fields(nibbles, 16, 4), 4), _by_row(factors, np.uint64)]


def _q5_1(raw: np.ndarray) -> list[np.ndarray]:
    factors, fifths, nibbles = _blocks(raw, 4, 4, 16)
    return [*_five_bits(fifths, nibbles), _by_row(factors, np.uint64)]


def _with_mins(factors: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """`steps` has two 16-bit words for each span of a block."""
    signed = (factors.view(np.uint16) ^ np.array([0, 0x8000], np.uint16))[:, :, None]
    return _by_row(np.concatenate([signed.repeat(4, 2), steps], 3), np.uint64)


def _k_scales(
    factors: np.ndarray, first_scales: np.ndarray, first_mins: np.ndarray, rest: np.ndarray
) -> np.ndarray:
    scales = np.concatenate([first_scales & 63, rest & 15 | first_scales >> 6 << 4], 2)
    mins = np.concatenate([first_mins & 63, rest >> 4 | first_mins >> 6 << 4], 2)
    return _with_mins(factors, np.stack([scales.view(np.uint16), mins.view(np.uint16)], 3))


def _sixteenths(factors: np.ndarray, biased_scales: np.ndarray) -> list[np.ndarray]:
    return [_by_row(biased_scales, np.uint32), _by_row(np.repeat(factors.view(np.uint16), 4, 2), np.uint16)]


def _q2_k(raw: np.ndarray) -> list[np.ndarray]:
    steps, codes, factors = _blocks(raw, 16, 64, 4)
    return [
        *_code_planes(_fields(codes, 32, 2), 2),
        _with_mins(factors, steps.view(np.uint16).reshape(len(raw), -1, 4, 2)),
    ]


def _q3_k(raw: np.ndarray) -> list[np.ndarray]:
    thirds, pairs, low, high, factors = _blocks(raw, 32, 64, 8, 4, 2)
    scales = (
        np.concatenate([low & 15, low >> 4], 2)
        | np.concatenate([high >> n & 3 for n in (0, 2, 4, 6)], 2) << 4
    )
    codes = _fields(pairs, 32, 2) | _fields(thirds, 32, 1) * 4
    return [*_code_planes(codes, 3), *_sixteenths(factors, scales + 96)]


def _q4_k(raw: np.ndarray) -> list[np.ndarray]:
    *scales, nibbles = _blocks(raw, 4, 4, 4, 4, 128)
    return [*_code_planes(_fields(nibbles, 32, 4), 4), _k_scales(*scales)]


def _q5_k(raw: np.ndarray) -> list[np.ndarray]:
    *scales, fifths, nibbles = _blocks(raw, 4, 4, 4, 4, 32, 128)
    return [*_code_planes(_fields(nibbles, 32, 4) | _fields(fifths, 32, 1) * 16, 5), _k_scales(*scales)]


def _q6_k(raw: np.ndarray) -> list[np.ndarray]:
    nibbles, upper, scales, factors = _blocks(raw, 128, 64, 16, 2)
    codes = _fields(nibbles, 64, 4) | _fields(upper, 32, 2) * 16
    return [*_code_planes(codes, 6), *_sixteenths(factors, scales ^ 128)]


def _iq4_nl(raw: np.ndarray) -> list[np.ndarray]:
    scales, nibbles = _blocks(raw, 2, 16)
    return [_lookup_plane(nibbles), _by_row(scales, np.uint32)]


def _iq4_xs(raw: np.ndarray) -> list[np.ndarray]:
    factors, high, low, nibbles = _blocks(raw, 2, 2, 4, 128)
    lows, highs = (
        np.stack([x >> n & 2**bits - 1 for n in range(0, 8, bits)], 3) for x, bits in ((low, 4), (high, 2))
    )
    scales = lows.reshape(len(raw), -1) | highs.reshape(len(raw), -1) << 4
    records = np.stack(
        [factors.view(np.uint16).repeat(4, 2).reshape(len(raw), -1), (scales + 96).view(np.uint16)], 2
    )
    return [_lookup_plane(nibbles), _by_row(records, np.uint32)]


def _mxfp4(raw: np.ndarray) -> list[np.ndarray]:
    exponents, nibbles = _blocks(raw, 1, 16)
    scales = np.ldexp(np.float32(1), exponents.astype(np.int32) - 128)  # halved, as the levels are doubled
    return [_lookup_plane(nibbles), _by_row((scales.view(np.uint32) >> 16).astype(np.uint16), np.uint32)]


def _widened(codebook: Codebook, raw: np.ndarray) -> list[np.ndarray]:
    factors, steps, nibbles = _blocks(codebook.widen(raw), 2, 8, 128)
    return [_lookup_plane(nibbles), *_sixteenths(factors, 2 * np.stack([steps & 15, steps >> 4], 3) + 129)]


FORMATS = {
    "F32": Format(4096, "Float2", _f32),
    "F16": Format(2048, "Half2", _sixteen_bits),
    "BF16": Format(2048, "Brain2", _sixteen_bits),
    "Q8_0": Format(1088, "Half2", _q8_0),
    "Q4_0": Format(576, "Half2", _q4_0),
    "Q5_0": Format(704, "Half2", _q5_0),
    "Q4_1": Format(640, "Half2", _q4_1),
    "Q5_1": Format(768, "Half2", _q5_1),
    "Q2_K": Format(384, "Half2", _q2_k),
    "Q3_K": Format(480, "Half2", _q3_k),
    "Q4_K": Format(640, "Half2", _q4_k),
    "Q5_K": Format(768, "Half2", _q5_k),
    "Q6_K": Format(864, "Half2", _q6_k),
    "IQ4_NL": Format(576, "Half2", _iq4_nl),
    "IQ4_XS": Format(576, "Half2", _iq4_xs),
    "MXFP4": Format(576, "Half2", _mxfp4),
    **{codebook.name: Format(608, "Half2", partial(_widened, codebook)) for codebook in CODEBOOKS},
}
