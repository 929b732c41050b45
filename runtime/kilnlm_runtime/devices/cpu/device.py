"""The CPU as a device."""

import mmap
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import iree.runtime as rt
import numpy as np

from kilnlm_runtime.bundle.manifest import Module
from kilnlm_runtime.devices import host
from kilnlm_runtime.devices.addresses import GRANULE, Addresses
from kilnlm_runtime.devices.cpu import archives
from kilnlm_runtime.devices.interface import Device
from kilnlm_runtime.devices.lifetime import out_of_memory
from kilnlm_runtime.devices.mapped import Mapped
from kilnlm_runtime.devices.ngrams import NGramFile
from kilnlm_runtime.errors import DeviceError


class Cpu(Device):
    is_gpu, driver, readies_scratch = False, "local-task", False
    call_seconds = 1.5e-4
    describe = staticmethod(host.cpu_name)

    @staticmethod
    def check(module: Module, weight_bytes: int) -> None:
        remedy = "Export the model again on this machine, with --target cpu."
        if module.architecture != host.architecture():
            raise DeviceError(f"It needs {module.architecture}, and this is {host.architecture()}. {remedy}")
        if missing := sorted(set(module.features) - host.cpu_features()):
            raise DeviceError(f"This CPU lacks {', '.join(missing)}. {remedy}")

    @staticmethod
    def rank(module: Module) -> int:
        return len(module.features)

    def __init__(self, threads: int) -> None:
        # A driver reads this when it is made, so each module gets a driver of its own.
        rt.flags.parse_flags(f"--task_topology_group_count={threads}")
        super().__init__(threads)
        self._mapped: list[Mapped] = []

    def add_archive(self, parameters: Any, archive: Path) -> None:
        if copy := archives.read(archive, self.threads):
            parameters.load_from_file_handle(rt.FileHandle.wrap_memory(copy), "irpa")
        else:
            self._mapped.append(Mapped(archive))
            super().add_archive(parameters, archive)

    def add_ngrams(self, parameters: Any, ngrams: NGramFile) -> None:
        parameters.load_from_file_handle(ngrams.handle, "irpa")

    @contextmanager
    def calling(self) -> Iterator[None]:
        with ExitStack() as stack:
            for archive in self._mapped:
                stack.enter_context(archive.unchanged())
            # IREE's caller, once woken, spins until the worker that woke it has moved on. If it has preempted
            # that worker, it spins for a whole time slice. A thread under SCHED_BATCH preempts nobody.
            if sys.platform == "linux" and _switch_policy(os.SCHED_OTHER, os.SCHED_BATCH):
                stack.callback(_switch_policy, os.SCHED_BATCH, os.SCHED_OTHER)
            yield

    def readable(self, view: Any) -> Any:
        return view

    def free_memory(self) -> int:
        return host.available_memory()

    def addresses(self, least: int) -> Addresses:
        return _Mapping(least + host.spare_addresses() // GRANULE * GRANULE)


class _Mapping(Addresses):
    """The system finds memory for it as it is touched. One from `calloc` might be cleared whole."""

    def __init__(self, size: int) -> None:
        try:
            self._memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        except OSError as error:
            raise out_of_memory(error) or error from None
        super().__init__(np.frombuffer(self._memory, np.uint8).ctypes.data, size, dlpack_device=1)
        if sys.platform == "linux":  # or it might refuse a fork, as the child could touch all of it
            self._memory.madvise(mmap.MADV_DONTFORK)

    def back(self, offset: int, size: int) -> None:
        pass

    def give_back(self, offset: int, size: int) -> None:
        if sys.platform != "win32":
            self._memory.madvise(mmap.MADV_DONTNEED, offset, size)

    def write(self, offset: int, data: np.ndarray) -> None:
        self._memory[offset : offset + data.nbytes] = data.data

    def copy(self, source: int, target: int, size: int) -> None:
        self._memory.move(target, source, size)


def _switch_policy(old: int, new: int) -> bool:
    """Change this thread's scheduling policy, if it is `old` and the system allows that."""
    try:
        if os.sched_getscheduler(0) != old:
            return False
        os.sched_setscheduler(0, new, os.sched_param(0))
    except OSError:
        return False
    return True


DEVICE = Cpu
