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
_FIRST_SAMPLE = 16  # rows, which is few enough to wait for
_FAULTS_SECONDS = 2e-4  # a few pages from a disk, or a thousand from memory
_MOST_ADVISED = 1024  # rows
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
        if len(tokens) < length:
            return
        recent = np.lib.stride_tricks.sliding_window_view(tokens, length)[:, ::-1]
        starts = self.table.indices(recent).ravel() * size
        sample = starts[:: len(self.table.sizes) + 1]  # a row for nearly each token, of each head in turn
        if all(map(self._are_in_memory, np.split(sample, [_FIRST_SAMPLE]))):
            return
        places = np.add.outer(starts, [*range(0, size - 1, mmap.PAGESIZE), size - 1])
        list(self._threads.map(self._bytes.take, np.array_split(places, _THREADS)))  # which frees the GIL

    def gather(self, recent: np.ndarray, out: np.ndarray) -> None:
        """From [row][its last tokens, newest first] to [row and head][bytes]."""
        started, indices = time.perf_counter(), self.table.indices(recent).ravel()
        # A prompt's rows have been fetched. For the others, the disk gets all requests at once.
        if self._cold and len(indices) <= _MOST_ADVISED and sys.platform != "win32":
            for place in (self._start + indices * self.table.row_bytes).tolist():
                before = place % mmap.PAGESIZE
                self._memory.madvise(mmap.MADV_WILLNEED, place - before, before + self.table.row_bytes)
        self._rows.take(indices, 0, out, "clip")  # in another mode, it would copy them twice
        self._cold = time.perf_counter() - started > _COLD_SECONDS * len(indices)

    def _are_in_memory(self, places: np.ndarray) -> bool:
        started = time.perf_counter()
        self._bytes.take(places)
        return time.perf_counter() - started < _FAULTS_SECONDS
