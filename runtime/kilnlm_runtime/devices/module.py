"""One module loaded on one IREE device. This is the only place that touches IREE's runtime."""

import errno
import math
import os
from importlib import metadata
from pathlib import Path
from typing import Any

import iree.runtime as rt
import numpy as np

from kilnlm_runtime.bundle import abi
from kilnlm_runtime.devices import cuda, host, huge_pages
from kilnlm_runtime.errors import BundleError, DeviceError, DeviceMemoryError, UsageError

_IREE_ERRORS = (RuntimeError, ValueError, IndexError, NotImplementedError, MemoryError)
_HAS_POLICIES = hasattr(os, "SCHED_BATCH")  # only Linux
# How IREE, the system and Python say it. A thread needs memory for its stack.
_NO_MEMORY = ("RESOURCE_EXHAUSTED", "OUT_OF_MEMORY", os.strerror(errno.ENOMEM), "can't start new thread")
_PINNED_BYTES = 8 << 20  # the logits of a few rows
_ARGUMENT_BYTES = 64 << 10  # a chunk's rows, or a few rows' records or masks


def runtime_version() -> str:
    return metadata.version("iree-base-runtime")


class _Device:
    """Frees an IREE device after its last user, and the module and the archive after that.

    IREE crashes if a buffer outlives its device. A worker thread may hold the module and the archive for a
    moment after a call, and must not be the last to: freeing them needs the GIL, which the device's shutdown
    holds while it waits for the workers. Python's collector keeps no order, so users are counted.
    """

    def __init__(self, hal: Any) -> None:
        self.hal, self.parameters = hal, rt.ParameterIndex()
        self.module: Any = None
        self.users: set[int] = set()

    def leave(self, user: object) -> None:
        self.users.discard(id(user))
        if not self.users:
            self.hal = None
            self.module = self.parameters = None


class _Held:
    """An IREE object that needs its device: a buffer, or a context."""

    def __init__(self, object: Any, device: _Device) -> None:
        self.object, self._device = object, device
        device.users.add(id(self))

    def __del__(self) -> None:
        self.object = None
        self._device.leave(self)


class _Lent(_Held):
    """A view of a pinned buffer, which goes back among the spare ones when the view is dropped."""

    def __init__(self, view: Any, device: _Device, buffer: _Held, spare: list[_Held]) -> None:
        super().__init__(view, device)
        self._buffer, self._spare = buffer, spare

    def __del__(self) -> None:
        super().__del__()
        self._spare.append(self._buffer)


class LoadedModule:
    def __init__(self, vmfb: Path, archive: Path, device: str = "cpu", threads: int | None = None) -> None:
        if threads is not None and not 1 <= threads <= abi.MAX_THREADS:
            raise UsageError(f"Cannot run on {threads} threads. Choose from 1 to {abi.MAX_THREADS}.")
        self.threads = threads or min(host.default_threads(), abi.MAX_THREADS)
        self.on_cpu = device == "cpu"
        self._device = _Device(_open_device(device, self.threads))
        self._pinned: _Held | None = None
        self._spare_arguments: list[_Held] = []
        instance = rt.VmInstance()
        try:
            archive.open("rb").close()  # IREE would not say why it cannot
            parameters = self._device.parameters
            if self.on_cpu and (copy := huge_pages.read(archive, self.threads)):
                parameters.load_from_file_handle(rt.FileHandle.wrap_memory(copy), "irpa")
            else:
                parameters.load(str(archive))
            module = self._device.module = rt.VmModule.copy_buffer(instance, vmfb.read_bytes())
            modules = [
                rt.create_io_parameters_module(
                    instance, parameters.create_provider(scope=abi.PARAMETER_SCOPE)
                ),
                rt.create_hal_module(instance, self._device.hal),
                module,
            ]
            self._context = _Held(rt.VmContext(instance, modules), self._device)
        except (*_IREE_ERRORS, OSError) as error:
            if isinstance(error, PermissionError):
                raise BundleError(f"Cannot read {error.filename}. Ask its owner for permission.") from None
            raise _out_of_memory(error) or BundleError(
                f"IREE cannot load {vmfb.name} with {archive.name}: {_reason(error)}. Export the model again."
            ) from None
        self._functions = {name: module.lookup_function(name) for name in module.function_names}

    def call(self, name: str, *arguments: Any) -> Any:
        """Arguments are integers or device values. One result is returned bare, and several as a list."""
        self._enter()
        given, results = rt.VmVariantList(len(arguments)), rt.VmVariantList(3)
        for argument in arguments:
            if isinstance(argument, _Held):
                given.push_ref(argument.object)
            else:
                given.push_int(argument)
        # IREE's caller, once woken, spins until the worker that woke it has moved on. If it has preempted
        # that worker, it spins for a whole time slice. A thread under SCHED_BATCH preempts nobody.
        deferring = self.on_cpu and _HAS_POLICIES and _switch_policy(os.SCHED_OTHER, os.SCHED_BATCH)
        try:
            self._context.object.invoke(self._functions[name], given, results)
        except _IREE_ERRORS as error:
            del given, results  # they hold buffers too
            raise _out_of_memory(error) or DeviceError(
                f"IREE failed in `{name}`: {_reason(error)}. Check the bundle with `kilnlm verify`."
            ) from None
        finally:
            if deferring:
                _switch_policy(os.SCHED_BATCH, os.SCHED_OTHER)
        views = [results.get_as_object(index, rt.HalBufferView) for index in range(len(results))]
        values = [_Held(view, self._device) for view in views]
        return values[0] if len(values) == 1 else values

    def upload(self, array: np.ndarray) -> Any:
        """An int32 array as a device value."""
        self._enter()
        if not self.on_cpu and 4 * array.size <= _ARGUMENT_BYTES:
            return self._lend(array)
        view = self._device.hal.allocator.allocate_buffer_copy(
            memory_type=rt.MemoryType.DEVICE_LOCAL,
            allowed_usage=rt.BufferUsage.DEFAULT,
            device=self._device.hal,
            buffer=np.ascontiguousarray(array, np.int32),
            element_type=rt.HalElementType.INT_32,
        )
        return _Held(view, self._device)

    def download(self, value: Any) -> np.ndarray:
        self._enter()
        view = value.object
        buffer = view if self.on_cpu else self._copy_to_host(view.get_buffer())
        # Not `asarray` or `to_host`: on IREE 3.11 they never let go of the buffer.
        dtype = rt.HalElementType.map_to_dtype(view.element_type)
        return np.frombuffer(buffer.map(), dtype, math.prod(view.shape)).reshape(view.shape).copy()

    def size_of(self, state: Any) -> int:
        return state.object.shape[0]

    def _lend(self, array: np.ndarray) -> _Lent:
        """The GPU reads a small argument from pinned memory, which spares an allocation and a copy."""
        spare = self._spare_arguments
        buffer = spare.pop() if spare else self._pin(_ARGUMENT_BYTES)
        np.frombuffer(buffer.object.map(), np.int32, array.size)[:] = array.ravel()
        view = rt.HalBufferView(buffer.object, array.shape, rt.HalElementType.INT_32)
        return _Lent(view, self._device, buffer, spare)

    def _pin(self, size: int) -> _Held:
        memory = rt.MemoryType.HOST_LOCAL | rt.MemoryType.HOST_CACHED | rt.MemoryType.DEVICE_VISIBLE
        usage = rt.BufferUsage.DEFAULT | rt.BufferUsage.MAPPING
        return _Held(self._device.hal.allocator.allocate_buffer(memory, usage, size), self._device)

    def _copy_to_host(self, source: Any) -> Any:
        hal, size = self._device.hal, source.byte_length()
        # Pinning new memory takes longer than a small model's step, so small results share one buffer.
        self._pinned = self._pinned or self._pin(_PINNED_BYTES)
        target = (self._pinned if size <= _PINNED_BYTES else self._pin(size)).object
        copied = hal.create_semaphore(0)
        hal.queue_copy(source, target, [], [(copied, 1)])
        copied.wait(1)
        return target

    def _enter(self) -> None:
        if not self.on_cpu:
            cuda.bind_thread()


def _open_device(device: str, threads: int) -> Any:
    if device == "cpu":
        # A driver reads this when it is made, so each module gets a driver of its own.
        rt.flags.parse_flags(f"--task_topology_group_count={threads}")
    try:
        return rt._binding.create_hal_driver(
            "local-task" if device == "cpu" else device
        ).create_default_device()
    except _IREE_ERRORS as error:
        raise _out_of_memory(error) or DeviceError(
            f"IREE cannot open the {device} device: {_reason(error)}. Check its driver or use another target."
        ) from None


def _switch_policy(old: int, new: int) -> bool:
    """Change this thread's scheduling policy, if it is `old` and the system allows that."""
    try:
        if os.sched_getscheduler(0) != old:
            return False
        os.sched_setscheduler(0, new, os.sched_param(0))
    except OSError:
        return False
    return True


def _reason(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:400].rstrip("; ")


def _out_of_memory(error: Exception) -> DeviceMemoryError | None:
    if not isinstance(error, MemoryError) and not any(sign in str(error) for sign in _NO_MEMORY):
        return None
    return DeviceMemoryError(
        f"The device has too little memory: {_reason(error)}. "
        "Free some, or use a smaller --context or a smaller quantisation."
    )
