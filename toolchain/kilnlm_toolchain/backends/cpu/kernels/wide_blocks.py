"""Q4_K, Q5_K and Q6_K on x86, against activations that have one scale for a whole block of 256 columns.

A slice's dot product then needs only the weights' scale, and a block's minimums are one integer dot product
with the slices' sums. A few rows at a time keep their sums in registers. If there are many, the block is
first unpacked onto the stack. Every way adds alike, so the bits are the same.

    unpacked:  [slice][word][row of the panel]
    table:     [slice][scale][row], then [pair of slices][row] for the minimums
"""

from collections.abc import Callable, Sequence
from functools import partial

from kilnlm_toolchain.backends.cpu.formats import (
    FORMATS,
    PANEL,
    SLICE,
    STRIP,
    WORDS,
    Block,
    QuantFormat,
    Strips,
)
from kilnlm_toolchain.backends.cpu.isa import X86
from kilnlm_toolchain.backends.cpu.kernels.operands import QuantizedBlock
from kilnlm_toolchain.backends.cpu.kernels.panels import SUM_BYTES, in_pairs, prefetch_share
from kilnlm_toolchain.backends.cpu.kernels.streams import read_ahead
from kilnlm_toolchain.backends.cpu.language import (
    LINE,
    Variable,
    kernel,
    loop,
    opaque,
    prefetch,
    stack_memory,
    when,
    while_,
)
from kilnlm_toolchain.backends.cpu.machine import OPERAND_BYTES, machine
from kilnlm_toolchain.backends.cpu.values import (
    F32,
    I16,
    I32,
    Value,
    ceil_div,
    constant,
    maximum,
    minimum,
    multiply_add,
    select,
)

_Word = Callable[[int, int], Value]  # by its index in the slice, and its vector
_SIZE = OPERAND_BYTES["blocks"]
_BUSY_ROWS = 18  # past so many, memory has time to spare


class _Block:
    """One block of as many rows of a panel as there are registers for."""

    def __init__(self, format: QuantFormat, place: Strips, start: Value) -> None:
        isa = machine().isa
        assert isinstance(isa, X86)
        self.format, self.place, self._isa, self._type = format, place, isa, I32[isa.lanes]
        self.views = [Block(format, isa, place, start + at * isa.lanes) for at in range(_vectors())]
        self._line = len(self.views) * self._type.size
        self._minimums = format.slices * format.scales
        self._table = opaque(stack_memory((self._minimums + format.slices // 2) * self._line))
        for at, view in enumerate(self.views):
            self._tabulate(at, view)

    def _entry(self, table: Value, line: Value | int, vector: int) -> Value:
        return table + line * self._line + vector * self._type.size

    def _tabulate(self, vector: int, view: Block) -> None:
        format = self.format
        assert format.steps
        steps = [format.steps(view, constant(index)) for index in range(format.slices)]
        for index, own in enumerate(steps):
            scales = [step & 0xFFFF | step << 16 for step in own.scales]
            if self._isa.vnni:
                scales = [*format.factors(view, constant(index)).scales]
            for part, scale in enumerate(scales):
                self._entry(self._table, index * format.scales + part, vector).store(scale)
        for pair, (first, second) in enumerate(zip(steps[::2], steps[1::2], strict=True)):
            if first.minimum is not None and second.minimum is not None:
                both = first.minimum | second.minimum << 16
                self._entry(self._table, self._minimums + pair, vector).store(both)

    def totals(self, rows: int) -> list[list[Variable]]:
        """With VNNI they are floats, and otherwise integers that lack the block's scale."""
        zero = constant(0, (F32 if self._isa.vnni else I32)[self._isa.lanes])
        return [[Variable(zero) for _ in self.views] for _ in range(rows)]

    def add_slice(
        self, index: Value, word: _Word, rows: Sequence[QuantizedBlock], totals: list[list[Variable]]
    ) -> None:
        format, isa, each = self.format, self._isa, WORDS // self.format.scales
        # Without VNNI, sums have 16 bits. Those that start from their zero point's share may wrap on the way.
        run = each if isa.vnni or format.zero else min(32767 // (2 * 127 * (2**format.bits - 1)), each)
        pairs = [(r, v) for r in range(len(rows)) for v in range(len(self.views))]
        if len(rows) < len(self.views):  # whichever are fewer stay in registers
            pairs.sort(key=lambda pair: pair[1])
        table = opaque(self._entry(self._table, index * format.scales, 0))
        quants = opaque(rows[0].place + index * SLICE)
        for first in range(0, WORDS, run):
            starts = [row.start(2 * index + first // each) if format.zero else None for row in rows]
            dots = {(r, v): starts[r] for r, v in pairs}
            for at in range(first, first + run):
                weights = [word(at, v) for v in range(len(self.views))]
                activations = [
                    (quants + (r * _SIZE + 4 * at)).load(I32).splat(isa.lanes) for r in range(len(rows))
                ]
                for r, v in pairs:
                    dots[r, v] = isa.dot_bytes(weights[v], activations[r], dots[r, v])
            for (r, v), dot in dots.items():
                total, scale = totals[r][v], self._entry(table, first // each, v)
                assert dot is not None
                if isa.vnni:
                    total.value = multiply_add(dot.to(F32), scale.load(F32[isa.lanes]), total.value)
                else:
                    total.value += isa.pair_sums(dot.bits_as(I16), scale.load(self._type).bits_as(I16))

    def finish(self, rows: Sequence[QuantizedBlock], totals: list[list[Variable]], sums: Value) -> None:
        """Add the block's products to the rows' sums."""
        isa, table = self._isa, opaque(self._table)
        for r, (row, own) in enumerate(zip(rows, totals, strict=True)):
            results = [
                total.value if isa.vnni else total.value.to(F32) * view.half("scale")
                for total, view in zip(own, self.views, strict=True)
            ]
            if not self.format.zero:
                lowered = [constant(0, self._type)] * len(self.views)
                for pair in range(self.format.slices // 2):
                    minimums = (self._entry(table, self._minimums + pair, v) for v in range(len(self.views)))
                    both = row.two_sums(pair)
                    lowered = [
                        isa.dot_halves(place.load(self._type), both, sum)
                        for place, sum in zip(minimums, lowered, strict=True)
                    ]
                results = [
                    multiply_add(low.to(F32), view.half("minimum") * -1, result)
                    for low, view, result in zip(lowered, self.views, results, strict=True)
                ]
            scale = row.scale
            for v, result in enumerate(results):
                place = sums + (r * SUM_BYTES + v * self._type.size)
                place.store(multiply_add(result, scale, place.load(result.type)))

    def word(self, index: Value, at: int, vector: int) -> Value:
        return self.format.word(self.views[vector], index, at)

    def unpack(self) -> Callable[[Value], _Word]:
        """Onto the stack. Returns how to read a slice there."""
        stack = opaque(stack_memory(self.format.slices * WORDS * self._line))
        for index in in_pairs(self.format.slices):
            for vector, view in enumerate(self.views):
                for at, word in enumerate(self.format.words(view, index)):
                    self._entry(stack, index * WORDS + at, vector).store(word)

        def read(index: Value) -> _Word:
            words = opaque(self._entry(stack, index * WORDS, 0))
            return lambda at, vector: self._entry(words, at, vector).load(self._type)

        return read


def _vectors() -> int:
    return min(PANEL // machine().isa.lanes, 4)


@kernel
def multiply_blocks(type: str, alone: bool, *arguments: Value) -> None:
    """Each row `alone`, or in even groups, of which the last may end in a spare row."""
    strip, gap, blocks, x, rows, sums, ahead = arguments
    format, panel = FORMATS[type], Strips(strip, gap)
    assert isinstance(format, QuantFormat)
    for row in loop(0, rows + 1):
        (sums + row * SUM_BYTES).store(constant(0, F32[PANEL]))
    for number in loop(0, blocks):
        place, operands = panel + number * format.block_bytes, x + number * rows * _SIZE
        for start in loop(0, PANEL, _vectors() * machine().isa.lanes):
            multiply = _each_row if alone else _in_groups
            multiply(_Block(format, place, start), operands, rows, sums + 4 * start, ahead)


def _each_row(block: _Block, x: Value, rows: Value, sums: Value, ahead: Value) -> None:
    format = block.format
    for row in loop(0, rows):
        own, totals = [QuantizedBlock(x + row * _SIZE)], block.totals(1)
        for index in in_pairs(format.slices):
            prefetch_share(block.place, ahead, format.block_bytes, index, format.slices)
            block.add_slice(index, partial(block.word, index), own, totals)
        block.finish(own, totals, sums + row * SUM_BYTES)


def _in_groups(block: _Block, x: Value, rows: Value, sums: Value, ahead: Value) -> None:
    format, most = block.format, 6 if machine().isa.registers == 32 else 2
    # Memory must stay busy throughout, so each slice of the first few passes prefetches a share.
    shares = format.slices * ceil_div(minimum(rows, _BUSY_ROWS), most)
    fetched, stride = Variable(0), ceil_div(constant(format.block_bytes), shares)

    def group(first: Value, count: int, words: Callable[[Value], _Word]) -> None:
        start, share = opaque(x + first * _SIZE), count * _SIZE // format.slices
        own, totals = [QuantizedBlock(start + r * _SIZE) for r in range(count)], block.totals(count)
        for index in loop(0, format.slices):
            for at in loop(fetched.value, minimum(fetched.value + stride, format.block_bytes), 2 * LINE):
                for strip in (0, STRIP):
                    read_ahead((block.place + at).of_row(strip), 2 * LINE, maximum(ahead, format.block_bytes))
            fetched.value += stride
            for line in range(0, share, LINE):  # the next group's activations
                prefetch(start + index * share + (count * _SIZE + line), level=1)
            block.add_slice(index, words(index), own, totals)
        block.finish(own, totals, opaque(sums + first * SUM_BYTES))

    done = Variable(0)
    with when(rows > (2 * most if most > 2 else most)):
        unpacked, done.value = block.unpack(), rows // most * most
        for first in loop(0, done.value, most):
            group(first, most, unpacked)
    with while_(lambda: done.value < rows):
        left = (rows - done.value + 1) & -2
        taken = select(left.equals(8), min(4, most), minimum(left, most))  # two rows alone are slow
        for count in range(2, most + 1, 2):
            with when(taken.equals(count)):
                group(done.value, count, lambda index: partial(block.word, index))
        done.value += taken
