"""Files' hashes. A large file's is remembered until the file changes, as reading it takes seconds."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

import platformdirs

from kilnlm_runtime.bundle.manifest import File

_WORTH_REMEMBERING = 16 << 20  # bytes


def cache_folder() -> Path:
    return Path(os.environ.get("KILNLM_CACHE") or platformdirs.user_cache_dir("kilnlm")).expanduser()


def describe_file(path: Path) -> File:
    with path.open("rb") as file:
        return File(path.stat().st_size, hashlib.file_digest(file, "sha256").hexdigest())


def matches(path: Path, listed: File, afresh: bool = False) -> bool:
    before = _edition(path, listed)
    with suppress(OSError):
        if not afresh and _note(path).read_bytes() == before:
            return True
    if describe_file(path) != listed or _edition(path, listed) != before:
        return False
    remember(path, listed)
    return True


def remember(path: Path, listed: File) -> None:
    """That the file has this hash now."""
    if listed.size >= _WORTH_REMEMBERING:
        with suppress(OSError):  # then it is read again
            _note(path).parent.mkdir(parents=True, exist_ok=True)
            _note(path).write_bytes(_edition(path, listed))


def _note(path: Path) -> Path:
    return cache_folder() / "hashes" / hashlib.sha256(bytes(path.resolve())).hexdigest()[:32]


def _edition(path: Path, listed: File) -> bytes:
    """No program can write to a file and set its `ctime` back."""
    status = path.stat()
    return (
        f"{listed.sha256} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}".encode()
    )
