"""Normalise and rotate heads, and put keys and values in the cache, whose layout `machine` gives."""

from dataclasses import dataclass

from kilnlm_toolchain.backends.cpu.formats import SLICE
from kilnlm_toolchain.backends.cpu.kernels.cached_keys import cached_keys
from kilnlm_toolchain.backends.cpu.kernels.cached_values import CachedValues
from kilnlm_toolchain.backends.cpu.kernels.frame import Frame
from kilnlm_toolchain.backends.cpu.kernels.numerics import inverse_rms, load_slice, log
from kilnlm_toolchain.backends.cpu.kernels.pages import page_offset, table_line
from kilnlm_toolchain.backends.cpu.language import kernel, loop, stack_memory
from kilnlm_toolchain.backends.cpu.machine import PAGE, machine, row_bytes
from kilnlm_toolchain.backends.cpu.values import F32, Value
from kilnlm_toolchain.ir.step import Growth, Pairing


@dataclass(frozen=True)
class Heads:
    """All that is compiled into attention."""

    count: int
    kv_count: int
    size: int
    scale: float
    pairs: int  # that are rotated
    pairing: Pairing
    q_epsilon: float | None  # of the norm, if there is one
    k_epsilon: float | None
    v_epsilon: float | None = None
    cap: float = 0.0
    sinks: bool = False
    shared: bool = False
    growth: Growth | None = None
    ahead: bool = False
    borrowed: bool = False  # a draft reads the decoder's entries from before its own first row

    @property
    def group(self) -> int:
        return self.count // self.kv_count

    @property
    def width(self) -> int:
        return self.count * self.size


@dataclass(frozen=True)
class HeadPages:
    """One KV head of one layer, in the pages of one slot."""

    state: Value
    line: Value
    offset: Value  # in a page
    half: int  # the bytes of its keys in a page, and of its values

    def keys(self, page: Value) -> Value:
        return self.state + (page_offset(self.line, page) + self.offset)


def pages_of(
    frame: Frame, heads: Heads, slot: Value, cache: Value, layer: Value, kv_head: Value
) -> HeadPages:
    """`layer` is the offset of the layer in a page of its `cache`."""
    half = PAGE * machine().paging.head_bytes(heads.size, machine().cache_type)
    return HeadPages(frame.state, table_line(frame, cache, slot), layer + kv_head * (2 * half), half)


@kernel
def position_head(
    place: Value,
    heads: Heads,
    source: Value,
    out: Value,
    norm: Value,
    rotation: Value,
    row: Value,
    query: bool,
) -> None:
    """Rotated pairs come out as two halves, whatever the pairing: queries and keys only have to agree."""
    frame = Frame(place)
    epsilon = heads.q_epsilon if query else heads.k_epsilon
    values = source.load(F32[heads.size]) * (heads.scale if query else 1)
    if query and heads.growth:
        values *= log((frame.position(row) // heads.growth.period + 1).to(F32)) * heads.growth.rate + 1
    if epsilon is not None:
        values *= (frame.weights + norm).load(F32[heads.size]) * inverse_rms(source, heads.size, epsilon)
    if 2 * heads.pairs < heads.size:
        out.store(values)
    if pairs := heads.pairs:
        table = frame.shared + rotation + row * row_bytes(2 * pairs)
        cos, sin = table.load(F32[pairs]), (table + 4 * pairs).load(F32[pairs])
        if heads.pairing == "halves":
            a, b = (values.shuffle(range(start, start + pairs)) for start in (0, pairs))
        else:
            a, b = (values.shuffle(range(start, 2 * pairs, 2)) for start in (0, 1))
        out.store(a * cos - b * sin)
        (out + 4 * pairs).store(a * sin + b * cos)


@kernel
def store_entry(place: Value, heads: Heads, *arguments: Value) -> None:
    k, v, norm, rotation, cache, layer, row, kv_head = arguments
    frame, cached = Frame(place), cached_keys(heads.size)
    pages = pages_of(frame, heads, frame.slot(row), cache, layer, kv_head)
    keys, position = pages.keys(frame.position(row) // PAGE), frame.position(row) % PAGE
    head = row * row_bytes(heads.kv_count * heads.size) + kv_head * (4 * heads.size)

    spare = stack_memory(row_bytes(heads.size))
    position_head(place, heads, frame.shared + k + head, spare, norm, rotation, row, False)
    cached.store(keys + position // SLICE * cached.block_bytes, position % SLICE, spare)

    value = frame.shared + v + head
    factor = 1 if heads.v_epsilon is None else inverse_rms(value, heads.size, heads.v_epsilon)
    for index in loop(0, heads.size, SLICE):
        (spare + 4 * index).store(load_slice(value, index, heads.size) * factor)
    CachedValues(heads.size).store(keys + pages.half, position, spare)
