"""Loading for a GPU, against stand-ins for NVIDIA's driver and for a module."""

import ctypes

import msgspec
import numpy as np
import pytest

from kilnlm_runtime.bundle.manifest import Module, Plan
from kilnlm_runtime.devices import cuda
from kilnlm_runtime.engine.engine import Engine, sequence_rows
from kilnlm_runtime.errors import DeviceError, DeviceMemoryError

PLAN = Plan((), 512, 1 << 20, 1 << 20, 1, 1, {}, {"driver_version": 12000, "shared_bytes": 227 << 10})
MODULE = Module("cuda", ("sm_90",), "a.mlir", "a.vmfb", "a.irpa", "a.json", PLAN)


@pytest.fixture
def install(monkeypatch):
    def install(status=0, level=90, version=12080, memory=80 << 30, shared=227 << 10):
        def answer(pointer, value):
            pointer._obj.value = value

        class Driver:
            def cuInit(self, flags):
                return status

            def cuDeviceGet(self, pointer, ordinal):
                answer(pointer, 0)

            def cuDeviceGetName(self, name, length, device):
                name.value = b"Some GPU"

            def cuDeviceGetAttribute(self, pointer, attribute, device):
                answer(pointer, {75: level // 10, 76: level % 10, 97: shared}[attribute])

            def cuDeviceTotalMem_v2(self, pointer, device):
                answer(pointer, memory)

            def cuDriverGetVersion(self, pointer):
                answer(pointer, version)

        monkeypatch.setattr(ctypes, "CDLL", lambda name: Driver())

    return install


def test_a_suitable_gpu_passes(install):
    install(level=100)
    cuda.check(MODULE, 16 << 30)
    assert cuda.cuda_level() == 100


@pytest.mark.parametrize(
    ("driver", "message"),
    [
        ({"status": 100}, "finds no GPU"),
        ({"status": 803}, "fails in cuInit with error 803"),
        ({"version": 11080}, "CUDA 12.0 or later, and this one is for 11.8. Upgrade"),
        ({"level": 61}, "need sm_70 or later, and the Some GPU is sm_61. Export the model with --target cpu"),
        ({"level": 86}, "sm_90 or later, and the Some GPU is sm_86"),
        ({"level": 120, "shared": 99 << 10}, "227 KiB of shared memory"),
        ({"memory": 12 << 30}, "16.5 GiB of GPU memory, and the Some GPU has 12.0"),
    ],
)
def test_each_obstacle_is_named(install, driver, message):
    install(**driver)
    with pytest.raises(DeviceError, match=message):
        cuda.check(MODULE, 16 << 30)


def test_a_module_with_wgmma_runs_only_on_its_own_level(install):
    module = msgspec.structs.replace(MODULE, plan=msgspec.structs.replace(PLAN, options={"only_level": 90}))
    install(level=90)
    cuda.check(module, 0)
    install(level=100)
    with pytest.raises(DeviceError, match=r"only on sm_90, and the Some GPU is sm_100\. Export"):
        cuda.check(module, 0)


class CrampedModule:
    """Has room for two slots, but not for the GEMMs' scratch."""

    upload = download = staticmethod(np.asarray)

    def __init__(self):
        self.calls = []

    def call(self, name, first, *rest):
        self.calls.append((name, first.shape[1] if rest else first))
        if name == "new_state" or (name == "new_lean_state" and first > 2):
            raise DeviceMemoryError("too little memory")
        return [[0], "state"] if rest else "state"


def cramped_engine():
    plan = msgspec.structs.replace(PLAN, entry_points=("new_state", "new_lean_state", "prefill"))
    return Engine(CrampedModule(), plan, vocab=10, context=100, seq=10)


def test_without_scratch_there_is_one_notice_and_no_retry():
    engine = cramped_engine()
    with pytest.warns(UserWarning, match="no room for the GEMMs' scratch") as notices:
        engine.reserve(1)
        engine.reserve(2)
        engine.prefill(sequence_rows([1] * 11))
    assert len(notices) == 1
    assert engine.module.calls == [
        ("new_state", 1),
        ("new_lean_state", 1),
        ("new_lean_state", 2),
        ("prefill", 8),
        ("prefill", 3),
    ]


def test_no_room_for_the_cache_is_an_error():
    engine = cramped_engine()
    with pytest.raises(DeviceMemoryError):
        engine.reserve(3)
    assert engine.chunk == PLAN.chunk


def test_no_driver(monkeypatch):
    monkeypatch.setattr(cuda, "_LIBRARY", "libno-such-driver.so")
    assert cuda.cuda_level() is None
    with pytest.raises(DeviceError, match="no NVIDIA driver"):
        cuda.check(MODULE, 0)
