"""Choose each row's experts, and sort the pairs of a row and an expert by expert.

pairs:   [pair][row i32, weight f32]
groups:  [count i64, unused][expert in use][its number, its first pair, its pairs, unused: i32]
"""

from collections.abc import Iterator
from dataclasses import dataclass

from kilnlm_toolchain.backends.cpu.formats import SLICE
from kilnlm_toolchain.backends.cpu.kernels.frame import Frame
from kilnlm_toolchain.backends.cpu.kernels.numerics import exp, lane_indices, open_gate, total
from kilnlm_toolchain.backends.cpu.kernels.tasks import each_row
from kilnlm_toolchain.backends.cpu.language import Variable, kernel, loop, stack_memory, when
from kilnlm_toolchain.backends.cpu.machine import machine, row_bytes
from kilnlm_toolchain.backends.cpu.values import F32, I32, I64, Value, constant, maximum, select


@dataclass(frozen=True)
class Router:
    count: int
    used: int
    normalise: bool
    sigmoid: bool


@kernel
def route(
    place: Value,
    router: Router,
    first: Value,
    x: Value,
    biases: Value | None,
    scales: Value | None,
    out: Value,
) -> None:
    frame, count, used = Frame(place), router.count, router.used
    left = stack_memory(row_bytes(count))
    for row in each_row(frame, first):
        scores, target = (
            frame.shared + x + row * row_bytes(count),
            frame.shared + out + row * row_bytes(2 * used),
        )
        for at in loop(0, 4 * count, 4 * SLICE):
            values = (scores + at).load(F32[SLICE])
            if biases is not None:
                values = open_gate("sigmoid", values) + (frame.weights + biases + at).load(F32[SLICE])
            (left + at).store(values)
        for choice in loop(0, used):
            best, top = Variable(0), Variable(left.load(F32))
            for expert in loop(1, count):
                score = (left + 4 * expert).load(F32)
                best.value, top.value = (
                    select(score > top.value, expert, best.value),
                    maximum(top.value, score),
                )
            (left + 4 * best.value).store(constant(float("-inf"), F32))
            (target + 4 * choice).store(best.value.to(F32))
            (target + 4 * (used + choice)).store((scores + 4 * best.value).load(F32))
        _weigh(frame, router, scores, scales, target)


def _weigh(frame: Frame, router: Router, scores: Value, scales: Value | None, target: Value) -> None:
    """Turn the chosen scores into their sigmoids, or their shares of a softmax."""
    weights, count, used = target + 4 * router.used, router.count, router.used
    top, every, chosen = weights.load(F32), Variable(constant(0, F32[SLICE])), Variable(constant(0, F32))

    def share_of(score: Value) -> Value:
        return open_gate("sigmoid", score) if router.sigmoid else exp(score - top)

    for at in loop(0, count, SLICE):
        every.value += select(lane_indices(at) < count, share_of((scores + 4 * at).load(F32[SLICE])), 0)
    for at in loop(0, 4 * used, 4):
        (weights + at).store(share := share_of((weights + at).load(F32)))
        chosen.value += share
    whole = total(every.value)
    if router.normalise or router.sigmoid:  # a score that is NaN is never chosen, but must reach the logits
        whole = whole * 0 + (chosen.value if router.normalise else 1)
    for at in loop(0, 4 * used, 4):
        weight = (weights + at).load(F32) * (1 / whole)
        if scales is not None:
            weight *= (frame.weights + scales + 4 * (target + at).load(F32).to(I64)).load(F32)
        (weights + at).store(weight)


@kernel
def group_pairs(place: Value, first: Value, routes: Value, count: int, used: int) -> None:
    """A counting sort."""
    frame, cursors = Frame(place), stack_memory(8 * count)

    def choices() -> Iterator[tuple[Value, Value, Value]]:
        """Each pair's row, the place of its expert's cursor, and its weight."""
        for row in loop(first, frame.rows):
            for at in loop(0, 4 * used, 4):
                entry = frame.shared + routes + row * row_bytes(2 * used) + at
                yield row, cursors + 8 * entry.load(F32).to(I64), (entry + 4 * used).load(F32)

    for expert in loop(0, count):
        (cursors + 8 * expert).store(constant(0))
    for _, cursor, _ in choices():
        cursor.store(cursor.load(I64) + 1)
    groups, found, start = frame.shared + machine().expert_groups, Variable(0), Variable(0)
    for expert in loop(0, count):
        pairs = (cursors + 8 * expert).load(I64)
        with when(pairs > 0):
            found.value += 1
            for index, field in enumerate((expert, start.value, pairs)):
                (groups + 16 * found.value + 4 * index).store(field.to(I32))
        (cursors + 8 * expert).store(start.value)
        start.value += pairs
    groups.store(found.value)
    for row, cursor, weight in choices():
        entry = frame.shared + machine().expert_pairs + 8 * cursor.load(I64)
        entry.store(row.to(I32))
        (entry + 4).store(weight)
        cursor.store(cursor.load(I64) + 1)


def group_count(frame: Frame) -> Value:
    return (frame.shared + machine().expert_groups).load(I64)


def group(frame: Frame, index: Value) -> list[Value]:
    """Its expert, its first pair, and its number of pairs."""
    return [
        (frame.shared + machine().expert_groups + 16 * (index + 1) + at).load(I32).to(I64) for at in (0, 4, 8)
    ]


def pair(frame: Frame, index: Value) -> tuple[Value, Value]:
    """Its row and its weight."""
    entry = frame.shared + machine().expert_pairs + 8 * index
    return entry.load(I32).to(I64), (entry + 4).load(F32)
