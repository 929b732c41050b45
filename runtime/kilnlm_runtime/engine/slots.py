"""A module's state, and the memory in it that each slot's sequence has."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from kilnlm_runtime.bundle import abi
from kilnlm_runtime.bundle.manifest import Plan
from kilnlm_runtime.bundle.state import UNIT, UNMAPPED
from kilnlm_runtime.devices import host
from kilnlm_runtime.devices.module import LoadedModule
from kilnlm_runtime.errors import DeviceMemoryError, UsageError

_FIRST_POSITIONS = 4096  # that a new pool has room for
_ASIDE_SHARE = 4  # at most this part of the free memory is set aside


class Slots:
    def __init__(self, module: LoadedModule, plan: Plan) -> None:
        self._module, self._plan = module, plan
        self._lengths: Counter[int] = Counter()
        self.count = 0
        self.state: Any = None
        self.lean = False  # whether the state lacks the GEMMs' scratch

    def reserve(self, count: int) -> None:
        """Have at least so many slots. `keep` then tells what the old ones still hold."""
        raise NotImplementedError

    def set_aside(self) -> None:
        """Make room now for what the slots may come to hold, if that costs nothing until it is used."""

    def prepare(self, slot: int, start: int, end: int) -> None:
        """Before a call that writes those positions."""

    def reachable(self, slot: int, length: int) -> int:
        """The longest prefix, up to `length`, that the slot can go back to."""
        raise NotImplementedError

    def keep(self, slot: int, length: int) -> int:
        """Go back to the `reachable` prefix, and return its length."""
        return self.reachable(slot, length)

    def mark(self, slot: int, name: str) -> None:
        """Keep its present length reachable, in place of the last mark of that name."""

    def ended(self, slot: int, end: int) -> None:
        """After a call that wrote the positions up to `end`."""
        self._lengths[slot] = end

    def current(self) -> Any:
        """The state to call with."""
        return self.state

    def with_fallback(self, name: str, *arguments: Any) -> Any:
        """Call a function that makes a state of its own: `redecode` or `generate`."""
        if f"lean_{name}" not in self._plan.entry_points:
            return self._module.call(name, *arguments)
        return self._or_lean(lambda lean: self._module.call("lean_" * lean + name, *arguments), lasting=False)

    def _or_lean(self, call: Callable[[bool], Any], lasting: bool = True) -> Any:
        try:
            return call(self.lean)
        except DeviceMemoryError:
            if self.lean or "new_lean_state" not in self._plan.entry_points:
                raise
        state = call(True)
        self.lean = lasting
        warnings.warn(
            "The GPU has no room for the GEMMs' scratch memory, so prompts take the slower direct "
            "kernels. Free some memory, and load the bundle again.",
            stacklevel=2,
        )
        return state


class FixedSlots(Slots):
    """For calling convention 1: each slot has a whole context, and more slots take a new, empty state."""

    def reserve(self, count: int) -> None:
        if count > self.count:
            before, self.state, self.count = self.count, None, 0  # let go of the old one first
            self._lengths.clear()
            try:
                self.state, self.count = self._or_lean(lambda lean: self._allocate(lean, count)), count
            except DeviceMemoryError:
                self.reserve(before)
                raise

    def reachable(self, slot: int, length: int) -> int:
        return min(length, self._lengths[slot])

    def _allocate(self, lean: bool, size: int) -> Any:
        return self._module.call("new_lean_state" if lean else "new_state", size)


class PagedSlots(Slots):
    """Pages are handed out as positions come, and shared until one is written. The pool grows by doubling."""

    def __init__(self, module: LoadedModule, plan: Plan, context: int) -> None:
        super().__init__(module, plan)
        self._layout, self._context = plan.state, context
        self._lines: list[list[dict[int, int]]] = []  # for each slot and cache, the places of its pages
        # A recurrent state cannot be cut back, so a mark shares its page as it was at some length.
        self._recurrent = next((i for i, cache in enumerate(plan.state.caches) if cache.recurrent), None)
        self._marks: dict[int, dict[str, tuple[int, int]]] = defaultdict(dict)  # (length, place), by slot
        self._users: Counter[int] = Counter()
        self._free: list[list[int]] = [[] for _ in plan.state.caches]
        self._start = self._used = self._end = 0  # of the pool; no page has been past `_used`
        self._mapped = False

    def reserve(self, count: int) -> None:
        if self.state is None:
            self._open()
        if count > abi.MAX_SLOTS:
            raise UsageError(f"There cannot be {count} slots. Ask for at most {abi.MAX_SLOTS}.")
        if count > self.count:
            self._lines += [[{} for _ in self._free] for _ in range(count - self.count)]
            self.count, self._mapped = count, False

    def set_aside(self) -> None:
        if self._module.on_cpu:
            wanted = self.count * self._layout.bytes(self._context, self._plan.chunk)
            units = min(wanted, host.available_memory() // _ASIDE_SHARE) // UNIT
            if units > self._end - self._start:
                with suppress(DeviceMemoryError):
                    self._move(units)

    def prepare(self, slot: int, start: int, end: int) -> None:
        if self.reachable(slot, start) != start:
            raise UsageError(f"Slot {slot} lacks what position {start} builds on. Prefill it from the start.")
        self._return_to(slot, start)
        size = self._layout.page_positions
        for index, (cache, line) in enumerate(zip(self._layout.caches, self._lines[slot], strict=True)):
            if cache.window:  # one more page stays, so that a chat can go back a little
                self._drop(index, line, [page for page in line if page < cache.oldest(start) // size - 1])
            for page in range(1) if cache.recurrent else range(start // size, self._layout.pages(end)):
                if page not in line or self._users[line[page]] > 1:
                    self._own(index, line, page)

    def reachable(self, slot: int, length: int) -> int:
        lengths = [length] if self._recurrent is None else self._states(slot)
        return max((each for each in lengths if each <= length and self._holds(slot, each)), default=0)

    def keep(self, slot: int, length: int) -> int:
        length = self.reachable(slot, length)
        self._return_to(slot, length)
        for index, line in enumerate(self._lines[slot]):
            self._drop(index, line, [page for page in line if page >= self._layout.pages(length)])
        return length

    def mark(self, slot: int, name: str) -> None:
        if self._recurrent is not None and self._lengths[slot]:
            place = self._lines[slot][self._recurrent][0]
            self._users[place] += 1
            self._unmark(slot, [name])
            self._marks[slot][name] = self._lengths[slot], place

    def share(self, source: int, slot: int, length: int) -> None:
        """Give `slot` a reachable prefix of `source`, in place of its own sequence."""
        self.keep(slot, 0)
        for index, (theirs, own) in enumerate(zip(self._lines[source], self._lines[slot], strict=True)):
            pages = {0: self._states(source)[length]} if index == self._recurrent else theirs
            own |= {page: place for page, place in pages.items() if page < self._layout.pages(length)}
            self._users.update(own.values())
        self._lengths[slot], self._mapped = length, False

    def current(self) -> Any:
        if not self._mapped:
            width = 1 + max((max(line, default=0) for lines in self._lines for line in lines), default=0)
            table = np.full((len(self._free), self.count, width), UNMAPPED, np.int32)
            for slot, lines in enumerate(self._lines):
                for index, line in enumerate(lines):
                    table[index, slot, list(line)] = list(line.values())
            self.state = self._module.call("map_pages", self._module.upload(table), self.state)
            self._mapped = True
        return self.state

    @property
    def used_bytes(self) -> int:
        """In pages that a slot has."""
        free = zip(self._layout.caches, self._free, strict=True)
        return UNIT * (self._used - self._start - sum(self._layout.page_units(c) * len(f) for c, f in free))

    def _states(self, slot: int) -> dict[int, int]:
        """The places of its recurrent states, by their lengths."""
        assert self._recurrent is not None
        own = [(self._lengths[slot], place) for place in self._lines[slot][self._recurrent].values()]
        return dict([*self._marks[slot].values(), *own])

    def _return_to(self, slot: int, length: int) -> None:
        if self._recurrent is not None and length != self._lengths[slot]:
            line, place = self._lines[slot][self._recurrent], self._states(slot).get(length)
            self._drop(self._recurrent, line, list(line))
            if length and place:
                line[0], self._mapped = place, False
                self._users[place] += 1
            self._unmark(slot, [name for name, (at, _) in self._marks[slot].items() if at > length])
        self._lengths[slot] = length

    def _unmark(self, slot: int, names: list[str]) -> None:
        assert self._recurrent is not None
        for name in self._marks[slot].keys() & names:
            self._release(self._recurrent, self._marks[slot].pop(name)[1])

    def _holds(self, slot: int, length: int) -> bool:
        """Whether it has all the earlier positions that position `length` sees."""
        size, pages = self._layout.page_positions, self._layout.pages(length)
        lines = [
            pair for pair in zip(self._layout.caches, self._lines[slot], strict=True) if not pair[0].recurrent
        ]
        return all(
            page in line for cache, line in lines for page in range(cache.oldest(length) // size, pages)
        )

    def _own(self, cache: int, line: dict[int, int], page: int) -> None:
        units = self._layout.page_units(self._layout.caches[cache])
        if not self._free[cache]:
            if self._used + units > self._end:
                self._grow(self._used + units - self._start)
            self._free[cache].append(self._used)
            self._used += units
        place = self._free[cache][-1]
        if page in line:
            self.state = self._module.call("copy_pages", self.state, line[page], place, units, self.state)
            self._users[line[page]] -= 1
        line[page], self._users[place], self._mapped = self._free[cache].pop(), 1, False

    def _drop(self, cache: int, line: dict[int, int], pages: list[int]) -> None:
        """The module's table may go on naming them, as no call will look there."""
        for page in pages:
            self._release(cache, line.pop(page))

    def _release(self, cache: int, place: int) -> None:
        self._users[place] -= 1
        if not self._users[place]:
            self._free[cache].append(place)

    def _open(self) -> None:
        units = self._layout.bytes(min(self._context, _FIRST_POSITIONS), self._plan.chunk) // UNIT
        try:
            self.state = self._allocate(False, units)
        except DeviceMemoryError:
            units = self._layout.bytes(1) // UNIT
            self.state = self._or_lean(lambda lean: self._allocate(lean, units))
        self._end = self._module.size_of(self.state) // UNIT
        self._start = self._used = self._end - units

    def _grow(self, needed: int) -> None:
        """As memory allows: the old pool and the new are both held while the pages move."""
        units = 2 * max(needed, self._end - self._start)
        while True:
            try:
                return self._move(units)
            except DeviceMemoryError:
                if units == needed:
                    raise DeviceMemoryError(
                        f"There is no memory for the cache to grow to {needed * UNIT >> 20} MiB. Free some, "
                        "run fewer sequences at once, or use a shorter text."
                    ) from None
                units = (units + 3 * needed) // 4

    def _move(self, units: int) -> None:
        larger, used = self._allocate(self.lean, units), self._used - self._start
        self.state = self._module.call("copy_pages", self.state, self._start, self._start, used, larger)
        self._end, self._mapped = self._start + units, False

    def _allocate(self, lean: bool, size: int) -> Any:
        # A CPU's memory is promised freely, and running out of it later kills the process.
        if self._module.on_cpu and size * UNIT > host.available_memory():
            raise DeviceMemoryError(f"There is no memory for a cache of {size * UNIT >> 20} MiB. Free some.")
        return self._module.call("new_pool", size, int(lean))
