"""Attention's two products, which both multiply a tile of rows by lines of 32 cached entries.

An entry is one number, or for `PAIRED` types a word's worth: two neighbours along the sum. Those meet pairs
of 16-bit integers, which x86 multiplies up to twice as fast as floats.
"""

from typing import Literal, NamedTuple

from kilnlm_toolchain.backends.cpu.formats import SLICE
from kilnlm_toolchain.backends.cpu.kernels.streams import LEAD_BYTES, page_head
from kilnlm_toolchain.backends.cpu.language import LINE, Variable, in_groups, kernel, loop, prefetch
from kilnlm_toolchain.backends.cpu.machine import machine
from kilnlm_toolchain.backends.cpu.values import F32, I8, I16, I32, Value, constant, minimum, multiply_add

Entry = Literal["f32", "f16", "i8", "two i16", "two i8"]
ENTRY_BYTES: dict[Entry, int] = {"f32": 4, "f16": 2, "i8": 1, "two i16": 4, "two i8": 2}
PAIRED = ("two i16", "two i8")
PREFETCH_BYTES = 2048


class Product(NamedTuple):
    entry: Entry
    rows: int
    a_stride: int
    out_stride: int
    # With "both", `scales` are the columns', each row of `a` ends in its own, and it adds to `out`.
    scaled: Literal["rows", "columns", "both"] | None = None
    k_stride: int = 4  # in `a`


def _load(entry: Entry, place: Value) -> Value:
    isa = machine().isa
    if entry == "f16":
        return isa.widen_halves(place.load(I16[isa.lanes]))
    if entry == "two i8":
        return place.load(I8[2 * isa.lanes]).to(I16).bits_as(I32)
    values = place.load({"f32": F32, "i8": I8, "two i16": I32}[entry][isa.lanes])
    return values.to(F32) if entry == "i8" else values


@kernel
def multiply(
    product: Product,
    a: Value,
    cached: Value,
    depth: Value,
    scales: Value | None,
    out: Value,
    left: Value | None,
    lead: Value | None,
) -> None:
    """`out[row][0:32] = sum of a[row][k] * cached[k][0:32]`, for k from 0 up to `depth`, times `scales`.

    With `left`, the entries come from memory, and so many bytes may be prefetched: past them lies untouched
    memory, which is slow to miss. `lead` is the distance to the same place in the next page.
    """
    isa, size, paired = machine().isa, ENTRY_BYTES[product.entry], product.entry in PAIRED
    type, add = (I32, isa.dot_halves) if paired else (F32, multiply_add)
    # The fewer passes over the cache, the less time memory idles.
    vectors = min(SLICE // isa.lanes, 4 if 2 * product.rows <= machine().query_tile else 2)
    for first in loop(0, SLICE, vectors * isa.lanes):
        columns = [first + vector * isa.lanes for vector in range(vectors)]
        sums = [[Variable(constant(0, type[isa.lanes])) for _ in columns] for _ in range(product.rows)]
        for together in in_groups(depth, 1, 2):
            if left is not None:
                offset = (together[0] * SLICE + first) * size
                _prefetch(cached, offset, len(together) * SLICE * size, left, lead)
            for k in together:
                entries = [_load(product.entry, cached + (k * SLICE + column) * size) for column in columns]
                for row, own in enumerate(sums):
                    factor = (a + product.k_stride * k + row * product.a_stride).load(type).splat(isa.lanes)
                    for entry, sum in zip(entries, own, strict=True):
                        sum.value = add(entry, factor, sum.value)
        for row, own in enumerate(sums):
            for column, sum in zip(columns, own, strict=True):
                result = sum.value.to(F32)
                if scales is not None and product.scaled == "rows":
                    result *= (scales + 4 * row).load(F32)
                elif scales is not None:
                    result *= (scales + 4 * column).load(result.type)
                place = out + row * product.out_stride + 4 * column
                if product.scaled == "both":
                    scale = (a + ((row + 1) * product.a_stride - 4)).load(F32)
                    result = multiply_add(result, scale, place.load(result.type))
                place.store(result)


def _prefetch(cached: Value, offset: Value, size: int, left: Value, lead: Value | None) -> None:
    for at in range(0, size, LINE):
        prefetch(cached + minimum(offset + PREFETCH_BYTES, left - size) + at)
        if lead is not None:
            prefetch(cached + lead + offset + at)
    for at in range(0, size // 2, LINE) if machine().isa.starts_pages else ():
        prefetch(page_head(cached + minimum(offset + LEAD_BYTES, left - 1)) + at)
