"""Takes a call of an encoder's module a few ops at a time, so that other work can go between."""

import time
from collections.abc import Sequence

import numpy as np

from kilnlm_runtime.bundle import abi
from kilnlm_runtime.bundle.manifest import EncoderPlan
from kilnlm_runtime.devices.lifetime import Held
from kilnlm_runtime.devices.module import LoadedModule
from kilnlm_runtime.errors import DeviceMemoryError


class OpRunner:
    def __init__(self, module: LoadedModule, plan: EncoderPlan) -> None:
        self._module, self._plan = module, plan
        self._arguments: list[Held] = []
        self._scratch: Held | None = None
        self._room = self._rows = self._next_op = 0
        self._op_seconds = 1e-4  # for one row, as last measured

    @property
    def scratch_bytes(self) -> int:
        """Unless it is of the least size, which the plan counts."""
        return self._room * self._plan.row_bytes * (self._room > abi.ENCODER_ROWS)

    def begin(self, arguments: Sequence[np.ndarray]) -> None:
        """Those of `encode`."""
        self._rows, self._next_op = arguments[0].shape[1], 0
        if self._rows > self._room:
            room = max(self._rows, abi.ENCODER_ROWS, min(2 * self._room, self._plan.rows))
            self.release()
            if room > abi.ENCODER_ROWS and (size := room * self._plan.row_bytes) > self._module.free_memory():
                raise DeviceMemoryError(
                    f"An input of {self._rows} tokens needs {size >> 20}MiB more. "
                    "Shorten it, or free some memory."
                )
            self._scratch, self._room = self._module.call("new_scratch", room), room
        self._arguments = list(map(self._module.upload, arguments))

    def advance(self, seconds: float) -> np.ndarray | None:
        """For about so long. After the last op, it returns the result."""
        first, started = self._next_op, time.perf_counter()
        end = min(first + max(int(seconds / (self._op_seconds * self._rows)), 1), self._plan.ops)
        self._next_op = 0  # ops work in place, so after Ctrl-C the call must start again
        result, self._scratch = self._module.call("encode_ops", *self._arguments, first, end, self._scratch)
        measured = (time.perf_counter() - started) / ((end - first) * self._rows)
        # Ops differ, so a quick one must not let many slow ones follow it.
        self._op_seconds = max(measured, self._op_seconds / 2)
        if end < self._plan.ops:
            self._next_op = end
            return None
        return self._module.download(result)

    def release(self) -> None:
        """Its memory, and with that any call that is under way."""
        self._arguments, self._scratch, self._room = [], None, 0
