"""The gated delta rule, and Mamba-2's scan, which is that rule without its correction.

A task is a head, and takes it through all the rows in order. So a prompt's rows find its matrix in the
first-level cache, and rows of several slots may come in any mix. Guesses (see `SequenceState`) work on a
copy, and are logged. The slot's next rows first apply those that came true, with the same arithmetic.

    head:    [strip of value elements][key element][element of the strip], then its log
    log:     [the first guess's position, their count: i32, in a line][guess][key, change, decay]

A head's part of a batch of rows is first gathered, as the rows lie far apart:

    entry:   [query][key][value][decay, strength]
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from kilnlm_toolchain.backends.cpu.kernels.convolve import ROWS_AHEAD
from kilnlm_toolchain.backends.cpu.kernels.frame import Frame
from kilnlm_toolchain.backends.cpu.kernels.numerics import exp, inverse_rms, open_gate, softplus
from kilnlm_toolchain.backends.cpu.kernels.pages import recurrent_state
from kilnlm_toolchain.backends.cpu.kernels.residuals import normalise
from kilnlm_toolchain.backends.cpu.kernels.tasks import each_row, tasks
from kilnlm_toolchain.backends.cpu.language import LINE, Variable, kernel, loop, prefetch_range, when, while_
from kilnlm_toolchain.backends.cpu.machine import DELTA_ROWS, delta_row_bytes, machine, row_bytes
from kilnlm_toolchain.backends.cpu.traits import REWIND, log_floats
from kilnlm_toolchain.backends.cpu.values import (
    F32,
    I32,
    I64,
    Type,
    Value,
    constant,
    maximum,
    minimum,
    multiply_add,
    select,
)
from kilnlm_toolchain.ir.step import L2_EPSILON, Gate

_PREFETCH_BYTES = 4096


@dataclass(frozen=True)
class DeltaHeads:
    """All that is compiled into the delta rule."""

    count: int
    keys: int  # elements
    values: int
    key_count: int
    epsilon: float
    gate: Gate
    scans: bool

    @property
    def width(self) -> int:
        return self.count * self.values

    @property
    def vector(self) -> Type:
        """A line of a strip."""
        return F32[math.gcd(self.values, 2 * machine().isa.lanes)]


class _Offsets(NamedTuple):
    qkv: Value
    decays: Value
    strengths: Value  # of a scan, its skips
    gates: Value
    rates: Value
    biases: Value
    norm: Value
    out: Value
    cache: Value
    layer: Value


class _Entry:
    def __init__(self, heads: DeltaHeads, place: Value) -> None:
        self.query, self.key, self.value = (place + 4 * heads.keys * at for at in range(3))
        self.decay, self.strength = (self.value + 4 * (heads.values + at) for at in range(2))


class _Guess:
    def __init__(self, heads: DeltaHeads, log: Value, index: Value) -> None:
        self.key = log + LINE + index * (4 * (heads.keys + heads.values + 1))
        self.change = self.key + 4 * heads.keys
        self.decay = self.change + 4 * heads.values


@kernel
def delta_rule(place: Value, heads: DeltaHeads, *arguments: Value) -> None:
    frame, offsets = Frame(place), _Offsets(*arguments)
    for head in tasks(frame, heads.count):
        done = Variable(0)
        with while_(lambda: done.value < frame.rows):  # noqa: B023
            batch = _Batch(frame, heads, offsets, head, done.value)
            batch.run()
            done.value = batch.end
    if heads.scans:
        size = heads.width // heads.key_count
        for row in each_row(frame):
            for at in loop(0, 4 * heads.width, 4 * size):
                group = frame.shared + offsets.out + row * row_bytes(heads.width) + at
                normalise(group, frame.weights + offsets.norm + at, group, size, heads.epsilon)


class _Batch:
    """Up to DELTA_ROWS that follow each other in a slot. The last batch of a run has all its guesses."""

    def __init__(self, frame: Frame, heads: DeltaHeads, offsets: _Offsets, head: Value, first: Value) -> None:
        self._frame, self._heads, self._at, self._head, self._first = frame, heads, offsets, head, first
        run, most = Variable(first + 1), minimum(first + DELTA_ROWS + REWIND + 1, frame.rows)
        with while_(lambda: (run.value < most) & frame.follows(minimum(run.value, most - 1))):
            run.value += 1
        is_last = run.value - first <= DELTA_ROWS
        self.end = select(is_last, run.value, run.value - REWIND - 1)
        guessed = maximum(maximum(first, frame.first) + 1, self.end - REWIND)
        self._guessed = select(is_last, minimum(guessed, self.end), self.end)  # the first such row
        matrix = heads.keys * heads.values
        before = head * (4 * (matrix + log_floats(heads.keys, heads.values)))
        self._state = recurrent_state(frame, offsets.cache, offsets.layer, first) + before
        self._log = self._state + 4 * matrix

    def run(self) -> None:
        heads, position = self._heads, self._frame.position(self._first)
        prefetch_range(self._log, 4)
        for row in loop(self._first, self.end):
            self._gather(row)
        start, count = ((self._log + at).load(I32).to(I64) for at in (0, 4))
        accepted = select(position > 0, minimum(minimum(position - start, count), REWIND), 0)
        for at in loop(0, 4 * heads.values, heads.vector.size):
            strip = self._state + at * heads.keys
            with when(position.equals(0)):
                for line in loop(0, heads.keys):
                    (strip + line * heads.vector.size).store(constant(0, heads.vector))
            for index in loop(0, accepted):
                _apply(heads, strip, _Guess(heads, self._log, index), at)
            self._through_rows(strip, at)
        self._log.store((position + self._guessed - self._first).to(I32))
        (self._log + 4).store((self.end - self._guessed).to(I32))
        for row in loop(self._guessed, self.end):
            entry, guess = self._entry(row), _Guess(heads, self._log, row - self._guessed)
            guess.key.store(entry.key.load(F32[heads.keys]))
            guess.decay.store(entry.decay.load(F32))
        for row in loop(self._first, self.end):
            self._write(row)

    def _entry(self, row: Value) -> _Entry:
        size = delta_row_bytes(self._heads.keys, self._heads.values)
        return _Entry(self._heads, self._frame.private + machine().delta_rows + (row - self._first) * size)

    def _own(self, values: Value, row: Value) -> Value:
        start = row * row_bytes(self._heads.width) + self._head * (4 * self._heads.values)
        return self._frame.shared + values + start

    def _of_head(self, weights: Value) -> Value:
        return (self._frame.weights + weights + 4 * self._head).load(F32)

    def _gather(self, row: Value) -> None:
        frame, heads, at, head, entry = self._frame, self._heads, self._at, self._head, self._entry(row)
        keys, stride = heads.key_count * heads.keys, row_bytes(2 * heads.key_count * heads.keys + heads.width)
        key_head = head // (heads.count // heads.key_count) if heads.scans else head % heads.key_count
        query, key, value = (heads.width + keys, heads.width, 0) if heads.scans else (0, keys, 2 * keys)
        for start, size, target, power in (
            (query + key_head * heads.keys, heads.keys, entry.query, -1),
            (key + key_head * heads.keys, heads.keys, entry.key, -0.5),
            (value + head * heads.values, heads.values, entry.value, 0),
        ):
            source = frame.shared + at.qkv + row * stride + 4 * start
            prefetch_range(source + ROWS_AHEAD * stride, 4 * size)
            values = source.load(F32[size])
            if power and not heads.scans:
                values *= inverse_rms(source, size, L2_EPSILON / size) * size**power
            target.store(values)

        def of_row(values: Value) -> Value:
            return (frame.shared + values + row * row_bytes(heads.count) + 4 * head).load(F32)

        time = softplus(of_row(at.decays) + self._of_head(at.biases))
        entry.decay.store(exp(self._of_head(at.rates) * time))
        entry.strength.store(time if heads.scans else open_gate("sigmoid", of_row(at.strengths)))

    def _through_rows(self, strip: Value, at: Value) -> None:
        """Put what each row's query reads in a strip in place of its value."""
        heads, vector, copy = self._heads, self._heads.vector, self._frame.private + machine().guessed_strip
        recalled = Variable(constant(0, vector))
        if not heads.scans:
            recalled.value = _recall(heads, strip, self._entry(self._first).key)
        for row in loop(self._first, self.end):
            entry, following = self._entry(row), self._entry(minimum(row + 1, self.end - 1))
            value = (entry.value + at).load(vector)
            change = value if heads.scans else value - recalled.value * entry.decay.load(F32)
            change *= entry.strength.load(F32)
            with when(row >= self._guessed):
                (_Guess(heads, self._log, row - self._guessed).change + at).store(change)
            places = select(row > self._guessed, copy, strip), select(row >= self._guessed, copy, strip)
            readers = [entry.query] if heads.scans else [entry.query, following.key]
            # The second is what `_recall` would find for the next row, to the bit, which spares that a pass.
            read, recalled.value = (_advance(heads, *places, entry, change, readers) * 2)[:2]
            if heads.scans:
                read = multiply_add(value, self._of_head(self._at.strengths), read)
            (entry.value + at).store(read)
            for values in (self._at.gates, self._at.out):
                prefetch_range(self._own(values, row) + at, vector.size)

    def _write(self, row: Value) -> None:
        heads, vector, read = self._heads, self._heads.vector, self._entry(row).value
        factor = None if heads.scans else inverse_rms(read, heads.values, heads.epsilon)
        for at in loop(0, 4 * heads.values, vector.size):
            mixed = (read + at).load(vector)
            if factor is not None:
                mixed = mixed * factor * (self._frame.weights + self._at.norm + at).load(vector)
            gate = open_gate(heads.gate, (self._own(self._at.gates, row) + at).load(vector))
            (self._own(self._at.out, row) + at).store(mixed * gate)


def _chains(heads: DeltaHeads) -> list[Variable]:
    """Independent sums hide the latency of a multiply-add."""
    return [Variable(constant(0, heads.vector)) for _ in range(math.gcd(heads.keys, 2))]


def _read_ahead(heads: DeltaHeads, strip: Value, line: Value, count: int = 1) -> None:
    """For the first pass over a strip. A step's weights have pushed it out of the caches."""
    prefetch_range(strip + line * heads.vector.size + _PREFETCH_BYTES, count * heads.vector.size)


def _apply(heads: DeltaHeads, strip: Value, guess: _Guess, at: Value) -> None:
    change, decay = (guess.change + at).load(heads.vector), guess.decay.load(F32)
    for line in loop(0, heads.keys):
        _read_ahead(heads, strip, line)
        place = strip + line * heads.vector.size
        place.store(multiply_add(change, (guess.key + 4 * line).load(F32), place.load(heads.vector) * decay))


def _recall(heads: DeltaHeads, strip: Value, key: Value) -> Value:
    """What a key finds in it."""
    vector, chains = heads.vector, _chains(heads)
    for first in loop(0, heads.keys, len(chains)):
        _read_ahead(heads, strip, first, len(chains))
        for index, total in enumerate(chains):
            held = (strip + (first + index) * vector.size).load(vector)
            total.value = multiply_add(held, (key + 4 * (first + index)).load(F32), total.value)
    return _sum(chains)


def _advance(
    heads: DeltaHeads, source: Value, target: Value, entry: _Entry, change: Value, readers: list[Value]
) -> list[Value]:
    """Take one strip through a row. Returns what each of the `readers` then finds in it."""
    vector, decay, sums = heads.vector, entry.decay.load(F32), [_chains(heads) for _ in readers]
    for first in loop(0, heads.keys, len(sums[0])):
        if heads.scans:
            _read_ahead(heads, source, first, len(sums[0]))
        for index, totals in enumerate(zip(*sums, strict=True)):
            line = (first + index) * vector.size
            key, *others = ((each + 4 * (first + index)).load(F32) for each in (entry.key, *readers))
            (target + line).store(held := multiply_add(change, key, (source + line).load(vector) * decay))
            for total, other in zip(totals, others, strict=True):
                total.value = multiply_add(held, other, total.value)
    return [_sum(chains) for chains in sums]


def _sum(chains: list[Variable]) -> Value:
    return sum((chain.value for chain in chains[1:]), chains[0].value)
