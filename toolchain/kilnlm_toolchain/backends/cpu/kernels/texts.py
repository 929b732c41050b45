"""The texts of an encoder's call, which lie end to end. Each worker notes for itself where they are.

positions:  i32 [row]
spans:      i32 [block of up to 32 rows of a text][the text's first row, its end, its first block]
"""

import math
from typing import NamedTuple

from kilnlm_toolchain.backends.cpu.formats import SLICE
from kilnlm_toolchain.backends.cpu.kernels.frame import Frame
from kilnlm_toolchain.backends.cpu.kernels.pages import within
from kilnlm_toolchain.backends.cpu.kernels.tasks import each_row, tasks
from kilnlm_toolchain.backends.cpu.language import Variable, kernel, loop, when
from kilnlm_toolchain.backends.cpu.machine import machine, row_bytes
from kilnlm_toolchain.backends.cpu.values import F32, I1, I32, I64, Value, ceil_div, constant
from kilnlm_toolchain.ir.step import Pooling


class Span(NamedTuple):
    start: Value
    end: Value
    first_block: Value


def _word(words: Value, index: Value | int) -> Value:
    return (words + 4 * index).load(I32).to(I64)


def span_of(frame: Frame, block: Value) -> Span:
    return Span(*(_word(frame.private + machine().spans, 3 * block + at) for at in range(3)))


def texts_are_valid(frame: Frame, lengths: Value, texts: Value, segments: int, group: int) -> Value:
    valid, rows = Variable(constant(1, I1)), Variable(0)
    for text in loop(0, texts):
        valid.value &= within(_word(lengths, text) - 1, machine().context)
        valid.value &= (_word(lengths, text) % max(group, 1)).equals(0)
        rows.value += _word(lengths, text)
    for row in loop(0, frame.rows):
        valid.value &= within(frame.token(row), max(machine().vocab, 1))
        valid.value &= within(_word(frame.tokens, frame.rows + row), max(segments, 1))
    return valid.value & rows.value.equals(frame.rows)


def note_texts(frame: Frame, lengths: Value, texts: Value) -> Value:
    """Returns the count of blocks."""
    frame.positions = frame.private + machine().positions
    start, blocks = Variable(0), Variable(0)
    for text in loop(0, texts):
        length = _word(lengths, text)
        for position in loop(0, length):
            (frame.positions + 4 * (start.value + position)).store(position.to(I32))
        span = Span(start.value, start.value + length, blocks.value)
        start.value, blocks.value = span.end, span.first_block + ceil_div(length, SLICE)
        for block in loop(span.first_block, blocks.value):
            for at, word in enumerate(span):
                (frame.private + machine().spans + 4 * (3 * block + at)).store(word.to(I32))
    return blocks.value


@kernel
def pool(place: Value, blocks: Value, x: Value, out: Value, width: int, pooling: Pooling) -> None:
    frame, stride = Frame(place), row_bytes(width)
    for block in tasks(frame, blocks):
        start, end, first_block = span_of(frame, block)
        with when(block.equals(first_block)):
            text = Variable(0)
            for earlier in loop(0, block):
                text.value += span_of(frame, earlier).first_block.equals(earlier).to(I64, signed=False)
            first, stop = {"mean": (start, end), "cls": (start, start + 1), "last": (end - 1, end)}[pooling]
            for at in loop(0, 4 * width, 4 * SLICE):
                sum = Variable(constant(0, F32[SLICE]))
                for row in loop(first, stop):
                    sum.value += (frame.shared + x + row * stride + at).load(F32[SLICE])
                (frame.shared + out + text.value * stride + at).store(sum.value / (stop - first).to(F32))


@kernel
def pool_groups(place: Value, x: Value, out: Value, width: int, group: int, joining: bool) -> None:
    """The frame's rows are those of the result."""
    frame, vector = Frame(place), F32[math.gcd(width, SLICE) if joining else SLICE]
    for row in each_row(frame):
        target = frame.shared + out + row * row_bytes(width * group if joining else width)
        for at in loop(0, 4 * width, vector.size):
            sum = Variable(constant(0, vector))
            for index in loop(0, group):
                values = (frame.shared + x + (row * group + index) * row_bytes(width) + at).load(vector)
                if joining:
                    (target + index * (4 * width) + at).store(values)
                sum.value += values
            if not joining:
                (target + at).store(sum.value * (1 / group))
