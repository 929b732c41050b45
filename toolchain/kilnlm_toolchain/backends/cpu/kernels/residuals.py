"""The ops of a model with several residual streams, which lie side by side in a row."""

import math
from dataclasses import dataclass

from kilnlm_toolchain.backends.cpu.formats import SLICE
from kilnlm_toolchain.backends.cpu.kernels.frame import Frame
from kilnlm_toolchain.backends.cpu.kernels.numerics import inverse_rms, load_slice, open_gate, total
from kilnlm_toolchain.backends.cpu.kernels.tasks import each_row, in_runs
from kilnlm_toolchain.backends.cpu.language import Variable, kernel, loop, prefetch_range
from kilnlm_toolchain.backends.cpu.machine import row_bytes
from kilnlm_toolchain.backends.cpu.values import (
    F32,
    Value,
    constant,
    intrinsic,
    maximum,
    multiply_add,
    select,
)
from kilnlm_toolchain.ir.step import MATCH_FLOOR


@dataclass(frozen=True)
class Injection:
    count: int
    width: int
    x_width: int
    scale: float
    adding: bool
    epsilon: float | None


def normalise(source: Value, weights: Value, target: Value, size: int, epsilon: float) -> None:
    factor, vector = inverse_rms(source, size, epsilon), F32[math.gcd(size, SLICE)]
    for at in loop(0, 4 * size, vector.size):
        (target + at).store((source + at).load(vector) * factor * (weights + at).load(vector))


@kernel
def inject(place: Value, op: Injection, first: Value, by: Value | None, *offsets: Value) -> None:
    x, norm, out, normed = offsets
    frame, size = Frame(place), op.width // op.count
    vector = F32[math.gcd(size, SLICE)]
    for task in in_runs(frame, first * op.count, frame.rows * op.count):
        row, stream = task // op.count, task % op.count
        start = stream * (4 * size)
        source = frame.shared + x + row * row_bytes(op.x_width) + start % (4 * op.x_width)
        sums, target = (frame.shared + at + row * row_bytes(op.width) + start for at in (out, normed))
        factor = constant(1, F32)
        if by is not None:
            opening = (frame.shared + by + row * row_bytes(op.count) + 4 * stream).load(F32)
            factor = open_gate("sigmoid", opening) * op.scale
        for at in loop(0, 4 * size, vector.size):
            prefetch_range(frame.weights + norm + start + at, vector.size)
            before = (sums + at).load(vector) if op.adding else 0
            (sums + at).store(multiply_add((source + at).load(vector), factor, before))
        if op.epsilon is not None:
            normalise(sums, frame.weights + norm + start, target, size, op.epsilon)


@kernel
def match(place: Value, first: Value, x: Value, by: Value, out: Value, width: int, count: int) -> None:
    frame, size = Frame(place), width // count
    for row in each_row(frame, first):
        for stream in loop(0, count):
            both = [frame.shared + at + row * row_bytes(width) + stream * (4 * size) for at in (x, by)]
            sums = Variable(constant(0, F32[SLICE]))
            for column in loop(0, size, SLICE):
                a, b = (load_slice(each, column, size) for each in both)
                sums.value = multiply_add(a, b, sums.value)
            dot = total(sums.value) * size**-0.5
            root = intrinsic("sqrt", F32, maximum(maximum(dot, dot * -1), MATCH_FLOOR))
            signed = select(dot.equals(0), dot, select(dot < 0, root * -1, root))
            (frame.shared + out + row * row_bytes(count) + 4 * stream).store(signed)
