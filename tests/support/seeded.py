"""Seeded random weights in any GGML type, for benchmarks and tests."""

import math
import zlib
from collections.abc import Iterable
from functools import lru_cache

import gguf
import numpy as np

from kilnlm_toolchain.ir.tensors import Weight, dequantize, quantize

_POOL_ELEMENTS = 1 << 20
# For the types that gguf cannot quantise to: where a block keeps its f16 scale, and its f16 offset.
_SCALE_BYTES = {"Q2_K": 80, "Q3_K": 108, "Q6_K": 208}  # the others start with it
_OFFSET_BYTES = {"Q2_K": 82, "Q4_K": 2, "Q5_K": 2}


class SeededSource:
    """Values keep activations near 1. They depend on the seed and the tensor, not on how it is read."""

    def __init__(self, tensors: Iterable[Weight], seed: int = 0) -> None:
        self.tensors = {tensor.name: tensor for tensor in tensors}
        self.seed = seed

    def read(self, name: str, start: int, stop: int) -> np.ndarray:
        tensor = self.tensors[name]
        bits = np.random.PCG64([self.seed, zlib.crc32(name.encode())])
        if tensor.rows * tensor.columns <= _POOL_ELEMENTS:
            return _whole(tensor, np.random.Generator(bits))[start:stop]
        # Drawing every weight of a large model would take minutes, so its rows are put together from pieces.
        pool = _pool(tensor.type, tensor.columns, self.seed)
        pieces = tensor.row_bytes // pool.shape[1]
        picks = bits.advance(start * pieces).random_raw((stop - start) * pieces) % len(pool)
        return pool.take(picks.astype(np.intp), axis=0).reshape(stop - start, tensor.row_bytes)


def random_rows(type: str, rows: int, columns: int, deviation: float, rng: np.random.Generator) -> np.ndarray:
    """Valid encoded rows, whose values have a mean near 0 and about the given standard deviation."""
    try:
        return quantize(rng.standard_normal((rows, columns), np.float32) * np.float32(deviation), type)
    except NotImplementedError:
        block_columns, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type]]
        blocks = rng.integers(0, 256, (rows * columns // block_columns, block_bytes), np.uint8)
        _rescale(blocks, type, deviation * rng.uniform(0.7, 1.3, len(blocks)))
        return blocks.reshape(rows, -1)


def _whole(tensor: Weight, rng: np.random.Generator) -> np.ndarray:
    if tensor.rows == 1 and "norm" in tensor.name:
        return quantize(rng.uniform(0.5, 1.5, (1, tensor.columns)), tensor.type)
    if tensor.name.endswith("ssm_a"):  # a state must fade
        return quantize(rng.uniform(-0.3, -0.01, (1, tensor.columns)), tensor.type)
    if tensor.rows == 1 and tensor.name.endswith("frequencies"):
        return quantize(np.geomspace(1, 1e-4, tensor.columns)[None], tensor.type)
    return random_rows(tensor.type, tensor.rows, tensor.columns, tensor.columns**-0.5, rng)


@lru_cache(maxsize=16)
def _pool(type: str, columns: int, seed: int) -> np.ndarray:
    block_columns, _ = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type]]
    piece = max(block_columns, math.gcd(columns, 256 if columns >= 1024 else 16))
    return random_rows(type, _POOL_ELEMENTS // piece, piece, columns**-0.5, np.random.default_rng(seed))


def _rescale(blocks: np.ndarray, type: str, deviations: np.ndarray) -> None:
    """Replace the random scales of `blocks` by ones that give each block its deviation."""

    def decode(scale: float, offset: float) -> np.ndarray:
        _set_scales(blocks, type, np.full(len(blocks), scale), np.full(len(blocks), offset))
        return dequantize(blocks, type)

    values, offsets = decode(1, 0), np.zeros(len(blocks))
    if type in _OFFSET_BYTES:
        shifts = decode(0, 1)
        offsets = values.mean(1) / np.maximum(-shifts.mean(1), 1)
        values = values + offsets[:, None] * shifts
    scales = deviations / np.maximum(np.sqrt((values**2).mean(1)), 0.1)
    _set_scales(blocks, type, scales, scales * offsets)


def _set_scales(blocks: np.ndarray, type: str, scales: np.ndarray, offsets: np.ndarray) -> None:
    halves = scales.astype(np.float16)[:, None]
    if type == "NVFP4":  # four unsigned E4M3 scales
        blocks[:, :4] = np.clip(np.round(8 * (np.log2(scales) + 7)), 1, 126)[:, None]
    elif type == "IQ1_M":  # the scale is spread over the high nibbles of the last four words
        nibbles = halves.view(np.uint16) >> np.arange(0, 16, 4) & 15
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
    else:
        blocks[:, _SCALE_BYTES.get(type, 0) :][:, :2] = halves.view(np.uint8)
    if type in _OFFSET_BYTES:
        blocks[:, _OFFSET_BYTES[type] :][:, :2] = offsets.astype(np.float16)[:, None].view(np.uint8)
