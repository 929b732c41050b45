"""Writes a GGUF file from a source of tensors, a block of rows at a time."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGUFValueType

from kilnlm_toolchain.bundles.atomic import atomic_file
from kilnlm_toolchain.ir.tensors import WeightSource, row_blocks


class Uint64s(list[int]):
    """An array that is stored with 64 bits, and not with 32."""


def write_gguf(
    path: Path,
    metadata: Mapping[str, Any],
    source: WeightSource,
    advance: Callable[[int], None] = lambda size: None,
    shapes: Mapping[str, tuple[int, ...]] | None = None,
) -> None:
    """The file appears whole or not at all. `advance` is told of the bytes as they are written.

    An int is stored as UINT32 and a float as FLOAT32, as llama.cpp expects. A numpy scalar keeps its type.
    `shapes` gives a tensor more dimensions than rows and columns, the outermost first.
    """
    with atomic_file(path) as partial:
        alignment = _write_header(partial, metadata, source, shapes or {})
        with partial.open("ab") as file:
            for tensor in source.tensors.values():
                file.write(bytes(-file.tell() % alignment))
                for start, stop in row_blocks(tensor):
                    advance(file.write(np.ascontiguousarray(source.read(tensor.name, start, stop)).data))
            file.write(bytes(-file.tell() % alignment))


def _write_header(
    path: Path, metadata: Mapping[str, Any], source: WeightSource, shapes: Mapping[str, tuple[int, ...]]
) -> int:
    writer = gguf.GGUFWriter(path, metadata["general.architecture"])
    writer.data_alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    for key, value in metadata.items():
        if isinstance(value, np.generic):
            writer.add_key_value(key, value.item(), GGUFValueType[value.dtype.name.upper()])
        elif isinstance(value, Uint64s):
            writer.add_key_value(key, value, GGUFValueType.ARRAY, GGUFValueType.UINT64)
        elif isinstance(value, list | bytes):
            writer.add_array(key, value)
        elif key != "general.architecture":
            writer.add_key_value(
                key, value, GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
            )
    for tensor in source.tensors.values():
        outer = shapes[tensor.name][:-1] if tensor.name in shapes else (tensor.rows,) * (tensor.rows > 1)
        shape = (*outer, tensor.row_bytes)
        type_id = gguf.GGMLQuantizationType[tensor.type]
        writer.add_tensor_info(tensor.name, shape, np.dtype(np.uint8), tensor.size, type_id)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    return writer.data_alignment
