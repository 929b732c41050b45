"""Writes a GGUF file from a source of tensors, a block of rows at a time."""

import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGUFValueType

from kilnlm_runtime.errors import ExportError
from kilnlm_toolchain.tensors import WeightSource, row_blocks


def write_gguf(
    path: Path,
    metadata: Mapping[str, Any],
    source: WeightSource,
    advance: Callable[[int], None] = lambda size: None,
) -> None:
    """The file appears whole or not at all. `advance` is told of the bytes as they are written.

    An int is stored as UINT32 and a float as FLOAT32, as llama.cpp expects. A numpy scalar keeps its type.
    """
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            alignment = _write_header(partial, metadata, source)
            with partial.open("ab") as file:
                for tensor in source.tensors.values():
                    file.write(bytes(-file.tell() % alignment))
                    for start, stop in row_blocks(tensor):
                        advance(file.write(np.ascontiguousarray(source.read(tensor.name, start, stop)).data))
                file.write(bytes(-file.tell() % alignment))
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise ExportError(
            f"Cannot write {path}: {error.strerror}. Free some space, or choose another path."
        ) from error


def _write_header(path: Path, metadata: Mapping[str, Any], source: WeightSource) -> int:
    writer = gguf.GGUFWriter(path, metadata["general.architecture"])
    writer.data_alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    for key, value in metadata.items():
        if isinstance(value, np.generic):
            writer.add_key_value(key, value.item(), GGUFValueType[value.dtype.name.upper()])
        elif isinstance(value, list):
            writer.add_array(key, value)
        elif key != "general.architecture":
            writer.add_key_value(
                key, value, GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
            )
    for tensor in source.tensors.values():
        shape = (tensor.row_bytes,) if tensor.rows == 1 else (tensor.rows, tensor.row_bytes)
        type_id = gguf.GGMLQuantizationType[tensor.type]
        writer.add_tensor_info(tensor.name, shape, np.dtype(np.uint8), tensor.size, type_id)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    return writer.data_alignment
