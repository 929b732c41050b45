"""Read a bundle that an export may be replacing.

A bundle's folder stays in place, as shells, mounts and permissions belong to it. An export commits by giving
its finished files the name INCOMING in there, and then moves them up one by one, which takes a moment.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from kilnlm_runtime.bundle.manifest import MANIFEST_FILE
from kilnlm_runtime.errors import BundleError, KilnError

INCOMING = ".kilnlm-incoming"
_PATIENCE_SECONDS = 5.0  # after which the export is taken to have been killed
_ATTEMPTS = 100

T = TypeVar("T")


def read_whole(folder: Path, read: Callable[[], T]) -> T:
    """What `read` gives or raises, from a run during which the bundle in `folder` stayed the same."""
    for _ in range(_ATTEMPTS):
        try:
            _await_incoming(folder)
        except OSError as error:
            raise BundleError(
                f"An export into {folder} was cut off, and cannot be completed: {error.strerror}. "
                "Load the bundle once as its owner, or export the model again."
            ) from None
        before = _edition(folder)
        try:
            result = read()
        except (KilnError, OSError):
            if before == _edition(folder) != INCOMING:
                raise
        else:
            if before == _edition(folder) != INCOMING:
                return result
    raise BundleError(f"The bundle {folder} keeps changing. Try again when its export has ended.")


def _await_incoming(folder: Path) -> None:
    """Wait for an export to move its files into place, or else do it."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while _edition(folder) == INCOMING:
        if time.monotonic() > deadline:
            return move_incoming(folder)
        time.sleep(0.005)


def move_incoming(folder: Path) -> None:
    with suppress(FileNotFoundError):  # another process has done it
        for path in sorted((folder / INCOMING).iterdir(), key=lambda path: path.name == MANIFEST_FILE):
            path.replace(folder / path.name)
    with suppress(OSError):  # the next export's files may have taken the name already
        (folder / INCOMING).rmdir()


def _edition(folder: Path) -> object:
    """Differs after each replacement, and is INCOMING during one."""
    with suppress(OSError, ValueError):
        if not (folder / INCOMING).is_symlink() and any((folder / INCOMING).iterdir()):
            return INCOMING
    with suppress(OSError, ValueError):
        status = (folder / MANIFEST_FILE).stat()
        return status.st_ino, status.st_mtime_ns
    return None
