"""Copies to and from a Vulkan device, and a state's addresses there."""

from typing import Any

import iree.runtime as rt
import numpy as np

from kilnlm_runtime.devices.addresses import Addresses
from kilnlm_runtime.devices.lending import Lender
from kilnlm_runtime.devices.lifetime import IREE_ERRORS, Held, Owner, out_of_memory

_SMALL_BYTES = 256 << 10


class Copier:
    def __init__(self, owner: Owner) -> None:
        self.owner, self._copies = owner, 0
        self._timeline = Held(owner.hal.create_semaphore(0), owner)  # making one is slow
        self._small = Lender(owner)

    def on_host(self, size: int) -> Any:
        memory = rt.MemoryType.HOST_VISIBLE | rt.MemoryType.HOST_COHERENT | rt.MemoryType.DEVICE_VISIBLE
        usage = rt.BufferUsage.DEFAULT | rt.BufferUsage.MAPPING
        return self.owner.hal.allocator.allocate_buffer(memory, usage, size)

    def staged(self, data: np.ndarray, type: Any = rt.HalElementType.INT_8) -> Held:
        """A view in the host's memory."""
        size = max(data.nbytes, _SMALL_BYTES)
        lender = self._small if size == _SMALL_BYTES else Lender(self.owner)
        return lender.view_of(data, type, lambda: Held(self.on_host(size), self.owner))

    def copy(self, source: Any, start: int, target: Any, at: int, size: int) -> None:
        commands, timeline = rt.HalCommandBuffer(self.owner.hal), self._timeline.object
        commands.copy(source, target, start, at, size, end=True)
        self.owner.hal.queue_execute(commands, [], [(timeline, self._copies + 1)])
        self._copies += 1
        timeline.wait(self._copies)


class GrowingState(Addresses):
    """IREE cannot reserve addresses on Vulkan. So the state is one buffer, which a larger one replaces."""

    def __init__(self, copier: Copier, most: int) -> None:
        super().__init__(0, most, 0)
        self._copier = copier
        self.unused_bytes = 0  # of the buffer

    def adopt(self, state: Held) -> Held:
        self._state = state
        return state

    def back(self, offset: int, size: int) -> None:
        if offset + size > self._buffer.byte_length():
            self._grow(offset + size)
        self.unused_bytes -= size

    def _grow(self, needed: int) -> None:
        old = self._buffer.byte_length()
        for length in (min(max(needed, 2 * old), self.size), needed):
            try:
                larger = self._copier.owner.hal.allocator.allocate_buffer(
                    rt.MemoryType.DEVICE_LOCAL, rt.BufferUsage.DEFAULT, length
                )
                break
            except IREE_ERRORS as error:
                if length == needed or not out_of_memory(error):
                    raise out_of_memory(error) or error from None
        self._copier.copy(self._buffer, 0, larger, 0, old)
        self._state.object = rt.HalBufferView(larger, [length], rt.HalElementType.INT_8)
        self.unused_bytes += length - old

    def give_back(self, offset: int, size: int) -> None:
        """It keeps the memory, for the pool's next pages."""
        self.unused_bytes += size

    def write(self, offset: int, data: np.ndarray) -> None:
        staged = self._copier.staged(data)
        self._copier.copy(staged.object.get_buffer(), 0, self._buffer, offset, data.nbytes)

    def copy(self, source: int, target: int, size: int) -> None:
        self._copier.copy(self._buffer, source, self._buffer, target, size)

    @property
    def _buffer(self) -> Any:
        return self._state.object.get_buffer()
