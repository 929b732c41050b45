"""The user's cache of what is slow to make or fetch. Deleting any of it is always safe."""

import functools
import hashlib
import os
import re
import shutil
import warnings
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import msgspec

import kilnlm_exporter
import kilnlm_runtime
import kilnlm_toolchain
from kilnlm_runtime import devices
from kilnlm_runtime.bundle.hashes import cache_folder
from kilnlm_runtime.errors import KilnError
from kilnlm_runtime.sizes import parse_size
from kilnlm_toolchain.backends.interface import traits_of
from kilnlm_toolchain.bundles.atomic import atomic_folder

Files = dict[str, bytes]
KINDS = {
    "converted": "checkpoints as GGUF files",
    "bundles": "exports and recompiled copies made on loading",
    "modules": "compiled modules",
    "steps": "traced steps",
    "hashes": "notes of the files that were found intact",
    "wheels": "IREE's runners for phones",
}
DEFAULT_LIMIT = "20GB"

# KILNLM_CACHE may name a folder with other things in it, and those are never touched.
_ENTRY_NAME = re.compile(r"[0-9a-f]{24,64}|iree_base_runtime-.*\.whl")
_CHECKSUM = "sha256"
_in_use: dict[str, Path] = {}  # this process's bundles, and its latest entry of each other kind


class Entry(NamedTuple):
    last_used: float
    kind: str
    path: Path
    size: int


def size_limit() -> int:
    return parse_size(os.environ.get("KILNLM_CACHE_LIMIT") or DEFAULT_LIMIT, "KILNLM_CACHE_LIMIT")


def entries() -> list[Entry]:
    """The least recently used comes first."""
    found = []
    for kind in KINDS:
        for path in (cache_folder() / kind).glob("*"):
            if _ENTRY_NAME.fullmatch(path.name):
                with suppress(OSError):  # another process has just removed it
                    size = sum(file.lstat().st_size for file in (path, *path.rglob("*")) if file.is_file())
                    found.append(Entry(path.stat().st_mtime, kind, path, size))
    return sorted(found)


def remove(entry: Entry) -> None:
    with suppress(FileNotFoundError):
        if entry.path.is_dir() and not entry.path.is_symlink():
            shutil.rmtree(entry.path)
        else:
            entry.path.unlink()


def mark_used(entry: Path, new: bool = False) -> None:
    """`entry` is `cache_folder() / KIND / KEY`. For a `new` one, the least recently used make room."""
    _in_use[entry.name if entry.parent.name == "bundles" else entry.parent.name] = entry
    with suppress(OSError):
        os.utime(entry)
    if new:
        stored = entries()
        excess = sum(each.size for each in stored) - size_limit()
        for each in stored:
            if excess > 0 and each.path not in _in_use.values():
                with suppress(OSError):
                    remove(each)
                    excess -= each.size


@functools.cache
def _code_fingerprint() -> list[str]:
    """Changes with any source file, kernels included, and with the tools that compile them."""
    digest = hashlib.sha256()
    for package in (kilnlm_exporter, kilnlm_toolchain, kilnlm_runtime):
        for path in sorted(Path(package.__path__[0]).rglob("*")):
            if path.is_file() and "__pycache__" not in path.parts:
                digest.update(path.read_bytes())
    tools = ["iree-base-compiler", "iree-turbine"]
    tools += (name for device in devices.NAMES for name in traits_of(device).compilers)
    return [
        digest.hexdigest(),
        *(found.version for name in tools for found in metadata.distributions(name=name)),
    ]


def cache_key(*inputs: object, code: bool = True) -> str:
    return hashlib.sha256(msgspec.json.encode([code and _code_fingerprint(), *inputs])).hexdigest()[:32]


def cached(kind: str, key: str, make: Callable[[], Files]) -> Files:
    """The entry's files, made and stored first if it is missing or damaged."""
    entry = cache_folder() / kind / key
    size_limit()  # a bad one is refused before the slow work
    with suppress(OSError):
        files = {path.name: path.read_bytes() for path in entry.iterdir()}
        if files.pop(_CHECKSUM, None) == _checksum(files):
            mark_used(entry)
            return files
        shutil.rmtree(entry)
    files = make()
    try:
        with atomic_folder(entry) as folder:
            for name, data in (files | {_CHECKSUM: _checksum(files)}).items():
                (folder / name).write_bytes(data)
    except KilnError as error:
        if not os.path.exists(entry):  # noqa: PTH110  (it never raises); if so, another export has stored it
            warnings.warn(f"{error} KILNLM_CACHE names the cache's folder.", stacklevel=2)
    mark_used(entry, new=True)
    return files


def _checksum(files: Files) -> bytes:
    return hashlib.sha256(msgspec.msgpack.encode(files, order="sorted")).hexdigest().encode()
