"""Weights, and the sources that they are read from."""

from collections.abc import Iterator, Mapping
from typing import Protocol

import gguf
import msgspec
import numpy as np

BLOCK_ELEMENTS = 1 << 22  # weights that are read and converted at a time


class Weight(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A weight, without its values. A vector is one row."""

    name: str
    rows: int
    columns: int
    type: str  # the name of a GGML type, such as "Q8_0"

    @property
    def row_bytes(self) -> int:
        block_columns, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.type]]
        return self.columns // block_columns * block_bytes

    @property
    def size(self) -> int:
        return self.rows * self.row_bytes


class WeightSource(Protocol):
    @property
    def tensors(self) -> Mapping[str, Weight]: ...

    def read(self, name: str, start: int, stop: int) -> np.ndarray:
        """Rows `start` to `stop`, in GGML's encoding, as uint8 [rows, row_bytes]."""


def row_blocks(tensor: Weight, multiple: int = 1) -> Iterator[tuple[int, int]]:
    """Ranges of rows that are small enough to hold in memory, each starting at a multiple of `multiple`."""
    rows = max(1, BLOCK_ELEMENTS // (tensor.columns * multiple)) * multiple
    for start in range(0, tensor.rows, rows):
        yield start, min(start + rows, tensor.rows)


def dequantize(raw: np.ndarray, type: str) -> np.ndarray:
    """Encoded rows as float32."""
    return gguf.dequantize(np.ascontiguousarray(raw), gguf.GGMLQuantizationType[type])


def quantize(values: np.ndarray, type: str) -> np.ndarray:
    """Rows of floats in a type that gguf can quantise to, as uint8."""
    floats = values.astype(np.float32, copy=False)
    return gguf.quantize(floats, gguf.GGMLQuantizationType[type]).view(np.uint8)


def read_floats(source: WeightSource, name: str) -> np.ndarray:
    """A whole tensor as float32 [rows, columns]."""
    tensor = source.tensors[name]
    return dequantize(source.read(name, 0, tensor.rows), tensor.type)
