"""Float32 arithmetic on vectors. NaN passes through all of it, so that a bad weight reaches the logits."""

import math
from collections.abc import Callable, Sequence

from kilnlm_toolchain.backends.cpu.formats import SLICE
from kilnlm_toolchain.backends.cpu.language import Variable, loop
from kilnlm_toolchain.backends.cpu.values import (
    F32,
    I32,
    Value,
    constant,
    intrinsic,
    maximum,
    minimum,
    multiply_add,
    select,
)
from kilnlm_toolchain.ir.step import CLAMPED_LIMIT, CLAMPED_SLOPE, Gate

ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float's low bits
LENGTH = 32000  # of a vector that is rounded to 16 bits, which bounds its dot product with another
NO_SCORE = -3e38
FADED = 60  # scores so far below the largest count as none, rather than turn into slow subnormals
# A fit of the logarithm of the normal distribution's tail, from 0 to 6.
_LOG_TAIL = (-0.693173261, -0.797665342, -0.318842479, -0.0359239991, 0.00491064219, -0.000328073638)


def reduce(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Combine a power of two of lanes, in halves."""
    while (lanes := vector.type.lanes) > 2:
        vector = combine(vector.shuffle(range(lanes // 2)), vector.shuffle(range(lanes // 2, lanes)))
    return combine(vector.lane(0), vector.lane(1))


def reduce_each(vectors: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Value:
    """`reduce` of as many vectors as each has lanes, with one's result in each lane."""
    lanes = len(vectors)
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [combine(*(a.shuffle(range(odd, 2 * lanes, 2), b) for odd in (0, 1))) for a, b in pairs]
    return vectors[0]


def in_halves(vectors: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Value:
    if (half := len(vectors) // 2) == 0:
        return vectors[0]
    return combine(in_halves(vectors[:half], combine), in_halves(vectors[half:], combine))


def largest_magnitude(values: Value) -> Value:
    """Of whole slices. As integers, magnitudes keep their order and NaN is the largest."""
    bits = values.bits_as(I32) & 0x7FFFFFFF
    slices = [bits.shuffle(range(at, at + SLICE)) for at in range(0, bits.type.lanes, SLICE)]
    return reduce(in_halves(slices, maximum), maximum).bits_as(F32)


def nearest(values: Value, factor: Value) -> Value:
    """The i32 nearest to each product, which is under 2**22."""
    rounder = constant(ROUNDER, F32)
    return multiply_add(values, factor, rounder).bits_as(I32) - rounder.bits_as(I32)


def paired(low: Value, high: Value, factor: Value) -> Value:
    """The i16 nearest to their products, in the two halves of each word."""
    first, second = (multiply_add(each, factor, ROUNDER).bits_as(I32) for each in (low, high))
    return first & 0xFFFF | second << 16


def to_length(squares: Value) -> Value:
    """The factor that gives LENGTH to a vector with that sum of squares."""
    return LENGTH / intrinsic("sqrt", squares.type, squares + 1e-30)


def total(vector: Value) -> Value:
    return reduce(vector, lambda a, b: a + b)


def lane_indices(start: Value, lanes: int = SLICE) -> Value:
    return constant(range(lanes), I32[lanes]) + start.to(I32)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The constant term comes first."""
    result = constant(coefficients[-1], x.type)
    for coefficient in reversed(coefficients[:-1]):
        result = multiply_add(result, x, coefficient)
    return result


def exp(x: Value) -> Value:
    """Good to about 2e-7. The argument is held within 87 of zero."""
    return bounded_exp(minimum(maximum(x, -87), 87))


def bounded_exp(x: Value) -> Value:
    """For an `x` that is known to be within that."""
    shifted = multiply_add(x, 1 / math.log(2), ROUNDER + 127)
    power = shifted - (ROUNDER + 127)
    log_2_high = 0.693359375  # few enough bits that its product with `power` is exact
    rest = multiply_add(power, log_2_high - math.log(2), multiply_add(power, -log_2_high, x))
    return polynomial(rest, [1 / math.factorial(n) for n in range(7)]) * (shifted.bits_as(I32) << 23).bits_as(
        F32
    )


def exp2(x: Value) -> Value:
    """For an `x` of at most 0, good to about 6e-5. It stays far from the slow subnormals."""
    x = maximum(x, -FADED)
    shifted = x + (ROUNDER + 127)
    terms = [math.log(2) ** n / math.factorial(n) for n in range(5)]
    return polynomial(x - (shifted - (ROUNDER + 127)), terms) * (shifted.bits_as(I32) << 23).bits_as(F32)


def log(x: Value) -> Value:
    """Of a scalar of at least 1. Its bits give a first guess, which Newton's method refines."""
    guess = (x.bits_as(I32).to(F32) * 2.0**-23 - 127) * math.log(2)
    for _ in range(3):
        guess += x * exp(guess * -1) - 1
    return guess


def softplus(x: Value) -> Value:
    small = exp(minimum(x, x * -1))
    # Adding 1 would lose most of a small number's digits.
    return maximum(x, 0) + select(
        small < 1 / 32, small * polynomial(small, [1, -1 / 2, 1 / 3, -1 / 4, 1 / 5]), log(1 + small)
    )


def capped(x: Value, cap: float) -> Value:
    """`cap * tanh(x / cap)`, or `x` if `cap` is 0. An infinity becomes NaN, so that it stays an error."""
    return cap - 2 * cap / (1 + exp(x * (2 / cap))) + x * 0 if cap else x


def exact_gelu(x: Value) -> Value:
    """Good to about 6e-7, with no division: it falls short of `max(x, 0)` by |x| times the normal tail."""
    size = minimum((x.bits_as(I32) & 0x7FFFFFFF).bits_as(F32), 6)
    return maximum(x, 0) - size * bounded_exp(polynomial(size, _LOG_TAIL))


def open_gate(gate: Gate, x: Value) -> Value:
    if gate == "identity":
        return x
    if gate == "exact_gelu":
        return exact_gelu(x)
    if gate == "squared_relu":
        return maximum(x, 0) * maximum(x, 0)
    if gate == "tanh":
        return capped(x, 1.0)
    if gate == "gelu":
        scale = -2 * math.sqrt(2 / math.pi)
        return x / (1 + exp(x * multiply_add(x * x, 0.044715 * scale, scale)))
    if gate == "clamped":
        x = minimum(x, CLAMPED_LIMIT)
    return (1 if gate == "sigmoid" else x) / (1 + exp(x * (-CLAMPED_SLOPE if gate == "clamped" else -1)))


def gated(gate: Gate, x: Value, up: Value | None = None) -> Value:
    if up is None:
        return open_gate(gate, x)
    if gate == "clamped":
        up = minimum(maximum(up, -CLAMPED_LIMIT), CLAMPED_LIMIT) + 1
    return open_gate(gate, x) * up


def load_slice(row: Value, column: Value, width: int, padding: float = 0) -> Value:
    """32 values from `column` on, with `padding` past the row's width."""
    values = (row + 4 * column).load(F32[SLICE])
    return select(lane_indices(column) < width, values, padding) if width % SLICE else values


def inverse_rms(row: Value, width: int, epsilon: float) -> Value:
    squares = Variable(constant(0, F32[SLICE]))
    for column in loop(0, width, SLICE):
        values = load_slice(row, column, width)
        squares.value = multiply_add(values, values, squares.value)
    return 1 / intrinsic("sqrt", F32, total(squares.value) * (1 / width) + epsilon)


def mean(row: Value, width: int) -> Value:
    sums = Variable(constant(0, F32[SLICE]))
    for column in loop(0, width, SLICE):
        sums.value += load_slice(row, column, width)
    return total(sums.value) * (1 / width)


def transposed(vectors: Sequence[Value]) -> Sequence[Value]:
    """Of as many vectors as each has lanes. Zipping the two halves together, time after time, does that."""
    count, half = len(vectors), len(vectors) // 2
    zips = [[start + lane // 2 + lane % 2 * count for lane in range(count)] for start in (0, half)]
    for _ in range(half.bit_length()):
        vectors = [vectors[at].shuffle(lanes, vectors[half + at]) for at in range(half) for lanes in zips]
    return vectors
