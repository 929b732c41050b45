"""Keeps a prompt's calls short on a device whose system ends long ones."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

_SHARE = 0.25  # of the watchdog's time, as the next call may be deeper in its text


class Pace:
    def __init__(self, watchdog_seconds: float, least: int) -> None:
        self._seconds, self._least = _SHARE * watchdog_seconds, least
        self.rows = least  # that fit that time, in multiples of the least

    @contextmanager
    def timing(self, rows: int) -> Iterator[None]:
        """Surrounds a call. A small one says nothing about the cost of a row."""
        started = time.perf_counter()
        yield
        if rows >= self._least:
            fitting = int(rows * self._seconds / (time.perf_counter() - started))
            self.rows = max(fitting // self._least, 1) * self._least
