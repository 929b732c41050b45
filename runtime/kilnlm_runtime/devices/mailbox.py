"""Answers a running kernel's requests for rows of n-grams. `abi.Mailbox` has the protocol."""

import ctypes
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from kilnlm_runtime.bundle import abi
from kilnlm_runtime.devices.ngrams import NGramFile
from kilnlm_runtime.errors import DeviceError

_PAUSE_BYTES = 1 << 17  # clearing them takes a few microseconds, without the GIL; `sleep` would take sixty


class Mailbox:
    """Its thread spins during a call, and sleeps between calls."""

    def __init__(self, ngrams: NGramFile, allocate: Callable[[int], np.ndarray]) -> None:
        """`allocate` gives so many bytes, which the kernel can reach too."""
        table, length = ngrams.table, len(ngrams.table.multipliers)
        rows_at, self._heads = abi.mailbox_rows_at(ngrams.chunk, length), len(table.sizes)
        self.memory = allocate(rows_at + ngrams.chunk * self._heads * table.row_bytes)
        self._asked = self.memory[abi.Mailbox.ASKED :][:4].view(np.int32).data
        self._recent = self.memory[abi.Mailbox.TOKENS : rows_at].view(np.int32).reshape(-1, length)
        self._rows = self.memory[rows_at:].reshape(-1, table.row_bytes)
        self._ngrams, self._awake, self._closed = ngrams, threading.Event(), False
        self._failure: Exception | None = None
        threading.Thread(target=self._serve, name="kilnlm-mailbox", daemon=True).start()

    @contextmanager
    def answering(self) -> Iterator[None]:
        self._asked[0], self._failure = 0, None
        self._awake.set()
        try:
            yield
        finally:
            self._awake.clear()
        if failure := self._failure:
            raise DeviceError(
                f"The table of n-grams could not be read: {failure!r}. Check the bundle with `kilnlm verify`."
            ) from failure

    def close(self) -> None:
        self._closed = True
        self._awake.set()

    def _serve(self) -> None:
        idle = ctypes.create_string_buffer(_PAUSE_BYTES)
        while not self._closed:
            if not self._awake.is_set():
                self._awake.wait()
            elif count := self._asked[0]:
                self._answer(count)
            else:
                ctypes.memset(idle, 0, _PAUSE_BYTES)

    def _answer(self, count: int) -> None:
        try:
            if not 0 < count <= len(self._recent):
                raise ValueError(f"the kernel asked for {count} rows")
            self._ngrams.gather(self._recent[:count], self._rows[: count * self._heads])
        except Exception as error:  # the kernel goes on, and its results are thrown away
            self._failure = error
        self._asked[0] = 0
