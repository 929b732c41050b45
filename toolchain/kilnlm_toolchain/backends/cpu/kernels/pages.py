"""The page table (see `kilnlm_runtime.bundle.state`), and the check of a call's rows against it."""

from kilnlm_runtime.bundle.state import HEADER_BYTES, UNIT
from kilnlm_toolchain.backends.cpu.kernels.frame import Frame
from kilnlm_toolchain.backends.cpu.language import Variable, kernel, loop, when
from kilnlm_toolchain.backends.cpu.machine import BATCH, PAGE, machine
from kilnlm_toolchain.backends.cpu.values import I1, I32, I64, Value, constant, maximum, select


def _header(frame: Frame) -> list[Value]:
    return [(frame.state + 4 * word).load(I32).to(I64) for word in range(4)]


def table_line(frame: Frame, cache: Value | int, slot: Value) -> Value:
    slots, pages, _, _ = _header(frame)
    return frame.state + HEADER_BYTES + 4 * (cache * slots + slot) * pages


def page_offset(line: Value, page: Value) -> Value:
    return (line + 4 * page).load(I32).to(I64) * UNIT


def recurrent_state(frame: Frame, cache: Value, layer: Value, row: Value) -> Value:
    return frame.state + (page_offset(table_line(frame, cache, frame.slot(row)), constant(0)) + layer)


def within(value: Value, count: Value | int) -> Value:
    return (value >= 0) & (value < count)


@kernel
def rows_are_valid(place: Value, steps: Value) -> Value:
    """Whether every token is one, and every page that a row touches is in the pool, as kernels assume."""
    frame, m = Frame(place), machine()
    slots, pages, pool_start, pool_end = _header(frame)
    valid = Variable(constant(1, I1))
    for row in loop(0, frame.rows):
        slot, position = frame.slot(row), frame.position(row)
        last = position + steps - 1
        valid.value &= within(frame.token(row), m.token_ids) & within(slot, slots) & (position >= 0)
        valid.value &= (last < m.context) & (last < pages * PAGE)
        for index, cache in enumerate(m.state.caches):
            oldest = maximum(position + 1 - cache.window, 0) if cache.window else constant(0)
            end = constant(1) if cache.recurrent else last // PAGE + 1
            for page in loop(oldest // PAGE, select(valid.value, end, 0)):
                start = page_offset(table_line(frame, index, slot), page) - pool_start * UNIT
                valid.value &= within(start, (pool_end - pool_start - m.state.page_units(cache)) * UNIT + 1)
    return valid.value


def note_whether_apart(frame: Frame) -> None:
    frame.all_apart = (frame.rows <= BATCH).to(I64, signed=False)
    for row in loop(0, frame.rows * frame.all_apart):
        for earlier in loop(0, row):
            with when(frame.slot(row).equals(frame.slot(earlier))):
                frame.all_apart = 0
