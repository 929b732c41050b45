"""The small ops, which work on each row alone."""

import math

from kilnlm_runtime.bundle.state import Detail
from kilnlm_toolchain.backends.cpu.formats import (
    FORMATS,
    PANEL,
    SLICE,
    WORDS,
    Block,
    FloatFormat,
    QuantFormat,
)
from kilnlm_toolchain.backends.cpu.kernels.argmax import forget_best
from kilnlm_toolchain.backends.cpu.kernels.details import detail, given_row
from kilnlm_toolchain.backends.cpu.kernels.frame import Frame
from kilnlm_toolchain.backends.cpu.kernels.numerics import ROUNDER, inverse_rms, mean, open_gate, polynomial
from kilnlm_toolchain.backends.cpu.kernels.tasks import each_row
from kilnlm_toolchain.backends.cpu.language import kernel, loop, when
from kilnlm_toolchain.backends.cpu.machine import machine, row_bytes
from kilnlm_toolchain.backends.cpu.values import (
    F32,
    I8,
    I32,
    I64,
    Value,
    constant,
    maximum,
    minimum,
    multiply_add,
    select,
)
from kilnlm_toolchain.backends.cpu.weights import locate_panel
from kilnlm_toolchain.ir.step import Gate
from kilnlm_toolchain.ir.tensors import Weight

# They sum to 2 pi. The first two have so few bits that whole turns come off a large angle exactly.
_TURN_PIECES = (201 / 2**5, 127 / 2**16, 2 * math.pi - 201 / 2**5 - 127 / 2**16)


@kernel
def embed(place: Value, table: Value, out: Value, type: str, width: int, scale: float, given: bool) -> None:
    frame = Frame(place)
    for row in each_row(frame):
        forget_best(frame, row)
        token, factor = frame.token(row), constant(scale, F32)
        if machine().token_ids > machine().vocab:
            token %= machine().vocab
        _look_up(frame, table, Weight("", machine().vocab, width, type), token, out, row, factor)
        if given:  # a later step's token is the model's own
            number = detail(frame, row, Detail.GIVEN)
            with when((number > 0) & frame.step.equals(0)):
                _copy(given_row(frame, number), frame.shared + out + row * row_bytes(width), width)


def _copy(source: Value, target: Value, count: int) -> None:
    vector = F32[math.gcd(count, SLICE)]
    for at in loop(0, 4 * count, vector.size):
        (target + at).store((source + at).load(vector))


@kernel
def take_given(place: Value, start: Value, out: Value, width: int) -> None:
    frame = Frame(place)
    for row in each_row(frame):
        source = frame.given + 4 * (row * machine().given_width + start)
        _copy(source, frame.shared + out + row * row_bytes(width), width)


@kernel
def join(place: Value, first: Value, widths: tuple[tuple[int, int], ...], out: Value, *starts: Value) -> None:
    """`widths` has each slice's own, and that of the activation that it is from."""
    frame = Frame(place)
    for row in each_row(frame, first):
        target = frame.shared + out + row * row_bytes(sum(own for own, _ in widths))
        for start, (own, whole) in zip(starts, widths, strict=True):
            _copy(frame.shared + start + row * row_bytes(whole), target, own)
            target += 4 * own


@kernel
def clamp(place: Value, x: Value, bounds: Value, out: Value, width: int) -> None:
    frame = Frame(place)
    least, greatest = ((frame.weights + bounds + at).load(F32) for at in (0, 4))
    for row in each_row(frame):
        source, target = (frame.shared + at + row * row_bytes(width) for at in (x, out))
        for at in loop(0, 4 * width, 4 * SLICE):
            (target + at).store(minimum(maximum((source + at).load(F32[SLICE]), least), greatest))


@kernel
def embed_rows(
    place: Value, table: Value, indices: Value, out: Value, spare: Value | None, shape: Weight, scale: float
) -> None:
    """An encoder's, by an i32 for each row. With a `spare` activation to work in, it adds to `out`."""
    frame, stride = Frame(place), row_bytes(shape.columns)
    for row in each_row(frame):
        index = (indices + 4 * row).load(I32).to(I64)
        _look_up(frame, table, shape, index, out if spare is None else spare, row, constant(scale, F32))
        if spare is not None:
            for at in loop(0, 4 * shape.columns, 4 * SLICE):
                sum, term = (frame.shared + each + row * stride + at for each in (out, spare))
                sum.store(sum.load(F32[SLICE]) + term.load(F32[SLICE]))


def _look_up(
    frame: Frame, table: Value, shape: Weight, token: Value, out: Value, row: Value, factor: Value
) -> None:
    format = FORMATS[shape.type]
    blocks, panels = format.blocks(shape.columns), -(-shape.rows // PANEL)
    panel = locate_panel(frame.weights + table, token // PANEL, panels, blocks * format.block_bytes)
    for index in loop(0, blocks):
        at = panel + index * format.block_bytes
        block = Block(format, machine().isa, at, token % PANEL)  # the token's row is in lane 0
        target = frame.shared + out + row * row_bytes(shape.columns) + index * (4 * format.columns)
        if isinstance(format, QuantFormat):
            _expand_quantized(format, block, target, factor)
        else:
            _expand_floats(format, block, target, factor)


def _expand_floats(format: FloatFormat, block: Block, target: Value, factor: Value) -> None:
    for unit in loop(0, SLICE // format.columns_per_unit):
        for index, column in enumerate(format.unpack(block, unit)):
            (target + 4 * (unit * format.columns_per_unit + index)).store(column.lane(0) * factor)


def _expand_quantized(format: QuantFormat, block: Block, target: Value, factor: Value) -> None:
    for part in loop(0, format.slices):
        factors = format.factors(block, part)
        offsets = [offset.lane(0) for offset in factors.offsets] or [constant(0, F32)]
        for index, word in enumerate(format.words(block, part)):
            quants = word.bits_as(I8).shuffle(range(4)).to(I32, signed=False) - format.zero
            scale = factors.scales[index * format.scales // WORDS].lane(0)
            offset = offsets[index * len(offsets) // WORDS]
            (target + 4 * (part * SLICE + 4 * index)).store(
                multiply_add(quants.to(F32), scale, offset) * factor
            )


@kernel
def rotation(
    place: Value,
    short: Value,
    long: Value | None,
    axes: Value | None,
    out: Value,
    pairs: int,
    magnitude: float,
    short_context: int,
    anchored: bool,
) -> None:
    frame = Frame(place)
    lanes = math.gcd(pairs, 8)
    for row in each_row(frame):
        frequencies, position = short, frame.position(row) - (frame.drafted if anchored else 0)
        if long is not None:
            is_long = (frame.token(row) >= machine().vocab) | (frame.position(row) >= short_context)
            frequencies = select(is_long, long, short)
        for pair in loop(0, pairs, lanes):
            frequency = (frame.weights + frequencies + 4 * pair).load(F32[lanes])
            positions = position.to(F32)
            if axes is not None:
                followed = (frame.weights + axes + 4 * pair).load(F32[lanes])
                for axis in range(3):
                    moved = position + detail(frame, row, Detail.OFFSETS + axis)
                    positions = select(followed.equals(axis), moved.to(F32), positions)
            angle = frequency * positions
            turns = multiply_add(angle, 0.5 / math.pi, ROUNDER) - ROUNDER
            for piece in _TURN_PIECES:
                angle = multiply_add(turns, -piece, angle)
            cos, sin = (
                polynomial(
                    angle * angle, [(-1) ** n * magnitude / math.factorial(2 * n + odd) for n in range(11)]
                )
                for odd in range(2)
            )
            target = frame.shared + out + row * row_bytes(2 * pairs) + 4 * pair
            target.store(cos)
            (target + 4 * pairs).store(sin * angle)


@kernel
def add_norm(
    place: Value,
    first: Value,
    x: Value,
    norm: Value,
    scale: Value | None,
    out: Value,
    width: int,
    size: int,
    epsilon: float,
    adding: bool,
) -> None:
    frame, vector = Frame(place), F32[SLICE if size == width else math.gcd(size, SLICE)]
    for row in each_row(frame, first):
        for run in loop(0, 4 * width, 4 * size):
            source, target = (frame.shared + at + row * row_bytes(width) + run for at in (x, out))
            factor = inverse_rms(source, size, epsilon)
            for at in loop(0, 4 * size, vector.size):
                values, weights = ((p + at).load(vector) for p in (source, frame.weights + norm))
                sum = multiply_add(values * factor, weights, (target + at).load(vector) if adding else 0)
                (target + at).store(sum if scale is None else sum * (frame.weights + scale).load(F32))


@kernel
def layer_norm(
    place: Value, x: Value, norm: Value, bias: Value, out: Value, width: int, epsilon: float
) -> None:
    frame, vector = Frame(place), F32[SLICE]
    for row in each_row(frame):
        source, target = (frame.shared + at + row * row_bytes(width) for at in (x, out))
        centre = mean(source, width)
        for at in loop(0, 4 * width, vector.size):
            (target + at).store((source + at).load(vector) - centre)
        factor = inverse_rms(target, width, epsilon)
        for at in loop(0, 4 * width, vector.size):
            weights, biases = ((frame.weights + each + at).load(vector) for each in (norm, bias))
            (target + at).store(multiply_add((target + at).load(vector) * factor, weights, biases))


@kernel
def multiply(
    place: Value, first: Value, widths: tuple[int, int, int], gate: Gate, folds: int, *offsets: Value
) -> None:
    """`widths` and `offsets` are those of `x`, `by` and the output."""
    frame = Frame(place)
    for row in each_row(frame, first):
        source, factors, target = (
            frame.shared + at + row * row_bytes(width) for at, width in zip(offsets, widths, strict=True)
        )
        for at in loop(0, 4 * widths[2], 4 * SLICE):
            products = []
            for own in (at + fold * 4 * widths[2] for fold in range(folds)):
                factor = factors.load(F32) if widths[1] == 1 else (factors + own).load(F32[SLICE])
                products.append((source + own).load(F32[SLICE]) * open_gate(gate, factor))
            (target + at).store(sum(products[1:], products[0]))
