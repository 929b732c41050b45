"""Keeps a prompt's calls short on a device whose system ends long ones."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

_SHARE = 0.25  # of the watchdog's time, as the next call may be deeper in its text


class Pace:
    def __init__(self, watchdog_seconds: float, least: int, most: int) -> None:
        self._seconds, self._least, self._most = _SHARE * watchdog_seconds, min(least, most), most
        self.rows = most if math.isinf(watchdog_seconds) else self._least  # that the next call should have

    @contextmanager
    def timing(self, rows: int) -> Iterator[None]:
        """Surrounds a call. A small one says nothing about the cost of a row."""
        started = time.perf_counter()
        yield
        if rows >= self._least and math.isfinite(self._seconds):
            fitting = int(min(rows * self._seconds / (time.perf_counter() - started), self._most))
            self.rows = fitting if fitting == self._most else max(fitting // self._least, 1) * self._least
