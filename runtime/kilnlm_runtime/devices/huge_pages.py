"""Read an archive into huge pages. Decoding streams all of it for each token, and misses the TLB far less."""

import mmap
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kilnlm_runtime.devices import host

_SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_PAGE_BYTES = 2 << 20
_PIECE_BYTES = 16 * _PAGE_BYTES
_MEMORY_SHARE = 1 / 4  # unlike a mapped file, a copy cannot be paged out


def read(archive: Path, threads: int) -> memoryview | None:
    """The archive's bytes, or None if it is better mapped."""
    size = archive.stat().st_size
    if os.environ.get("KILNLM_MAP_WEIGHTS") or not _PAGE_BYTES <= size <= _MEMORY_SHARE * _spare_bytes():
        return None
    memory = mmap.mmap(-1, size + -size % _PAGE_BYTES, mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    view = memoryview(memory)[:size]

    def read_piece(start: int) -> int:
        with archive.open("rb") as file:
            file.seek(start)
            return file.readinto(view[start : start + _PIECE_BYTES])

    with ThreadPoolExecutor(threads) as pool:
        return view if sum(pool.map(read_piece, range(0, size, _PIECE_BYTES))) == size else None


def _spare_bytes() -> int:
    """The memory that could be had as huge pages. Only Linux makes them on request."""
    if not hasattr(mmap, "MADV_HUGEPAGE"):
        return 0
    try:
        return 0 if "[never]" in _SETTING.read_text() else host.available_memory()
    except OSError:
        return 0
