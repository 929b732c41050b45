"""A Hugging Face checkpoint folder: its JSON files and its safetensors."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors

from kilnlm_exporter.gguf.header import quoted
from kilnlm_runtime.errors import ModelFileError

DTYPES = {"F32": np.dtype(np.float32), "F16": np.dtype(np.float16), "BF16": np.dtype(ml_dtypes.bfloat16)}
INTEGERS: dict[str, np.dtype] = {"U8": np.dtype(np.uint8), "I64": np.dtype(np.int64)}
WEIGHTS_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def read(self, start: int, stop: int) -> np.ndarray:
        """A range along the first axis."""
        dtype, row = (DTYPES | INTEGERS)[self.dtype], math.prod(self.shape[1:])
        offset = self.offset + start * row * dtype.itemsize
        return np.fromfile(self.path, dtype, (stop - start) * row, offset=offset).reshape(stop - start, row)


def read_json(folder: Path, name: str) -> dict[str, Any]:
    """The file's object, or an empty one if there is no such file."""
    path = folder / name
    try:
        value = json.loads(path.read_bytes()) if path.exists() else {}
    except (OSError, ValueError, RecursionError) as error:
        raise ModelFileError(f"Cannot read {path}: {error}. Download it again.") from error
    if not isinstance(value, dict):
        raise ModelFileError(f"{path} does not hold a JSON object. Download it again.")
    return value


def weight_files(folder: Path) -> list[str]:
    shards = read_json(folder, INDEX_FILE).get("weight_map")
    if not isinstance(shards, dict) or (folder / WEIGHTS_FILE).exists():
        return [WEIGHTS_FILE]
    for name in shards.values():
        if not isinstance(name, str) or Path(name).name != name:
            raise ModelFileError(f"{folder / INDEX_FILE} names the shard {quoted(name)}. Download it again.")
    return sorted(set(shards.values()))


def stored_tensors(folder: Path) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for name in weight_files(folder):
        tensors |= read_header(folder / name)
    return tensors


def read_header(path: Path) -> dict[str, StoredTensor]:
    if not path.is_file():
        raise ModelFileError(
            f"{path} is missing. Download it; weights in other formats must first be saved as safetensors."
        )
    try:
        # The library checks the header. Its own reads go through a mapping, which would stay resident.
        with safetensors.safe_open(path, "numpy"), path.open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            entries = json.loads(file.read(size))
    except (safetensors.SafetensorError, OSError) as error:
        raise ModelFileError(
            f"{path} is truncated, damaged or a Git LFS pointer ({error}). Download it again."
        ) from error
    return {
        name: StoredTensor(path, 8 + size + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]))
        for name, entry in entries.items()
        if name != "__metadata__"
    }
