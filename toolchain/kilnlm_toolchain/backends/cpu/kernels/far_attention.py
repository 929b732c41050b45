"""A long prompt's attention to the positions that all of a task's rows see, in 16-bit integers.

Those multiply twice as fast as floats. Each block of the cache is rounded once for all the task's queries.
A vector is scaled by its length, which bounds every dot product, and it keeps about as many digits as f16.
Lanes are queries, so no sum crosses lanes. A word holds two neighbours along the sum.

    queries:  [tile][element / 2][query]      keys:    [element / 2][position]
    scores:   [position][query]               values:  [position / 2][element]
    mixed:    [tile][element][query]          totals:  [tile][scale, largest score, sum][query]
"""

import math
from collections.abc import Callable, Iterator

from kilnlm_toolchain.backends.cpu.formats import SLICE
from kilnlm_toolchain.backends.cpu.kernels.cache_types import cache_type
from kilnlm_toolchain.backends.cpu.kernels.frame import Frame
from kilnlm_toolchain.backends.cpu.kernels.kv_cache import HeadPages, Heads
from kilnlm_toolchain.backends.cpu.kernels.numerics import FADED, NO_SCORE, ROUNDER, capped, exp, exp2, total
from kilnlm_toolchain.backends.cpu.language import LINE, Variable, kernel, loop, prefetch, when
from kilnlm_toolchain.backends.cpu.machine import FAR_BLOCK, FAR_TILE, PAGE, machine
from kilnlm_toolchain.backends.cpu.values import (
    F32,
    I32,
    Value,
    ceil_div,
    constant,
    intrinsic,
    maximum,
    minimum,
    multiply_add,
    select,
)
from kilnlm_toolchain.backends.cpu.weights import padded

_LINE = F32[FAR_TILE]
_LOG2_E = 1 / math.log(2)
_TOGETHER = 8  # lines of sums, which take 24 registers
_LENGTH = 32000  # of a query or a key, and the largest weight
_VALUE_LENGTH = 2**16 // math.isqrt(FAR_BLOCK)  # so that a block's sum fits 32 bits


def applies(heads: Heads) -> bool:
    return machine().attends_far and heads.size % 2 == 0 and heads.group <= FAR_TILE


class FarTile:
    def __init__(self, frame: Frame, size: int, index: Value) -> None:
        m, self._size = machine(), size
        self.queries = frame.private + m.far_queries + index * (size // 2 * _LINE.size)
        self.mixed = frame.private + m.far_mixed + index * (padded(size) * _LINE.size)
        self.scale, self.top, self.sum = (
            frame.private + m.far_totals + (3 * index + at) * _LINE.size for at in range(3)
        )

    def begin(self, query: Callable[[Value], Value], first: Value) -> None:
        """`query` gives the place of each, by its number."""
        for lane in loop(0, FAR_TILE):
            cache_type(self._size).round_query(source := query(first + lane))
            for element in loop(0, self._size):
                (self.mixed + element * _LINE.size + 4 * lane).store((source + 4 * element).load(F32))

        def element_of_all(element: Value) -> Value:
            return (self.mixed + element * _LINE.size).load(_LINE)

        self.scale.store(_round(element_of_all, _LINE.lanes, self._size, _LENGTH, self.queries, _LINE.size))
        for element in loop(0, padded(self._size)):
            (self.mixed + element * _LINE.size).store(constant(0, _LINE))
        self.top.store(constant(NO_SCORE, _LINE))
        self.sum.store(constant(0, _LINE))

    def write_partial(self, lane: Value, partial: Value) -> None:
        """One query's running softmax, from which `attend` goes on with the nearer positions."""
        for element in loop(0, self._size):
            (partial + 4 * element).store((self.mixed + element * _LINE.size + 4 * lane).load(F32))
        for at, line in enumerate((self.top, self.sum)):
            (partial + machine().head_bytes + 4 * at).store((line + 4 * lane).load(F32))


def absorb_far(
    frame: Frame, heads: Heads, pages: HeadPages, first: Value, end: Value, queries: Value
) -> None:
    cached, lanes = cache_type(heads.size), machine().isa.lanes
    for start in loop(first, end, FAR_BLOCK):
        keys = pages.keys(start // PAGE)
        _round_block(frame.place, heads.size, keys, keys + pages.half, start % PAGE)
        following = start + FAR_BLOCK  # the task's own rows are there, at the latest
        keys, inside = pages.keys(following // PAGE), following % PAGE
        coming = (
            keys + inside // SLICE * cached.key_block_bytes,
            keys + pages.half + inside * cached.value_bytes,
        )
        for tile in loop(0, ceil_div(queries, FAR_TILE)):
            needed = ceil_div(minimum(queries - tile * FAR_TILE, FAR_TILE), lanes)
            for parts in range(1, FAR_TILE // lanes + 1):
                with when(needed.equals(parts)):
                    _absorb_block(frame.place, heads.size, heads.cap, parts, tile, *coming)


def _paired(first: Value, second: Value, factor: Value | None = None) -> Value:
    low, high = (x + ROUNDER if factor is None else multiply_add(x, factor, ROUNDER) for x in (first, second))
    return low.bits_as(I32) & 0xFFFF | high.bits_as(I32) << 16


def _round(
    load: Callable[[Value], Value], lanes: int, depth: int, length: int, out: Value, stride: int
) -> Value:
    """Each lane is a vector of `depth` elements. Store them at that length, and return their scales."""
    squares = Variable(constant(0, F32[lanes]))
    for at in loop(0, depth, 2):
        first, second = load(at), load(at + 1)
        squares.value += multiply_add(first, first, second * second)
    scale = intrinsic("sqrt", F32[lanes], squares.value) * (1 / length)
    factor = 1 / maximum(scale, 1e-20)
    for pair in loop(0, depth // 2):
        (out + pair * stride).store(_paired(load(2 * pair), load(2 * pair + 1), factor))
    return scale


@kernel
def _round_block(place: Value, size: int, keys: Value, values: Value, first: Value) -> None:
    private, m, cached = Frame(place).private, machine(), cache_type(size)
    for at in loop(0, FAR_BLOCK, SLICE):
        block = keys + (first + at) // SLICE * cached.key_block_bytes
        load = lambda element, block=block: cached.load_keys(block, element)  # noqa: E731
        scales = _round(load, SLICE, size, _LENGTH, private + m.far_keys + 4 * at, 4 * FAR_BLOCK)
        (private + m.far_key_scales + 4 * at).store(scales)
    for at in loop(0, size, SLICE):
        strip = values + at // SLICE * cached.strip_bytes
        load = lambda position, strip=strip: cached.load_values(strip, first + position)  # noqa: E731
        out = private + m.far_values + 4 * at
        (private + m.far_value_scales + 4 * at).store(
            _round(load, SLICE, FAR_BLOCK, _VALUE_LENGTH, out, 4 * padded(size))
        )


def _products(
    words: Value, count: int, lines: Value, depth: int, parts: range
) -> Iterator[tuple[Value, int, Value]]:
    """Multiply `words[k][index]` by `lines[k][query]`. Yields each index, register of a line, and sum."""
    isa = machine().isa
    type = I32[isa.lanes]
    for first in loop(0, count, _TOGETHER):
        sums = [[Variable(constant(0, type)) for _ in parts] for _ in range(_TOGETHER)]
        for k in loop(0, depth):
            line = [(lines + k * _LINE.size + part * type.size).load(type) for part in parts]
            for index, own in enumerate(sums):
                word = (words + 4 * (k * count + first + index)).load(I32).splat(isa.lanes)
                for sum, queries in zip(own, line, strict=True):
                    sum.value = isa.dot_halves(word, queries, sum.value)
        for index, own in enumerate(sums):
            yield from ((first + index, part, own[part].value.to(F32)) for part in parts)


def _prefetch_share(size: int, keys: Value, values: Value, pair: Value, part: int) -> None:
    """The keys of a pair of positions, or their values."""
    cached = cache_type(size)
    if part == 0:
        each = 2 * cached.key_block_bytes // SLICE
        for at in range(0, each, LINE):
            prefetch(keys + pair * each + at)
    for strip in range(padded(size) // SLICE) if part == 1 else ():
        for at in range(0, 2 * cached.value_bytes, LINE):
            prefetch(values + pair * (2 * cached.value_bytes) + (strip * cached.strip_bytes + at))


@kernel
def _absorb_block(
    place: Value, size: int, cap: float, parts: int, index: Value, keys: Value, values: Value
) -> None:
    """For `parts` registers of each line. `keys` and `values` are the next block's, to prefetch."""
    frame, m = Frame(place), machine()
    tile, scores, type = FarTile(frame, size, index), frame.private + m.far_scores, F32[m.isa.lanes]
    key_scales, value_scales = frame.private + m.far_key_scales, frame.private + m.far_value_scales

    largest = [Variable(constant(NO_SCORE, type)) for _ in range(parts)]
    for position, part, dot in _products(
        frame.private + m.far_keys, FAR_BLOCK, tile.queries, size // 2, range(parts)
    ):
        score = dot * (key_scales + 4 * position).load(F32)
        (scores + position * _LINE.size + part * type.size).store(score)
        largest[part].value = maximum(largest[part].value, score)

    # Weights are relative to the block's largest, so that a distant peak takes none of their digits.
    fades, shares = [], []
    for part, most in enumerate(largest):
        scale, top, sum = (line + part * type.size for line in (tile.scale, tile.top, tile.sum))
        factor, added = scale.load(type), Variable(constant(0, type))
        own_top = capped(most.value * factor, cap)
        for pair in loop(0, FAR_BLOCK // 2):
            _prefetch_share(size, keys, values, pair, part)
            lines = [
                (scores + (2 * pair + odd) * _LINE.size + part * type.size).load(type) for odd in range(2)
            ]
            if cap:
                powers = [(capped(line * factor, cap) - own_top) * _LOG2_E for line in lines]
            else:
                powers = [(line - most.value) * (factor * _LOG2_E) for line in lines]
            first, second = (exp2(power, _LENGTH) for power in powers)
            (scores + pair * _LINE.size + part * type.size).store(_paired(first, second))
            added.value += first + second
        before = top.load(type)
        top.store(after := maximum(before, own_top))
        fade, share = (select(after - each < FADED, exp(each - after), 0) for each in (before, own_top))
        poison = total(key_scales.load(F32[FAR_BLOCK])) * 0  # rounding hides a key that is not finite
        sum.store(sum.load(type) * fade + added.value * (share / _LENGTH) + poison)
        fades.append(fade)
        shares.append(share / _LENGTH)

    for element, part, dot in _products(
        frame.private + m.far_values, padded(size), scores, FAR_BLOCK // 2, range(parts)
    ):
        mixed = tile.mixed + element * _LINE.size + part * type.size
        mixed.store(
            multiply_add(
                dot * (value_scales + 4 * element).load(F32), shares[part], mixed.load(type) * fades[part]
            )
        )
