"""Buffers in the host's memory that are used again, as a GPU's driver is slow to allocate one."""

from collections.abc import Callable
from typing import Any

import iree.runtime as rt
import numpy as np

from kilnlm_runtime.devices.lifetime import Held, Owner


class Lender:
    def __init__(self, owner: Owner) -> None:
        self._owner = owner
        # Lent ones too, or the collector would free one with a view that a traceback held.
        self._is_spare: dict[Held, bool] = {}

    def view_of(self, data: np.ndarray, type: Any, allocate: Callable[[], Held]) -> Held:
        """Every buffer must be large enough."""
        buffer = next((each for each, spare in self._is_spare.items() if spare), None) or allocate()
        np.frombuffer(buffer.object.map(), data.dtype, data.size)[:] = data.ravel()
        return _Lent(rt.HalBufferView(buffer.object, data.shape, type), self._owner, buffer, self._is_spare)


class _Lent(Held):
    def __init__(self, view: Any, owner: Owner, buffer: Held, is_spare: dict[Held, bool]) -> None:
        super().__init__(view, owner)
        self._buffer, self._is_spare = buffer, is_spare
        is_spare[buffer] = False

    def __del__(self) -> None:
        super().__del__()
        self._is_spare[self._buffer] = True
