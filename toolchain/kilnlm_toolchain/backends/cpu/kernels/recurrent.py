"""The ops that carry a state from each position of a sequence to the next.

A task is a part of the state, and takes it through all the rows in order. So a prompt's rows find it in the
first-level cache, and rows of several slots may come in any mix.

    convolution:  [earlier position, oldest first][channel]
    delta rule:   [head][strip of value elements][key element][element of the strip]

A head's part of some rows is first gathered, as the rows lie far apart:

    entry:        [query][key][value][decay, strength]
"""

import math
from dataclasses import dataclass

from kilnlm_toolchain.backends.cpu.formats import SLICE
from kilnlm_toolchain.backends.cpu.kernels.frame import Frame
from kilnlm_toolchain.backends.cpu.kernels.numerics import exp, inverse_rms, open_gate, softplus
from kilnlm_toolchain.backends.cpu.kernels.pages import page_offset, table_line
from kilnlm_toolchain.backends.cpu.kernels.tasks import tasks
from kilnlm_toolchain.backends.cpu.language import Variable, kernel, loop, prefetch_range, when
from kilnlm_toolchain.backends.cpu.machine import DELTA_ROWS, delta_row_bytes, machine, row_bytes
from kilnlm_toolchain.backends.cpu.values import F32, Value, constant, maximum, minimum, multiply_add, select
from kilnlm_toolchain.ir.step import L2_EPSILON, Gate

_CHANNELS = 512  # in a task
_PREFETCH_BYTES = 4096
_ROWS_AHEAD = 2  # rows lie too far apart for the CPU's own prefetcher


def _state(frame: Frame, cache: Value, layer: Value, row: Value) -> Value:
    return frame.state + (page_offset(table_line(frame, cache, frame.slot(row)), constant(0)) + layer)


@kernel
def convolve(place: Value, width: int, taps: int, gate: Gate, *arguments: Value) -> None:
    x, weights, out, cache, layer = arguments
    frame, vector = Frame(place), F32[math.gcd(width, SLICE)]
    for task in tasks(frame, -(-width // _CHANNELS)):
        start = task * (4 * _CHANNELS)
        for row in loop(0, frame.rows):
            state, begun = _state(frame, cache, layer, row), frame.position(row) > 0
            for at in loop(start, minimum(start + 4 * _CHANNELS, 4 * width), vector.size):
                for values in (x, out):
                    prefetch_range(
                        frame.shared + values + (row + _ROWS_AHEAD) * row_bytes(width) + at, vector.size
                    )
                places = [state + (at + 4 * width * tap) for tap in range(taps - 1)]
                window = [select(begun, each.load(vector), 0) for each in places]
                window.append((frame.shared + x + row * row_bytes(width) + at).load(vector))
                sum = constant(0, vector)
                for tap, values in enumerate(window):
                    sum = multiply_add(
                        (frame.weights + weights + (at + 4 * width * tap)).load(vector), values, sum
                    )
                for each, values in zip(places, window[1:], strict=True):
                    each.store(values)
                (frame.shared + out + row * row_bytes(width) + at).store(open_gate(gate, sum))


@dataclass(frozen=True)
class DeltaHeads:
    """All that is compiled into the delta rule."""

    count: int
    key_count: int
    size: int
    epsilon: float

    @property
    def width(self) -> int:
        return self.count * self.size

    @property
    def lanes(self) -> int:
        """Of a strip."""
        return math.gcd(self.size, 2 * machine().isa.lanes)


@kernel
def delta_rule(place: Value, heads: DeltaHeads, *arguments: Value) -> None:
    qkv, decays, strengths, gates, rates, biases, norm, out, cache, layer = arguments
    frame, size, vector = Frame(place), heads.size, F32[heads.lanes]
    qkv_bytes, strip_bytes = row_bytes((2 * heads.key_count + heads.count) * size), size * vector.size

    def own(values: Value, row: Value) -> Value:
        return frame.shared + values + row * row_bytes(heads.width) + head * (4 * size)

    def entry(row: Value) -> Value:
        return frame.private + machine().delta_rows + (row - first) * delta_row_bytes(size)

    def gather(row: Value) -> None:
        key_head = head % heads.key_count
        for index, start in enumerate((key_head, heads.key_count + key_head, 2 * heads.key_count + head)):
            source = frame.shared + qkv + row * qkv_bytes + start * (4 * size)
            prefetch_range(source + _ROWS_AHEAD * qkv_bytes, 4 * size)
            values = source.load(F32[size])
            if index < 2:
                values *= inverse_rms(source, size, L2_EPSILON / size) * size ** (-0.5 if index else -1)
            (entry(row) + index * (4 * size)).store(values)
        decay, strength = (
            (frame.shared + at + row * row_bytes(heads.count) + 4 * head).load(F32)
            for at in (decays, strengths)
        )
        rate, bias = ((frame.weights + at + 4 * head).load(F32) for at in (rates, biases))
        (entry(row) + 12 * size).store(exp(rate * softplus(decay + bias)))
        (entry(row) + (12 * size + 4)).store(open_gate("sigmoid", strength))

    for head in tasks(frame, heads.count):
        for first in loop(0, frame.rows, DELTA_ROWS):
            end = minimum(first + DELTA_ROWS, frame.rows)
            for row in loop(first, end):
                gather(row)
            for at in loop(0, 4 * size, vector.size):
                recalled = Variable(constant(0, vector))
                for row in loop(first, end):
                    state = _state(frame, cache, layer, row) + (head * (4 * size) + at) * size
                    with when(starts := frame.position(row).equals(0)):
                        for line in loop(0, strip_bytes, vector.size):
                            (state + line).store(constant(0, vector))
                    stays = frame.slot(row).equals(frame.slot(maximum(row - 1, 0)))
                    with when(starts | row.equals(first) | ~stays):
                        recalled.value = _recall(heads, state, entry(row) + 4 * size)
                    following = entry(minimum(row + 1, end - 1))
                    recalled.value = _advance(heads, state, entry(row), at, recalled.value, following)
                    for values in (gates, out):
                        prefetch_range(own(values, row) + at, vector.size)
            for row in loop(first, end):
                read = entry(row) + 8 * size
                factor = inverse_rms(read, size, heads.epsilon)
                for at in loop(0, 4 * size, vector.size):
                    mixed, gate, weight = (
                        (each + at).load(vector) for each in (read, own(gates, row), frame.weights + norm)
                    )
                    (own(out, row) + at).store(mixed * factor * weight * open_gate("silu", gate))


def _chains(heads: DeltaHeads) -> list[Variable]:
    """Independent sums hide the latency of a multiply-add."""
    return [Variable(constant(0, F32[heads.lanes])) for _ in range(math.gcd(heads.size, 2))]


def _recall(heads: DeltaHeads, state: Value, key: Value) -> Value:
    """What a key finds in one strip of a state."""
    vector, chains = F32[heads.lanes], _chains(heads)
    for first in loop(0, heads.size, len(chains)):
        # A step's weights have pushed it out of the caches.
        prefetch_range(state + first * vector.size + _PREFETCH_BYTES, len(chains) * vector.size)
        for index, total in enumerate(chains):
            held = (state + (first + index) * vector.size).load(vector)
            total.value = multiply_add(held, (key + 4 * (first + index)).load(F32), total.value)
    return _sum(chains)


def _advance(
    heads: DeltaHeads, state: Value, entry: Value, at: Value, recalled: Value, following: Value
) -> Value:
    """Take one strip through a row, and put what its query reads in place of its value.

    Returns what `_recall` would for the `following` row, to the bit, which spares that a pass.
    """
    vector, size = F32[heads.lanes], 4 * heads.size
    decay, strength = ((entry + (3 * size + offset)).load(F32) for offset in (0, 4))
    change = ((entry + 2 * size + at).load(vector) - recalled * decay) * strength
    read, coming = _chains(heads), _chains(heads)
    for first in loop(0, heads.size, len(read)):
        for index, totals in enumerate(zip(read, coming, strict=True)):
            place, element = state + (first + index) * vector.size, 4 * (first + index)
            key, *others = ((each + element).load(F32) for each in (entry + size, entry, following + size))
            place.store(held := multiply_add(change, key, place.load(vector) * decay))
            for total, other in zip(totals, others, strict=True):
                total.value = multiply_add(held, other, total.value)
    (entry + 2 * size + at).store(_sum(read))
    return _sum(coming)


def _sum(chains: list[Variable]) -> Value:
    return sum((chain.value for chain in chains[1:]), chains[0].value)
