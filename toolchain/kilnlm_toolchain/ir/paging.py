"""Works out what a sequence keeps, for a backend's way of paging it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from kilnlm_runtime.bundle import abi
from kilnlm_runtime.bundle.state import HEADER_BYTES, UNIT, Cache, SequenceState
from kilnlm_toolchain.ir.step import Attend, CacheType, Op, stateful

ELEMENT_BYTES: dict[CacheType, int] = {"f16": 2, "f32": 4}
_Q8_0_BYTES = 34  # for 32 elements
_LEAST_TABLE_WORDS = 1 << 16  # `new_state` may be asked for many more than MAX_SLOTS


@dataclass(frozen=True)
class Paging:
    page_positions: int
    head_multiple: int = 1  # a head is padded to so many elements
    f16_scale_bytes: int = 0  # for each head, if a 16-bit cache holds integers

    def head_bytes(self, size: int, cache_type: CacheType) -> int:
        """Of one position's key, or its value."""
        scale = self.f16_scale_bytes if cache_type == "f16" else 0
        return cached_bytes(size + -size % self.head_multiple, cache_type) + scale

    def state(self, ops: Iterable[Op], cache_type: CacheType) -> SequenceState:
        """A recurrent state is always float32."""
        kinds: dict[tuple[bool, int], list[tuple[int, int]]] = {}
        for op in stateful(ops):
            if isinstance(op, Attend):
                kind, size = (False, op.window), 2 * op.kv_heads * self.head_bytes(op.head_size, cache_type)
            else:
                kind, size = (True, 0), 4 * math.prod(op.state_shape)
            kinds.setdefault(kind, []).append((op.layer, size))
        caches = (
            Cache(window, tuple(sizes), recurrent) for (recurrent, window), sizes in sorted(kinds.items())
        )
        return SequenceState(self.page_positions, tuple(caches))


def cached_bytes(elements: int, cache_type: CacheType) -> int:
    return elements // 32 * _Q8_0_BYTES if cache_type == "q8_0" else elements * ELEMENT_BYTES[cache_type]


def scratch_start(state: SequenceState, context: int) -> int:
    """The bytes of a state's header and page table, for sequences of up to `context` positions."""
    words = len(state.caches) * max(abi.MAX_SLOTS * state.pages(context), _LEAST_TABLE_WORDS)
    return whole_units(HEADER_BYTES + 4 * words)


def whole_units(size: int) -> int:
    return size + -size % UNIT
