"""Causal attention over the cache, whose layout `machine` gives.

A task is one KV head, some rows, and a run of pages. A block of the queries that share the head goes through
each page in tiles, so the cache is read from memory once. `softmax.py` says how pages add up.

    partials:  [row][page, from the row's first][head]

Tiles span the rows that follow each other in a slot. With few rows, a long context is shared among all
workers, whose partials are then merged.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from kilnlm_runtime.bundle.state import Detail
from kilnlm_toolchain.backends.cpu.formats import SLICE
from kilnlm_toolchain.backends.cpu.kernels.cache_product import PREFETCH_BYTES
from kilnlm_toolchain.backends.cpu.kernels.cached_keys import cached_keys
from kilnlm_toolchain.backends.cpu.kernels.cached_values import CachedValues
from kilnlm_toolchain.backends.cpu.kernels.details import detail
from kilnlm_toolchain.backends.cpu.kernels.frame import Frame
from kilnlm_toolchain.backends.cpu.kernels.kv_cache import (
    HeadPages,
    Heads,
    pages_of,
    position_head,
    store_entry,
)
from kilnlm_toolchain.backends.cpu.kernels.numerics import capped, exp
from kilnlm_toolchain.backends.cpu.kernels.softmax import clear, merge, totals_of, weigh
from kilnlm_toolchain.backends.cpu.kernels.streams import start_pages
from kilnlm_toolchain.backends.cpu.kernels.tasks import tasks
from kilnlm_toolchain.backends.cpu.language import Variable, kernel, loop, prefetch_range, stack_memory, when
from kilnlm_toolchain.backends.cpu.machine import PAGE, QUERY_BLOCK, machine, row_bytes
from kilnlm_toolchain.backends.cpu.values import (
    F32,
    I8,
    I32,
    I64,
    Value,
    address_of,
    ceil_div,
    constant,
    maximum,
    minimum,
    select,
)


@dataclass(frozen=True)
class _Call:
    """The run-time arguments of one layer. Those up to `rotation` are offsets."""

    frame: Frame
    heads: Heads
    q: Value
    out: Value
    q_norm: Value
    sinks: Value
    rotation: Value
    cache: Value
    layer: Value
    window: Value
    store: Callable[[Value, Value], None]  # puts a row's KV head in the cache

    def oldest(self, row: Value) -> Value:
        """The first position that a row sees."""
        return maximum(self._position(row) + 1 - self.window, 0)

    def newest(self, first: Value, last: Value) -> Value:
        """The last position that any row from `first` to `last` sees."""
        if not self.heads.ahead:
            return self._position(last)
        newest = Variable(0)
        for row in loop(first, last + 1):
            newest.value = maximum(newest.value, self._position(row) + detail(self.frame, row, Detail.AHEAD))
        return newest.value

    def _position(self, row: Value) -> Value:
        position = self.frame.position(row)
        return maximum(position - self.frame.drafted - 1, 0) if self.heads.borrowed else position

    def pages(self, row: Value, kv_head: Value) -> HeadPages:
        return pages_of(self.frame, self.heads, self.frame.slot(row), self.cache, self.layer, kv_head)

    def position_query(self, row: Value, head: Value, target: Value) -> Value:
        frame, heads = self.frame, self.heads
        source = frame.shared + self.q + row * row_bytes(heads.width) + head * (4 * heads.size)
        position_head(frame.place, heads, source, target, self.q_norm, self.rotation, row, True)
        return target

    def seen_pages(self, first: Value, last: Value) -> tuple[Value, Value]:
        """Of the rows from `first` to `last`: the first page, and their count."""
        lowest = self.oldest(first) // PAGE
        return lowest, self.newest(first, last) // PAGE + 1 - lowest

    def write(self, row: Value, head: Value, partial: Value) -> None:
        top, sum = totals_of(partial)
        if self.heads.sinks:
            sum += exp((self.frame.weights + self.sinks + 4 * head).load(F32) - top)
        place = (
            self.frame.shared + self.out + row * row_bytes(self.heads.width) + head * (4 * self.heads.size)
        )
        place.store(partial.load(F32[self.heads.size]) * (1 / sum))

    def partial(self, row: Value, page: Value, head: Value, longest: Value) -> Value:
        index = (row * longest + page) * self.heads.count + head
        return self.frame.shared + machine().partials + index * machine().partial_bytes


@kernel
def store_rows(place: Value, heads: Heads, *arguments: Value) -> None:
    """The arguments are those of `store_entry`, up to its row."""
    frame = Frame(place)
    for task in tasks(frame, ceil_div(frame.rows, SLICE) * heads.kv_count):
        start = task // heads.kv_count * SLICE
        for row in loop(start, minimum(start + SLICE, frame.rows)):
            store_entry(place, heads, *arguments, row, task % heads.kv_count)


@kernel
def attend(place: Value, heads: Heads, *arguments: Value) -> None:
    """`first` is 0, unless the keys and values are shared."""
    q, k, v, out, q_norm, k_norm, sinks, rotation, cache, layer, window, first = arguments
    frame = Frame(place)

    def store(row: Value, kv_head: Value) -> None:
        if not heads.shared:
            store_entry(place, heads, k, v, k_norm, rotation, cache, layer, row, kv_head)

    # Rows that read each other's entries need them stored first. Otherwise each stores its own, below.
    if not heads.shared:
        with when(frame.all_apart.equals(0)):
            store_rows(place, heads, k, v, k_norm, rotation, cache, layer)

    call = _Call(frame, heads, q, out, q_norm, sinks, rotation, cache, layer, window, store)
    group, tile = heads.group, machine().query_tile
    lone_tile = max(size for size in range(1, tile + 1) if group % size == 0)
    for spans, size in zip(_sort_rows(call, first), (tile, lone_tile), strict=True):
        with when(spans.count.value > 0):
            _attend_spans(call, spans, size)


class _Spans:
    """A list of (first row, end), as i32."""

    def __init__(self, place: Value) -> None:
        self._place, self.count = place, Variable(0)

    def append(self, first: Value, end: Value) -> None:
        for at, row in ((0, first), (4, end)):
            (self._place + 8 * self.count.value + at).store(row.to(I32))
        self.count.value += 1

    def __getitem__(self, index: Value) -> list[Value]:
        return [(self._place + 8 * index + at).load(I32).to(I64) for at in (0, 4)]


def _sort_rows(call: _Call, least: Value) -> tuple[_Spans, _Spans]:
    """Into spans of several rows, and lone rows."""
    frame, group, m = call.frame, call.heads.group, machine()
    spans, lone_rows = _Spans(frame.private + m.spans), _Spans(frame.private + m.lone_rows)
    whole_tiles, first = math.lcm(m.query_tile, group), Variable(least)
    most = max(QUERY_BLOCK // whole_tiles, 1) * whole_tiles // group
    for end in loop(least + 1, frame.rows + 1):
        row = minimum(end, frame.rows - 1)
        follows = frame.slot(row).equals(frame.slot(end - 1))
        with when(~(follows & frame.position(row).equals(frame.position(end - 1) + 1))):
            with when((end - first.value).equals(1)):
                lone_rows.append(first.value, end)
            with when(end - first.value > 1):
                for start in loop(first.value, end, most):
                    spans.append(start, minimum(start + most, end))
            first.value = end
    return spans, lone_rows


def _attend_spans(call: _Call, spans: _Spans, tile: int) -> None:
    frame, heads, count = call.frame, call.heads, spans.count.value
    longest, pairs = Variable(0), count * heads.kv_count
    for index in loop(0, count):
        first, end = spans[index]
        longest.value = maximum(longest.value, call.seen_pages(first, end - 1)[1])
    balanced = (pairs % frame.workers).equals(0) | (pairs >= 4 * frame.workers)
    fitting = frame.rows * longest.value <= machine().partial_pages
    runs = select(fitting & ~balanced, minimum(longest.value, frame.workers), 1)
    step = QUERY_BLOCK // tile * tile
    for task in tasks(frame, pairs * runs):
        pair, run = task // runs, task % runs
        (first, end), kv_head = spans[pair % count], pair // count
        lowest, pages = call.seen_pages(first, end - 1)
        start, stop = (lowest + pages * (run + i) // runs for i in range(2))
        for query in loop(first * heads.group, select(start < stop, end * heads.group, 0), step):
            block = _Block(call, tile, kv_head, query, minimum(query + step, end * heads.group))
            block.start_reading(start, stop)  # a step's weights have pushed it out of the CPU's caches
            with when((frame.all_apart > 0) & run.equals(runs - 1) & query.equals(first * heads.group)):
                call.store(first, kv_head)
            block.attend(start, stop, select(runs > 1, longest.value, 0))
    with when(runs > 1):
        running = frame.private + machine().running
        for task in tasks(frame, count * heads.count):
            head = task % heads.count
            for row in loop(*spans[task // heads.count]):
                clear(running, heads.size)
                for page in loop(0, call.seen_pages(row, row)[1]):
                    merge(running, call.partial(row, page, head, longest.value), heads.size)
                call.write(row, head, running)


class _Block:
    """Queries are numbered `row * group + head in the group`. The last is repeated to fill its tile."""

    def __init__(self, call: _Call, tile: int, kv_head: Value, first: Value, end: Value) -> None:
        self._call, self._tile, self._kv_head, self._first = call, tile, kv_head, first
        self._count, self._private = end - first, call.frame.private
        self._keys, self._values = cached_keys(call.heads.size), CachedValues(call.heads.size)
        self._pages = call.pages(self._row_and_head(0)[0], kv_head)
        self._factors = stack_memory(4 * QUERY_BLOCK)  # of each query's scores

    def _row_and_head(self, index: Value | int) -> tuple[Value, Value]:
        query, group = self._first + minimum(index, self._count - 1), self._call.heads.group
        return query // group, self._kv_head * group + query % group

    def _within(self, page: Value, first: Value | int, last: Value) -> tuple[Value, Value]:
        """Where in a page those queries start to look, in whole blocks of keys, and at how many positions."""
        rows = [self._row_and_head(index)[0] for index in (first, last)]
        start = maximum(self._call.oldest(rows[0]) // SLICE * SLICE - page * PAGE, 0)
        return start, minimum(self._call.newest(*rows) + 1 - page * PAGE, PAGE) - start

    def _running(self, index: Value) -> Value:
        return self._private + machine().running + index * machine().partial_bytes

    def _queries(self, index: Value) -> Value:
        return self._private + machine().queries + index * machine().head_bytes

    def start_reading(self, page: Value, stop: Value) -> None:
        with when(page < stop):
            keys, values = self._keys, self._values
            place, (start, count) = self._pages.keys(page), self._within(page, 0, self._count)
            size = minimum(ceil_div(count, SLICE) * keys.block_bytes, PREFETCH_BYTES)
            prefetch_range(place + start // SLICE * keys.block_bytes, size)
            with when(count.equals(PAGE) & machine().isa.starts_pages):
                start_pages(place, self._pages.half)
            with when(count < PAGE):  # in a whole page, each part leads on to the next
                size = minimum(count * values.position_bytes, PREFETCH_BYTES)
                for strip in loop(0, values.strips):
                    at = self._pages.half + strip * values.strip_bytes + start * values.position_bytes
                    prefetch_range(place + at, size)

    def attend(self, start: Value, stop: Value, longest: Value) -> None:
        """To those pages. With a `longest` count of pages, it leaves their partials to be merged."""
        call, tile, m = self._call, self._tile, machine()
        query = stack_memory(m.head_bytes)
        for index in loop(0, ceil_div(self._count, tile) * tile):
            call.position_query(*self._row_and_head(index), query)
            factor = self._keys.take_query(query, self._queries(index // tile * tile), index % tile, tile)
            (self._factors + 4 * index).store(factor)
            clear(self._running(index), call.heads.size)
        for page in loop(start, stop):
            for first in loop(0, self._count, tile):
                for index, partial in self._partials(page, stop, first):
                    row, head = self._row_and_head(index)
                    lowest, count = call.seen_pages(row, row)
                    with when((page >= lowest) & (page < lowest + count)):
                        with when(longest > 0):
                            whole = partial.load(I8[m.partial_bytes])
                            call.partial(row, page - lowest, head, longest).store(whole)
                        with when(longest.equals(0)):
                            merge(self._running(index), partial, call.heads.size)
        for index in loop(0, select(longest > 0, 0, self._count)):
            call.write(*self._row_and_head(index), self._running(index))

    def _partials(self, page: Value, stop: Value, first: Value) -> Iterator[tuple[Value, Value]]:
        """A loop over the queries of the tile that starts at `first`, each with its partial for one page."""
        m, pages = machine(), self._pages
        scores, mixed, place = self._private + m.scores, self._private + m.mixed, pages.keys(page)
        start, count = self._within(page, first, first + self._tile - 1)
        # The first tile brings the page in, and the next too if that is read whole.
        leads = (page + 1 < stop) & self._within(page + 1, 0, self._count)[1].equals(PAGE)
        lead = address_of(pages.keys(select(leads & (not m.isa.starts_pages), page + 1, page))) - address_of(
            place
        )
        with when(count > 0):
            for reading, condition in ((lead, first.equals(0)), (None, first > 0)):
                with when(condition):
                    self._score(first, place + start // SLICE * self._keys.block_bytes, count, reading)
            self._weigh(first, page * PAGE + start, count)
            with when(first.equals(0)):
                self.start_reading(page + 1, stop)
                self._values.mix(scores, place + pages.half, start, count, lead, mixed, self._tile)
            with when(first > 0):
                self._values.mix(scores, place + pages.half, start, count, None, mixed, self._tile)
            for index in loop(0, minimum(self._count - first, self._tile)):
                yield first + index, mixed + index * m.partial_bytes

    def _score(self, first: Value, keys: Value, count: Value, lead: Value | None) -> None:
        size, blocks = self._keys.block_bytes, ceil_div(count, SLICE)
        reach = select(count < PAGE, blocks * size, 2 * self._pages.half)
        for block in loop(0, blocks):
            if lead is not None:
                with when(~lead.equals(0)):
                    prefetch_range(keys + block * size + lead, size)
            scores, left = self._private + machine().scores + 4 * SLICE * block, reach - block * size
            self._keys.score(
                self._queries(first), keys + block * size, None if lead is None else left, scores, self._tile
            )

    def _weigh(self, first: Value, start: Value, count: Value) -> None:
        call, m = self._call, machine()
        for index in loop(0, self._tile):
            row, scores = (
                self._row_and_head(first + index)[0],
                self._private + m.scores + index * m.score_bytes,
            )
            factor = (self._factors + 4 * (first + index)).load(F32)
            if call.heads.cap:
                for at in loop(0, 4 * count, 4 * SLICE):
                    (scores + at).store(capped((scores + at).load(F32[SLICE]) * factor, call.heads.cap))
                factor = constant(1, F32)
            oldest, newest = call.oldest(row) - start, call.newest(row, row) - start
            arguments = scores, count, factor, self._private + m.mixed + index * m.partial_bytes
            with when(sees_all := (oldest <= 0) & (newest >= PAGE - 1)):
                weigh(*arguments, None, None)
            with when(~sees_all):
                weigh(*arguments, oldest, newest)
