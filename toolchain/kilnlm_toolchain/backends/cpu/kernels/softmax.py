"""Attention's softmax, a page at a time. Each page is weighed alone, and they are merged in their order.

    partial:  [the values' weighted sum, head padded][the largest score][the sum of `exp(score - largest)`]

So a query's arithmetic follows its position, whichever worker takes a page and whatever shares its tile.
"""

import math

from kilnlm_toolchain.backends.cpu.formats import SLICE
from kilnlm_toolchain.backends.cpu.kernels.numerics import (
    FADED,
    NO_SCORE,
    exp,
    exp2,
    in_halves,
    lane_indices,
    reduce,
    total,
)
from kilnlm_toolchain.backends.cpu.language import Variable, kernel, loop
from kilnlm_toolchain.backends.cpu.machine import machine
from kilnlm_toolchain.backends.cpu.values import F32, I32, Value, constant, maximum, multiply_add, select


def totals_of(partial: Value) -> list[Value]:
    return [(partial + machine().head_bytes + at).load(F32) for at in (0, 4)]


def _set_totals(partial: Value, top: Value, sum: Value) -> None:
    (partial + machine().head_bytes).store(top)
    (partial + machine().head_bytes + 4).store(sum)


def clear(partial: Value, size: int) -> None:
    partial.store(constant(0, F32[size]))
    _set_totals(partial, constant(NO_SCORE, F32), constant(0, F32))


@kernel
def weigh(
    scores: Value, count: Value, factor: Value, partial: Value, oldest: Value | None, newest: Value | None
) -> None:
    """Turn `factor * scores` into weights. Any before `oldest` or after `newest` become 0."""
    type = F32[machine().isa.lanes]

    def vectors(at: Value) -> list[Value]:
        return [at + lane for lane in range(0, SLICE, type.lanes)]

    def if_seen(at: Value, values: Value, otherwise: float) -> Value:
        if oldest is None or newest is None:
            return values
        indices = lane_indices(at, type.lanes)
        return select((indices >= oldest.to(I32)) & (indices <= newest.to(I32)), values, otherwise)

    largest, sum = Variable(constant(NO_SCORE, type)), Variable(constant(0, type))
    for start in loop(0, count, SLICE):
        seen = [if_seen(at, (scores + 4 * at).load(type), NO_SCORE) for at in vectors(start)]
        largest.value = maximum(largest.value, in_halves(seen, maximum))
    top, rate = reduce(largest.value, maximum), factor * (1 / math.log(2))
    for start in loop(0, count, SLICE):
        weights = []
        for at in vectors(start):
            score = (scores + 4 * at).load(type)
            if machine().attends_in_pairs:  # the weights will be rounded
                weights.append(if_seen(at, exp2(multiply_add(score, rate, top * rate * -1)), 0))
            else:
                weights.append(if_seen(at, exp((score - top) * factor), 0))
        for at, weight in zip(vectors(start), weights, strict=True):
            (scores + 4 * at).store(weight)
        sum.value += in_halves(weights, lambda a, b: a + b)
    _set_totals(partial, top * factor, total(sum.value))


@kernel
def merge(running: Value, page: Value, size: int) -> None:
    (before, sum), (own, added) = totals_of(running), totals_of(page)
    top = maximum(before, own)
    gaps = select(constant([1, 0], I32[2]) > 0, before, own.splat(2)) - top
    both = select(gaps > -FADED, exp(gaps), 0)
    fade, share = both.lane(0), both.lane(1)
    running.store(multiply_add(page.load(F32[size]), share, running.load(F32[size]) * fade))
    _set_totals(running, top, multiply_add(added, share, sum * fade))
