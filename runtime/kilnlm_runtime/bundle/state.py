"""What a sequence keeps from step to step, and where that lies in a module's state.

    state:   [header][page table][the backend's scratch][pool of pages]
    header:  i32 slots, pages in a slot's line of the table, the pool's start, the pool's end
    table:   i32 [cache][slot][position / page_positions]: where a page starts, or 0 if there is none

Places in the state count `UNIT` bytes from its start. The inside of a page is the backend's affair.

If the decoder takes images, its scratch starts with the details of a call's rows, which the host writes:

    details: [i32 count of the first rows that have any, and padding to one line][row][`Detail`: 8 i32]
    given:   from GIVEN_ROWS_AT on, f32 [DETAILED_ROWS][width]

They hold until they are written again. The count of a new state is 0.
"""

from enum import IntEnum
from typing import Annotated

import msgspec

UNIT = 4096
HEADER_BYTES = 256
POOL_END_WORD = 3  # of the header
UNMAPPED = 0
DETAILED_ROWS, DETAIL_WORDS = 512, 8
GIVEN_ROWS_AT = 5 * UNIT

Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)]
Positive = Annotated[int, msgspec.Meta(gt=0, lt=1 << 31)]


class Detail(IntEnum):
    """The words of a row's details. All zeros make a plain row."""

    OFFSETS = 0  # three, which RoPE adds to the row's position: for time, height and width
    AHEAD = 3  # the rows after it in the call that it sees too. They follow it in its slot.
    GIVEN = 4  # 1 + the row of floats that it takes as its embedding


class Cache(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The layers that keep the same kind of thing. A page holds all of them.

    Either that is keys and values for a span of positions, or it is a recurrent state. The latter has one
    page, the first of its line in the table. A row at position 0 ignores what that holds, and every row
    replaces it. So the way back to an earlier position is a copy that was made there, unless it can rewind.
    """

    window: Count  # positions that a row sees, its own included; 0 for all
    layers: tuple[tuple[Count, Positive], ...]  # each one's number, and its bytes: for a position, or in all
    recurrent: bool = False

    @property
    def position_bytes(self) -> int:
        return sum(size for _, size in self.layers)

    def oldest(self, position: int) -> int:
        """The first position that a row sees."""
        return max(position + 1 - self.window, 0) if self.window else 0


class SequenceState(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A row is a guess if the row before it in its call has the same slot and is not skipped, and if fewer
    than `rewind` rows of that slot follow it directly. A recurrent state can go on from the position of any
    guess in its last call, as if that row and the later ones had never come.
    """

    page_positions: Positive
    caches: tuple[Cache, ...]
    rewind: Count = 0

    @property
    def recurrent(self) -> bool:
        return any(cache.recurrent for cache in self.caches)

    def pages(self, positions: int) -> int:
        return -(-positions // self.page_positions)

    def seen(self, cache: Cache, length: int) -> range:
        """The pages of keys and values that the row after so many positions reads."""
        return range(cache.oldest(length) // self.page_positions, self.pages(length))

    def page_units(self, cache: Cache) -> int:
        return -(-cache.position_bytes * (1 if cache.recurrent else self.page_positions) // UNIT)

    def locate(self, layer: int) -> tuple[int, int]:
        """A layer's cache, and the bytes of the layers before it there, as `Cache.layers` counts them."""
        for index, cache in enumerate(self.caches):
            numbers = [number for number, _ in cache.layers]
            if layer in numbers:
                return index, sum(size for _, size in cache.layers[: numbers.index(layer)])
        raise KeyError(layer)

    def live_pages(self, cache: Cache, positions: int, rows: int = 1) -> int:
        """The most pages that a call of `rows` needs, within `positions`. A window may start inside one."""
        if cache.recurrent:
            return 1
        return min(self.pages(positions), self.pages((cache.window or positions) + rows) + 1)

    def bytes(self, positions: int, rows: int = 1) -> int:
        """The memory for one sequence of that length, in calls of `rows`."""
        return UNIT * sum(self.live_pages(c, positions, rows) * self.page_units(c) for c in self.caches)

    def read_bytes(self, position: int) -> int:
        """What a row at that position reads."""
        return sum(c.position_bytes * (c.recurrent or position + 1 - c.oldest(position)) for c in self.caches)
