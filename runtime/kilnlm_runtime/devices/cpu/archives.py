"""An archive in the host's memory: a copy if there is room, and else a mapping that is watched for writes."""

import mmap
import os
import signal
import sys
import weakref
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from kilnlm_runtime.devices import host
from kilnlm_runtime.errors import BundleError

_HUGE_PAGE_BYTES = 2 << 20
_PIECE_BYTES = 16 * _HUGE_PAGE_BYTES
_MEMORY_SHARE = 1 / 4  # unlike a mapped file, a copy cannot be paged out


def read(archive: Path, threads: int) -> memoryview | None:
    """Its bytes in huge pages, or None if it is better mapped. Decoding then misses the TLB far less."""
    size = archive.stat().st_size
    if sys.platform != "linux" or os.environ.get("KILNLM_MAP_WEIGHTS"):
        return None
    if not _HUGE_PAGE_BYTES <= size <= _MEMORY_SHARE * host.available_memory():
        return None
    memory = mmap.mmap(-1, size + -size % _HUGE_PAGE_BYTES, mmap.MAP_PRIVATE)
    with suppress(OSError):  # the system has none
        memory.madvise(mmap.MADV_HUGEPAGE)
    view = memoryview(memory)[:size]

    def read_piece(start: int) -> int:
        with archive.open("rb") as file:
            file.seek(start)
            return file.readinto(view[start : start + _PIECE_BYTES])

    with ThreadPoolExecutor(threads) as pool:
        return view if sum(pool.map(read_piece, range(0, size, _PIECE_BYTES))) == size else None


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
