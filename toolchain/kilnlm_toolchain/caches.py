"""Works out what a sequence keeps, for a backend's way of paging it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from kilnlm_runtime import abi
from kilnlm_runtime.state import HEADER_BYTES, UNIT, Cache, SequenceState
from kilnlm_toolchain.step import CacheType

ELEMENT_BYTES: dict[CacheType, int] = {"f16": 2, "f32": 4}
_LEAST_TABLE_WORDS = 1 << 16  # `new_state` may be asked for many more than MAX_SLOTS


class CachedLayer(Protocol):
    """Such as `step.Attend`."""

    @property
    def window(self) -> int: ...
    @property
    def kv_heads(self) -> int: ...
    @property
    def head_size(self) -> int: ...


@dataclass(frozen=True)
class Paging:
    page_positions: int
    head_multiple: int = 1  # a head is padded to so many elements

    def state(self, layers: Iterable[CachedLayer], cache_type: CacheType) -> SequenceState:
        """`layers` are numbered in their order."""
        by_window: dict[int, list[tuple[int, int]]] = {}
        for number, layer in enumerate(layers):
            head = layer.head_size + -layer.head_size % self.head_multiple
            size = 2 * layer.kv_heads * head * ELEMENT_BYTES[cache_type]
            by_window.setdefault(layer.window, []).append((number, size))
        caches = (Cache(window, tuple(sizes)) for window, sizes in sorted(by_window.items()))
        return SequenceState(self.page_positions, tuple(caches))


CPU_PAGING = Paging(256, head_multiple=32)


def scratch_start(state: SequenceState, context: int) -> int:
    """The bytes of a state's header and page table, for sequences of up to `context` positions."""
    words = len(state.caches) * max(abi.MAX_SLOTS * state.pages(context), _LEAST_TABLE_WORDS)
    return whole_units(HEADER_BYTES + 4 * words)


def whole_units(size: int) -> int:
    return size + -size % UNIT
