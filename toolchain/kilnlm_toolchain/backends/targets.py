"""The machines that a module can be compiled for. Each backend's `targets` module lists its own."""

from dataclasses import replace
from importlib import import_module

from kilnlm_runtime import devices
from kilnlm_runtime.errors import UsageError
from kilnlm_toolchain.backends.target import Target

# A device's name stands for this machine's.
_LISTS = {device: import_module(f"kilnlm_toolchain.backends.{device}.targets") for device in devices.NAMES}
_FIXED = {target.name: target for own in _LISTS.values() for target in own.TARGETS}
TARGET_NAMES = tuple(_LISTS | _FIXED)


def resolve_target(name: str) -> Target:
    if name not in TARGET_NAMES:
        raise UsageError(f"There is no target {name!r}. Choose from: {', '.join(TARGET_NAMES)}.")
    return _FIXED.get(name) or replace(_LISTS[name].this_machine(), name=name)


def target_class(device: str) -> type[Target]:
    return type(_LISTS[device].TARGETS[0])
