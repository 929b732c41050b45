"""Makes a decoder's rows of an image. Its module is loaded on first use."""

import math
import threading
from collections.abc import Callable, Hashable

import numpy as np

from kilnlm_runtime.bundle.manifest import Plan
from kilnlm_runtime.devices.module import LoadedModule
from kilnlm_runtime.engine.op_runner import OpRunner
from kilnlm_runtime.errors import DeviceMemoryError, NumericalError, UsageError
from kilnlm_runtime.images.spans import Span


class Tower:
    def __init__(self, load: Callable[[], LoadedModule], plan: Plan, weight_bytes: int) -> None:
        assert plan.encoder
        self._load: Callable[[], LoadedModule] | None = load
        self._plan, self._fixed_bytes = plan.encoder, weight_bytes + plan.scratch_bytes
        self._loaded: tuple[LoadedModule, OpRunner] | None = None
        self.free_memory: Callable[[], float] = lambda: math.inf  # as its decoder's module has it
        self.under_way: Hashable = None  # what `advance` was last given, until that is done
        self._lock = threading.RLock()  # `encode` is called without the batcher's

    @property
    def backed_bytes(self) -> int:
        loaded = self._loaded
        return self._fixed_bytes + loaded[1].scratch_bytes if loaded else 0

    def encode(self, span: Span) -> np.ndarray:
        """Float32 [rows, width]."""
        with self._lock:
            while (rows := self.advance(span, span.digest, 1.0)) is None:
                pass
        return rows

    def advance(self, span: Span, name: Hashable, seconds: float) -> np.ndarray | None:
        """For about so long, and at the end it returns the rows. Another name starts afresh."""
        with self._lock:
            runner, continues = self._runner(), name == self.under_way
            self.under_way = None
            if not continues:
                tokens, floats = span.inputs()
                runner.begin([tokens, np.array([span.patches]), floats.astype(np.float32, copy=False)])
            if (rows := runner.advance(seconds)) is None:
                self.under_way = name
                return None
        if len(rows) != span.rows:
            raise UsageError(
                f"The tower makes {len(rows)} rows of this image, and the prompt has {span.rows}."
            )
        if not np.isfinite(rows).all():
            raise NumericalError(
                "An image's rows are not finite: a weight of the tower is NaN or infinite, or a value "
                "overflowed. Run `kilnlm verify` on the bundle."
            )
        return rows

    def rest(self) -> None:
        """Give its scratch memory back."""
        with self._lock:
            if self._loaded:
                self.under_way = None
                self._loaded[1].release()

    def close(self) -> None:
        with self._lock:
            self.rest()
            if self._loaded:
                self._loaded[0].close()
            self._load = self._loaded = None

    def _runner(self) -> OpRunner:
        if not self._load:
            raise UsageError("The model has been closed. Load it again.")
        if not self._loaded:
            if self._fixed_bytes > self.free_memory():
                raise DeviceMemoryError(
                    f"The model's tower for images needs {self._fixed_bytes >> 20}MiB more. Free some memory."
                )
            module = self._load()
            module.allowance = self.free_memory
            self._loaded = module, OpRunner(module, self._plan)
        return self._loaded[1]
