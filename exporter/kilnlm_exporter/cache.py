"""The user's cache of traced steps and compiled modules. Deleting any of it is always safe."""

import functools
import hashlib
import os
import shutil
import warnings
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

import msgspec
import platformdirs

import kilnlm_exporter
import kilnlm_runtime
import kilnlm_toolchain
from kilnlm_toolchain.atomic import staging_folder

Files = dict[str, bytes]
_CHECKSUM = "sha256"
_TOOLS = ("iree-base-compiler", "iree-turbine", "nvidia-cuda-nvrtc-cu12")


def cache_folder() -> Path:
    return Path(os.environ.get("KILNLM_CACHE") or platformdirs.user_cache_dir("kilnlm"))


@functools.cache
def _code_fingerprint() -> list[str]:
    """Changes with any source file, kernels included, and with the tools that compile them."""
    digest = hashlib.sha256()
    for package in (kilnlm_exporter, kilnlm_toolchain, kilnlm_runtime):
        for path in sorted(Path(package.__path__[0]).rglob("*")):
            if path.is_file() and "__pycache__" not in path.parts:
                digest.update(path.read_bytes())
    return [
        digest.hexdigest(),
        *(found.version for name in _TOOLS for found in metadata.distributions(name=name)),
    ]


def cache_key(*inputs: object, code: bool = True) -> str:
    return hashlib.sha256(msgspec.json.encode([code and _code_fingerprint(), *inputs])).hexdigest()[:32]


def cached(kind: str, key: str, make: Callable[[], Files]) -> Files:
    """The entry's files, made and stored first if it is missing or damaged."""
    entry = cache_folder() / kind / key
    try:
        files = {path.name: path.read_bytes() for path in entry.iterdir()}
        if files.pop(_CHECKSUM, None) == _checksum(files):
            return files
        shutil.rmtree(entry)
    except OSError:
        pass
    files = make()
    try:
        with staging_folder(entry.parent) as folder:
            for name, data in (files | {_CHECKSUM: _checksum(files)}).items():
                (folder / name).write_bytes(data)
            folder.rename(entry)
    except OSError as error:
        if not entry.exists():  # or else another export has just stored the same
            message = f"Cannot write to {entry.parent}: {error.strerror}. Set KILNLM_CACHE to another folder."
            warnings.warn(message, stacklevel=2)
    return files


def _checksum(files: Files) -> bytes:
    return hashlib.sha256(msgspec.msgpack.encode(files, order="sorted")).hexdigest().encode()
