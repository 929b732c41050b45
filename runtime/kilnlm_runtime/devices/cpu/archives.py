"""Copies an archive into the host's memory, if there is room."""

import mmap
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from kilnlm_runtime.devices import host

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
