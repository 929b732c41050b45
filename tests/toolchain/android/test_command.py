"""`kilnlm android`, against a stand-in for adb that runs the pushed folder under qemu."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kilnlm.cli.android import android
from kilnlm_runtime.errors import BundleError, ContextFullError, DeviceError, UsageError
from kilnlm_runtime.tokenizer.tokenizer import Tokenizer
from kilnlm_toolchain.android import runner
from kilnlm_toolchain.android.adb import Phone
from kilnlm_toolchain.android.cores import choose_cores
from tests.support.emulation import CPUS, Emulated
from tests.support.needs import require_program

pytestmark = pytest.mark.large

BASELINE = "Features\t: fp asimd evtstrm aes crc32"
CORES = {
    "android-arm64": [BASELINE, f"{BASELINE} asimddp"],  # every core must have a feature
    "android-arm64-dotprod": [f"{BASELINE} asimddp"] * 2,
    "android-arm64-i8mm": [f"{BASELINE} asimddp i8mm"] * 2,
    "android-x86-64": ["flags\t\t: sse2 ssse3 sse4_1 sse4_2 popcnt"],
}


class StandIn:
    def __init__(self, folder):
        self.folder, self.files = folder, folder / "tmp/kilnlm"
        self.describe()

    def describe(self, target="android-arm64-dotprod", **changes):
        abi, architecture = ("x86_64", "x86_64") if "x86" in target else ("arm64-v8a", "aarch64")
        qemu = f"{require_program(f'qemu-{architecture}')} -cpu {CPUS[target]}"
        phone = {"devices": {"A1": "device"}, "abi": abi, "cores": CORES[target], "capacity": 1 << 30}
        phone["memory"] = 1 << 30
        (self.folder / "phone.json").write_text(json.dumps(phone | {"qemu": qemu} | changes))

    def take_pushed(self):
        log = self.folder / "pushed.log"
        names = log.read_text().split() if log.exists() else []
        log.unlink(missing_ok=True)
        return names


@pytest.fixture(autouse=True)
def phone(tmp_path_factory, monkeypatch):
    """Its `adb` comes first on PATH, so no test can reach a real one."""
    folder, script = tmp_path_factory.mktemp("phone"), Path(__file__).parents[2] / "support/stand_in_adb.py"
    (folder / "adb").write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "{script}" "$@"\n')
    (folder / "adb").chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("STAND_IN_PHONE", str(folder))
    for name in ("ANDROID_SERIAL", "ANDROID_HOME"):
        monkeypatch.delenv(name, raising=False)
    return StandIn(folder)


@pytest.fixture
def bundle(every_format):
    return every_format.path


@pytest.mark.parametrize("target", CORES)
def test_the_phone_runs_its_best_tier_and_prints_text_and_a_rate(every_format, phone, tmp_path, target):
    phone.describe(target)
    command = [
        sys.executable,
        "-m",
        "kilnlm",
        "android",
        every_format.path,
        "HELLO",
        "-n",
        "24",
    ]
    done = subprocess.run(command, capture_output=True)
    assert done.returncode == 0, done.stderr
    tokenizer = Tokenizer.load(every_format.path, every_format.manifest.tokenizer)
    expected = Emulated(every_format, target, tmp_path).generate(tokenizer.encode("HELLO"), 24)
    assert done.stdout.decode() == tokenizer.decode(expected) + "\n"
    assert f"Running {target} on A1" in done.stderr.decode()
    rates = rb"load: \S+ s; prefill: 5 tokens, \S+ tokens/s; decode: \d+ tokens, (\S+ tokens/s|too short)"
    assert re.search(rates, done.stderr)
    assert [path.name for path in phone.files.glob("*.vmfb")] == [f"{target}.vmfb"]


def test_only_what_the_phone_lacks_is_pushed_again(bundle, phone):
    android(bundle, "HI", max_tokens=1)
    assert {"model.irpa", "iree-run-module", "libc.so.6", "LICENSE.LGPL-2.1"} < set(phone.take_pushed())
    android(bundle, "HI", max_tokens=1)
    assert phone.take_pushed() == ["prompt.bin"]
    (phone.files / "libm.so.6").unlink()
    android(bundle, "HI", max_tokens=1, target="android-arm64")
    assert phone.take_pushed() == ["libm.so.6", "android-arm64.vmfb", "SHA256SUMS", "prompt.bin"]


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"devices": {}}, {}, "No phone is attached"),
        ({"devices": {"A1": "device", "B2": "device"}}, {}, "Several devices are attached: A1, B2.*--serial"),
        ({}, {"serial": "B2"}, "No device has the serial 'B2'. Choose from: A1"),
        ({"devices": {"A1": "unauthorized"}}, {}, "unauthorized.*allow USB debugging"),
        ({"abi": "armeabi-v7a"}, {}, "armeabi-v7a.*64-bit"),
        ({}, {"target": "android-arm64-i8mm"}, "needs i8mm.*--target android-arm64"),
        ({}, {"target": "android-x86-64"}, "needs x86_64"),
        ({"capacity": 1 << 20}, {}, "storage is full.*1.0 MiB is free"),
        ({"memory": 64 << 20}, {}, r"needs 1\d\d MiB of memory, and A1 has 64 MiB"),
    ],
)
def test_a_phone_that_will_not_do_is_refused_before_any_push(bundle, phone, changes, options, message):
    phone.describe(**changes)
    with pytest.raises(DeviceError, match=message):
        android(bundle, "HI", **options)
    assert phone.take_pushed() == []


def test_a_push_that_fills_the_disk_is_an_error_and_is_repaired_next_time(bundle, phone, capsys):
    serial = "adb-B2 (2)._adb-tls-connect._tcp"
    two = {"A1": "offline", serial: "device"}
    android(bundle, "HI", max_tokens=1)
    expected, size = capsys.readouterr().out, sum(path.stat().st_size for path in phone.files.iterdir())
    shutil.rmtree(phone.files)
    phone.describe(devices=two, capacity=size - 500_000, claimed_free=1 << 30)
    with pytest.raises(DeviceError, match="storage is full"):
        android(bundle, "HI", serial=serial)
    phone.describe(devices=two)
    android(bundle, "HI", max_tokens=1, serial=serial)
    assert capsys.readouterr().out == expected


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"cores": CORES["android-arm64-i8mm"]}, "lacks an instruction"),
        ({"qemu": "sh -c 'kill -9 $$'"}, "ran out of memory"),
        ({"qemu": "false"}, "could not run the model"),
        ({"qemu": "true"}, "gave no tokens"),
    ],
)
def test_a_runner_that_fails_is_an_error_that_names_the_cause(bundle, phone, changes, cause):
    phone.describe("android-arm64", **changes)
    with pytest.raises(DeviceError, match=cause):
        android(bundle, "HI")


@pytest.mark.parametrize(
    ("speeds", "count", "chosen"),
    [
        ({"cpu_capacity": [280] * 3 + [811] * 4 + [1024]}, None, [3, 4, 5, 6, 7]),
        ({"cpu_capacity": [280] * 3 + [811] * 4 + [1024]}, 2, [3, 7]),
        ({"cpu_capacity": [765] * 6 + [1024] * 2}, None, list(range(8))),
        ({"cpufreq/cpuinfo_max_freq": [2400000] * 4 + [1800000] * 4}, None, [0, 1, 2, 3]),
        ({"cpufreq/cpuinfo_max_freq": [1800000] * 8}, None, list(range(8))),
        ({}, None, list(range(8))),
    ],
)
def test_the_little_cores_are_left_out(phone, speeds, count, chosen):
    phone.describe(cores=[BASELINE] * 8, speeds=speeds)
    assert choose_cores(Phone(), count) == chosen
    with pytest.raises(UsageError, match="has 8 cores"):
        choose_cores(Phone(), 9)


def test_a_chat_runs_on_the_fast_core(every_format, phone, tmp_path, capsys):
    phone.describe(speeds={"cpu_capacity": [200, 1024]})
    android(every_format.path, "HI", as_chat=True, max_tokens=6)
    tokenizer = Tokenizer.load(every_format.path, every_format.manifest.tokenizer)
    prompt = tokenizer.encode_chat([{"role": "user", "content": "HI"}])
    expected = Emulated(every_format, "android-arm64-dotprod", tmp_path).generate(prompt, 6)
    assert capsys.readouterr().out == tokenizer.decode(expected) + "\n"
    assert "--task_topology_cpu_ids=1 " in (phone.folder / "commands.log").read_text()


def test_no_adb(bundle, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(DeviceError, match="no `adb` on PATH"):
        android(bundle, "HI")


def test_missing_libraries_name_their_packages(bundle, monkeypatch, tmp_path):
    monkeypatch.setattr(runner, "_SYSTEM", tmp_path)
    with pytest.raises(DeviceError, match="apt-get install libc6"):
        android(bundle, "HI")


def test_a_bundle_or_prompt_that_will_not_do(bundle, tiny_bundle, phone, tmp_path):
    with pytest.raises(UsageError, match="no Android target"):
        android(tiny_bundle, "HI")
    with pytest.raises(ContextFullError):
        android(bundle, "#" * 300)
    archive = shutil.copytree(bundle, tmp_path / "damaged") / "model.irpa"
    archive.write_bytes(archive.read_bytes()[:-1] + b"!")
    with pytest.raises(BundleError, match=r"model\.irpa"):
        android(archive.parent, "HI")
    assert phone.take_pushed() == []


def test_the_folder_can_be_written_without_a_phone(bundle, tmp_path):
    android(bundle, output=tmp_path / "folder")
    subprocess.run(["sha256sum", "--check", "--quiet", "SHA256SUMS"], cwd=tmp_path / "folder", check=True)
    assert sorted(path.stem for path in tmp_path.glob("folder/*.vmfb")) == sorted(CORES)[:3]
    with pytest.raises(UsageError, match="exists"):
        android(bundle, output=tmp_path / "folder")
