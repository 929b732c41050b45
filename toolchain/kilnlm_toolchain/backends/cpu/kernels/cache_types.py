"""What differs between the types of cache: storing an entry, and attention's two products.

`machine` gives the layouts, and `attend` those of the queries and the scores.
"""

from kilnlm_toolchain.backends.cpu.formats import FORMATS, SLICE, STRIP, WORDS
from kilnlm_toolchain.backends.cpu.kernels.frame import Frame
from kilnlm_toolchain.backends.cpu.kernels.matmul import gemm
from kilnlm_toolchain.backends.cpu.kernels.numerics import load_slice
from kilnlm_toolchain.backends.cpu.kernels.operands import quantize, write_slice
from kilnlm_toolchain.backends.cpu.kernels.panels import SUM_BYTES
from kilnlm_toolchain.backends.cpu.kernels.streams import LEAD_BYTES, page_head
from kilnlm_toolchain.backends.cpu.language import (
    LINE,
    Variable,
    in_groups,
    kernel,
    loop,
    prefetch,
    prefetch_range,
)
from kilnlm_toolchain.backends.cpu.machine import PAGE, SLICE_BYTES, machine
from kilnlm_toolchain.backends.cpu.values import (
    F16,
    F32,
    I8,
    I16,
    I32,
    Value,
    constant,
    minimum,
    multiply_add,
)
from kilnlm_toolchain.backends.cpu.weights import padded
from kilnlm_toolchain.ir.paging import ELEMENT_BYTES, cached_bytes

PREFETCH_BYTES = 2048


class FloatCache:
    def __init__(self, head_size: int) -> None:
        self._head_size, self._element = head_size, _element_bytes()
        self.key_block_bytes = SLICE * head_size * self._element  # for 32 positions
        self.value_bytes = SLICE * self._element  # from one position to the next, in a strip
        self.strip_bytes = PAGE * cached_bytes(SLICE, machine().cache_type)

    def store_key(self, block: Value, position: Value, key: Value) -> None:
        element = self._element
        key.store(self._narrow(key.load(F32[self._head_size])))
        for index in loop(0, self._head_size):
            value = (key + index * element).load(I16 if element == 2 else I32)
            (block + (index * SLICE + position) * element).store(value)

    def store_values(self, strip: Value, position: Value, values: Value) -> None:
        (strip + position * self.value_bytes).store(self._narrow(values))

    def load_keys(self, block: Value, element: Value) -> Value:
        """One element of each of its 32 positions."""
        return _load_cached(block + element * self.value_bytes, SLICE)

    def load_values(self, strip: Value, position: Value) -> Value:
        return _load_cached(strip + position * self.value_bytes, SLICE)

    def round_query(self, query: Value) -> None:
        """In place, as `score` would, so that a row's result is the same by either way."""

    def take_query(self, frame: Frame, query: Value, index: Value, tile: int) -> None:
        """Once a query is among the tile's."""

    def score(self, frame: Frame, block: Value, left: Value, scores: Value, tile: int) -> None:
        """Each query's scores for a block of keys. `left` is how many bytes on may be prefetched."""
        m, depth = machine(), constant(self._head_size)
        _multiply(
            frame.private + m.queries,
            block,
            depth,
            left,
            None,
            scores,
            tile,
            m.head_bytes,
            m.score_bytes,
            False,
        )

    def mix(
        self,
        frame: Frame,
        strip: Value,
        first: Value,
        count: Value,
        left: Value,
        lead: Value,
        mixed: Value,
        tile: int,
    ) -> None:
        """Add `count` positions of a strip, under the scores, to 32 elements of each query's mixture."""
        m, values = machine(), strip + first * self.value_bytes
        weights = self._weights(frame, strip, first, count, tile)
        scales = PAGE * self.value_bytes  # of a q8_0 cache
        prefetch_range(strip + lead + scales, self.strip_bytes - scales)
        _multiply(weights, values, count, left, lead, mixed, tile, m.score_bytes, m.head_bytes, True)

    def _weights(self, frame: Frame, strip: Value, first: Value, count: Value, tile: int) -> Value:
        return frame.private + machine().scores

    def _narrow(self, values: Value) -> Value:
        return values if self._element == 4 else values.to(F16)


class ByteCache(FloatCache):
    """Keys meet 8-bit queries in the kernel for Q8_0 weights. Values' scales are folded into the scores."""

    def __init__(self, head_size: int) -> None:
        super().__init__(head_size)
        self._slices, self._form = padded(head_size) // SLICE, machine().form("Q8_0")
        self._gap = self._slices * FORMATS["Q8_0"].block_bytes  # between a panel's two strips
        self.key_block_bytes = 2 * self._gap

    def store_key(self, block: Value, position: Value, key: Value) -> None:
        for index in loop(0, self._slices):
            quants, scale = quantize(load_slice(key, index * SLICE, self._head_size))
            place = block + position // STRIP * self._gap + index * FORMATS["Q8_0"].block_bytes
            (place + 2 * (position % STRIP)).store(scale.to(F16))
            words = quants.to(I8).bits_as(I32)
            for word in range(WORDS):
                (place + 2 * STRIP + 4 * (word * STRIP + position % STRIP)).store(words.lane(word))

    def store_values(self, strip: Value, position: Value, values: Value) -> None:
        quants, scale = quantize(values)
        (strip + position * SLICE).store(quants.to(I8))
        (strip + PAGE * SLICE + 2 * position).store(scale.to(F16))

    def load_keys(self, block: Value, element: Value) -> Value:
        halves = []
        for at in (0, self._gap):
            place = block + at + element // SLICE * FORMATS["Q8_0"].block_bytes
            words = (place + 2 * STRIP + element % SLICE // 4 * (4 * STRIP)).load(I32[STRIP])
            quants = (words << (24 - element % 4 * 8).to(I32)).signed_shift(24)
            halves.append(quants.to(F32) * machine().isa.widen_halves(place.load(I16[STRIP])))
        return halves[0].shuffle(range(SLICE), halves[1])

    def load_values(self, strip: Value, position: Value) -> Value:
        return super().load_values(strip, position) * (strip + PAGE * SLICE + 2 * position).load(F16).to(F32)

    def round_query(self, query: Value) -> None:
        for at in loop(0, self._head_size, SLICE):
            quants, scale = quantize(load_slice(query, at, self._head_size))
            (query + 4 * at).store(quants.to(F32) * scale)

    def take_query(self, frame: Frame, query: Value, index: Value, tile: int) -> None:
        for part in loop(0, self._slices):
            place = frame.private + machine().query_operands + (part * tile + index) * SLICE_BYTES[self._form]
            write_slice(place, load_slice(query, part * SLICE, self._head_size), self._form)

    def score(self, frame: Frame, block: Value, left: Value, scores: Value, tile: int) -> None:
        m = machine()
        queries, sums = frame.private + m.query_operands, frame.private + m.sums[0]
        ahead = minimum(left - self.key_block_bytes, max(self.key_block_bytes, PREFETCH_BYTES))
        gemm(block, constant(self._gap), constant(self._slices), queries, constant(tile), sums, ahead, "Q8_0")
        for query in range(tile):
            (scores + query * m.score_bytes).store((sums + query * SUM_BYTES).load(F32[SLICE]))

    def _weights(self, frame: Frame, strip: Value, first: Value, count: Value, tile: int) -> Value:
        m, lanes = machine(), machine().isa.lanes
        scores, scaled = frame.private + m.scores, frame.private + m.scaled_scores
        for at in loop(0, count, lanes):
            scales = m.isa.widen_halves((strip + PAGE * SLICE + 2 * (first + at)).load(I16[lanes]))
            for offset in (4 * at + query * m.score_bytes for query in range(tile)):
                (scaled + offset).store((scores + offset).load(F32[lanes]) * scales)
        return scaled


def cache_type(head_size: int) -> FloatCache:
    return ByteCache(head_size) if machine().cache_type == "q8_0" else FloatCache(head_size)


def _element_bytes() -> int:
    return ELEMENT_BYTES.get(machine().cache_type, 1)


def _load_cached(place: Value, lanes: int) -> Value:
    if _element_bytes() == 2:
        return machine().isa.widen_halves(place.load(I16[lanes]))
    return place.load((F32 if _element_bytes() == 4 else I8)[lanes]).to(F32)


@kernel
def _multiply(
    a: Value,
    cached: Value,
    depth: Value,
    left: Value,
    lead: Value | None,
    out: Value,
    rows: int,
    a_stride: int,
    out_stride: int,
    adding: bool,
) -> None:
    """`out[row][0:32] = sum of a[row][k] * cached[k][0:32]`, for k below `depth`; or with `adding`, `+=`.

    Prefetching stops after `left` bytes: past them lies untouched memory, which is slow to miss.
    `lead` is the distance to the same place in the next page.
    """
    lanes, element = machine().isa.lanes, _element_bytes()
    # The fewer passes over the cache, the less time memory idles.
    vectors = min(SLICE // lanes, 4 if 2 * rows <= machine().query_tile else 2)
    for column in loop(0, SLICE, vectors * lanes):
        places = [
            [out + 4 * column + row * out_stride + 4 * v * lanes for v in range(vectors)]
            for row in range(rows)
        ]
        sums = [
            [Variable(place.load(F32[lanes]) if adding else constant(0, F32[lanes])) for place in line]
            for line in places
        ]
        for positions in in_groups(depth, 1, 4 if lanes == 16 else 1):
            offset = (positions[0] * SLICE + column) * element
            size = len(positions) * vectors * lanes * element
            for at in range(0, size, LINE):
                prefetch(cached + minimum(offset + PREFETCH_BYTES, left - size) + at)
                if lead is not None:
                    prefetch(cached + lead + offset + at)
            for at in range(0, size // 2, LINE) if machine().isa.starts_pages else ():
                prefetch(page_head(cached + minimum(offset + LEAD_BYTES, left - 1)) + at)
            for k in positions:
                source = cached + (k * SLICE + column) * element
                entries = [_load_cached(source + v * lanes * element, lanes) for v in range(vectors)]
                for row in range(rows):
                    factor = (a + 4 * k + row * a_stride).load(F32)
                    for entry, sum in zip(entries, sums[row], strict=True):
                        sum.value = multiply_add(entry, factor, sum.value)
        for line, results in zip(places, sums, strict=True):
            for place, sum in zip(line, results, strict=True):
                place.store(sum.value)
