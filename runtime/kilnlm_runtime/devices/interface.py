"""All that differs between devices. Nothing else in the runtime knows which one it has."""

import logging
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, ClassVar

import iree.runtime as rt
import numpy as np

from kilnlm_runtime.bundle.manifest import Module
from kilnlm_runtime.bundle.state import HEADER_BYTES, POOL_END_WORD, UNIT
from kilnlm_runtime.devices.addresses import GRANULE, Addresses
from kilnlm_runtime.devices.lifetime import IREE_ERRORS, Held, Owner, out_of_memory, reason
from kilnlm_runtime.devices.ngrams import NGramFile
from kilnlm_runtime.errors import DeviceError

_log = logging.getLogger(__name__)


class Device(ABC):
    """An instance is an open IREE device, for one module."""

    is_gpu: ClassVar[bool]
    driver: ClassVar[str]  # IREE's name for it
    call_seconds: ClassVar[float]  # about what a call costs besides its work, with the engine's share
    driver_bytes: ClassVar[int] = 0  # about what the driver takes for itself and the code
    readies_scratch: ClassVar[bool] = True  # whether `new_pool` writes more than the header
    watchdog_seconds = math.inf  # after which the system ends a call

    @staticmethod
    @abstractmethod
    def describe() -> str:
        """The hardware's name."""

    @staticmethod
    @abstractmethod
    def check(module: Module, weight_bytes: int) -> None:
        """Raise DeviceError unless the module can run here."""

    @staticmethod
    @abstractmethod
    def rank(module: Module) -> int:
        """Among this device's modules that can run, the highest is the fastest."""

    @staticmethod
    def spare_memory() -> int:
        """The bytes that a module could take, as far as that is known before one is opened."""
        return sys.maxsize

    @staticmethod
    def pinned(size: int) -> np.ndarray:
        """Bytes of the host's memory, which a kernel reaches at the same address."""
        return np.empty(size, np.uint8)

    def __init__(self, threads: int) -> None:
        self.threads = threads
        try:
            self.owner = Owner(rt._binding.create_hal_driver(self.driver).create_default_device())
        except IREE_ERRORS as error:
            raise out_of_memory(error) or DeviceError(
                f"IREE cannot open its {self.driver} device: {reason(error)}. "
                "Check the driver, or use another target."
            ) from None

    def prepare(self, vmfb: bytes) -> None:
        """Before IREE loads that module."""
        if self.is_gpu:
            _log.info("Loading on the GPU. The first time, its driver may compile for a minute.")

    def add_archive(self, parameters: Any, archive: Path) -> None:
        parameters.load(str(archive))

    @abstractmethod
    def add_ngrams(self, parameters: Any, ngrams: NGramFile) -> None:
        """Let the module reach the table, with no copy of it."""

    def modules(self, instance: Any) -> list[Any]:
        """Those that the module imports, besides IREE's."""
        return []

    @abstractmethod
    def calling(self) -> AbstractContextManager[object]:
        """Surrounds each call of the module."""

    def upload(self, array: np.ndarray) -> Held:
        """As int32, unless it is float32."""
        floats = array.dtype == np.float32
        view = self.owner.hal.allocator.allocate_buffer_copy(
            memory_type=rt.MemoryType.DEVICE_LOCAL,
            allowed_usage=rt.BufferUsage.DEFAULT,
            device=self.owner.hal,
            buffer=np.ascontiguousarray(array, np.float32 if floats else np.int32),
            element_type=rt.HalElementType.FLOAT_32 if floats else rt.HalElementType.INT_32,
        )
        return Held(view, self.owner)

    @abstractmethod
    def readable(self, view: Any) -> Any:
        """A buffer that the host can map, which starts with the view's bytes."""

    @abstractmethod
    def free_memory(self) -> int:
        """The bytes that this process could still take."""

    @abstractmethod
    def addresses(self, least: int) -> Addresses:
        """So many, and more for all the memory that could be had."""

    def open_pool(self, new_pool: Callable[[int], Held]) -> tuple[Held, int, Addresses]:
        """A state whose pool lies in `addresses`, and the pool's first unit. `new_pool` is the module's.

        That readies a state with an empty pool, which moves through the host, so as not to be held twice.
        """
        bare = new_pool(0)
        size = bare.object.shape[0]
        image = np.frombuffer(self.readable(bare.object).map(), np.int32, size // 4)
        image = image[: None if self.readies_scratch else HEADER_BYTES // 4].copy()
        del bare
        start = size + -size % GRANULE
        addresses = self.addresses(start)
        image[POOL_END_WORD] = addresses.size // UNIT
        addresses.back(0, start)
        addresses.write(0, image)
        self.owner.kept.append(addresses)
        buffer = self.owner.hal.from_dlpack_capsule(addresses.capsule()).get_buffer()
        view = rt.HalBufferView(buffer, [addresses.size], rt.HalElementType.INT_8)
        return Held(view, self.owner), start // UNIT, addresses
