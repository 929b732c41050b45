"""Moves quantised weights to nearby values, in the same type.

Rounding to the nearest code would undo any change smaller than half a step, which most of a LoRA's are.
So each block keeps its own grid, stretched if the new values need it, and a weight between two codes takes
the upper one in proportion to how near it lies. On average, the whole change then survives.
A block that moves by half a step or more needs no such help, and takes the nearest codes.
"""

from typing import NamedTuple

import gguf
import numpy as np

from kilnlm_toolchain.ir.tensors import dequantize


class _Field(NamedTuple):
    """Some bits of every code. Each run of `group` bytes fills its low bits first, then on up."""

    offset: int
    bits: int
    group: int


class _Layout(NamedTuple):
    scales: tuple[int, ...]  # the offsets of the f16 values that every weight is proportional to
    fields: tuple[_Field, ...]  # from the codes' low bits up
    levels: tuple[int, ...] | None = None  # what the codes stand for, if they are not evenly spaced
    flipped: int = 0  # the sign bit of signed codes


_IQ4_LEVELS = tuple(gguf.quants.IQ4_NL.kvalues)
LAYOUTS = {
    "Q4_0": _Layout((0,), (_Field(2, 4, 16),)),
    "Q4_1": _Layout((0, 2), (_Field(4, 4, 16),)),
    "Q5_0": _Layout((0,), (_Field(6, 4, 16), _Field(2, 1, 1))),
    "Q5_1": _Layout((0, 2), (_Field(8, 4, 16), _Field(4, 1, 1))),
    "Q8_0": _Layout((0,), (_Field(2, 8, 32),), tuple(range(-127, 128)), flipped=0x80),
    "Q2_K": _Layout((80, 82), (_Field(16, 2, 32),)),
    "Q3_K": _Layout((108,), (_Field(32, 2, 32), _Field(0, 1, 32))),
    "Q4_K": _Layout((0, 2), (_Field(16, 4, 32),)),
    "Q5_K": _Layout((0, 2), (_Field(48, 4, 32), _Field(16, 1, 32))),
    "Q6_K": _Layout((208,), (_Field(0, 4, 64), _Field(128, 2, 32))),
    "IQ4_NL": _Layout((0,), (_Field(2, 4, 16),), _IQ4_LEVELS),
    "IQ4_XS": _Layout((0,), (_Field(8, 4, 16),), _IQ4_LEVELS),
}
_TINY = np.float32(1e-20)


def requantize(
    raw: np.ndarray, type: str, base: np.ndarray, change: np.ndarray, first_row: int
) -> np.ndarray:
    """`base` is what `raw` decodes to. A row's result depends on its number, but not on its neighbours."""
    layout, (size, block_bytes) = LAYOUTS[type], gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type]]
    blocks, values = raw.reshape(-1, block_bytes).copy(), (base + change).reshape(-1, size)
    top = (1 << sum(field.bits for field in layout.fields)) - 1
    bottom = top + 1 - len(layout.levels) if layout.levels else 0  # Q8_0 never uses -128

    def all_at(code: int) -> np.ndarray:
        _store(blocks, layout, np.full((1, size), code, np.uint8))
        return dequantize(blocks.reshape(raw.shape), type).reshape(-1, size)

    first, last = all_at(bottom), all_at(top)
    stretch = _rescale(blocks, layout, _stretch(values, np.minimum(first, last), np.maximum(first, last)))
    span = last - first
    share = np.clip((values / stretch - first) / np.where(span == 0, 1, span), 0, 1)
    if layout.levels is _IQ4_LEVELS:
        position = np.interp(share, (np.array(_IQ4_LEVELS) - _IQ4_LEVELS[0]) / np.ptp(_IQ4_LEVELS), range(16))
    else:
        position = bottom + share * (top - bottom)
    steps = np.abs(change.reshape(-1, size)).mean(1) / np.maximum(np.abs(span).mean(1) / top, _TINY)
    spread = np.clip(2 - 4 * steps, 0, 1)[:, None]
    codes = np.minimum(position + 0.5 + spread * _dither(first_row, *base.shape).reshape(-1, size), top)
    _store(blocks, layout, codes.astype(np.uint8))
    return blocks.reshape(raw.shape)


def _stretch(values: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """For each block, the factor at which its range holds its values, unless that costs most detail."""
    reach, sizes = np.where(values < 0, -low, high), np.abs(values)
    needed = np.where(reach > 0, sizes / np.maximum(reach, _TINY), 0).max(1, keepdims=True)
    whole = sizes.max(1, keepdims=True) / np.maximum(np.maximum(-low, high).max(1, keepdims=True), _TINY)
    return np.maximum(1, np.minimum(needed, 2 * whole))


def _rescale(blocks: np.ndarray, layout: _Layout, factors: np.ndarray) -> np.ndarray:
    """Returns the factors as f16 has rounded them."""
    for offset in reversed(layout.scales):
        old = blocks[:, offset : offset + 2].copy().view(np.float16)
        new = np.clip(old * factors, -65504, 65504).astype(np.float16)
        blocks[:, offset : offset + 2] = new.view(np.uint8)
    return np.divide(new, old, out=np.ones_like(factors), where=old != 0, dtype=np.float32)


def _store(blocks: np.ndarray, layout: _Layout, codes: np.ndarray) -> None:
    codes = codes ^ layout.flipped
    for offset, bits, group in layout.fields:
        parts = (codes & (1 << bits) - 1).reshape(len(codes), -1, 8 // bits, group)
        shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
        packed = np.bitwise_or.reduce(parts << shifts, axis=2).reshape(len(codes), -1)
        blocks[:, offset : offset + packed.shape[1]] = packed
        codes = codes >> bits % 8


def _dither(first_row: int, rows: int, columns: int) -> np.ndarray:
    """Numbers from -0.5 to 0.5, spread evenly along rows and columns by steps of irrational size."""
    down = np.arange(first_row, first_row + rows) * 0.7548776662466927 % 1
    across = np.arange(columns) * 0.5698402909980532 % 1
    total = down.astype(np.float32)[:, None] + across.astype(np.float32)
    return (total - (total >= 1) - 0.5) * 0.998  # a weight on its code stays there
