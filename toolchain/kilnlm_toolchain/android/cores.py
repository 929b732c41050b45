"""What a phone's cores can do, and which to run on."""

import re

from kilnlm_runtime.devices import host
from kilnlm_runtime.errors import UsageError
from kilnlm_toolchain.android.adb import Phone


def features(phone: Phone) -> frozenset[str]:
    """Those that every core has, under LLVM's names."""
    cpuinfo = phone.shell("cat /proc/cpuinfo", "read the phone's CPU features")
    cores = [host.llvm_features(line.split()) for line in re.findall(r"(?:flags|Features)\s*:(.*)", cpuinfo)]
    return frozenset.intersection(*cores) if cores else frozenset()


def choose_cores(phone: Phone, count: int | None = None) -> list[int]:
    """The `count` fastest, or else all but the little ones."""
    command = (
        "grep ^processor /proc/cpuinfo; cd /sys/devices/system/cpu && "
        "grep -H . cpu*/cpu_capacity cpu*/cpufreq/cpuinfo_max_freq 2>/dev/null; true"
    )
    listing = phone.shell(command, "read the phone's cores")
    online = [int(core) for core in re.findall(r"processor\s*:\s*(\d+)", listing)] or [0]
    capacity, frequency = (
        {int(core): int(value) for core, value in re.findall(rf"cpu(\d+)/{name}:(\d+)", listing)}
        for name in ("cpu_capacity", "cpufreq/cpuinfo_max_freq")
    )
    speed = {core: (capacity or frequency).get(core, 0) for core in online}
    if count is not None:
        if count > len(online):
            raise UsageError(f"{phone.serial} has {len(online)} cores. Choose --threads of at most that.")
        return sorted(sorted(online, key=lambda core: -speed[core])[:count])
    if capacity:
        return host.without_little_cores(speed)
    # A frequency says little of a core's speed, but the little ones have the lowest.
    return [core for core in online if speed[core] > min(speed.values())] or online
