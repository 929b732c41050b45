"""The ops that look a few positions back. Each keeps a ring by position, which is REWIND longer than that.

So a row may start at the position of any guess. A task is a run of channels, and takes all rows in order.

    convolution:    [run of channels][position in the ring][channel of the run]
    recent tokens:  i32 [position in the ring]
"""

import math
from dataclasses import dataclass

from kilnlm_toolchain.backends.cpu.formats import SLICE
from kilnlm_toolchain.backends.cpu.kernels.frame import Frame
from kilnlm_toolchain.backends.cpu.kernels.numerics import open_gate
from kilnlm_toolchain.backends.cpu.kernels.pages import recurrent_state
from kilnlm_toolchain.backends.cpu.kernels.tasks import tasks
from kilnlm_toolchain.backends.cpu.language import kernel, loop, prefetch_range
from kilnlm_toolchain.backends.cpu.machine import row_bytes
from kilnlm_toolchain.backends.cpu.traits import REWIND
from kilnlm_toolchain.backends.cpu.values import F32, I32, I64, Value, constant, minimum, multiply_add, select
from kilnlm_toolchain.ir.step import Gate

_CHANNELS = 512  # in a task
ROWS_AHEAD = 2  # rows lie too far apart for the CPU's own prefetcher


@dataclass(frozen=True)
class Taps:
    width: int
    count: int
    dilation: int
    gate: Gate


@kernel
def convolve(place: Value, taps: Taps, bias: Value | None, *arguments: Value) -> None:
    x, weights, out, cache, layer = arguments
    frame, width, vector = Frame(place), taps.width, F32[math.gcd(taps.width, SLICE)]
    ages = range((taps.count - 1) * taps.dilation, -1, -taps.dilation)
    ring = ages[0] + REWIND
    for task in tasks(frame, -(-width // _CHANNELS)):
        start = task * (4 * _CHANNELS)
        size, factors = minimum(4 * width - start, 4 * _CHANNELS), frame.weights + weights + start
        biases = None if bias is None else frame.weights + bias + start
        for row in loop(0, frame.rows):
            state, position = recurrent_state(frame, cache, layer, row) + start * ring, frame.position(row)
            *earlier, own = (state + (position + (ring - age)) % ring * size for age in ages)
            source, target = (frame.shared + each + row * row_bytes(width) + start for each in (x, out))
            for at in loop(0, size, vector.size):
                for values in (source, target):
                    prefetch_range(values + ROWS_AHEAD * row_bytes(width) + at, vector.size)
                window = [
                    select(position >= age, (each + at).load(vector), 0)
                    for each, age in zip(earlier, ages[:-1], strict=True)
                ]
                window.append((source + at).load(vector))
                sum = constant(0, vector) if biases is None else (biases + at).load(vector)
                for tap, values in enumerate(window):
                    sum = multiply_add((factors + (at + 4 * width * tap)).load(vector), values, sum)
                (own + at).store(window[-1])
                (target + at).store(open_gate(taps.gate, sum))


@kernel
def recent(place: Value, count: int, end: int, out: Value, cache: Value, layer: Value) -> None:
    frame, ring = Frame(place), count - 1 + REWIND
    for _ in tasks(frame, 1):
        for row in loop(0, frame.rows):
            state, position = recurrent_state(frame, cache, layer, row), frame.position(row)
            tokens = [frame.token(row)]
            for age in range(1, count):
                known = (position >= age) & ~tokens[-1].equals(end) if age > 1 else position >= age
                kept = (state + 4 * ((position + (ring - age)) % ring)).load(I32).to(I64)
                tokens.append(select(known, kept, end))
            (state + 4 * (position % ring)).store(tokens[0].to(I32))
            for age, token in enumerate(tokens):
                (frame.shared + out + row * row_bytes(count) + 4 * age).store(token.to(F32))
