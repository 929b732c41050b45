"""What this machine can run."""

import functools
import os
import platform
import re
from pathlib import Path

from kilnlm_runtime.errors import DeviceError

# Linux's names for the features that LLVM spells differently.
_LLVM_NAMES = {
    "sse4_1": "sse4.1",
    "sse4_2": "sse4.2",
    "bmi1": "bmi",
    "avx512_vnni": "avx512vnni",
    "avx_vnni": "avxvnni",
    "asimd": "neon",
    "asimddp": "dotprod",
}


def architecture() -> str:
    machine = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)


def parse_cpu_features(cpuinfo: str) -> frozenset[str]:
    """The features that every core in a /proc/cpuinfo has, under LLVM's names."""
    cores = [
        {_LLVM_NAMES.get(name, name) for name in names.split()}
        for key, _, names in (line.partition(":") for line in cpuinfo.splitlines())
        if key.strip() in ("flags", "Features")
    ]
    return frozenset(set.intersection(*cores) if cores else ())


@functools.cache
def cpu_features() -> frozenset[str]:
    try:
        return parse_cpu_features(Path("/proc/cpuinfo").read_text())
    except OSError:
        raise DeviceError(
            "Cannot read the CPU's features from /proc/cpuinfo. Run kilnlm on Linux, WSL or in its container."
        ) from None


def default_threads() -> int:
    """One for each physical core that this process may use, as two on a core only contend for it."""
    cores = set()
    for cpu in os.sched_getaffinity(0):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.add(siblings.read_text() if siblings.exists() else str(cpu))
    quota = Path("/sys/fs/cgroup/cpu.max")
    allowed, period = quota.read_text().split() if quota.exists() else ("max", "")
    # Threads spin while they wait for each other, which would burn a container's CPU quota.
    return len(cores) if allowed == "max" else max(1, min(len(cores), int(allowed) // int(period)))


def cpu_name() -> str:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return names[0] if names else architecture()
