"""The `large` tests here run on the device that KILNLM_VULKAN_DEVICE names."""

import os

import psutil
import pytest

from kilnlm_runtime.devices.vulkan.gpus import CHOICE, chosen_gpu
from tests.support.needs import require


def pytest_runtest_setup(item):
    if item.get_closest_marker("large") and item.config.getoption("--large"):
        require(os.environ.get(CHOICE), f"a device in {CHOICE}; run scripts/checks/vulkan.sh")
        slow = item.get_closest_marker("thorough") and "llvmpipe" in chosen_gpu().name
        if slow and not os.environ.get("KILNLM_VULKAN_THOROUGH"):
            pytest.skip("slow on a software device; set KILNLM_VULKAN_THOROUGH")


@pytest.fixture(scope="session")
def layer():
    if "VK_INSTANCE_LAYERS" in os.environ:  # the loader passes over a layer that it cannot load
        chosen_gpu()
        assert any("khronos_validation" in each.path for each in psutil.Process().memory_maps())


@pytest.fixture(autouse=True)
def validated(layer, capfd):
    yield
    said = "".join(capfd.readouterr())
    assert "Validation Error" not in said, said[:3000]
