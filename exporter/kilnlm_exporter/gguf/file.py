"""A GGUF file, or a split set of them, as metadata and a source of tensors."""

import copy
import hashlib
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import msgspec
import numpy as np

from kilnlm_exporter.gguf.header import Header, TensorEntry, damaged, quoted, read_header, truncated
from kilnlm_exporter.gguf.ollama import standard_metadata, standard_names
from kilnlm_runtime.errors import ModelFileError
from kilnlm_toolchain.ir.tensors import Weight

_SHARD_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf", re.DOTALL)
_FP8 = 43  # GGML's number for E4M3, which the gguf package lacks


class _Place(NamedTuple):
    path: Path
    offset: int
    fp8: bool


def shard_names(name: str) -> list[str]:
    """The names of all files in the set that `name` belongs to, judging by the name alone."""
    if not (match := _SHARD_NAME.fullmatch(name)):
        return [name]
    return [f"{match[1]}-{number + 1:05}-of-{match[2]}.gguf" for number in range(int(match[2]))]


class GGUFFile:
    """Opening reads only headers, and checks that every tensor lies within its file.

    Keys and names are llama.cpp's, even if the file is one of Ollama's. `whole` keeps the file's own, with
    the tensors that are not the text model's. An FP8 tensor is given as BF16, which holds it exactly.
    """

    def __init__(self, path: str | Path, whole: bool = False) -> None:
        headers = _read_shards(Path(path))
        self.paths = [header.path for header in headers]
        self.metadata = headers[0].metadata
        self.version = headers[0].version
        self.size = sum(header.file_size for header in headers)
        self.tensors: dict[str, Weight] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}  # outermost first, as in numpy
        self.unknown_types: dict[str, int] = {}  # tensors that `tensors` lacks, with their type ids
        self._places: dict[str, _Place] = {}
        for header in headers:
            self._add_tensors(header)
        expected = self.metadata.get("split.tensors.count", len(self.shapes))
        if len(headers) > 1 and expected != len(self.shapes):
            raise damaged(self.paths[0], f"its shards hold {len(self.shapes)} tensors of {quoted(expected)}")
        if not whole:
            self.metadata = standard_metadata(self.metadata, self.shapes)
            self._rename(standard_names(self.metadata.get("general.architecture"), self.shapes))

    def joined(self, other: "GGUFFile", names: dict[str, str], without: str) -> "GGUFFile":
        """Without the tensors whose names start so, and with `other`'s by `names`, from new to old."""
        whole, added = copy.copy(self), copy.copy(other)
        whole._rename({name: name for name in self.shapes if not name.startswith(without)})
        added._rename(names)
        for table in ("tensors", "shapes", "unknown_types", "_places"):
            getattr(whole, table).update(getattr(added, table))
        return whole

    def read(self, name: str, start: int, stop: int) -> np.ndarray:
        """Rows `start` to `stop`, as uint8. They are copied: pages of a mapping would stay resident."""
        tensor, (path, offset, fp8) = self.tensors[name], self._places[name]
        if not 0 <= start <= stop <= tensor.rows:
            raise IndexError(f"{name} has no rows {start} to {stop}")
        row_bytes = tensor.columns if fp8 else tensor.row_bytes
        rows = np.empty((stop - start, row_bytes), np.uint8)
        try:
            with path.open("rb") as file:
                file.seek(offset + start * row_bytes)
                if file.readinto(rows.data) < rows.size:
                    raise truncated(path, path.stat().st_size, offset + tensor.rows * row_bytes)
        except OSError as error:
            raise ModelFileError(f"Cannot read {path}: {error.strerror}. Check the file.") from error
        return _widened(rows) if fp8 else rows

    def sha256(self) -> str:
        """The hash of the shards, joined in order."""
        digest = hashlib.sha256()
        for path in self.paths:
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
        return digest.hexdigest()

    def _rename(self, names: dict[str, str]) -> None:
        """`names` goes from new to old. Other tensors are left out."""

        def renamed(table: dict[str, Any]) -> dict[str, Any]:
            return {new: table[old] for new, old in names.items() if old in table}

        self.shapes, self.unknown_types = renamed(self.shapes), renamed(self.unknown_types)
        self._places, tensors = renamed(self._places), renamed(self.tensors)
        self.tensors = {name: msgspec.structs.replace(tensor, name=name) for name, tensor in tensors.items()}

    def _add_tensors(self, header: Header) -> None:
        end = 0
        for entry in sorted(header.entries, key=lambda entry: entry.offset):
            name = quoted(entry.name)
            if entry.name in self.shapes:
                raise damaged(header.path, f"the tensor {name} appears twice")
            if entry.offset % header.alignment:
                raise damaged(header.path, f"the tensor {name} is not aligned to {header.alignment} bytes")
            if entry.offset < end:
                raise damaged(header.path, f"the tensor {name} overlaps another")
            self.shapes[entry.name] = entry.shape
            fp8 = entry.type_id == _FP8
            if entry.type_id not in gguf.GGML_QUANT_SIZES and not fp8:
                self.unknown_types[entry.name] = entry.type_id
                continue
            tensor = self.tensors[entry.name] = _tensor(header.path, entry)
            self._places[entry.name] = _Place(header.path, header.data_start + entry.offset, fp8)
            end = entry.offset + (tensor.rows * tensor.columns if fp8 else tensor.size)
        if end and header.data_start + end > header.file_size:
            raise truncated(header.path, header.file_size, header.data_start + end)


def _widened(fp8: np.ndarray) -> np.ndarray:
    import ml_dtypes  # slow to import, and `inspect` never gets here

    every = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(ml_dtypes.bfloat16)
    return every.view(np.uint16)[fp8].view(np.uint8)


def _tensor(path: Path, entry: TensorEntry) -> Weight:
    types = gguf.GGMLQuantizationType
    type = types.BF16 if entry.type_id == _FP8 else types(entry.type_id)
    *outer, columns = entry.shape or (1,)
    if 0 in entry.shape or columns % gguf.GGML_QUANT_SIZES[type][0]:
        raise damaged(path, f"{quoted(entry.name)} cannot have the shape {entry.shape} in {type.name}")
    return Weight(entry.name, math.prod(outer), columns, type.name)


def _read_shards(path: Path) -> list[Header]:
    given = read_header(path)
    count = given.metadata.get("split.count", 1)
    if count in (0, 1):
        return [given]
    paths = [path.with_name(name) for name in shard_names(path.name)]
    if len(paths) != count or path not in paths:
        raise ModelFileError(
            f"{path} is one of {quoted(count)} shards, but its name does not say which. "
            "Keep the shards in one folder, under names like model-00001-of-00002.gguf."
        )
    if missing := [shard.name for shard in paths if not shard.exists()]:
        raise ModelFileError(
            f"{path} is part of a split model that lacks {', '.join(missing[:8])}. "
            "Put all of its shards in that folder."
        )
    headers = [given if shard == path else read_header(shard) for shard in paths]
    for number, header in enumerate(headers):
        if (header.metadata.get("split.no"), header.metadata.get("split.count")) != (number, count):
            raise damaged(header.path, f"it is not shard {number + 1} of {count}, as its name says")
    return headers
