import errno
import os
from pathlib import Path

import psutil
import pytest

import kilnlm
from kilnlm_runtime.devices import host
from kilnlm_runtime.devices.cpu import archives
from kilnlm_runtime.devices.cuda import driver
from kilnlm_runtime.errors import DeviceMemoryError
from kilnlm_toolchain.backends.cpu.targets import CPU_TIERS
from kilnlm_toolchain.backends.targets import resolve_target


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Eight cores with two threads each. Returns a function that writes the cgroup's files."""
    monkeypatch.setattr(host, "_CGROUP", tmp_path)
    monkeypatch.setattr(host, "_CPUS", tmp_path)
    monkeypatch.setattr(host, "_PERFORMANCE_CORES", tmp_path / "performance")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    write({f"cpu{n}/topology/thread_siblings_list": f"{n % 8},{n % 8 + 8}" for n in range(16)})
    return write


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({}, 8),
        ({"performance": "0-4,5,8-13"}, 6),
        ({"performance": "0-1,8-9"}, 8),
        ({f"cpu{n}/cpu_capacity": 1024 if n % 8 < 3 else 300 for n in range(16)}, 3),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu.max": "250000 100000"}, 2),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 8),
        ({"cpu/cpu.cfs_quota_us": 150000, "cpu/cpu.cfs_period_us": 50000}, 3),
    ],
)
def test_threads_follow_the_cores_and_the_quota_of_either_cgroup_version(machine, files, threads):
    machine(files)
    assert host.default_threads() == threads


def test_threads_without_an_affinity_call(machine, monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity")
    assert host.default_threads() == psutil.cpu_count(logical=False)


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": 9000, "memory.stat": "anon 2000\nfile 6000"},
        {"memory/memory.limit_in_bytes": 9000, "memory/memory.stat": "total_cache 6000\ntotal_rss 2000"},
    ],
)
def test_memory_is_what_the_cgroup_has_left(machine, files):
    assert host.available_memory() > 1 << 20
    machine(files)
    assert host.available_memory() == 7000


def test_the_features_of_every_tier_are_seen_as_linux_sees_them():
    listed = host.llvm_features(Path("/proc/cpuinfo").read_text().split())
    wanted = {feature for tier in CPU_TIERS for feature in tier.features}
    assert host.cpu_features() & wanted == listed & wanted != set()


def test_a_gpu_older_than_the_kernels_is_sent_to_the_cpu(monkeypatch):
    monkeypatch.setattr(driver, "first_level", lambda: 61)
    with pytest.raises(kilnlm.UsageError, match=r"sm_61.*need sm_70.*--target cpu"):
        resolve_target("cuda")
    monkeypatch.setattr(driver, "first_level", lambda: 72)
    assert resolve_target("cuda").features == ("sm_70",)


@pytest.mark.parametrize(
    "error",
    [MemoryError(), OSError(errno.ENOMEM, os.strerror(errno.ENOMEM)), RuntimeError("can't start new thread")],
)
def test_too_little_memory_is_not_blamed_on_the_bundle(tiny_bundle, monkeypatch, error):
    def read(*_):
        raise error

    monkeypatch.setattr(archives, "read", read)
    with pytest.raises(DeviceMemoryError, match=r"too little memory.*Free some"):
        kilnlm.load(tiny_bundle)
