"""Parses the header of one GGUF file. Every count and size is checked before it is used.

`gguf.GGUFReader` makes an array for each token, which takes many seconds on a large vocabulary.
"""

import mmap
import struct
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUF_DEFAULT_ALIGNMENT, GGUFValueType

from kilnlm_runtime.errors import ModelFileError

MAX_TENSORS = 1 << 16
MAX_KEYS = 1 << 16
MAX_DIMENSIONS = 4
MAX_NAME_BYTES = 1 << 10  # of a key or a tensor
MAX_STRING_BYTES = 1 << 26  # some files embed a whole tokenizer.json
MAX_ARRAY_ITEMS = 1 << 22  # of all arrays together
MAX_NESTING = 4
MAX_HEADER_BYTES = 1 << 28
MAX_ALIGNMENT = 1 << 24

_NUMBERS = {
    GGUFValueType.UINT8: "<B",
    GGUFValueType.INT8: "<b",
    GGUFValueType.UINT16: "<H",
    GGUFValueType.INT16: "<h",
    GGUFValueType.UINT32: "<I",
    GGUFValueType.INT32: "<i",
    GGUFValueType.UINT64: "<Q",
    GGUFValueType.INT64: "<q",
    GGUFValueType.FLOAT32: "<f",
    GGUFValueType.FLOAT64: "<d",
    GGUFValueType.BOOL: "<?",
}
_length_at = struct.Struct("<Q").unpack_from


def quoted(value: object) -> str:
    """A value from a file, made short and safe for a message."""
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."


def damaged(path: Path, reason: str) -> ModelFileError:
    return ModelFileError(f"{path} is damaged: {reason}. Download or convert it again.")


def truncated(path: Path, size: int, needed: int) -> ModelFileError:
    return ModelFileError(
        f"{path} is truncated: it has {size:,} bytes, and needs at least {needed:,}. Download it again."
    )


@dataclass(frozen=True)
class _Array:
    length: int
    decode: Callable[[], list[Any]]


class Metadata(Mapping[str, Any]):
    """Keys and their Python values. An array is a list, made on first use."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values

    def __getitem__(self, key: str) -> Any:
        if isinstance(self._values[key], _Array):
            self._values[key] = self._values[key].decode()
        return self._values[key]

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def updated(self, changes: dict[str, Any]) -> "Metadata":
        return Metadata(self._values | changes)


def array_length(metadata: Mapping[str, Any], key: str) -> int | None:
    """Found without decoding the array. None if the key is absent, or holds something else."""
    value = (metadata._values if isinstance(metadata, Metadata) else metadata).get(key)
    if isinstance(value, _Array):
        return value.length
    return len(value) if isinstance(value, list) else None


@dataclass(frozen=True)
class TensorEntry:
    name: str
    shape: tuple[int, ...]  # outermost first, as in numpy
    type_id: int
    offset: int  # from the start of the data


@dataclass(frozen=True)
class Header:
    path: Path
    file_size: int
    version: int
    metadata: Metadata
    entries: list[TensorEntry]
    alignment: int
    data_start: int


def read_header(path: Path) -> Header:
    if path.is_dir():
        raise ModelFileError(f"{path} is a folder, not a GGUF file. Name a .gguf file.")
    if path.exists() and not path.is_file():
        raise ModelFileError(f"{path} is a pipe or a device, not a GGUF file. Save it to a file first.")
    try:
        with path.open("rb") as file:
            _check_magic(path, file.read(512))
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _Parser(path, data).header()
    except OSError as error:
        raise ModelFileError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def _check_magic(path: Path, start: bytes) -> None:
    if start.startswith(b"GGUF"):
        return
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not start:
        kind, remedy = "empty", "Download it again."
    elif b"GGUF".startswith(start):
        raise truncated(path, len(start), 24)
    elif text.startswith(b"version https://git-lfs"):
        kind, remedy = "a Git LFS pointer", "Run `git lfs pull`, or use an hf:// address."
    elif text.startswith((b"<!doctype", b"<html", b"<head", b"<?xml")):
        kind, remedy = "an HTML page", "Download the file itself, or use an hf:// address."
    elif start[3::-1] in (b"ggml", b"ggmf", b"ggjt", b"ggla"):
        kind, remedy = "in the old GGML format", "Get a GGUF of the model."
    elif start[8:10] == b'{"':
        kind, remedy = "a safetensors checkpoint", "Name its folder, or run `kilnlm convert` on that."
    else:
        kind, remedy = f"of an unknown kind, starting {start[:4]!r}", "Name a .gguf file."
    raise ModelFileError(f"{path} is not a GGUF file: it is {kind}. {remedy}")


class _Parser:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self.path, self.data = path, data
        self.position = 4
        self.items = 0

    def header(self) -> Header:
        version = self._version()
        tensor_count = self._count("its tensor count", MAX_TENSORS)
        values: dict[str, Any] = {}
        for _ in range(self._count("its key count", MAX_KEYS)):
            key = self._string("a key's length", MAX_NAME_BYTES)
            if key in values:
                raise damaged(self.path, f"the key {quoted(key)} appears twice")
            values[key] = self._value(self._number("<I"))
        entries = [self._entry() for _ in range(tensor_count)]
        metadata = Metadata(values)
        alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or not 0 < alignment <= MAX_ALIGNMENT:
            raise damaged(self.path, f"general.alignment is {quoted(alignment)}")
        data_start = self.position + -self.position % alignment
        return Header(self.path, len(self.data), version, metadata, entries, alignment, data_start)

    def _version(self) -> int:
        version = self._number("<I")
        if version in (2, 3):
            return version
        if version in (1 << 24, 2 << 24, 3 << 24):
            raise ModelFileError(f"{self.path} is a big-endian GGUF. Get the little-endian file.")
        raise ModelFileError(
            f"{self.path} is GGUF version {version}, and only versions 2 and 3 are supported. "
            "Get another file of the model, or convert it again."
        )

    def _entry(self) -> TensorEntry:
        name = self._string("a tensor name's length", MAX_NAME_BYTES)
        rank = self._within(self._number("<I"), f"the rank of {quoted(name)}", MAX_DIMENSIONS)
        shape = [self._number("<Q") for _ in range(rank)]
        return TensorEntry(name, tuple(reversed(shape)), self._number("<I"), self._number("<Q"))

    def _value(self, type_id: Any) -> Any:
        if type_id == GGUFValueType.STRING:
            return self._string("a string's length", MAX_STRING_BYTES)
        if type_id == GGUFValueType.ARRAY:
            return self._array(depth=1)
        return self._number(self._format(type_id))

    def _array(self, depth: int) -> _Array:
        """Step over an array, keeping its bytes."""
        self._within(depth, "the nesting of its arrays", MAX_NESTING)
        type_id, count = self._number("<I"), self._number("<Q")
        self.items = self._within(self.items + count, "its number of array items", MAX_ARRAY_ITEMS)
        if type_id == GGUFValueType.ARRAY:
            # Each inner array costs far more to hold than a number or a string does.
            self.items += 63 * count
            inner = [self._array(depth + 1) for _ in range(count)]
            return _Array(count, lambda: [array.decode() for array in inner])
        if type_id == GGUFValueType.STRING:
            strings = self._take(self._strings_size(count))
            return _Array(count, lambda: _decode_strings(strings))
        dtype = np.dtype(self._format(type_id))
        numbers = self._take(count * dtype.itemsize)
        return _Array(count, lambda: np.frombuffer(numbers, dtype).tolist())

    def _strings_size(self, count: int) -> int:
        data, position, last = self.data, self.position, len(self.data) - 8
        for _ in range(count):
            if position > last:
                raise truncated(self.path, len(data), position + 8)
            (length,) = _length_at(data, position)
            if length > MAX_STRING_BYTES:
                self._within(length, "a string's length", MAX_STRING_BYTES)
            position += 8 + length
        return position - self.position

    def _format(self, type_id: Any) -> str:
        if type_id not in _NUMBERS:
            raise damaged(self.path, f"its header has a value of the unknown type {type_id}")
        return _NUMBERS[type_id]

    def _string(self, what: str, limit: int) -> str:
        return self._take(self._count(what, limit)).decode(errors="replace")

    def _count(self, what: str, limit: int) -> int:
        return self._within(self._number("<Q"), what, limit)

    def _within(self, value: int, what: str, limit: int) -> int:
        if value > limit:
            raise damaged(self.path, f"{what} is {value:,}, past the limit of {limit:,}")
        return value

    def _number(self, format: str) -> Any:
        return struct.unpack(format, self._take(struct.calcsize(format)))[0]

    def _take(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        if self.position > len(self.data):
            raise truncated(self.path, len(self.data), self.position)
        self._within(self.position, "its header's size", MAX_HEADER_BYTES)
        return self.data[start : self.position]


def _decode_strings(data: bytes) -> list[str]:
    strings, end = [], 0
    while end < len(data):
        start = end + 8
        end = start + _length_at(data, end)[0]
        strings.append(data[start:end].decode("utf-8", "replace"))
    return strings
