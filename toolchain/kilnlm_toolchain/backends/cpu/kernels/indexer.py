"""Chooses the blocks that sparse attention sees. A page has one of `whole_heads.Entries` for each block.

    ranking:  f32 [row, of INDEX_ROWS at a time][finished block]

All workers score, each a run of blocks at a time. Then one for each row finds the best.
"""

from kilnlm_toolchain.backends.cpu.formats import SLICE
from kilnlm_toolchain.backends.cpu.kernels.attend_sparse import Budget
from kilnlm_toolchain.backends.cpu.kernels.frame import Frame
from kilnlm_toolchain.backends.cpu.kernels.kv_cache import Heads, position_head
from kilnlm_toolchain.backends.cpu.kernels.numerics import lane_indices, total
from kilnlm_toolchain.backends.cpu.kernels.pages import page_offset, table_line
from kilnlm_toolchain.backends.cpu.kernels.tasks import each_row, tasks
from kilnlm_toolchain.backends.cpu.kernels.whole_heads import (
    SPARE_PLACES,
    Entries,
    head_tile,
    pad_query,
    repeat_last,
    score,
)
from kilnlm_toolchain.backends.cpu.language import Variable, kernel, loop, stack_memory, when
from kilnlm_toolchain.backends.cpu.machine import INDEX_ROWS, PAGE, machine, row_bytes
from kilnlm_toolchain.backends.cpu.values import (
    F32,
    I32,
    I64,
    Value,
    ceil_div,
    constant,
    maximum,
    minimum,
    select,
)


def _key(frame: Frame, heads: Heads, block: int, line: Value, layer: Value, number: Value) -> Value:
    each = PAGE // block
    return frame.state + page_offset(line, number // each) + layer + number % each * Entries(heads.size).bytes


@kernel
def store_blocks(place: Value, heads: Heads, block: int, *arguments: Value) -> None:
    k, norm, rotation, cache, layer = arguments
    frame, key = Frame(place), stack_memory(row_bytes(heads.size))
    for row in each_row(frame):
        with when((frame.position(row) % block).equals(block - 1)):
            source, line = (
                frame.shared + k + row * row_bytes(heads.size),
                table_line(frame, cache, frame.slot(row)),
            )
            position_head(place, heads, source, key, norm, rotation, row, False)
            Entries(heads.size).store(
                _key(frame, heads, block, line, layer, frame.position(row) // block), key
            )


@kernel
def choose_blocks(place: Value, heads: Heads, budget: Budget, *arguments: Value) -> None:
    q, out, norm, rotation, cache, layer = arguments
    frame, m, tile = Frame(place), machine(), head_tile(heads.count)
    queries, scores = frame.private + m.queries, frame.private + m.scores
    places = stack_memory(8 * (PAGE + SPARE_PLACES))

    def candidates(row: Value) -> Value:
        position = frame.position(row)
        return select(position < budget.dense_positions, 0, (position + 1) // budget.block)

    def ranking(row: Value) -> Value:
        return frame.shared + m.rankings + row % INDEX_ROWS * m.ranking_bytes

    def rank(row: Value, start: Value, count: Value) -> None:
        line, sums = table_line(frame, cache, frame.slot(row)), ranking(row) + 4 * start
        for index in loop(0, count):
            (places + 8 * index).store(_key(frame, heads, budget.block, line, layer, start + index))
        repeat_last(places, count)
        for head in loop(0, heads.count, tile):
            for index in loop(0, tile):
                source = frame.shared + q + row * row_bytes(heads.width) + (head + index) * (4 * heads.size)
                position_head(place, heads, source, queries + index * m.head_bytes, norm, rotation, row, True)
                pad_query(queries + index * m.head_bytes, heads.size)
            score(Entries(heads.size), tile, queries, places, count, scores)
            for at in loop(0, count, SLICE):
                sum = select(head > 0, (sums + 4 * at).load(F32[SLICE]), 0)
                for own in range(tile):
                    sum += maximum((scores + own * m.score_bytes + 4 * at).load(F32[SLICE]), 0)
                # With no sign, even NaN orders as its bits do. What pads the last slice never wins.
                (sums + 4 * at).store(
                    select(lane_indices(at) < count.to(I32), sum.bits_as(I32) & 0x7FFFFFFF, -1)
                )

    for first in loop(0, frame.rows, INDEX_ROWS):
        rows, most = minimum(frame.rows - first, INDEX_ROWS), Variable(0)
        for row in loop(first, first + rows):
            most.value = maximum(most.value, candidates(row))
        with when(most.value > 0):
            for task in tasks(frame, ceil_div(most.value, PAGE) * rows):
                row, start = first + task % rows, task // rows * PAGE
                with when(start < candidates(row)):
                    rank(row, start, minimum(candidates(row) - start, PAGE))
            for task in tasks(frame, rows):
                row = first + task
                target = frame.shared + out + row * row_bytes(budget.count)
                _write_best(ranking(row), candidates(row), budget.count, target)


@kernel
def _reaching(ranking: Value, count: Value, floor: Value) -> Value:
    found = Variable(constant(0, I32[SLICE]))
    for at in loop(0, count, SLICE):
        found.value += ((ranking + 4 * at).load(I32[SLICE]) >= floor).to(I32, signed=False)
    return total(found.value).to(I64)


def _write_best(ranking: Value, count: Value, wanted: int, out: Value) -> None:
    """Nothing is sorted: it finds the least score that is among the best, bit by bit."""
    least = Variable(constant(0, I32))
    for bit in loop(0, 31):
        higher = least.value | constant(1 << 30, I32) >> bit.to(I32)
        least.value = select(_reaching(ranking, count, higher) >= wanted, higher, least.value)
    above = _reaching(ranking, select(least.value < 0x7FFFFFFF, count, 0), least.value + 1)
    ties, written = Variable(wanted - above), Variable(0)
    for block in loop(0, count):
        own = (ranking + 4 * block).load(I32)
        with when((own > least.value) | own.equals(least.value) & (ties.value > 0)):
            (out + 4 * written.value).store(block.to(F32))
            written.value += 1
            ties.value -= own.equals(least.value).to(I64, signed=False)
