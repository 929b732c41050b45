"""Asks the Vulkan loader what IREE does not tell: limits, free memory, and the sizes of matrices."""

import ctypes
import os
import struct
import sys
from dataclasses import dataclass
from functools import cache

from kilnlm_runtime.devices.vulkan.contract import MATRICES, Matrices
from kilnlm_runtime.errors import DeviceError

CHOICE = "KILNLM_VULKAN_DEVICE"  # a part of a device's name
_PREFERRED = (2, 1, 3)  # of VkPhysicalDeviceType: discrete, integrated, virtual. The others are software.
_AMD_DRIVERS = (1, 2)  # of VkDriverId: AMD's own, and not Mesa's
_SHUFFLES, _DEVICE_LOCAL, _SUBGROUP_SCOPE = 0x10, 1, 3
_HALVES_TO_FLOATS = (0, 0, 1, 1)  # of VkComponentTypeKHR


@dataclass(frozen=True)
class Gpu:
    handle: int
    name: str
    uuid: str
    type: int
    lacks: tuple[str, ...]  # of what the shaders need
    largest_allocation: int
    matrices: Matrices | None

    def memory(self) -> tuple[int, int]:
        """The bytes of its largest heap, and how many of them this process could still take."""
        budget = _structure(1000237000)  # VkPhysicalDeviceMemoryBudgetPropertiesEXT
        has_budget = b"VK_EXT_memory_budget\0" in _extensions(self.handle)
        memory = _query("MemoryProperties2", self.handle, 1000059006, *[budget] * has_budget)
        heaps = [struct.unpack_from("QI", memory, 280 + 16 * at) for at in range(_word(memory, 276))]
        size, heap = max((size, at) for at, (size, flags) in enumerate(heaps) if flags & _DEVICE_LOCAL)
        allowed, used = struct.unpack_from("Q120xQ", budget, 16 + 8 * heap)
        return size, max((allowed or size) - used, 0)


def chosen_gpu() -> Gpu:
    """The one that CHOICE names, or else the best that has what the shaders need."""
    found, wanted = _gpus(), os.environ.get(CHOICE, "").casefold()
    names = f"Vulkan lists {', '.join(gpu.name for gpu in found) or 'no device'}"
    usable = [gpu for gpu in found if (wanted in gpu.name.casefold() if wanted else gpu.type in _PREFERRED)]
    if wanted and not usable:
        raise DeviceError(f"{CHOICE} is {wanted!r}, but {names}. Set it to a part of one's name.")
    if not usable:
        raise DeviceError(
            f"There is no GPU: {names}. Install the GPU's Vulkan driver, or use another target. "
            f"A software device is used only if {CHOICE} names it."
        )
    gpu = min(
        usable, key=lambda gpu: (bool(gpu.lacks), (*_PREFERRED, gpu.type).index(gpu.type), -gpu.memory()[0])
    )
    if gpu.lacks:
        raise DeviceError(
            f"The {gpu.name} lacks {', '.join(gpu.lacks)}. Upgrade its driver, or use another target."
        )
    return gpu


@cache
def _loader() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("vulkan-1.dll" if sys.platform == "win32" else "libvulkan.so.1")
    except OSError:
        raise DeviceError(
            "Vulkan's loader is not installed. "
            "Install the GPU's driver (on Debian, also libvulkan1), or use another target."
        ) from None


@cache
def _gpus() -> list[Gpu]:
    application = ctypes.create_string_buffer(struct.pack("IPPIPII", 0, 0, 0, 0, 0, 0, 1 << 22 | 3 << 12))
    request, instance = (
        struct.pack("IPIPIPIP", 1, 0, 0, ctypes.addressof(application), 0, 0, 0, 0),
        ctypes.c_void_p(),
    )
    if _loader().vkCreateInstance(request, None, ctypes.byref(instance)):
        return []
    handles, count = (ctypes.c_void_p * 64)(), ctypes.c_uint32(64)
    failed = _loader().vkEnumeratePhysicalDevices(instance, ctypes.byref(count), handles) < 0
    return [] if failed else [_described(instance, handle) for handle in handles[: count.value] if handle]


def _described(instance: ctypes.c_void_p, handle: int) -> Gpu:
    """Offsets are those of the structures in vulkan_core.h."""
    basic = ctypes.create_string_buffer(1024)
    _loader().vkGetPhysicalDeviceProperties(ctypes.c_void_p(handle), basic)
    name, type = basic.raw[20:276].split(b"\0")[0].decode(errors="replace"), _word(basic, 16)
    if _word(basic, 0) < 1 << 22 | 3 << 12:
        return Gpu(handle, name, "", type, ("Vulkan 1.3",), 0, None)
    of_1_1, of_1_2, of_1_3, features_of_1_2 = map(_structure, (50, 52, 54, 51))
    _query("Properties2", handle, 1000059001, of_1_1, of_1_2, of_1_3)
    features = _query("Features2", handle, 1000059000, features_of_1_2)
    needs = {
        "shaderInt64": _word(features, 176),
        "subgroup shuffles": _word(of_1_1, 72) & _SHUFFLES and _word(of_1_3, 16) >= 4,
        "32 KiB of shared memory": _word(basic, 512) >= 32 << 10,
        "workgroups of 256 threads": _word(basic, 528) >= 256,
    }
    # Before RDNA 3, which brought fast dot products of mixed signs, AMD's own drivers only emulate matrices.
    real = _word(of_1_2, 16) not in _AMD_DRIVERS or _word(of_1_3, 76)
    has_halves = _word(features_of_1_2, 44)
    sizes = _matrix_sizes(instance, handle) if real and has_halves else []
    matrices = next(
        (each for each in MATRICES if each.size in sizes and each.subgroup == _word(of_1_1, 64)), None
    )
    lacks, (largest,) = (
        tuple(need for need, met in needs.items() if not met),
        struct.unpack_from("Q", of_1_1, 104),
    )
    return Gpu(handle, name, of_1_1.raw[16:32].hex(), type, lacks, largest, matrices)


def _matrix_sizes(instance: ctypes.c_void_p, handle: int) -> list[int]:
    if b"VK_KHR_cooperative_matrix\0" not in _extensions(handle):
        return []
    address_of = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p)(
        ("vkGetInstanceProcAddr", _loader())
    )
    address = address_of(instance, b"vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR")
    layout, count = struct.Struct("IP9I4x"), ctypes.c_uint32(256)
    found = ctypes.create_string_buffer(layout.pack(1000506001, *[0] * 10) * count.value)
    ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3)(address)(handle, ctypes.byref(count), found)
    kinds = (kind[2:] for kind in layout.iter_unpack(found.raw[: layout.size * count.value]))
    return [kind[0] for kind in kinds if kind == (*kind[:1] * 3, *_HALVES_TO_FLOATS, 0, _SUBGROUP_SCOPE)]


@cache
def _extensions(handle: int) -> bytes:
    count = ctypes.c_uint32(1024)
    found = ctypes.create_string_buffer(260 * count.value)
    _loader().vkEnumerateDeviceExtensionProperties(ctypes.c_void_p(handle), None, ctypes.byref(count), found)
    return found.raw


def _structure(type: int) -> ctypes.Array:
    return ctypes.create_string_buffer(struct.pack("I", type), 1024)


def _query(name: str, handle: int, type: int, *chained: ctypes.Array) -> ctypes.Array:
    first = _structure(type)
    for before, after in zip([first, *chained], chained, strict=False):
        struct.pack_into("P", before, 8, ctypes.addressof(after))
    getattr(_loader(), f"vkGetPhysicalDevice{name}")(ctypes.c_void_p(handle), first)
    return first


def _word(structure: ctypes.Array, offset: int) -> int:
    return struct.unpack_from("I", structure, offset)[0]
