"""Ask NVIDIA's driver about the first GPU, and say why a module cannot run on it."""

import ctypes
import functools
from typing import NamedTuple

from kilnlm_runtime.bundle.manifest import Module
from kilnlm_runtime.errors import DeviceError

_LIBRARY = "libcuda.so.1"
_NO_DEVICE = 100  # a CUresult
_MAJOR, _MINOR, _SHARED_BYTES = 75, 76, 97  # of CUdevice_attribute
OLDEST_LEVEL = 70
_DRIVER_BYTES = 512 << 20  # about what the driver takes for a context and its code


class Device(NamedTuple):
    name: str
    level: int  # the compute capability, such as 90
    driver_version: int  # 12080 for CUDA 12.8
    memory_bytes: int
    shared_bytes: int  # the most for one block


def first_device() -> Device:
    try:
        driver = ctypes.CDLL(_LIBRARY)
    except OSError:
        raise DeviceError(
            f"There is no NVIDIA driver ({_LIBRARY} is missing). Install one, or export with --target cpu."
        ) from None

    def ask(function: str, *arguments: object) -> None:
        if status := getattr(driver, function)(*arguments):
            problem = "finds no GPU" if status == _NO_DEVICE else f"fails in {function} with error {status}"
            raise DeviceError(
                f"The NVIDIA driver {problem}. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES, "
                "or export with --target cpu."
            )

    def number(function: str, *arguments: int, type: type = ctypes.c_int) -> int:
        ask(function, ctypes.byref(answer := type()), *arguments)
        return answer.value

    ask("cuInit", 0)
    device, name = number("cuDeviceGet", 0), ctypes.create_string_buffer(256)
    ask("cuDeviceGetName", name, len(name), device)
    major, minor, shared = (
        number("cuDeviceGetAttribute", a, device) for a in (_MAJOR, _MINOR, _SHARED_BYTES)
    )
    memory = number("cuDeviceTotalMem_v2", device, type=ctypes.c_size_t)
    return Device(
        name.value.decode(errors="replace"), 10 * major + minor, number("cuDriverGetVersion"), memory, shared
    )


def bind_thread() -> None:
    """IREE makes its context current only on the thread that opened the device, but any thread may call."""
    driver, context = _primary_context()
    driver.cuCtxSetCurrent(context)


@functools.cache
def _primary_context() -> tuple[ctypes.CDLL, ctypes.c_void_p]:
    driver, device, context = ctypes.CDLL(_LIBRARY), ctypes.c_int(), ctypes.c_void_p()
    driver.cuDeviceGet(ctypes.byref(device), 0)
    driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
    return driver, context


def cuda_level() -> int | None:
    """The first GPU's compute capability, or None if there is no usable GPU."""
    try:
        return first_device().level
    except DeviceError:
        return None


def check(module: Module, archive_bytes: int) -> None:
    """Raise DeviceError unless the module can run on the first GPU, with one sequence in its cache."""
    device, plan = first_device(), module.plan
    remedy = "Export the model again on this machine, with --target cuda."
    if device.level < OLDEST_LEVEL:
        raise DeviceError(
            f"The CUDA kernels need sm_{OLDEST_LEVEL} or later, and the {device.name} is sm_{device.level}. "
            "Export the model with --target cpu."
        )
    if (only := _option(module, "only_level")) and device.level != only:
        raise DeviceError(f"It runs only on sm_{only}, and the {device.name} is sm_{device.level}. {remedy}")
    if device.level < (level := required_level(module)):
        raise DeviceError(
            f"It needs sm_{level} or later, and the {device.name} is sm_{device.level}. {remedy}"
        )
    driver, shared = (_option(module, name) for name in ("driver_version", "shared_bytes"))
    if device.driver_version < driver:
        raise DeviceError(
            f"It needs a driver for CUDA {_release(driver)} or later, and this one is for "
            f"{_release(device.driver_version)}. Upgrade the NVIDIA driver."
        )
    if device.shared_bytes < shared:
        raise DeviceError(
            f"It needs {shared >> 10} KiB of shared memory in a block, and the {device.name} has "
            f"{device.shared_bytes >> 10}. {remedy}"
        )
    needed = archive_bytes + plan.scratch_bytes + plan.state.bytes(1) + _DRIVER_BYTES
    if device.memory_bytes < needed:
        raise DeviceError(
            f"It needs {needed / 2**30:.1f} GiB of GPU memory, and the {device.name} has "
            f"{device.memory_bytes / 2**30:.1f}. Export a smaller quantisation, or with --target cpu."
        )


def required_level(module: Module) -> int:
    return max((int(f[3:]) for f in module.features if f.startswith("sm_") and f[3:].isdecimal()), default=0)


def _option(module: Module, name: str) -> int:
    value = module.plan.options.get(name)
    return value if isinstance(value, int) else 0


def _release(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"
