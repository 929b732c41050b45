"""Causal attention over the cache, whose layout `machine` gives.

A task is one KV head, some rows, and a stretch of positions. All the queries that share the head go
through it in tiles, so the cache is read from memory once. Scores exist for one tile at a time:

    queries, mixed:  [query of the tile][head, padded]
    scores:          [query of the tile][position in the stretch]
    partials:        [row][head][stretch][head padded, largest score, sum of exponentials]

Prefill tiles span several rows. Decoding cuts a long context into stretches, so that it fills all workers.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from kilnlm_runtime.abi import MAX_BATCH
from kilnlm_toolchain.cpu.formats import SLICE
from kilnlm_toolchain.cpu.kernels.frame import Frame
from kilnlm_toolchain.cpu.kernels.kv_cache import Heads, cache_of, load_cached, position_head, store_entry
from kilnlm_toolchain.cpu.kernels.numerics import exp, lane_indices, reduce, total
from kilnlm_toolchain.cpu.kernels.tasks import tasks
from kilnlm_toolchain.cpu.language import (
    LINE,
    Variable,
    kernel,
    loop,
    prefetch,
    prefetch_range,
    stack_memory,
    when,
)
from kilnlm_toolchain.cpu.machine import machine, row_bytes
from kilnlm_toolchain.cpu.values import (
    F32,
    I32,
    Value,
    ceil_div,
    constant,
    maximum,
    minimum,
    multiply_add,
    select,
)

_NO_SCORE = -3e38
_LEAST_STRETCH = 128  # positions that are worth a task, and the merge after it
_PREFETCH_BYTES = 2048


@dataclass(frozen=True)
class _Call:
    """The run-time arguments of one layer. Those up to `rotation` are offsets."""

    frame: Frame
    heads: Heads
    q: Value
    out: Value
    q_norm: Value
    rotation: Value
    layer: Value
    window: Value
    stretches: Value
    store: Callable[[Value, Value], None]  # puts a row's KV head in the cache

    def oldest(self, row: Value) -> Value:
        """The first position that a row sees."""
        return maximum(self.frame.position(row) + 1 - self.window, 0)

    def result(self, row: Value, head: Value) -> Value:
        return self.frame.shared + self.out + row * row_bytes(self.heads.width) + head * (4 * self.heads.size)

    def partial(self, row: Value, head: Value, stretch: Value) -> Value:
        index = (row * self.heads.count + head) * self.stretches + stretch
        return self.frame.shared + machine().partials + index * machine().partial_bytes


@kernel
def attend(place: Value, heads: Heads, *arguments: Value) -> None:
    q, k, v, out, q_norm, k_norm, rotation, layer, window = arguments
    frame = Frame(place)
    rows = frame.rows
    one_slot, all_apart, longest = Variable(rows > 1), Variable(rows <= MAX_BATCH), Variable(0)
    for row in loop(0, rows):
        one_slot.value &= frame.slot(row).equals(frame.slot(0))
        longest.value = maximum(longest.value, minimum(frame.position(row) + 1, window))
        for earlier in loop(0, select(all_apart.value, row, 0)):
            all_apart.value &= ~frame.slot(row).equals(frame.slot(earlier))

    def store(row: Value, kv_head: Value) -> None:
        store_entry(place, heads, k, v, k_norm, rotation, layer, row, kv_head)

    # Rows that read each other's entries need them stored first. Otherwise each stores its own, below.
    with when(~all_apart.value):
        for task in tasks(frame, ceil_div(rows, SLICE) * heads.kv_count):
            start = task // heads.kv_count * SLICE
            for row in loop(start, minimum(start + SLICE, rows)):
                store(row, task % heads.kv_count)

    with when(one_slot.value):
        call = _Call(frame, heads, q, out, q_norm, rotation, layer, window, constant(1), store)
        tile = machine().query_tile
        span = math.lcm(tile, heads.group) // heads.group  # rows whose queries fill whole tiles
        spans = ceil_div(rows, span)
        for task in tasks(frame, spans * heads.kv_count):
            first = task % spans * span
            for query in loop(first * heads.group, minimum(first + span, rows) * heads.group, tile):
                _attend_tile(call, tile, task // spans, query, constant(0), None)

    with when(~one_slot.value):
        pairs = rows * heads.kv_count
        balanced = (pairs % frame.workers).equals(0) | (pairs >= 4 * frame.workers) | (rows > MAX_BATCH)
        stretches = select(balanced, 1, minimum(maximum(longest.value // _LEAST_STRETCH, 1), frame.workers))
        call = _Call(frame, heads, q, out, q_norm, rotation, layer, window, stretches, store)
        tile = max(n for n in range(1, machine().query_tile + 1) if heads.group % n == 0)
        for task in tasks(frame, pairs * stretches):
            pair, stretch = task // stretches, task % stretches
            row, kv_head = pair // heads.kv_count, pair % heads.kv_count
            newest = all_apart.value & stretch.equals(stretches - 1)
            for query in loop(row * heads.group, (row + 1) * heads.group, tile):
                _attend_tile(call, tile, kv_head, query, stretch, newest & query.equals(row * heads.group))
        with when(stretches > 1):
            for task in tasks(frame, rows * heads.count):
                _merge(call, task // heads.count, task % heads.count)


def _attend_tile(
    call: _Call, tile: int, kv_head: Value, first_query: Value, stretch: Value, store: Value | None
) -> None:
    """Queries are numbered `row * group + head in the group`. Past the last row, the last is repeated.

    Decoding gives `store`, which says whether this tile is the one to put its row in the cache.
    """
    frame, heads, m = call.frame, call.heads, machine()
    queries, scores, mixed = (frame.private + at for at in (m.queries, m.scores, m.mixed))

    def row_and_head(index: Value | int) -> tuple[Value, Value]:
        query = minimum(first_query + index, frame.rows * heads.group - 1)
        return query // heads.group, kv_head * heads.group + query % heads.group

    first_row, last_row = row_and_head(0)[0], row_and_head(tile - 1)[0]
    lowest, end = call.oldest(first_row) // SLICE, frame.position(last_row) + 1
    blocks = ceil_div(end, SLICE) - lowest
    start, stop = ((lowest + blocks * (stretch + i) // call.stretches) * SLICE for i in range(2))
    keys, values = cache_of(frame, heads, frame.slot(first_row), call.layer, kv_head)

    length, key_bytes = minimum(stop, end) - start, heads.size * m.cache_element

    def values_from(element: Value) -> Value:
        return values + (element * frame.capacity + start * SLICE) * m.cache_element

    if store is not None:  # a step's weights have pushed all of it out of the CPU's caches
        prefetch_range(keys + start * key_bytes, minimum((stop - start) * key_bytes, _PREFETCH_BYTES))
        for element in loop(0, heads.size, SLICE):
            prefetch_range(values_from(element), minimum(length * (SLICE * m.cache_element), _PREFETCH_BYTES))
        with when(store):
            call.store(first_row, kv_head)
    for index in loop(0, tile):
        row, head = row_and_head(index)
        source = frame.shared + call.q + row * row_bytes(heads.width) + head * (4 * heads.size)
        target = queries + index * m.head_bytes
        position_head(frame.place, heads, source, target, call.q_norm, call.rotation, row, True)
    for at in loop(start, stop, SLICE):
        block, left = keys + at * key_bytes, (stop - at) * key_bytes
        _multiply(
            queries,
            block,
            constant(heads.size),
            left,
            scores + 4 * (at - start),
            tile,
            m.head_bytes,
            m.score_bytes,
        )
    totals = stack_memory(8 * tile)
    for index in loop(0, tile):
        row, _ = row_and_head(index)
        seen = (call.oldest(row) - start, frame.position(row) - start)
        _exponentiate(scores + index * m.score_bytes, stop - start, *seen, totals + 8 * index)
    for element in loop(0, heads.size, SLICE):
        left = length * (SLICE * m.cache_element)
        _multiply(
            scores, values_from(element), length, left, mixed + 4 * element, tile, m.score_bytes, m.head_bytes
        )

    for index in loop(0, tile):
        row, head = row_and_head(index)
        weighted = (mixed + index * m.head_bytes).load(F32[heads.size])
        with when(call.stretches.equals(1)):
            call.result(row, head).store(weighted * (1 / (totals + 8 * index + 4).load(F32)))
        with when(call.stretches > 1):
            partial = call.partial(row, head, stretch)
            partial.store(weighted)
            (partial + m.head_bytes).store((totals + 8 * index).load(F32[2]))


@kernel
def _multiply(
    a: Value, cached: Value, depth: Value, left: Value, out: Value, rows: int, a_stride: int, out_stride: int
) -> None:
    """`out[row][0:32] = sum of a[row][k] * cached[k][0:32]`, for k below `depth`.

    Prefetching stops after `left` bytes: past them lie unmapped pages, which are slow to miss.
    """
    lanes, element = machine().isa.lanes, machine().cache_element
    # The fewer passes over the cache, the less time memory idles.
    vectors = min(SLICE // lanes, 4 if 2 * rows <= machine().query_tile else 2)
    for column in loop(0, SLICE, vectors * lanes):
        sums = [[Variable(constant(0, F32[lanes])) for _ in range(vectors)] for _ in range(rows)]
        for k in loop(0, depth):
            offset = (k * SLICE + column) * element
            for at in range(0, vectors * lanes * element, LINE):
                prefetch(cached + minimum(offset + _PREFETCH_BYTES + at, left - 1))
            entries = [load_cached(cached + offset + v * lanes * element, lanes) for v in range(vectors)]
            for row in range(rows):
                factor = (a + 4 * k + row * a_stride).load(F32)
                for entry, sum in zip(entries, sums[row], strict=True):
                    sum.value = multiply_add(entry, factor, sum.value)
        for row in range(rows):
            for v, sum in enumerate(sums[row]):
                (out + 4 * column + row * out_stride + 4 * v * lanes).store(sum.value)


@kernel
def _exponentiate(scores: Value, count: Value, oldest: Value, newest: Value, totals: Value) -> None:
    """Turn scores into `exp(score - largest)`, or 0 where unseen. Store the largest and their sum."""
    lanes = machine().isa.lanes

    def seen(at: Value) -> Value:
        indices = lane_indices(at, lanes)
        return (indices >= oldest.to(I32)) & (indices <= newest.to(I32))

    largest, sum = Variable(constant(_NO_SCORE, F32[lanes])), Variable(constant(0, F32[lanes]))
    for at in loop(0, count, lanes):
        largest.value = maximum(
            largest.value, select(seen(at), (scores + 4 * at).load(F32[lanes]), _NO_SCORE)
        )
    top = reduce(largest.value, maximum)
    for at in loop(0, count, lanes):
        weights = select(seen(at), exp((scores + 4 * at).load(F32[lanes]) - top), 0)
        (scores + 4 * at).store(weights)
        sum.value += weights
    totals.store(top)
    (totals + 4).store(total(sum.value))


def _merge(call: _Call, row: Value, head: Value) -> None:
    size, totals_at = call.heads.size, machine().head_bytes
    top, sum = Variable(constant(_NO_SCORE, F32)), Variable(constant(0, F32))
    merged = Variable(constant(0, F32[size]))
    for stretch in loop(0, call.stretches):
        top.value = maximum(top.value, (call.partial(row, head, stretch) + totals_at).load(F32))
    for stretch in loop(0, call.stretches):
        partial = call.partial(row, head, stretch)
        weight = exp((partial + totals_at).load(F32) - top.value)
        sum.value = multiply_add(weight, (partial + totals_at + 4).load(F32), sum.value)
        merged.value = multiply_add(weight, partial.load(F32[size]), merged.value)
    call.result(row, head).store(merged.value * (1 / sum.value))
