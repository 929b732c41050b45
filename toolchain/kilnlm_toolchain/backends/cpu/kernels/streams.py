"""Prefetching for a kernel that reads a long run of memory once.

A Xeon's own prefetcher follows a stream only within a page of 4 KiB, and needs some misses there to start.
So the first lines of each page are asked for two pages early, and it is under way when the kernel arrives.
"""

from kilnlm_toolchain.backends.cpu.language import LINE, prefetch, prefetch_range
from kilnlm_toolchain.backends.cpu.machine import machine
from kilnlm_toolchain.backends.cpu.values import Value, address_of, pointer_to

_PAGE_BYTES, _HEAD_BYTES = 4096, 512
LEAD_BYTES = 2 * _PAGE_BYTES


def read_ahead(place: Value, size: int, ahead: Value | int) -> None:
    """Call it for each `size` bytes that are read, as a burst of prefetches would stall."""
    for at in range(0, size, LINE):
        prefetch(place + ahead + at, level=1 if machine().isa.starts_pages else 2)
    if machine().isa.starts_pages:
        for at in range(0, size // 2, LINE):
            prefetch(page_head(place + LEAD_BYTES) + at)


def start_pages(place: Value, size: int) -> None:
    """For a stream that is about to begin, which nothing leads into."""
    for at in range(_PAGE_BYTES, min(size, 2 * LEAD_BYTES + 1), _PAGE_BYTES):
        prefetch_range(place + at, _HEAD_BYTES)


def page_head(place: Value) -> Value:
    """A line near the start of its page. A stream's places go round those lines."""
    return pointer_to(address_of(place) & ~(_PAGE_BYTES - _HEAD_BYTES))
