"""The softmax of a block of 32 queries over an encoder's text, and its two products.

Each query has a lane, so no sum or maximum crosses lanes:

    queries, mixed, running:  [element of the head][query]
    scores:                   [key][query]
"""

import math
from dataclasses import dataclass

from kilnlm_toolchain.backends.cpu.formats import SLICE
from kilnlm_toolchain.backends.cpu.kernels.cache_product import Product, multiply
from kilnlm_toolchain.backends.cpu.kernels.cached_keys import round_head
from kilnlm_toolchain.backends.cpu.kernels.cached_values import LARGEST_VALUE, LARGEST_WEIGHT
from kilnlm_toolchain.backends.cpu.kernels.frame import Frame
from kilnlm_toolchain.backends.cpu.kernels.numerics import (
    FADED,
    NO_SCORE,
    bounded_exp,
    exp2,
    lane_indices,
    load_slice,
    paired,
    to_length,
    transposed,
)
from kilnlm_toolchain.backends.cpu.language import Variable, loop, stack_memory, when
from kilnlm_toolchain.backends.cpu.machine import KEY_BLOCK, machine
from kilnlm_toolchain.backends.cpu.values import (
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
from kilnlm_toolchain.backends.cpu.weights import padded

QUERY_LINE = 4 * SLICE  # the bytes of one number for each query


@dataclass(frozen=True)
class Reach:
    """How many positions a row sees on each side of its own. None is all."""

    before: int | None
    after: int | None

    def keys(self, first: Value, start: Value, end: Value) -> tuple[Value, Value]:
        """The rows that the block from `first` on sees, of the text from `start` to `end`."""
        return (
            start if self.before is None else maximum(start, first - self.before),
            end if self.after is None else minimum(end, first + SLICE + self.after),
        )

    def if_seen(self, ages: Value, values: Value, otherwise: float) -> Value:
        if self.before is not None:
            values = select(ages <= self.before, values, otherwise)
        return values if self.after is None else select(ages >= -self.after, values, otherwise)


class Softmax:
    """The weighted sums of a block of queries, over the keys so far."""

    def __init__(self, frame: Frame, size: int, reach: Reach) -> None:
        m, self._size, self._reach = machine(), size, reach
        self._queries, self._scores = frame.private + m.queries, frame.private + m.scores
        self._mixed, self._running = frame.private + m.mixed, frame.private + m.running
        self._top, self._sum = Variable(constant(NO_SCORE, F32[SLICE])), Variable(constant(0, F32[SLICE]))
        for element in loop(0, size):
            (self._running + element * QUERY_LINE).store(constant(0, F32[SLICE]))

    def add(self, keys: Value, values: Value, stride: int, count: Value, age: Value) -> None:
        """`age` is how far the first query lies past the first key."""
        tile, scores, depth = machine().query_tile, self._scores, constant(self._size)
        for key in loop(0, count, tile):
            product, out = Product("f32", tile, stride, QUERY_LINE), scores + key * QUERY_LINE
            multiply(product, keys + key * stride, self._queries, depth, None, out, None, None)
        fade, tile = self._weigh(count, age), machine().isa.registers // 4
        for element in loop(0, self._size, tile):
            product, out = (
                Product("f32", tile, 4, QUERY_LINE, k_stride=stride),
                self._mixed + element * QUERY_LINE,
            )
            multiply(product, values + 4 * element, scores, count, None, out, None, None)
        for at in loop(0, self._size * QUERY_LINE, QUERY_LINE):
            before, added = ((each + at).load(F32[SLICE]) for each in (self._running, self._mixed))
            (self._running + at).store(multiply_add(before, fade, added))

    def _weigh(self, count: Value, age: Value) -> Value:
        """Turn the scores into weights. Returns what the earlier ones are to be multiplied by."""
        before, reach = self._top.value, self._reach
        for key in loop(0, count):
            scores = (self._scores + key * QUERY_LINE).load(F32[SLICE])
            self._top.value = maximum(
                self._top.value, reach.if_seen(lane_indices(age - key), scores, NO_SCORE)
            )
        top = self._top.value
        fade = select(before - top > -FADED, bounded_exp(maximum(before - top, -FADED)), 0)
        self._sum.value *= fade
        for key in loop(0, count):
            line = self._scores + key * QUERY_LINE
            weights = bounded_exp(maximum(line.load(F32[SLICE]) - top, -FADED))
            line.store(weights := reach.if_seen(lane_indices(age - key), weights, 0))
            self._sum.value += weights
        return fade

    def write(self, target: Value, stride: int, rows: Value) -> None:
        lanes, factors = machine().isa.lanes, stack_memory(QUERY_LINE)
        factors.store(1 / self._sum.value)

        def square(first: Value, element: Value, kept: int) -> None:
            places = (self._running + (element + at) * QUERY_LINE + 4 * first for at in range(lanes))
            factor = (factors + 4 * first).load(F32[lanes])
            for at, line in enumerate(transposed([place.load(F32[lanes]) * factor for place in places])):
                with when(first + at < rows):
                    (target + (first + at) * stride + 4 * element).store(line.shuffle(range(kept)))

        whole, rest = divmod(self._size, lanes)
        for first in loop(0, rows, lanes):
            for element in loop(0, whole * lanes, lanes):
                square(first, element, lanes)
            if rest:
                square(first, constant(whole * lanes), rest)


class PairSoftmax(Softmax):
    """The same for a tower on x86, with both products in 16-bit integers. Each worker rounds its own heads.

    keys:    [key][element], and a scale for each key
    values:  [pair of keys][element][2], and a scale for each element
    """

    def __init__(self, frame: Frame, size: int, reach: Reach) -> None:
        super().__init__(frame, size, reach)
        m, self._bytes = machine(), 2 * padded(size)  # of a key or a value
        self._keys, self._key_scales = frame.private + m.keys, frame.private + m.key_scales
        self._values, self._value_scales = frame.private + m.values, frame.private + m.value_scales
        squares = Variable(constant(0, F32[SLICE]))
        for element in loop(0, size):
            line = (self._queries + element * QUERY_LINE).load(F32[SLICE])
            squares.value = multiply_add(line, line, squares.value)
        factor = to_length(squares.value)
        _pair_lines(self._queries, constant(size), factor)
        self._rate = 1 / math.log(2) / factor

    def round(self, keys: Value, values: Value, stride: int, count: Value) -> None:
        size = self._size
        for key in loop(0, count):
            scale = round_head(keys + key * stride, size, self._keys + key * self._bytes)
            (self._key_scales + 4 * key).store(scale)
        for element in loop(0, size, SLICE):
            largest = Variable(constant(0, I32[SLICE]))  # as integers, NaN is the largest
            for key in loop(0, count):
                bits = load_slice(values + key * stride, element, size).bits_as(I32)
                largest.value = maximum(largest.value, bits & 0x7FFFFFFF)
            factor = LARGEST_VALUE / maximum(largest.value.bits_as(F32), 1e-20)
            (self._value_scales + 4 * element).store(1 / factor)
            for key in loop(0, count, 2):
                low, high = (
                    load_slice(values + minimum(key + at, count - 1) * stride, element, size) for at in (0, 1)
                )
                (self._values + key * self._bytes + 4 * element).store(paired(low, high, factor))

    def add_rounded(self, first: Value, count: Value) -> None:
        tile, scores, depth = machine().query_tile, self._scores, constant(self._size // 2)
        for key in loop(first, first + count, tile):
            product, out = (
                Product("two i16", tile, self._bytes, QUERY_LINE, "rows"),
                scores + (key - first) * QUERY_LINE,
            )
            own, scales = self._keys + key * self._bytes, self._key_scales + 4 * key
            multiply(product, own, self._queries, depth, scales, out, None, None)
        (fade, step), tile = self._round_weights(count), machine().isa.registers // 4
        for element in loop(0, self._size, tile):
            product, out = (
                Product("two i16", tile, 4, QUERY_LINE, k_stride=2 * self._bytes),
                self._mixed + element * QUERY_LINE,
            )
            values = self._values + first * self._bytes + 4 * element
            multiply(product, values, scores, ceil_div(count, 2), None, out, None, None)
        for at in loop(0, self._size * QUERY_LINE, QUERY_LINE):
            before, added = ((each + at).load(F32[SLICE]) for each in (self._running, self._mixed))
            (self._running + at).store(multiply_add(before, fade, added * step))

    def _round_weights(self, count: Value) -> tuple[Value, Value]:
        """As `_weigh`, and it also returns what one step of a rounded weight stands for."""
        largest, sum = Variable(constant(NO_SCORE, F32[SLICE])), Variable(constant(0, F32[SLICE]))
        for key in loop(0, count):
            largest.value = maximum(largest.value, (self._scores + key * QUERY_LINE).load(F32[SLICE]))
        before, own = self._top.value, largest.value * self._rate
        self._top.value = top = maximum(before, own)
        for key in loop(0, count):
            line = self._scores + key * QUERY_LINE
            line.store(weights := exp2(multiply_add(line.load(F32[SLICE]), self._rate, top * -1)))
            sum.value += weights
        fade = select(before - top > -FADED, exp2(before - top), 0)
        self._sum.value = multiply_add(self._sum.value, fade, sum.value)
        most = 2**31 // LARGEST_VALUE - KEY_BLOCK  # that the weights may add up to
        step = maximum(exp2(own - top) * (1.01 / LARGEST_WEIGHT), sum.value * (1 / most))
        with when((count % 2).equals(1)):
            (self._scores + count * QUERY_LINE).store(constant(0, F32[SLICE]))
        _pair_lines(self._scores, count, 1 / step)
        return fade, step

    def scale_values(self) -> None:
        for element in loop(0, self._size):
            line = self._running + element * QUERY_LINE
            line.store(line.load(F32[SLICE]) * (self._value_scales + 4 * element).load(F32))


def _pair_lines(lines: Value, count: Value, factor: Value) -> None:
    for index in loop(0, count, 2):
        low, high = ((lines + (index + at) * QUERY_LINE).load(F32[SLICE]) for at in (0, 1))
        (lines + index * (QUERY_LINE // 2)).store(paired(low, high, factor))
