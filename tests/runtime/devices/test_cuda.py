"""Loading for a GPU, against stand-ins for NVIDIA's driver and for a module."""

import math

import msgspec
import pytest

from kilnlm_runtime.bundle.folder import Bundle
from kilnlm_runtime.bundle.manifest import Module, Plan
from kilnlm_runtime.bundle.state import Cache, SequenceState
from kilnlm_runtime.devices.cuda import driver
from kilnlm_runtime.devices.cuda.device import Cuda
from kilnlm_runtime.engine.engine import Engine, sequence_rows
from kilnlm_runtime.engine.loading import open_engine
from kilnlm_runtime.errors import DeviceError, DeviceMemoryError

OPTIONS = {"driver_version": 12000, "shared_bytes": 227 << 10}
PLAN = Plan((), 512, 1 << 20, 1 << 20, 1, 1, {}, 2, 64, SequenceState(64, (Cache(0, ((0, 64),)),)), OPTIONS)
MODULE = Module("cuda", ("sm_90",), "a.mlir", "a.vmfb", "a.irpa", {}, {}, PLAN)


@pytest.fixture
def install(monkeypatch):
    def install(status=0, level=90, version=12080, memory=80 << 30, shared=227 << 10, times_out=0):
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
                answer(pointer, {75: level // 10, 76: level % 10, 97: shared, 17: times_out}[attribute])

            def cuDeviceTotalMem_v2(self, pointer, device):
                answer(pointer, memory)

            def cuDriverGetVersion(self, pointer):
                answer(pointer, version)

        monkeypatch.setattr(driver, "_library", Driver)

    return install


def test_a_suitable_gpu_passes(install):
    install(level=100)
    Cuda.check(MODULE, 16 << 30)
    assert driver.first_level() == 100


@pytest.mark.parametrize(
    ("answers", "message"),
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
def test_each_obstacle_is_named(install, answers, message):
    install(**answers)
    with pytest.raises(DeviceError, match=message):
        Cuda.check(MODULE, 16 << 30)


@pytest.mark.parametrize(("times_out", "seconds"), [(0, math.inf), (1, 2.0)])
def test_the_driver_says_whether_there_is_a_watchdog(install, monkeypatch, times_out, seconds):
    install(times_out=times_out)
    monkeypatch.setattr(Cuda, "driver", "local-sync")
    assert Cuda(1).watchdog_seconds == seconds


def test_a_module_with_wgmma_runs_only_on_its_own_level(install):
    module = msgspec.structs.replace(MODULE, plan=msgspec.structs.replace(PLAN, options={"only_level": 90}))
    install(level=90)
    Cuda.check(module, 0)
    install(level=100)
    with pytest.raises(DeviceError, match=r"only on sm_90, and the Some GPU is sm_100\. Export"):
        Cuda.check(module, 0)


def cramped_engine(bundle, monkeypatch, lean_fits):
    """A CPU's module, on a device that has no room for the GEMMs' scratch."""
    engine, asked = open_engine(Bundle(bundle)), []
    call = engine.module.call

    def without_room(name, *arguments):
        if name == "new_pool" and asked.append(arguments[1]) is None and not (arguments[1] and lean_fits):
            raise DeviceMemoryError("too little memory")
        return call(name, *arguments)

    monkeypatch.setattr(engine.module, "call", without_room)
    plan = msgspec.structs.replace(engine.plan, entry_points=(*engine.plan.entry_points, "lean_generate"))
    return Engine(engine.module, plan, engine.vocab, engine.context, engine.seq), asked


def test_without_scratch_there_is_one_notice_and_no_retry(tiny_bundle, monkeypatch):
    engine, asked = cramped_engine(tiny_bundle, monkeypatch, lean_fits=True)
    with pytest.warns(UserWarning, match="no room for the GEMMs' scratch") as notices:
        engine.reserve(1)
        engine.reserve(2)
        engine.prefill(sequence_rows([1] * 11))
    assert len(notices) == 1 and engine.slots.lean
    assert asked[-1] == sum(asked) == 1


def test_no_room_for_the_cache_is_an_error(tiny_bundle, monkeypatch):
    engine, _ = cramped_engine(tiny_bundle, monkeypatch, lean_fits=False)
    with pytest.raises(DeviceMemoryError):
        engine.reserve(3)
    assert not engine.slots.lean


def test_no_driver(monkeypatch):
    monkeypatch.setattr(driver, "_LIBRARY", "libno-such-driver.so")
    monkeypatch.setattr(driver, "_library", driver._library.__wrapped__)
    assert driver.first_level() is None
    with pytest.raises(DeviceError, match="no NVIDIA driver"):
        Cuda.check(MODULE, 0)
