"""A cache whose entries each lie in one piece, so that any of them can be gathered; and its two products.

    entry:   [element, padded to 32] as f32 or f16; or as i8, and then an f16 scale for each 32
    places:  the address of each entry that is wanted, with SPARE_PLACES more after the last

Queries, scores and partials lie in a worker's scratch, as they do for attend.py. All arithmetic is in f32.
"""

import operator
from dataclasses import dataclass

from kilnlm_toolchain.backends.cpu.formats import SLICE
from kilnlm_toolchain.backends.cpu.kernels.numerics import load_slice, reduce_each
from kilnlm_toolchain.backends.cpu.kernels.operands import quantize
from kilnlm_toolchain.backends.cpu.language import Variable, kernel, loop, prefetch
from kilnlm_toolchain.backends.cpu.machine import machine
from kilnlm_toolchain.backends.cpu.values import F16, F32, I8, I16, POINTER, Value, constant, multiply_add
from kilnlm_toolchain.backends.cpu.weights import padded
from kilnlm_toolchain.ir.paging import cached_bytes

_KEYS = 4  # that are scored together
_AHEAD = 8  # keys
SPARE_PLACES = _KEYS + _AHEAD


@dataclass(frozen=True)
class Entries:
    size: int

    @property
    def bytes(self) -> int:
        return cached_bytes(padded(self.size), machine().cache_type)

    def element(self, entry: Value, column: Value) -> Value:
        return entry + column * {"f32": 4, "f16": 2, "q8_0": 1}[machine().cache_type]

    def _scale(self, entry: Value, column: Value) -> Value:
        return entry + padded(self.size) + column // SLICE * 2

    def store(self, entry: Value, source: Value, factor: Value | int = 1) -> None:
        for column in loop(0, self.size, SLICE):
            values = load_slice(source, column, self.size) * factor
            if machine().cache_type == "q8_0":
                quants, scale = quantize(values)
                self._scale(entry, column).store(scale.to(F16))
                values = quants.to(I8)
            self.element(entry, column).store(values.to(F16) if machine().cache_type == "f16" else values)

    def load(self, entry: Value, column: Value, lanes: int) -> Value:
        m, place = machine(), self.element(entry, column)
        if m.cache_type == "q8_0":
            scale = m.isa.widen_halves(self._scale(entry, column).load(I16).splat(lanes))
            return place.load(I8[lanes]).to(F32) * scale
        return place.load(F32[lanes]) if m.cache_type == "f32" else m.isa.widen_halves(place.load(I16[lanes]))


def head_tile(heads: int) -> int:
    """How many of so many queries go through the entries together."""
    return max(size for size in range(1, machine().isa.registers // 4 + 1) if heads % size == 0)


def pad_query(query: Value, size: int) -> None:
    if size % SLICE:
        last = constant(size - size % SLICE)
        (query + 4 * last).store(load_slice(query, last, size))


def repeat_last(places: Value, count: Value) -> None:
    for spare in loop(count, count + SPARE_PLACES):
        (places + 8 * spare).store((places + 8 * (count - 1)).load(POINTER))


@kernel
def score(entries: Entries, heads: int, queries: Value, places: Value, count: Value, scores: Value) -> None:
    m, together = machine(), machine().isa.registers // 8
    lanes = m.isa.lanes
    for first in loop(0, count, _KEYS):
        keys, coming = (
            [(places + 8 * (first + ahead + at)).load(POINTER) for at in range(_KEYS)]
            for ahead in (0, _AHEAD)
        )
        for start in range(0, heads, together):
            own = range(start, min(start + together, heads))
            sums = [[Variable(constant(0, F32[lanes])) for _ in keys] for _ in own]
            for column in loop(0, padded(entries.size), lanes):
                for key in coming if start == 0 else ():
                    prefetch(entries.element(key, column))
                elements = [entries.load(key, column, lanes) for key in keys]
                for head, line in zip(own, sums, strict=True):
                    query = (queries + head * m.head_bytes + 4 * column).load(F32[lanes])
                    for element, sum in zip(elements, line, strict=True):
                        sum.value = multiply_add(element, query, sum.value)
            each = [sum.value for line in sums for sum in line]
            for at in range(0, len(each), lanes):
                totals = reduce_each((each[at:] * lanes)[:lanes], operator.add)
                for lane in range(0, min(len(each) - at, lanes), _KEYS):
                    target = scores + own[(at + lane) // _KEYS] * m.score_bytes + 4 * first
                    target.store(totals.shuffle(range(lane, lane + _KEYS)))


@kernel
def mix(
    entries: Entries, heads: int, weights: Value, places: Value, offset: int, count: Value, partials: Value
) -> None:
    """The weighted sums of the entries that lie `offset` bytes after those places."""
    m = machine()
    lanes = min(SLICE, 2 * m.isa.lanes)
    for column in loop(0, padded(entries.size), lanes):
        sums = [Variable(constant(0, F32[lanes])) for _ in range(heads)]
        for index in loop(0, count):
            entry = (places + 8 * index).load(POINTER) + offset
            prefetch(entries.element(entry, column + SLICE))
            elements = entries.load(entry, column, lanes)
            for head, sum in enumerate(sums):
                weight = (weights + head * m.score_bytes + 4 * index).load(F32)
                sum.value = multiply_add(elements, weight, sum.value)
        for head, sum in enumerate(sums):
            (partials + head * m.partial_bytes + 4 * column).store(sum.value)
