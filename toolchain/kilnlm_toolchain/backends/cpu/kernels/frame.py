"""One worker's view of a call: a record on its stack, which every kernel is handed."""

from typing import Any

from kilnlm_toolchain.backends.cpu.values import I32, I64, POINTER, Type, Value, as_value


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
    state = _Field(POINTER)
    out = _Field(POINTER)
    output = _Field()  # what `out` takes
    words = _Field()  # in `out`, for each token
    logits = _Field(POINTER)  # where they go, if they are stored at all
    vocabulary = _Field()  # how many of the first tokens may be chosen
    given = _Field(POINTER)  # a decoder's table of n-grams, or a tower's floats

    rows = _Field()
    first = _Field()  # the first row whose output is wanted
    tokens = _Field(POINTER)
    token_bytes = _Field()  # from one row's token to the next's
    slots = _Field(POINTER)
    positions = _Field(POINTER)
    step = _Field()  # decoding steps done in this call, which advance every position
    drafted = _Field()  # of those, the ones in this draft
    all_apart = _Field()  # 1 if each row has a slot of its own

    # The state of `tasks`.
    counters = _Field(POINTER)
    worker = _Field()
    workers = _Field()
    phase_start = _Field()
    phase_end = _Field()
    unreported = _Field()
    shares_emptied = _Field()
    phase_began = _Field()  # in clock ticks
    gone = _Field()  # 1 once it has left the call to the others
    idle_at = _Field()  # the offsets of the weights to prefetch while waiting
    idle_end = _Field()
    idle_gap = _Field()  # to the same place in the other strip

    def __init__(self, place: Value) -> None:
        self.place = place

    def token(self, row: Value) -> Value:
        return (self.tokens + self.token_bytes * row).load(I32).to(I64)

    def slot(self, row: Value | int) -> Value:
        return (self.slots + 4 * row).load(I32).to(I64)

    def position(self, row: Value | int) -> Value:
        return (self.positions + 4 * row).load(I32).to(I64) + self.step

    def follows(self, row: Value) -> Value:
        """Whether it comes right after the row before it, in one slot."""
        same = self.slot(row).equals(self.slot(row - 1))
        return same & self.position(row).equals(self.position(row - 1) + 1)

    def chosen(self, step: Value, row: Value) -> Value:
        """The place in `out` of a row's token."""
        return self.out + 4 * self.words * (step * (self.rows - self.first) + row - self.first)


FRAME_BYTES = 8 * _Field.count
