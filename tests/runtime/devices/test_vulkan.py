"""Which Vulkan device is chosen, and what is refused. tests/toolchain/backends/vulkan runs on one."""

from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from kilnlm_runtime.devices.vulkan import gpus
from kilnlm_runtime.devices.vulkan.device import Vulkan
from kilnlm_runtime.errors import DeviceError

GIB = 1 << 30
INTEGRATED, DISCRETE, SOFTWARE = 1, 2, 4


@dataclass(frozen=True)
class MadeUp(gpus.Gpu):
    def memory(self):
        return 8 * GIB, 8 * GIB


def made_up(name, type, *lacks):
    return MadeUp(0, name, "", type, lacks, 2 * GIB, None)


@pytest.fixture
def having(monkeypatch):
    monkeypatch.delenv(gpus.CHOICE, raising=False)
    return lambda *found: monkeypatch.setattr(gpus, "_gpus", lambda: found)


def test_the_best_that_will_work_is_chosen(having):
    others = made_up("soft", SOFTWARE), made_up("laptop", INTEGRATED), made_up("old", DISCRETE, "Vulkan 1.3")
    having(*others)
    assert gpus.chosen_gpu().name == "laptop"
    having(*others, made_up("card", DISCRETE))
    assert gpus.chosen_gpu().name == "card"


def test_software_is_used_only_by_name(having, monkeypatch):
    having(made_up("Soft Pipe", SOFTWARE))
    with pytest.raises(DeviceError, match="no GPU: Vulkan lists Soft Pipe"):
        gpus.chosen_gpu()
    monkeypatch.setenv(gpus.CHOICE, "pipe")
    assert gpus.chosen_gpu().name == "Soft Pipe"
    monkeypatch.setenv(gpus.CHOICE, "card")
    with pytest.raises(DeviceError, match="'card', but Vulkan lists Soft Pipe"):
        gpus.chosen_gpu()


def test_a_missing_feature_is_named(having):
    having(made_up("card", DISCRETE, "shaderInt64"))
    with pytest.raises(DeviceError, match="The card lacks shaderInt64"):
        gpus.chosen_gpu()


@pytest.mark.parametrize(
    ("weights", "largest", "message"),
    [
        (9, 1, r"9\.2 GiB of GPU memory, and the card has 8\.0"),
        (5, 3, r"3\.0 GiB in one allocation.* allows 2\.0"),
    ],
)
def test_a_model_that_does_not_fit_is_refused_with_the_sizes(having, weights, largest, message):
    having(made_up("card", DISCRETE))
    state, options = SimpleNamespace(bytes=lambda positions: 0), {"largest_parameter": largest * GIB}
    module = SimpleNamespace(plan=SimpleNamespace(scratch_bytes=0, state=state, options=options))
    with pytest.raises(DeviceError, match=message):
        Vulkan.check(module, weights * GIB)
