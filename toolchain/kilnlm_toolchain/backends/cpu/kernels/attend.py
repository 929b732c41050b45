"""Causal attention over the cache, whose layout `machine` gives.

A task is one KV head, some rows, and a stretch of positions. All the queries that share the head go
through it in tiles, a page at a time, with a running softmax. So the cache is read from memory once.

    queries, mixed:  [query of the tile][head, padded]
    scores:          [query of the tile][position in the page]
    partials:        [row, or lone row][head][stretch][head padded, largest score, sum of exponentials]

Tiles span the rows that follow each other in a slot. For lone rows, as in decoding, a long context is cut
into stretches, so that it fills all workers. A long span starts with `far_attention.py`, where that applies.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from kilnlm_toolchain.backends.cpu.formats import SLICE
from kilnlm_toolchain.backends.cpu.kernels.cache_types import PREFETCH_BYTES, cache_type
from kilnlm_toolchain.backends.cpu.kernels.far_attention import FarTile, absorb_far, applies
from kilnlm_toolchain.backends.cpu.kernels.frame import Frame
from kilnlm_toolchain.backends.cpu.kernels.kv_cache import (
    HeadPages,
    Heads,
    pages_of,
    position_head,
    store_entry,
)
from kilnlm_toolchain.backends.cpu.kernels.numerics import (
    FADED,
    NO_SCORE,
    capped,
    exp,
    lane_indices,
    reduce,
    total,
)
from kilnlm_toolchain.backends.cpu.kernels.streams import start_pages
from kilnlm_toolchain.backends.cpu.kernels.tasks import tasks
from kilnlm_toolchain.backends.cpu.language import (
    Variable,
    kernel,
    loop,
    prefetch_range,
    stack_memory,
    when,
    while_,
)
from kilnlm_toolchain.backends.cpu.machine import FAR_BLOCK, FAR_QUERIES, FAR_TILE, PAGE, machine, row_bytes
from kilnlm_toolchain.backends.cpu.values import (
    F32,
    I32,
    I64,
    Value,
    address_of,
    ceil_div,
    constant,
    maximum,
    minimum,
    multiply_add,
    select,
)
from kilnlm_toolchain.backends.cpu.weights import padded
from kilnlm_toolchain.ir.schedule import FEW_ROWS

_LEAST_STRETCH = 128  # positions that are worth a task, and the merge after it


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
        return maximum(self.frame.position(row) + 1 - self.window, 0)

    def pages(self, row: Value, kv_head: Value) -> HeadPages:
        return pages_of(self.frame, self.heads, self.frame.slot(row), self.cache, self.layer, kv_head)

    def position_query(self, row: Value, head: Value, target: Value) -> Value:
        frame, heads = self.frame, self.heads
        source = frame.shared + self.q + row * row_bytes(heads.width) + head * (4 * heads.size)
        position_head(frame.place, heads, source, target, self.q_norm, self.rotation, row, True)
        return target

    def far_end(self, first: Value, end: Value) -> Value:
        """How many positions those rows leave to `far_attention.py`."""
        worth = (self.frame.position(first) >= PAGE) & (
            (end - first) * self.heads.group > machine().query_tile
        )
        return select(
            worth & self.oldest(end - 1).equals(0), self.frame.position(first) // FAR_BLOCK * FAR_BLOCK, 0
        )

    def span(self, first: Value, end: Value) -> Value | int:
        """How many of those rows a task takes."""
        group = self.heads.group
        near = math.lcm(machine().query_tile, group) // group
        if not applies(self.heads):
            return near
        return select(self.far_end(first, end) > 0, FAR_QUERIES // group, near)

    def write(self, row: Value, head: Value, weighted: Value, top: Value, sum: Value) -> None:
        """`sum` is of the weights, each `exp(score - top)`."""
        if self.heads.sinks:
            sum += exp((self.frame.weights + self.sinks + 4 * head).load(F32) - top)
        place = (
            self.frame.shared + self.out + row * row_bytes(self.heads.width) + head * (4 * self.heads.size)
        )
        place.store(weighted * (1 / sum))

    def partial(self, row: Value, head: Value, stretch: Value, stretches: Value) -> Value:
        index = (row * self.heads.count + head) * stretches + stretch
        return self.frame.shared + machine().partials + index * machine().partial_bytes


@kernel
def attend(place: Value, heads: Heads, *arguments: Value) -> None:
    """`first` is 0, unless the keys and values are shared."""
    q, k, v, out, q_norm, k_norm, sinks, rotation, cache, layer, window, first = arguments
    frame = Frame(place)

    def store(row: Value, kv_head: Value) -> None:
        if not heads.shared:
            store_entry(place, heads, k, v, k_norm, rotation, cache, layer, row, kv_head)

    # Rows that read each other's entries need them stored first. Otherwise each stores its own, below.
    with when(frame.all_apart.equals(0) & (not heads.shared)):
        for task in tasks(frame, ceil_div(frame.rows, SLICE) * heads.kv_count):
            start = task // heads.kv_count * SLICE
            for row in loop(start, minimum(start + SLICE, frame.rows)):
                store(row, task % heads.kv_count)

    call = _Call(frame, heads, q, out, q_norm, sinks, rotation, cache, layer, window, store)
    spans, lone_rows = _sort_rows(call, first)
    with when(spans > 0):
        _attend_spans(call, spans)
    with when(lone_rows > 0):
        _attend_lone_rows(call, lone_rows)


def _sort_rows(call: _Call, least: Value) -> tuple[Value, Value]:
    """List spans of rows as i32 (first, end), and lone rows as i64. Returns their counts."""
    frame = call.frame
    spans, lone_rows, first = Variable(0), Variable(0), Variable(least)
    for end in loop(least + 1, frame.rows + 1):
        row = minimum(end, frame.rows - 1)
        follows = frame.slot(row).equals(frame.slot(end - 1))
        with when(~(follows & frame.position(row).equals(frame.position(end - 1) + 1))):
            with when((end - first.value).equals(1)):
                (frame.private + machine().lone_rows + 8 * lone_rows.value).store(first.value)
                lone_rows.value += 1
            with when(end - first.value > 1):
                span = call.span(first.value, end)
                for start in loop(first.value, end, span):
                    entry = frame.private + machine().spans + 8 * spans.value
                    entry.store(start.to(I32))
                    (entry + 4).store(minimum(start + span, end).to(I32))
                    spans.value += 1
            first.value = end
    return spans.value, lone_rows.value


def _span(frame: Frame, index: Value) -> tuple[Value, Value]:
    first, end = ((frame.private + machine().spans + 8 * index + at).load(I32).to(I64) for at in (0, 4))
    return first, end


def _attend_spans(call: _Call, spans: Value) -> None:
    frame, group, m = call.frame, call.heads.group, machine()
    stretches = _attend_far(call, spans) if applies(call.heads) else None
    for task in tasks(frame, spans * call.heads.kv_count):
        first, end = _span(frame, task % spans)
        far = None if stretches is None else (call.far_end(first, end), stretches)
        for query in loop(first * group, end * group, m.query_tile):
            tile = _Tile(call, m.query_tile, task // spans, query, end * group)
            tile.absorb(constant(0), constant(1), None, far)
            tile.write_results()


def _attend_far(call: _Call, spans: Value) -> Value:
    """Leaves partials, and returns the count of their stretches."""
    frame, heads, longest = call.frame, call.heads, Variable(0)
    for index in loop(0, spans):
        longest.value = maximum(longest.value, call.far_end(*_span(frame, index)))
    most = minimum(frame.workers, constant(machine().partial_rows) // frame.rows)
    balanced = spans * heads.kv_count >= 8 * frame.workers  # each stretch rounds the queries again
    stretches = minimum(longest.value // _LEAST_STRETCH, select(balanced, 1, most))
    with when(stretches > 0):
        for task in tasks(frame, stretches * spans * heads.kv_count):
            rest, stretch = task // stretches, task % stretches
            first, end = _span(frame, rest % spans)
            with when(call.far_end(first, end) > 0):
                _attend_far_stretch(call, rest // spans, first, end, stretch, stretches)
    return stretches


def _attend_far_stretch(
    call: _Call, kv_head: Value, first: Value, end: Value, stretch: Value, stretches: Value
) -> None:
    frame, heads = call.frame, call.heads
    queries, blocks = (end - first) * heads.group, call.far_end(first, end) // FAR_BLOCK

    def row_and_head(query: Value) -> tuple[Value, Value]:
        return first + query // heads.group, kv_head * heads.group + query % heads.group

    def positioned(query: Value) -> Value:
        return call.position_query(
            *row_and_head(minimum(query, queries - 1)), frame.private + machine().queries
        )

    for start in loop(0, queries, FAR_TILE):
        FarTile(frame, heads.size, start // FAR_TILE).begin(positioned, start)
    start, stop = (blocks * (stretch + i) // stretches * FAR_BLOCK for i in range(2))
    absorb_far(frame, heads, call.pages(first, kv_head), start, stop, queries)
    for query in loop(0, queries):
        partial = call.partial(*row_and_head(query), stretch, stretches)
        FarTile(frame, heads.size, query // FAR_TILE).write_partial(query % FAR_TILE, partial)


def _attend_lone_rows(call: _Call, count: Value) -> None:
    frame, heads, m = call.frame, call.heads, machine()

    def row_of(lone: Value) -> Value:
        return (frame.private + m.lone_rows + 8 * lone).load(I64)

    longest, pairs = Variable(0), count * heads.kv_count
    for lone in loop(0, count):
        longest.value = maximum(longest.value, minimum(frame.position(row_of(lone)) + 1, call.window))
    balanced = (pairs % frame.workers).equals(0) | (pairs >= 4 * frame.workers) | (count > FEW_ROWS)
    stretches = select(balanced, 1, minimum(maximum(longest.value // _LEAST_STRETCH, 1), frame.workers))
    size = max(n for n in range(1, m.query_tile + 1) if heads.group % n == 0)
    for task in tasks(frame, pairs * stretches):
        pair, stretch = task // stretches, task % stretches
        lone = pair // heads.kv_count
        first = row_of(lone) * heads.group
        newest = (frame.all_apart > 0) & stretch.equals(stretches - 1)
        for query in loop(first, first + heads.group, size):
            tile = _Tile(call, size, pair % heads.kv_count, query, first + heads.group)
            tile.absorb(stretch, stretches, newest & query.equals(first))
            with when(stretches.equals(1)):
                tile.write_results()
            with when(stretches > 1):
                tile.write_partials(lone, stretch, stretches)
    with when(stretches > 1):
        for task in tasks(frame, count * heads.count):
            lone = task // heads.count
            head = task % heads.count
            call.write(row_of(lone), head, *_merged(call, lone, head, stretches))


class _Tile:
    """Queries are numbered `row * group + head in the group`. From `end` on, the last is repeated."""

    def __init__(self, call: _Call, size: int, kv_head: Value, first: Value, end: Value) -> None:
        self._call, self._size, self._kv_head, self._first, self._end = call, size, kv_head, first, end
        private, m = call.frame.private, machine()
        self._queries, self._scores, self._mixed = (private + at for at in (m.queries, m.scores, m.mixed))
        self._cached = cache_type(call.heads.size)
        self._totals = stack_memory(8 * size)  # each query's largest score, and its sum of exponentials

    def _row_and_head(self, index: Value | int) -> tuple[Value, Value]:
        query, group = minimum(self._first + index, self._end - 1), self._call.heads.group
        return query // group, self._kv_head * group + query % group

    def absorb(
        self, stretch: Value, stretches: Value, store: Value | None, far: tuple[Value, Value] | None = None
    ) -> None:
        """A lone row gives `store`, which says whether this tile is the one to put it in the cache.

        `far` holds how many positions are done already, and in how many stretches.
        """
        call, m = self._call, machine()
        frame, heads = call.frame, call.heads
        first_row, last_row = self._row_and_head(0)[0], self._row_and_head(self._size - 1)[0]
        lowest, newest = (
            maximum(call.oldest(first_row), far[0] if far else 0) // SLICE,
            frame.position(last_row),
        )
        blocks = newest // SLICE + 1 - lowest
        start, stop = ((lowest + blocks * (stretch + i) // stretches) * SLICE for i in range(2))
        end = minimum(stop, newest + 1)
        pages = call.pages(first_row, self._kv_head)
        cached = self._cached

        def piece(at: Value) -> tuple[Value, Value, Value]:
            """The keys, the first strip of values and the count of the positions from `at` on in its page."""
            page, inside = pages.keys(at // PAGE), at % PAGE
            keys = page + inside // SLICE * cached.key_block_bytes
            return keys, page + pages.half, minimum(end - at, PAGE - inside)

        def start_reading(at: Value) -> None:
            with when(at < end):
                keys, values, count = piece(at)
                prefetch_range(keys, minimum(ceil_div(count, SLICE) * cached.key_block_bytes, PREFETCH_BYTES))
                with when(count.equals(PAGE) & machine().isa.starts_pages):
                    start_pages(keys, pages.half)
                with when(count < PAGE):  # in a whole page, each part leads on to the next
                    size = minimum(count * cached.value_bytes, PREFETCH_BYTES)
                    for strip in loop(0, padded(heads.size) // SLICE):
                        prefetch_range(
                            values + strip * cached.strip_bytes + at % PAGE * cached.value_bytes, size
                        )

        if store is not None:  # a step's weights have pushed all of it out of the CPU's caches
            start_reading(start)
            with when(store):
                call.store(first_row, self._kv_head)
        for index in loop(0, self._size):
            target = call.position_query(*self._row_and_head(index), self._queries + index * m.head_bytes)
            cached.take_query(frame, target, index, self._size)
            (self._mixed + index * m.head_bytes).store(constant(0, F32[padded(heads.size)]))
            (self._totals + 8 * index).store(constant([NO_SCORE, 0], F32[2]))
            if far:
                with when(far[0] > 0):
                    weighted, *totals = _merged(call, *self._row_and_head(index), far[1])
                    (self._mixed + index * m.head_bytes).store(weighted)
                    for offset, each in zip((0, 4), totals, strict=True):
                        (self._totals + 8 * index + offset).store(each)
        at = Variable(start)
        with while_(lambda: at.value < end):
            keys, values, count = piece(at.value)
            inside, lead = at.value % PAGE, self._lead(pages, at.value, end)
            self._score(keys, at.value, count, pages.half, lead)
            at.value += count
            start_reading(at.value)
            self._mix(values, inside, count, pages.half, lead)

    def _lead(self, pages: HeadPages, at: Value, end: Value) -> Value:
        """The distance to the next page, if that is read whole, to prefetch it during this one. Else 0."""
        page = at // PAGE
        following = select(((page + 2) * PAGE <= end) & (not machine().isa.starts_pages), page + 1, page)
        return address_of(pages.keys(following)) - address_of(pages.keys(page))

    def _score(self, keys: Value, start: Value, count: Value, half: int, lead: Value) -> None:
        call, m = self._call, machine()
        block_bytes = self._cached.key_block_bytes
        reach = select(count < PAGE, ceil_div(count, SLICE) * block_bytes, 2 * half)
        for block in loop(0, ceil_div(count, SLICE)):
            at, scores = block * block_bytes, self._scores + 4 * SLICE * block
            with when(~lead.equals(0)):
                prefetch_range(keys + at + lead, block_bytes)
            self._cached.score(call.frame, keys + at, reach - at, scores, self._size)
        for index in loop(0, self._size):
            row, _ = self._row_and_head(index)
            seen = (call.oldest(row) - start, call.frame.position(row) - start)
            if call.heads.cap:
                for at in loop(0, count, SLICE):
                    scores = self._scores + index * m.score_bytes + 4 * at
                    scores.store(capped(scores.load(F32[SLICE]), call.heads.cap))
            running = self._totals + 8 * index, self._mixed + index * m.head_bytes
            _exponentiate(self._scores + index * m.score_bytes, count, *seen, *running, call.heads.size)

    def _mix(self, values: Value, first: Value, count: Value, half: int, lead: Value) -> None:
        cached = self._cached
        for strip in loop(0, padded(self._call.heads.size) // SLICE):
            at, mixed = strip * cached.strip_bytes, self._mixed + 4 * SLICE * strip
            left = select(count < PAGE, count * cached.value_bytes, half - at)
            cached.mix(self._call.frame, values + at, first, count, left, lead, mixed, self._size)

    def _weighted(self, index: Value) -> Value:
        return (self._mixed + index * machine().head_bytes).load(F32[self._call.heads.size])

    def write_results(self) -> None:
        for index in loop(0, self._size):
            totals = ((self._totals + 8 * index + at).load(F32) for at in (0, 4))
            self._call.write(*self._row_and_head(index), self._weighted(index), *totals)

    def write_partials(self, lone: Value, stretch: Value, stretches: Value) -> None:
        for index in loop(0, self._size):
            partial = self._call.partial(lone, self._row_and_head(index)[1], stretch, stretches)
            partial.store(self._weighted(index))
            (partial + machine().head_bytes).store((self._totals + 8 * index).load(F32[2]))


@kernel
def _exponentiate(
    scores: Value, count: Value, oldest: Value, newest: Value, totals: Value, mixed: Value, size: int
) -> None:
    """Turn scores into `exp(score - largest so far)`, or 0 where unseen, and fade what came before."""
    lanes = machine().isa.lanes

    def seen(at: Value) -> Value:
        indices = lane_indices(at, lanes)
        return (indices >= oldest.to(I32)) & (indices <= newest.to(I32))

    before = totals.load(F32)
    largest, sum = Variable(before.splat(lanes)), Variable(constant(0, F32[lanes]))
    for at in loop(0, count, lanes):
        largest.value = maximum(largest.value, select(seen(at), (scores + 4 * at).load(F32[lanes]), NO_SCORE))
    top = reduce(largest.value, maximum)
    for at in loop(0, count, lanes):
        weights = select(seen(at), exp((scores + 4 * at).load(F32[lanes]) - top), 0)
        (scores + 4 * at).store(weights)
        sum.value += weights
    with when((top > before) & (before > NO_SCORE)):
        fade = select(top - before < FADED, exp(before - top), 0)
        mixed.store(mixed.load(F32[size]) * fade)
        (totals + 4).store((totals + 4).load(F32) * fade)
    totals.store(top)
    (totals + 4).store((totals + 4).load(F32) + total(sum.value))


def _merged(call: _Call, row: Value, head: Value, stretches: Value) -> tuple[Value, Value, Value]:
    size, totals_at = call.heads.size, machine().head_bytes
    top, sum = Variable(constant(NO_SCORE, F32)), Variable(constant(0, F32))
    merged = Variable(constant(0, F32[size]))
    for stretch in loop(0, stretches):
        top.value = maximum(top.value, (call.partial(row, head, stretch, stretches) + totals_at).load(F32))
    for stretch in loop(0, stretches):
        partial = call.partial(row, head, stretch, stretches)
        weight = exp((partial + totals_at).load(F32) - top.value)
        sum.value = multiply_add(weight, (partial + totals_at + 4).load(F32), sum.value)
        merged.value = multiply_add(weight, partial.load(F32[size]), merged.value)
    return merged.value, top.value, sum.value
