"""A table of n-grams, which stays on the disk. The system caches the pages that are looked up."""

import mmap
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import iree.runtime as rt
import numpy as np

from kilnlm_runtime.bundle import abi
from kilnlm_runtime.bundle.ngrams import NGrams
from kilnlm_runtime.devices.mapped import Mapped

_THREADS = 16  # they wait for the disk, and need no cores of their own
_ROWS_EACH = 64  # fewer are not worth a thread's waking
_COLD_SECONDS = 1e-5  # for a row: more than memory takes, and less than a disk


class NGramFile:
    def __init__(self, archive: Path, table: NGrams, chunk: int) -> None:
        """`chunk` is the most rows in a call."""
        self.table, self.chunk = table, chunk
        self.unchanged = Mapped(archive).unchanged
        with archive.open("rb") as file:
            self._memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if sys.platform != "win32":
            self._memory.madvise(mmap.MADV_RANDOM)  # or each row would bring in its neighbours' megabytes
        self.handle, index = rt.FileHandle.wrap_memory(self._memory), rt.ParameterIndex()
        index.load_from_file_handle(self.handle, "irpa")
        _, self._start = dict(index.items())[abi.NGRAM_PARAMETER].file_storage
        self._bytes = np.frombuffer(self._memory, np.uint8, table.size, self._start)
        self._rows = self._bytes.reshape(table.rows, table.row_bytes)
        self._threads = ThreadPoolExecutor(_THREADS, "kilnlm-ngrams")
        self._cold = False

    def fetch(self, tokens: np.ndarray) -> None:
        """Have the rows of a run of tokens in memory. A kernel would wait for their pages one at a time."""
        length, size = len(self.table.multipliers), self.table.row_bytes
        recent = np.lib.stride_tricks.sliding_window_view(tokens, min(length, len(tokens)))[:, ::-1]
        if recent.shape[1] == length:
            starts = self.table.indices(recent).ravel() * size
            places = starts[:, None] + [*range(0, size - 1, mmap.PAGESIZE), size - 1]
            pieces = np.array_split(places, min(-(-len(places) // _ROWS_EACH), _THREADS))
            list(self._threads.map(self._bytes.take, pieces))  # which lets go of the GIL

    def gather(self, recent: np.ndarray, out: np.ndarray) -> None:
        """From [row][its last tokens, newest first] to [row and head][bytes]."""
        started, indices = time.perf_counter(), self.table.indices(recent).ravel()
        # A prompt's rows have been fetched. For the others, the disk gets all requests at once.
        if self._cold and len(indices) <= _THREADS * _ROWS_EACH and sys.platform != "win32":
            for place in (self._start + indices * self.table.row_bytes).tolist():
                before = place % mmap.PAGESIZE
                self._memory.madvise(mmap.MADV_WILLNEED, place - before, before + self.table.row_bytes)
        self._rows.take(indices, 0, out, "clip")  # in another mode, it would copy them twice
        self._cold = time.perf_counter() - started > _COLD_SECONDS * len(indices)
