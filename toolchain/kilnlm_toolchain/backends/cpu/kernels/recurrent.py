"""The ops that carry a state from each position of a sequence to the next.

A task is a part of the state, and takes it through all the rows in order. So a prompt's rows find it in the
first-level cache, and rows of several slots may come in any mix.

    convolution:  [earlier position, oldest first][channel]
    delta rule:   [head][strip of value elements][key element][element of the strip]
"""

import math
from dataclasses import dataclass

from kilnlm_toolchain.backends.cpu.formats import SLICE
from kilnlm_toolchain.backends.cpu.kernels.frame import Frame
from kilnlm_toolchain.backends.cpu.kernels.numerics import exp, inverse_rms, open_gate, softplus
from kilnlm_toolchain.backends.cpu.kernels.pages import page_offset, table_line
from kilnlm_toolchain.backends.cpu.kernels.tasks import tasks
from kilnlm_toolchain.backends.cpu.language import LINE, Variable, kernel, loop, prefetch, when
from kilnlm_toolchain.backends.cpu.machine import machine, row_bytes
from kilnlm_toolchain.backends.cpu.values import F32, Value, constant, minimum, multiply_add, select
from kilnlm_toolchain.ir.step import L2_EPSILON, Gate

_CHANNELS = 512  # in a task
_PREFETCH_BYTES = 4096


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
        return math.gcd(self.size, SLICE)


@kernel
def delta_rule(place: Value, heads: DeltaHeads, *arguments: Value) -> None:
    qkv, decays, strengths, gates, rates, biases, norm, out, cache, layer = arguments
    frame, size, vector = Frame(place), heads.size, F32[heads.lanes]
    qkv_bytes, strip_bytes = row_bytes((2 * heads.key_count + heads.count) * size), size * vector.size
    for head in tasks(frame, heads.count):

        def inputs(row: Value, head: Value = head) -> list[Value]:
            """The head's query, key and value."""
            starts = (
                head % heads.key_count,
                heads.key_count + head % heads.key_count,
                2 * heads.key_count + head,
            )
            return [frame.shared + qkv + row * qkv_bytes + start * (4 * size) for start in starts]

        def own(values: Value, row: Value, head: Value = head) -> Value:
            return frame.shared + values + row * row_bytes(heads.width) + head * (4 * size)

        rate, bias = ((frame.weights + at + 4 * head).load(F32) for at in (rates, biases))
        for row in loop(0, frame.rows):
            decay, strength = (
                (frame.shared + at + row * row_bytes(heads.count) + 4 * head).load(F32)
                for at in (decays, strengths)
            )
            q_factor, k_factor = (
                inverse_rms(each, size, L2_EPSILON / size) * size**-0.5 for each in inputs(row)[:2]
            )
            factors = (
                q_factor * size**-0.5,
                k_factor,
                exp(rate * softplus(decay + bias)),
                open_gate("sigmoid", strength),
            )
            for index, factor in enumerate(factors):
                (frame.private + machine().row_factors + 16 * row + 4 * index).store(factor)
        for strip in loop(0, size // heads.lanes):
            for row in loop(0, frame.rows):
                state = (
                    _state(frame, cache, layer, row) + (head * (size // heads.lanes) + strip) * strip_bytes
                )
                with when(frame.position(row).equals(0)):
                    for at in loop(0, strip_bytes, vector.size):
                        (state + at).store(constant(0, vector))
                q, k, v = inputs(row)
                result = _advance(
                    heads,
                    state,
                    q,
                    k,
                    v + strip * vector.size,
                    frame.private + machine().row_factors + 16 * row,
                )
                (own(out, row) + strip * vector.size).store(result)
        for row in loop(0, frame.rows):
            factor = inverse_rms(own(out, row), size, heads.epsilon)
            for at in loop(0, 4 * size, vector.size):
                mixed, gate, weight = (
                    (each + at).load(vector)
                    for each in (own(out, row), own(gates, row), frame.weights + norm)
                )
                (own(out, row) + at).store(mixed * factor * weight * open_gate("silu", gate))


def _advance(heads: DeltaHeads, state: Value, q: Value, k: Value, v: Value, factors: Value) -> Value:
    """Take one strip of a state through one position, and return what the query reads from it."""
    vector = F32[heads.lanes]
    q_factor, k_factor, decay, strength = ((factors + 4 * index).load(F32) for index in range(4))
    chains = math.gcd(
        heads.size, machine().isa.lanes // 4
    )  # independent sums hide the latency of a multiply-add
    recalled, read = ([Variable(constant(0, vector)) for _ in range(chains)] for _ in range(2))
    for first in loop(0, heads.size, chains):
        for line in range(0, chains * vector.size, LINE):  # a step's weights have pushed it out of the caches
            prefetch(state + first * vector.size + (_PREFETCH_BYTES + line))
        for index, total in enumerate(recalled):
            held = (state + (first + index) * vector.size).load(vector)
            total.value = multiply_add(held, (k + 4 * (first + index)).load(F32), total.value)
    change = (v.load(vector) - _sum(recalled) * (decay * k_factor)) * (strength * k_factor)
    for first in loop(0, heads.size, chains):
        for index, total in enumerate(read):
            place, at = state + (first + index) * vector.size, 4 * (first + index)
            place.store(held := multiply_add(change, (k + at).load(F32), place.load(vector) * decay))
            total.value = multiply_add(held, (q + at).load(F32), total.value)
    return _sum(read) * q_factor


def _sum(chains: list[Variable]) -> Value:
    return sum((chain.value for chain in chains[1:]), chains[0].value)
