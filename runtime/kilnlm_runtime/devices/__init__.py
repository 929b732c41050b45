"""The devices that run a module. Each has a folder here, whose `device.DEVICE` is an `interface.Device`."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kilnlm_runtime.bundle.manifest import Module
    from kilnlm_runtime.devices.interface import Device

NAMES = ("cpu", "cuda", "vulkan")


def device_name(architecture: str) -> str:
    """A GPU's architecture is its device's name. Any other is a processor's."""
    return architecture if architecture in NAMES else "cpu"


def device_named(name: str) -> "type[Device]":
    return import_module(f"{__name__}.{name}.device").DEVICE


def device_of(module: "Module") -> "type[Device]":
    return device_named(device_name(module.architecture))
