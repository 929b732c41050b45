"""The details of a call's rows (see `kilnlm_runtime.bundle.state`), in a decoder that takes images."""

from kilnlm_runtime.bundle.state import DETAIL_WORDS, DETAILED_ROWS, GIVEN_ROWS_AT, Detail
from kilnlm_toolchain.backends.cpu.kernels.frame import Frame
from kilnlm_toolchain.backends.cpu.kernels.pages import within
from kilnlm_toolchain.backends.cpu.language import Variable, loop
from kilnlm_toolchain.backends.cpu.machine import machine
from kilnlm_toolchain.backends.cpu.values import I1, I32, I64, Value, constant, minimum, select


def _count(frame: Frame) -> Value:
    return (frame.state + machine().details).load(I32).to(I64)


def detail(frame: Frame, row: Value, word: int) -> Value:
    if not machine().given_width:
        return constant(0)
    line = frame.state + machine().details + 4 * DETAIL_WORDS * minimum(row + 1, DETAILED_ROWS)
    return select(row < _count(frame), (line + 4 * word).load(I32).to(I64), 0)


def given_row(frame: Frame, number: Value) -> Value:
    """They count from 1."""
    return frame.state + (machine().details + GIVEN_ROWS_AT) + (number - 1) * (4 * machine().given_width)


def details_are_valid(frame: Frame) -> Value:
    if not machine().given_width:
        return constant(1, I1)
    valid = Variable(within(_count(frame), DETAILED_ROWS + 1))
    for row in loop(0, frame.rows):
        ahead = detail(frame, row, Detail.AHEAD)
        valid.value &= within(ahead, frame.rows - row)
        valid.value &= within(detail(frame, row, Detail.GIVEN), DETAILED_ROWS + 1)
        for later in loop(row + 1, select(valid.value, row + 1 + ahead, 0)):
            valid.value &= frame.follows(later)
    return valid.value
