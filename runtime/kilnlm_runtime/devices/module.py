"""One module, loaded with its weights on one device."""

import math
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from typing import Any

import iree.runtime as rt
import numpy as np

from kilnlm_runtime.bundle import abi
from kilnlm_runtime.bundle.split import DIRECTORY
from kilnlm_runtime.devices import device_named, host
from kilnlm_runtime.devices.interface import Device
from kilnlm_runtime.devices.lifetime import IREE_ERRORS, Held, out_of_memory, reason
from kilnlm_runtime.devices.ngrams import NGramFile
from kilnlm_runtime.devices.placed import Placed
from kilnlm_runtime.devices.placement import Placement
from kilnlm_runtime.errors import BundleError, DeviceError, UsageError

_UNWATCHED = nullcontext()
_dtype_of = cache(rt.HalElementType.map_to_dtype)


def runtime_version() -> str:
    return metadata.version("iree-base-runtime")


def _most_rows(arguments: tuple[Any, ...]) -> int:
    """An entry point that runs steps has its rows, or its tokens, along its first argument's last axis."""
    return arguments[0].object.shape[-1] if arguments and isinstance(arguments[0], Held) else 0


class LoadedModule:
    def __init__(
        self,
        vmfb: Path,
        *archives: Path,
        device: str = "cpu",
        threads: int | None = None,
        ngrams: NGramFile | None = None,
        budget: int | None = None,
        placement: Placement | None = None,
        host_module: "LoadedModule | None" = None,
    ) -> None:
        """It keeps to a `budget` of its device's memory. The last two are for a split module."""
        if threads is not None and not 1 <= threads <= abi.MAX_THREADS:
            raise UsageError(f"Cannot run on {threads} threads. Choose from 1 to {abi.MAX_THREADS}.")
        self._device: Device | None = device_named(device)(
            threads or min(host.default_threads(), abi.MAX_THREADS)
        )
        self.ngrams = ngrams
        self.allowance: Callable[[], float] = lambda: math.inf  # the bytes that its user may still take
        self._withheld = 0 if budget is None else max(self.device.free_memory() - budget, 0)
        self.placed: Placed | None = None
        owner, instance, parameters = self.device.owner, rt.VmInstance(), rt.ParameterIndex()
        try:
            for archive in archives:
                archive.open("rb").close()  # IREE would not say why it cannot
                self.device.add_archive(parameters, archive)
            if ngrams:
                self.device.add_ngrams(parameters, ngrams)
            module = rt.VmModule.copy_buffer(instance, code := vmfb.read_bytes())
            self.device.prepare(code)
            if placement:
                _, start = dict(parameters.items())[placement.split.parameter].file_storage
                serve = partial(host_module.call, "serve") if host_module else None
                self.placed = Placed(self.device, archives[0], start, placement, serve)
                weakref.finalize(self, self.placed.close)
                parameters.add_buffer(DIRECTORY, self.placed.directory)
            owner.kept += [module, parameters]
            provider = parameters.create_provider(scope=abi.PARAMETER_SCOPE)
            imported = (
                rt.create_io_parameters_module(instance, provider),
                rt.create_hal_module(instance, owner.hal),
            )
            self._context = Held(
                rt.VmContext(instance, [*imported, *self.device.modules(instance), module]), owner
            )
        except (*IREE_ERRORS, OSError) as error:
            if isinstance(error, PermissionError):
                raise BundleError(f"Cannot read {error.filename}. Ask its owner for permission.") from None
            raise out_of_memory(error) or BundleError(
                f"IREE cannot load {vmfb.name} with its weights: {reason(error)}. Export the model again."
            ) from None
        self._functions = {name: module.lookup_function(name) for name in module.function_names}

    @property
    def device(self) -> Device:
        if self._device is None:
            raise UsageError("The model has been closed. Load it again.")
        return self._device

    def close(self) -> None:
        """Its memory is freed with the last of its values."""
        if self._device:
            self._device, self._functions, self.ngrams = None, {}, None
            del self._context
            if self.placed:
                self.placed.close()

    def free_memory(self) -> int:
        return int(min(self.device.free_memory() - self._withheld, self.allowance()))

    def upload(self, array: np.ndarray) -> Held:
        return self.device.upload(array)

    def call(self, name: str, *arguments: Any) -> Any:
        """Arguments are integers or device values. One result is returned bare, and several as a list."""
        device = self.device
        with (
            self.ngrams.unchanged() if self.ngrams else _UNWATCHED,
            device.calling(),
            self.placed.calling(_most_rows(arguments)) if self.placed else _UNWATCHED,
        ):
            given, results = rt.VmVariantList(len(arguments)), rt.VmVariantList(3)
            for argument in arguments:
                if isinstance(argument, Held):
                    given.push_ref(argument.object)
                else:
                    given.push_int(argument)
            try:
                self._context.object.invoke(self._functions[name], given, results)
            except IREE_ERRORS as error:
                del given, results  # they hold buffers too
                raise out_of_memory(error) or DeviceError(
                    f"IREE failed in `{name}`: {reason(error)}. Check the bundle with `kilnlm verify`."
                ) from None
        values = [
            Held(results.get_as_object(at, rt.HalBufferView), device.owner) for at in range(len(results))
        ]
        return values[0] if len(values) == 1 else values

    def download(self, value: Held) -> np.ndarray:
        # Not `asarray` or `to_host`: on IREE 3.11 they never let go of the buffer.
        view = value.object
        return np.ndarray(view.shape, _dtype_of(view.element_type), self.device.readable(view).map()).copy()

    def size_of(self, state: Held) -> int:
        return state.object.shape[0]
