"""A split module's matrices, where a `Placement` puts them. `kilnlm_runtime.bundle.split` has the layout."""

import platform
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from kilnlm_runtime.bundle import split
from kilnlm_runtime.bundle.split import ENTRY, ON_HOST, SHARE_UNITS, TRAFFIC, USE, Group, Matrix
from kilnlm_runtime.devices.addresses import GRANULE
from kilnlm_runtime.devices.desk import Desk, Serve
from kilnlm_runtime.devices.interface import Device
from kilnlm_runtime.devices.placement import Placement
from kilnlm_runtime.devices.streaming import Copy, Streamer

_ALIGNMENT = 256
_READERS = 4
_LEAST_SHARE = 1 / 16  # of each side, so that both go on being measured
_SAMPLE_NANOSECONDS = 2e6  # of each side's work, before its rate counts
STREAMED_ROWS = 256  # so many choose nearly every expert
# Windows' driver, also under WSL, may hold a copy back until the kernel that waits for it has ended.
_CAN_STREAM = platform.system() == "Linux" and "microsoft" not in platform.release().lower()


class Placed:
    """The GPU's memory starts with the books: the traffic, which each call reads back, and the uses."""

    def __init__(
        self, device: Device, archive: Path, start: int, placement: Placement, serve: Serve | None
    ) -> None:
        """The weights lie in the archive from `start` on. Without `serve`, the host multiplies nothing."""
        self.placement, self._archive, self._start = placement, archive, start
        hosted = [each for group, slots in placement.groups if slots < group.count for each in group.matrices]
        with ThreadPoolExecutor(_READERS) as readers:
            pinned = (device.pinned(matrix.size) for matrix in hosted)
            self._on_host = dict(zip(hosted, readers.map(self._read, hosted, pinned), strict=True))

        self._end = split.TRAFFIC_BYTES
        mixtures = (group for group in placement.split.groups if group.kind == "experts")
        self._uses_at = {group: self._take(group.count * USE.itemsize) for group in mixtures}
        self._books = np.zeros(self._end, np.uint8)
        self.traffic = self._books[: TRAFFIC.itemsize].view(TRAFFIC)
        self._held = {
            matrix: (self._take(size := matrix.size // group.count * slots), size)
            for group, slots in placement.groups
            for matrix in group.matrices
        }
        self._shipments, self._staged = placement.shipments, dict[Matrix, int]()
        buffers = [self._take(size) for size in placement.buffer_bytes]
        for number, shipment in enumerate(self._shipments):
            at = buffers[number % 2]
            for matrix in shipment.matrices:
                self._staged[matrix], at = at, at + matrix.size - self._held[matrix][1]
        self._memory = device.addresses(size := self._end + -self._end % GRANULE)
        self._memory.back(0, size)
        self.directory = self._directory()

        self._desk_memory = device.pinned(placement.split.desk_bytes)
        self._desk_memory[: split.Desk.JOBS] = 0
        self._desk = Desk(self._desk_memory, serve, self._on_host) if serve else None
        streamed = [each.matrices[0].entry for each in self._shipments if not each.group.drafts]
        self._entries = device.pinned(8 * len(streamed) + 8).view(np.uint64)  # for copies to `arrived`
        self._entries[:-1], reached = streamed, self._desk_memory[split.Desk.REACHED :].view(np.uint64)
        self._streamer = Streamer(self._memory, reached, streamed, self._copies) if streamed else None
        self.traffic["desk"] = self._desk_memory.ctypes.data
        self.traffic["host_shares"] = SHARE_UNITS // 2 if serve else 0
        self.traffic["streamed_rows"] = STREAMED_ROWS if _CAN_STREAM else 1 << 31
        self._fill(list(self._held))

    @contextmanager
    def calling(self, rows: int) -> Iterator[None]:
        """Surrounds a call of at most so many rows."""
        if self.traffic["spoiled"]:
            self._fill(list(self._on_host))
        with ExitStack() as stack:
            stack.callback(self._settle)
            if self._desk:
                stack.enter_context(self._desk.serving())
            if self._streamer and rows >= self.traffic["streamed_rows"][0]:
                self._memory.read(0, self._books)
                stack.enter_context(self._streamer.following())
            yield

    def close(self) -> None:
        if self._desk:
            self._desk.close()
        vars(self).clear()  # a finalizer holds this for as long as its module lasts
        self._desk = None

    def _settle(self) -> None:
        self._memory.read(0, self.traffic)
        self.traffic["arrived"] = 0  # a call may have ended before its last shipment
        self._share_by_rates()
        self._memory.write(0, self.traffic)

    def _share_by_rates(self) -> None:
        """So that the bus and the host end together. They may slow each other, so it goes half of the way."""
        shares, tallies = self.traffic["host_shares"][0], self.traffic["tallies"][0]
        known = tallies[..., 1].min(1) > _SAMPLE_NANOSECONDS
        bus, host = (tallies[known, :, 0] / tallies[known, :, 1]).T
        even = SHARE_UNITS * np.clip(host / (bus + host), _LEAST_SHARE, 1 - _LEAST_SHARE)
        shares[known], tallies[known] = np.round((shares[known] + even) / 2), 0

    def _copies(self, number: int) -> list[Copy]:
        """Of the experts that are not cached, in order and in runs. A long prompt changes no cache."""
        group, slots, matrices = self._shipments[number]
        places = self._uses(group)["slot"] if group in self._uses_at else np.array([ON_HOST])
        edges = np.diff((places == ON_HOST) | (places >= slots), prepend=False, append=False)
        runs, copies = np.flatnonzero(edges).reshape(-1, 2).tolist(), []
        for matrix in matrices:
            at, source, each = (
                self._staged[matrix],
                self._on_host[matrix].ctypes.data,
                matrix.size // group.count,
            )
            for first, end in runs:
                copies.append((at, source + first * each, (end - first) * each))
                at += (end - first) * each
        arrived = self.traffic["arrived"].ctypes.data - self._books.ctypes.data + number % 2 * 8
        return [*copies, (arrived, self._entries[number:].ctypes.data, 8)]

    def _directory(self) -> np.ndarray:
        described, gpu = self.placement.split, self._memory.address
        directory = np.zeros(described.directory_bytes, np.uint8)
        vectors = np.concatenate([self._read(Matrix(0, *each)) for each in described.vectors])
        directory[-len(vectors) :] = vectors
        entries = directory[: (1 + len(self._held)) * ENTRY.itemsize].view(ENTRY)
        entries["at"][0] = gpu
        for group, slots in self.placement.groups:
            for matrix in group.matrices:
                host = self._on_host[matrix].ctypes.data if matrix in self._on_host else 0
                staging = gpu + self._staged[matrix] if matrix in self._staged else 0
                at = gpu + self._held[matrix][0] if slots else staging or host
                entries[matrix.entry] = at, host, staging, gpu + self._uses_at.get(group, 0), slots
        return directory

    def _fill(self, matrices: list[Matrix]) -> None:
        """Each cache starts with the first experts."""
        for matrix in matrices:
            (at, size), copy = self._held[matrix], self._on_host.get(matrix)
            if size:
                self._memory.write(at, self._read(matrix) if copy is None else copy[:size])
        for group, slots in self.placement.groups:
            if group in self._uses_at:
                self._uses(group)[:] = [
                    (0, expert if expert < slots else ON_HOST) for expert in range(group.count)
                ]
        self.traffic["spoiled"] = 0
        self._memory.write(0, self._books)

    def _uses(self, group: Group) -> np.ndarray:
        return self._books[self._uses_at[group] :][: group.count * USE.itemsize].view(USE)

    def _take(self, size: int) -> int:
        start = self._end
        self._end += size + -size % _ALIGNMENT
        return start

    def _read(self, matrix: Matrix, into: np.ndarray | None = None) -> np.ndarray:
        into = np.empty(matrix.size, np.uint8) if into is None else into
        with self._archive.open("rb") as file:
            file.seek(self._start + matrix.offset)
            file.readinto(into.data)
        return into
