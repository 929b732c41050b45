"""One worker's view of a call: a record on its stack, which every kernel is handed."""

from enum import IntEnum
from typing import Any

from kilnlm_toolchain.cpu.values import I32, I64, POINTER, Type, Value, as_value


class Output(IntEnum):
    TOKENS = 0  # i32 [step][row from `first` on]
    LOGITS = 1  # f32 [row from `first` on][vocab]
    RESIDUAL = 2  # f32 [row][width]
    TICKS = 3  # i64 [op]
    SAMPLES = 4  # i32 [step][row]


class _Field:
    count = 0

    def __init__(self, type: Type = I64) -> None:
        self._type, self._offset = type, 8 * _Field.count
        _Field.count += 1

    def __get__(self, frame: Any, _: Any = None) -> Value:
        return (frame.place + self._offset).load(self._type)

    def __set__(self, frame: Any, value: Value | int) -> None:
        (frame.place + self._offset).store(as_value(value))


class Frame:
    weights = _Field(POINTER)
    shared = _Field(POINTER)
    private = _Field(POINTER)
    cache = _Field(POINTER)
    capacity = _Field()  # positions in a cache slot
    out = _Field(POINTER)
    output = _Field()  # what `out` takes
    logits = _Field(POINTER)  # where they go, if they are stored at all

    rows = _Field()
    first = _Field()  # the first row whose output is wanted
    tokens = _Field(POINTER)
    slots = _Field(POINTER)
    positions = _Field(POINTER)
    step = _Field()  # decoding steps done in this call, which advance every position

    # The state of `tasks`.
    counters = _Field(POINTER)
    worker = _Field()
    workers = _Field()
    phase_start = _Field()
    phase_end = _Field()
    unreported = _Field()
    shares_emptied = _Field()
    idle_at = _Field()  # the offsets of the weights to prefetch while waiting
    idle_end = _Field()
    idle_gap = _Field()  # to the same place in the other strip

    def __init__(self, place: Value) -> None:
        self.place = place

    def token(self, row: Value) -> Value:
        return (self.tokens + 4 * row).load(I32).to(I64)

    def slot(self, row: Value | int) -> Value:
        return (self.slots + 4 * row).load(I32).to(I64)

    def position(self, row: Value | int) -> Value:
        return (self.positions + 4 * row).load(I32).to(I64) + self.step


FRAME_BYTES = 8 * _Field.count
