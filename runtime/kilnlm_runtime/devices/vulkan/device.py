"""A Vulkan GPU as a device."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any
from weakref import WeakSet

import iree.runtime as rt
import numpy as np

from kilnlm_runtime.bundle import abi
from kilnlm_runtime.bundle.manifest import Module
from kilnlm_runtime.bundle.state import UNIT
from kilnlm_runtime.devices.addresses import GRANULE, Addresses
from kilnlm_runtime.devices.interface import Device
from kilnlm_runtime.devices.lifetime import IREE_ERRORS, Held, Owner, out_of_memory, reason
from kilnlm_runtime.devices.ngrams import NGramFile
from kilnlm_runtime.devices.vulkan.contract import HOST, MATRICES, MATRICES_PARAMETER
from kilnlm_runtime.devices.vulkan.gpus import chosen_gpu
from kilnlm_runtime.devices.vulkan.memory import Copier, GrowingState
from kilnlm_runtime.errors import DeviceError

NO_MATRICES = "KILNLM_VULKAN_NO_MATRICES"  # for a driver whose cooperative matrices are slow or wrong
_LARGEST_STATE = 1 << 35  # attend.comp counts 16 bytes in 32 bits


class Vulkan(Device):
    is_gpu, driver = True, "vulkan"
    call_seconds, driver_bytes = 7e-4, 256 << 20

    @staticmethod
    def describe() -> str:
        return chosen_gpu().name

    @staticmethod
    def check(module: Module, weight_bytes: int) -> None:
        """There must be room for one sequence's first page."""
        gpu, plan = chosen_gpu(), module.plan
        state, remedy = (
            plan.scratch_bytes + plan.state.bytes(1),
            "Export a smaller quantisation, or with --target cpu.",
        )
        if (memory := gpu.memory()[0]) < (needed := weight_bytes + state + Vulkan.driver_bytes):
            raise DeviceError(
                f"It needs {needed / 2**30:.1f} GiB of GPU memory, "
                f"and the {gpu.name} has {memory / 2**30:.1f}. {remedy}"
            )
        if gpu.largest_allocation < (largest := max(plan.options.get("largest_parameter", 0), state)):
            raise DeviceError(
                f"It needs {largest / 2**30:.1f} GiB in one allocation, and the {gpu.name} allows "
                f"{gpu.largest_allocation / 2**30:.1f}. {remedy}"
            )

    @staticmethod
    def rank(module: Module) -> int:
        """Below that of any module for one vendor's GPUs."""
        return -1

    def __init__(self, threads: int) -> None:
        self.threads, self._gpu = threads, chosen_gpu()
        try:
            rt.flags.parse_flags("--vulkan_cached_bda_replay_instances=512")  # two for each recording
            driver = rt._binding.create_hal_driver(self.driver)
            listed = {each["path"].replace("-", ""): each for each in driver.query_available_devices()}
            self.owner = Owner(driver.create_device(listed[f"GPU{self._gpu.uuid}"]))
        except (*IREE_ERRORS, KeyError) as error:
            raise out_of_memory(error) or DeviceError(
                f"IREE cannot open the {self._gpu.name}: {reason(error)}. "
                "Check its driver, or use another target."
            ) from None
        self._copier = Copier(self.owner)
        self._states: WeakSet[GrowingState] = WeakSet()
        self._ngrams: NGramFile | None = None

    def add_archive(self, parameters: Any, archive: Path) -> None:
        if not len(parameters) and self._gpu.matrices and not os.environ.get(NO_MATRICES):
            choice = np.array([1 + MATRICES.index(self._gpu.matrices), 0, 0, 0], np.int32)
            parameters.add_buffer(MATRICES_PARAMETER, choice)
        super().add_archive(parameters, archive)

    def add_ngrams(self, parameters: Any, ngrams: NGramFile) -> None:
        self._ngrams = ngrams

    def modules(self, instance: Any) -> list[Any]:
        if not (ngrams := self._ngrams):
            return []
        table, length = ngrams.table, len(ngrams.table.multipliers)

        def look_up(state: None, mailbox: Any, count: int) -> None:
            memory = np.frombuffer(mailbox.deref(rt.HalBuffer).map(), np.uint8)
            recent = memory[abi.Mailbox.TOKENS :][: 4 * count * length].view(np.int32).reshape(count, length)
            rows = memory[abi.mailbox_rows_at(ngrams.chunk, length) :][
                : count * len(table.sizes) * table.row_bytes
            ]
            ngrams.gather(recent, rows.reshape(-1, table.row_bytes))

        host = rt.PyModuleInterface(HOST, lambda interface: None)
        host.export("look_up", "0ri_v", look_up)
        return [host.create()]

    def calling(self) -> AbstractContextManager[object]:
        return nullcontext()

    def upload(self, array: np.ndarray) -> Held:
        """Shaders read arguments from the host's memory."""
        floats = array.dtype == np.float32
        type = rt.HalElementType.FLOAT_32 if floats else rt.HalElementType.INT_32
        return self._copier.staged(array if floats else array.astype(np.int32, copy=False), type)

    def readable(self, view: Any) -> Any:
        source, mapping = view.get_buffer(), int(rt.BufferUsage.MAPPING)
        if source.allowed_usage() & mapping == mapping:
            return source
        target = self._copier.on_host(source.byte_length())
        self._copier.copy(source, 0, target, 0, source.byte_length())
        return target

    def free_memory(self) -> int:
        return self._gpu.memory()[1] + sum(state.unused_bytes for state in self._states)

    def addresses(self, least: int) -> GrowingState:
        most = min(self._gpu.largest_allocation, _LARGEST_STATE) // GRANULE * GRANULE
        self._states.add(addresses := GrowingState(self._copier, most))
        return addresses

    def open_pool(self, new_pool: Callable[[int], Held]) -> tuple[Held, int, Addresses]:
        addresses = self.addresses(0)
        state = addresses.adopt(new_pool(0))
        return state, state.object.shape[0] // UNIT, addresses


DEVICE = Vulkan
