"""Each way to keep values: storing one, and mixing a page of them under a tile's weights.

A page has a strip for each 32 elements of a head.

    floats:   [position][element]
    pairs:    [position / 2][element][2]

Integers have a scale for each position, which is folded into its weight. With 8 bits, each strip ends in f16
scales of its own. With 16, the head's f32 scales follow the last strip.
"""

from kilnlm_toolchain.backends.cpu.formats import SLICE
from kilnlm_toolchain.backends.cpu.kernels.cache_product import ENTRY_BYTES, PAIRED, Entry, Product, multiply
from kilnlm_toolchain.backends.cpu.kernels.numerics import (
    in_halves,
    lane_indices,
    largest_magnitude,
    load_slice,
    nearest,
    reduce,
    total,
)
from kilnlm_toolchain.backends.cpu.kernels.operands import quantize
from kilnlm_toolchain.backends.cpu.language import Variable, kernel, loop, prefetch_range, stack_memory
from kilnlm_toolchain.backends.cpu.machine import PAGE, machine
from kilnlm_toolchain.backends.cpu.values import (
    F16,
    F32,
    I8,
    I16,
    I32,
    Value,
    ceil_div,
    constant,
    maximum,
    select,
)
from kilnlm_toolchain.backends.cpu.weights import padded

# A page's sum must fit 32 bits, so what a value's largest element takes of them, its weights cannot have.
LARGEST_VALUE, LARGEST_WEIGHT = 8191, 32767


class CachedValues:
    def __init__(self, size: int) -> None:
        m = machine()
        self._size, self.strips, self._bytes = size, padded(size) // SLICE, m.cache_type == "q8_0"
        self._entry: Entry = "i8" if m.cache_type == "q8_0" else m.cache_type
        if m.attends_in_pairs:
            self._entry = "two i8" if self._bytes else "two i16"
        self._together = 2 if self._entry in PAIRED else 1  # positions in a line
        self._element = ENTRY_BYTES[self._entry] // self._together
        self.position_bytes = SLICE * self._element  # in a strip
        self.strip_bytes = PAGE * (self.position_bytes + 2 * self._bytes)

    def store(self, page: Value, position: Value, value: Value) -> None:
        """`value` is padded with zeros."""
        if self._entry == "two i16":
            largest = maximum(largest_magnitude(value.load(F32[padded(self._size)])), 1e-20)
            (self._scales(page) + 4 * position).store(largest * (1 / LARGEST_VALUE))
        for index in loop(0, self.strips):
            strip, values = page + index * self.strip_bytes, load_slice(value, index * SLICE, self._size)
            if self._bytes:
                quants, scale = quantize(values)
                (self._scales(strip) + 2 * position).store(scale.to(F16))
                values = quants.to(I8)
            elif self._entry == "two i16":
                values = nearest(values, LARGEST_VALUE / largest).to(I16)
            self._store_line(strip, position, values.to(F16) if self._entry == "f16" else values)

    def mix(
        self,
        weights: Value,
        page: Value,
        first: Value,
        count: Value,
        lead: Value | None,
        out: Value,
        tile: int,
    ) -> None:
        """`count` positions from `first` on, into the tile's partials. With `lead`, they come from memory."""
        m, scaled = machine(), self._entry not in ("f32", "f16")
        folded, factors = stack_memory(tile * m.score_bytes), stack_memory(4 * tile)
        product = Product(self._entry, tile, m.score_bytes, m.partial_bytes, "rows")

        def fold(scales: Value) -> None:
            if lead is not None:
                prefetch_range(scales + lead, PAGE * (2 if self._bytes else 4))
            _fold_scales(weights, scales, first, count, folded, factors, tile, self._entry)

        if self._entry == "two i16":
            fold(self._scales(page))
        for index in loop(0, self.strips):
            strip = page + index * self.strip_bytes
            if self._bytes:
                fold(self._scales(strip))
            left = select(count < PAGE, count * self.position_bytes, (self.strips - index) * self.strip_bytes)
            multiply(
                product,
                folded if scaled else weights,
                strip + first * self.position_bytes,
                ceil_div(count, self._together),
                factors if self._together == 2 else None,
                out + 4 * SLICE * index,
                None if lead is None else left,
                lead,
            )

    def _scales(self, start: Value) -> Value:
        """Of a strip, or of a page."""
        return start + PAGE * self.position_bytes * (1 if self._bytes else self.strips)

    def _store_line(self, strip: Value, position: Value, values: Value) -> None:
        if self._together == 1:
            return (strip + position * self.position_bytes).store(values)
        # One at a time, as another worker may be storing the other half of each pair.
        line, spare = strip + position // 2 * (2 * self.position_bytes), stack_memory(self.position_bytes)
        spare.store(values)
        for index in loop(0, SLICE):
            element = (spare + index * self._element).load(values.type[0])
            (line + (2 * index + position % 2) * self._element).store(element)


@kernel
def _fold_scales(
    weights: Value,
    scales: Value,
    first: Value,
    count: Value,
    out: Value,
    factors: Value,
    tile: int,
    entry: Entry,
) -> None:
    """Multiply each weight by its position's scale. For pairs, round them too, and give each row's factor."""
    m, own = machine(), stack_memory(4 * PAGE)
    type = F32[m.isa.lanes]
    for at in loop(0, count, SLICE):
        if entry == "two i16":
            stored = (scales + 4 * (first + at)).load(F32[SLICE])
        else:
            stored = m.isa.widen_halves((scales + 2 * (first + at)).load(I16[SLICE]))
        (own + 4 * at).store(select(lane_indices(at) < count.to(I32), stored, 0))
    for row in loop(0, tile):
        sum, top = Variable(constant(0, type)), Variable(constant(0, type))
        for at in loop(0, 4 * count, 4 * SLICE):
            places = [at + part for part in range(0, 4 * SLICE, type.size)]
            each = [(weights + row * m.score_bytes + p).load(type) * (own + p).load(type) for p in places]
            for place, weight in zip(places, each, strict=True):
                (out + row * m.score_bytes + place).store(weight)
            sum.value += in_halves(each, lambda a, b: a + b)
            top.value = maximum(top.value, in_halves(each, maximum))
        if entry in PAIRED:
            most = 2**31 // (LARGEST_VALUE if entry == "two i16" else 127) - PAGE
            step = maximum(total(sum.value) * (1 / most), reduce(top.value, maximum) * (1 / LARGEST_WEIGHT))
            (factors + 4 * row).store(step := maximum(step, 1e-35))
            line, factor = out + row * m.score_bytes, 1 / step
            for at in loop(0, count, SLICE):
                (line + 2 * at).store(nearest((line + 4 * at).load(F32[SLICE]), factor).to(I16))
