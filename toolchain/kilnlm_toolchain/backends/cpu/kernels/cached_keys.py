"""Each way to keep keys: storing one, readying a query, and a tile's scores for a block of 32 positions.

    floats:  [element][position]
    pairs:   [position] f32 scale, [element / 2][position][2 x i16]
    bytes:   a panel of a Q8_0 matrix

A tile's queries have `head_bytes` each, and its scores are [query][position in the page].
"""

from kilnlm_toolchain.backends.cpu.formats import FORMATS, SLICE, STRIP, WORDS
from kilnlm_toolchain.backends.cpu.kernels.cache_product import (
    ENTRY_BYTES,
    PREFETCH_BYTES,
    Entry,
    Product,
    multiply,
)
from kilnlm_toolchain.backends.cpu.kernels.matmul import gemm
from kilnlm_toolchain.backends.cpu.kernels.numerics import LENGTH, inverse_rms, load_slice, nearest
from kilnlm_toolchain.backends.cpu.kernels.operands import quantize, write_slice
from kilnlm_toolchain.backends.cpu.kernels.panels import SUM_BYTES
from kilnlm_toolchain.backends.cpu.language import loop, stack_memory
from kilnlm_toolchain.backends.cpu.machine import OPERAND_BYTES, machine
from kilnlm_toolchain.backends.cpu.values import F16, F32, I8, I16, I32, Value, constant, minimum
from kilnlm_toolchain.backends.cpu.weights import padded


class FloatKeys:
    def __init__(self, size: int) -> None:
        self._size = size
        self._entry: Entry = "f32" if machine().cache_type == "f32" else "f16"
        self.block_bytes = SLICE * size * ENTRY_BYTES[self._entry]

    def store(self, block: Value, position: Value, key: Value) -> None:
        """It may change `key`."""
        if self._entry == "f16":
            key.store(key.load(F32[self._size]).to(F16))
        _scatter(key, self._size, ENTRY_BYTES[self._entry], block, position)

    def take_query(self, query: Value, queries: Value, index: Value, tile: int) -> Value:
        """Put it among a tile's `queries`. Returns what its scores are to be multiplied by."""
        (queries + index * machine().head_bytes).store(query.load(F32[self._size]))
        return constant(1, F32)

    def score(self, queries: Value, block: Value, left: Value | None, scores: Value, tile: int) -> None:
        """`left` is as for `multiply`."""
        product = Product(self._entry, tile, machine().head_bytes, machine().score_bytes)
        multiply(product, queries, block, constant(self._size), None, scores, left, None)


class PairKeys(FloatKeys):
    """A vector that is scaled by its length keeps about as many digits as f16, and cannot overflow."""

    def __init__(self, size: int) -> None:
        self._size, self._words = size, -(-size // 2)
        self.block_bytes = 4 * SLICE * (1 + self._words)

    def store(self, block: Value, position: Value, key: Value) -> None:
        (block + 4 * position).store(round_head(key, self._size, key))
        _scatter(key, self._words, 4, block + 4 * SLICE, position)

    def take_query(self, query: Value, queries: Value, index: Value, tile: int) -> Value:
        return round_head(query, self._size, queries + index * machine().head_bytes)

    def score(self, queries: Value, block: Value, left: Value | None, scores: Value, tile: int) -> None:
        product = Product("two i16", tile, machine().head_bytes, machine().score_bytes, "columns")
        multiply(product, queries, block + 4 * SLICE, constant(self._words), block, scores, left, None)


def round_head(vector: Value, size: int, out: Value) -> Value:
    """To i16, which are padded with zeros. Returns their scale."""
    factor = inverse_rms(vector, size, 1e-30) * (LENGTH / size**0.5)
    for at in loop(0, size, SLICE):
        (out + 2 * at).store(nearest(load_slice(vector, at, size), factor).to(I16))
    return 1 / factor


class ByteKeys(FloatKeys):
    """They meet 8-bit queries in the kernel for Q8_0 weights."""

    def __init__(self, size: int) -> None:
        self._size, self._slices = size, padded(size) // SLICE
        self._gap = self._slices * FORMATS["Q8_0"].block_bytes  # between a panel's two strips
        self.block_bytes = 2 * self._gap

    def store(self, block: Value, position: Value, key: Value) -> None:
        for index in loop(0, self._slices):
            quants, scale = quantize(load_slice(key, index * SLICE, self._size))
            place = block + position // STRIP * self._gap + index * FORMATS["Q8_0"].block_bytes
            (place + 2 * (position % STRIP)).store(scale.to(F16))
            words = quants.to(I8).bits_as(I32)
            for word in range(WORDS):
                (place + 2 * STRIP + 4 * (word * STRIP + position % STRIP)).store(words.lane(word))

    def take_query(self, query: Value, queries: Value, index: Value, tile: int) -> Value:
        form = machine().form("Q8_0")
        for part in loop(0, self._slices):
            place = queries + (part * tile + index) * OPERAND_BYTES[form]
            write_slice(place, load_slice(query, part * SLICE, self._size), form)
        return constant(1, F32)

    def score(self, queries: Value, block: Value, left: Value | None, scores: Value, tile: int) -> None:
        sums, most = stack_memory((tile + 1) * SUM_BYTES), max(self.block_bytes, PREFETCH_BYTES)
        ahead = constant(0) if left is None else minimum(left - self.block_bytes, most)
        gemm("Q8_0", block, constant(self._gap), constant(self._slices), queries, constant(tile), sums, ahead)
        for query in range(tile):
            (scores + query * machine().score_bytes).store((sums + query * SUM_BYTES).load(F32[SLICE]))


def cached_keys(size: int) -> FloatKeys:
    if machine().cache_type == "q8_0":
        return ByteKeys(size)
    return PairKeys(size) if machine().attends_in_pairs else FloatKeys(size)


def _scatter(entries: Value, count: int, size: int, block: Value, position: Value) -> None:
    for index in loop(0, count):
        entry = (entries + index * size).load(I16 if size == 2 else I32)
        (block + (index * SLICE + position) * size).store(entry)
