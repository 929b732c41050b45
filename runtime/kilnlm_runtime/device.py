"""One module loaded on one IREE device. This is the only place that touches IREE's runtime."""

from importlib import metadata
from pathlib import Path
from typing import Any

import iree.runtime as rt
import numpy as np

from kilnlm_runtime import abi, host
from kilnlm_runtime.errors import BundleError, DeviceError, UsageError

_IREE_ERRORS = (RuntimeError, ValueError, IndexError, NotImplementedError)


def runtime_version() -> str:
    return metadata.version("iree-base-runtime")


class _Value:
    """A buffer on a device. IREE crashes if one is freed after its device, as in a traceback it could be."""

    def __init__(self, view: Any, device: Any) -> None:
        self.view, self._device = view, device

    def __del__(self) -> None:
        self.view = None


class LoadedModule:
    def __init__(self, vmfb: Path, archive: Path, device: str = "cpu", threads: int | None = None) -> None:
        if threads is not None and not 1 <= threads <= abi.MAX_THREADS:
            raise UsageError(f"Cannot run on {threads} threads. Choose from 1 to {abi.MAX_THREADS}.")
        self.threads = threads or min(host.default_threads(), abi.MAX_THREADS)
        self._device = _open_device(device, self.threads)
        instance = rt.VmInstance()
        try:
            parameters = rt.ParameterIndex()
            parameters.load(str(archive))
            self._module = rt.VmModule.copy_buffer(instance, vmfb.read_bytes())
            modules = [
                rt.create_io_parameters_module(
                    instance, parameters.create_provider(scope=abi.PARAMETER_SCOPE)
                ),
                rt.create_hal_module(instance, self._device),
                self._module,
            ]
            self._context = rt.VmContext(instance, modules)
        except _IREE_ERRORS as error:
            raise _out_of_memory(error) or BundleError(
                f"IREE cannot load {vmfb.name} with {archive.name}: {_reason(error)}. Export the model again."
            ) from None
        self._functions = {name: self._module.lookup_function(name) for name in self._module.function_names}

    def call(self, name: str, *arguments: Any) -> Any:
        """Arguments are integers or device values. One result is returned bare, and several as a list."""
        given, results = rt.VmVariantList(len(arguments)), rt.VmVariantList(3)
        for argument in arguments:
            if isinstance(argument, _Value):
                given.push_ref(argument.view)
            else:
                given.push_int(argument)
        try:
            self._context.invoke(self._functions[name], given, results)
        except _IREE_ERRORS as error:
            del given, results  # they hold buffers too
            raise _out_of_memory(error) or DeviceError(
                f"IREE failed in `{name}`: {_reason(error)}. Check the bundle with `kilnlm verify`."
            ) from None
        views = [results.get_as_object(index, rt.HalBufferView) for index in range(len(results))]
        values = [_Value(view, self._device) for view in views]
        return values[0] if len(values) == 1 else values

    def upload(self, array: np.ndarray) -> Any:
        """An int32 array as a device value."""
        view = self._device.allocator.allocate_buffer_copy(
            memory_type=rt.MemoryType.DEVICE_LOCAL,
            allowed_usage=rt.BufferUsage.DEFAULT,
            device=self._device,
            buffer=np.ascontiguousarray(array, np.int32),
            element_type=rt.HalElementType.INT_32,
        )
        return _Value(view, self._device)

    def download(self, value: Any) -> np.ndarray:
        return np.array(rt.DeviceArray(self._device, value.view).to_host())


def _open_device(device: str, threads: int) -> Any:
    if device == "cpu":
        # A driver reads this when it is made, so each module gets a driver of its own.
        rt.flags.parse_flags(f"--task_topology_group_count={threads}")
    try:
        return rt._binding.create_hal_driver(
            "local-task" if device == "cpu" else device
        ).create_default_device()
    except _IREE_ERRORS as error:
        raise DeviceError(
            f"IREE cannot open the {device} device: {_reason(error)}. Check its driver, or use another target."
        ) from None


def _reason(error: Exception) -> str:
    return str(error).strip().splitlines()[0][:400]


def _out_of_memory(error: Exception) -> DeviceError | None:
    if "RESOURCE_EXHAUSTED" not in str(error) and "OUT_OF_MEMORY" not in str(error):
        return None
    return DeviceError(
        f"The device has too little memory: {_reason(error)}. "
        "Free some, export with a smaller --context, or use a smaller quantisation."
    )
