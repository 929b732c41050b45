"""Attention to the blocks of positions that an indexer chose, in a cache of `whole_heads.Entries`.

    page:  [KV head][keys, values][position]

A row lists the positions that it sees, in order: all, while they are few. Each PAGE of that list is weighed
alone, and merged as `softmax.py` does pages. A task is a row, a tile of its heads, and a run of those parts.
"""

from dataclasses import dataclass

from kilnlm_toolchain.backends.cpu.kernels.frame import Frame
from kilnlm_toolchain.backends.cpu.kernels.kv_cache import Heads, pages_of, position_head
from kilnlm_toolchain.backends.cpu.kernels.numerics import inverse_rms
from kilnlm_toolchain.backends.cpu.kernels.softmax import clear, merge, totals_of, weigh
from kilnlm_toolchain.backends.cpu.kernels.tasks import each_row, tasks
from kilnlm_toolchain.backends.cpu.kernels.whole_heads import (
    SPARE_PLACES,
    Entries,
    head_tile,
    mix,
    pad_query,
    repeat_last,
    score,
)
from kilnlm_toolchain.backends.cpu.language import Variable, kernel, loop, prefetch, stack_memory, when
from kilnlm_toolchain.backends.cpu.machine import PAGE, machine, row_bytes
from kilnlm_toolchain.backends.cpu.values import (
    F32,
    I8,
    I64,
    Value,
    ceil_div,
    constant,
    maximum,
    minimum,
    select,
)


@dataclass(frozen=True)
class Budget:
    block: int  # positions
    count: int  # of the chosen blocks
    dense_positions: int

    def seen(self, position: Value) -> Value:
        """How many positions a row sees."""
        few = position < self.dense_positions
        return select(few, position + 1, (position + 1) % self.block + self.count * self.block)

    def position(self, index: Value, own: Value, chosen: Value) -> Value:
        """The one at that place in the list of the row at `own`."""
        found = Variable(index)
        with when(own >= self.dense_positions):
            rank = index // self.block
            number = (chosen + 4 * minimum(rank, self.count - 1)).load(F32).to(I64)
            number = select(rank < self.count, number, (own + 1) // self.block)
            found.value = number * self.block + index % self.block
        return found.value


@kernel
def store_whole(place: Value, heads: Heads, *arguments: Value) -> None:
    k, v, norm, rotation, cache, layer = arguments
    frame, entries, key = Frame(place), Entries(heads.size), stack_memory(row_bytes(heads.size))
    for row in each_row(frame):
        for kv_head in loop(0, heads.kv_count):
            pages = pages_of(frame, heads, frame.slot(row), cache, layer, kv_head)
            entry = pages.keys(frame.position(row) // PAGE) + frame.position(row) % PAGE * entries.bytes
            head = frame.shared + row * row_bytes(heads.kv_count * heads.size) + kv_head * (4 * heads.size)
            position_head(place, heads, head + k, key, norm, rotation, row, False)
            entries.store(entry, key)
            factor = 1 if heads.v_epsilon is None else inverse_rms(head + v, heads.size, heads.v_epsilon)
            entries.store(entry + pages.half, head + v, factor)


@kernel
def attend_sparse(place: Value, heads: Heads, budget: Budget, first: Value, *arguments: Value) -> None:
    q, out, norm, rotation, chosen, cache, layer = arguments
    frame, m, entries, tile = Frame(place), machine(), Entries(heads.size), head_tile(heads.group)
    queries, scores, mixed, running = (frame.private + at for at in (m.queries, m.scores, m.mixed, m.running))
    places, rows, longest = stack_memory(8 * (PAGE + SPARE_PLACES)), frame.rows - first, Variable(0)

    def parts(row: Value) -> Value:
        return ceil_div(budget.seen(frame.position(row)), PAGE)

    def own(values: Value, row: Value, head: Value) -> Value:
        return frame.shared + values + row * row_bytes(heads.width) + head * (4 * heads.size)

    def shared_partial(row: Value, part: Value, head: Value) -> Value:
        return (
            frame.shared + m.partials + ((row * longest.value + part) * heads.count + head) * m.partial_bytes
        )

    def write(row: Value, head: Value, partial: Value) -> None:
        own(out, row, head).store(partial.load(F32[heads.size]) * (1 / totals_of(partial)[1]))

    def weigh_part(row: Value, kv_head: Value, part: Value) -> None:
        position, pages = frame.position(row), pages_of(frame, heads, frame.slot(row), cache, layer, kv_head)
        blocks = frame.shared + chosen + row * row_bytes(budget.count)
        count = minimum(budget.seen(position) - part * PAGE, PAGE)
        for index in loop(0, count):
            at = budget.position(part * PAGE + index, position, blocks)
            (places + 8 * index).store(key := pages.keys(at // PAGE) + at % PAGE * entries.bytes)
            prefetch(key + pages.half)
        repeat_last(places, count)
        score(entries, tile, queries, places, count, scores)
        for index in loop(0, tile):
            line, partial = scores + index * m.score_bytes, mixed + index * m.partial_bytes
            weigh(line, count, constant(1, F32), partial, constant(0), count - 1)
        mix(entries, tile, scores, places, pages.half, count, mixed)

    for row in loop(first, frame.rows):
        longest.value = maximum(longest.value, parts(row))
    units = rows * (heads.count // tile)
    balanced = (units % frame.workers).equals(0) | (units >= 4 * frame.workers)
    fitting = frame.rows * longest.value <= m.partial_pages
    runs = select(fitting & ~balanced, minimum(longest.value, frame.workers), 1)
    for task in tasks(frame, units * runs):
        row, head, run = first + task // runs % rows, task // runs // rows * tile, task % runs
        for index in loop(0, tile):
            query = queries + index * m.head_bytes
            position_head(place, heads, own(q, row, head + index), query, norm, rotation, row, True)
            pad_query(query, heads.size)
            clear(running + index * m.partial_bytes, heads.size)
        for part in loop(parts(row) * run // runs, parts(row) * (run + 1) // runs):
            weigh_part(row, head // heads.group, part)
            for index in loop(0, tile):
                partial = mixed + index * m.partial_bytes
                with when(runs > 1):
                    shared_partial(row, part, head + index).store(partial.load(I8[m.partial_bytes]))
                with when(runs.equals(1)):
                    merge(running + index * m.partial_bytes, partial, heads.size)
        for index in loop(0, select(runs > 1, 0, tile)):
            write(row, head + index, running + index * m.partial_bytes)
    with when(runs > 1):
        for task in tasks(frame, rows * heads.count):
            row, head = first + task // heads.count, task % heads.count
            clear(running, heads.size)
            for part in loop(0, parts(row)):
                merge(running, shared_partial(row, part, head), heads.size)
            write(row, head, running)
