"""Watches a mapped file for writes."""

import os
import signal
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kilnlm_runtime.errors import BundleError


class Mapped:
    """Copying over a mapped file would change the weights, and cutting it short would end the process."""

    def __init__(self, archive: Path) -> None:
        self._archive, self._file = archive, os.open(archive, os.O_RDONLY)
        weakref.finalize(self, os.close, self._file)
        self._loaded = self._edition()

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        with self._writers_waiting():
            self._check()
            yield
            self._check()

    @contextmanager
    def _writers_waiting(self) -> Iterator[None]:
        """Linux grants that to the file's owner. Windows lets nobody write to a mapped file."""
        if sys.platform != "linux":
            yield
            return
        import fcntl

        with suppress(OSError):
            fcntl.fcntl(self._file, fcntl.F_SETSIG, signal.SIGURG)  # unlike SIGIO, it is ignored
            fcntl.fcntl(self._file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        try:
            yield
        finally:
            with suppress(OSError):
                fcntl.fcntl(self._file, fcntl.F_SETLEASE, fcntl.F_UNLCK)

    def _check(self) -> None:
        if self._edition() != self._loaded:
            raise BundleError(f"{self._archive} was written to after it was loaded. Load the bundle again.")

    def _edition(self) -> tuple[int, int]:
        status = os.fstat(self._file)
        return status.st_size, status.st_mtime_ns
