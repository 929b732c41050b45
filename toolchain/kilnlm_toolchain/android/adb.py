"""One attached phone, through the `adb` program."""

import os
import re
import shutil
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from kilnlm_runtime.errors import DeviceError, DeviceMemoryError

_ARCHITECTURES = {"arm64-v8a": "aarch64", "x86_64": "x86_64"}
_SHOWN_CHARACTERS = 600
# As a shell reports SIGILL, and the SIGKILL of a system that is short of memory.
_ILLEGAL_INSTRUCTION, _KILLED = 132, 137


class Phone:
    def __init__(self, serial: str | None = None) -> None:
        """With no `serial`, the one in ANDROID_SERIAL, or else the only one attached."""
        self._adb = _find_adb()
        listing = self._run("list devices", "devices").partition("List of devices attached")[2]
        # A tab ends the serial, which may hold spaces.
        states = dict(line.split("\t", 1) for line in listing.splitlines() if "\t" in line)
        self.serial = _choose(states, serial or os.environ.get("ANDROID_SERIAL"))

    def architecture(self) -> str:
        name = self.shell("getprop ro.product.cpu.abi", "read the phone's ABI").strip()
        if name not in _ARCHITECTURES:
            raise DeviceError(
                f"{self.serial} runs {name or 'an unknown ABI'}. Use a phone with 64-bit Android "
                f"({' or '.join(_ARCHITECTURES)})."
            )
        return _ARCHITECTURES[name]

    def available_memory(self) -> int | None:
        """None if the phone does not say."""
        listing = self.shell("cat /proc/meminfo || true", "read the phone's free memory")
        return int(found[1]) << 10 if (found := re.search(r"MemAvailable:\s*(\d+)", listing)) else None

    def free_bytes(self, folder: str) -> int | None:
        """None if `df` does not say."""
        columns = self.shell(f"df -k {folder} || true", "read the phone's free space").split()
        return int(columns[-3]) * 1024 if len(columns) > 3 and columns[-3].isdecimal() else None

    def shell(self, command: str, purpose: str) -> str:
        return self._run(purpose, "-s", self.serial, "shell", command)

    def timed_shell(self, command: str, purpose: str) -> dict[str, float]:
        """Each line of output, with the seconds until it came."""
        started, lines = time.perf_counter(), self._lines(purpose, "-s", self.serial, "shell", command)
        return {line.strip(): time.perf_counter() - started for line in lines}

    def push(self, files: Sequence[Path], folder: str) -> None:
        self._run("copy files to the phone", "-s", self.serial, "push", *map(str, files), f"{folder}/")

    def _run(self, purpose: str, *arguments: str) -> str:
        return "".join(self._lines(purpose, *arguments))

    def _lines(self, purpose: str, *arguments: str) -> Iterator[str]:
        """As they come, errors included."""
        with subprocess.Popen(
            [self._adb, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        ) as process:
            said = ""
            for line in process.stdout or ():
                said += line
                yield line
        if process.returncode:
            raise _failure(purpose, process.returncode, said)


def _failure(purpose: str, status: int, said: str) -> DeviceError:
    if "No space left" in said:
        return disk_full("a file did not fit")
    if status == _KILLED or "RESOURCE_EXHAUSTED" in said:
        return DeviceMemoryError(
            "The phone ran out of memory. Close other apps, or use a smaller model or quantisation."
        )
    if status == _ILLEGAL_INSTRUCTION or "Illegal instruction" in said or "this CPU lacks" in said:
        return DeviceError(
            "The phone's CPU lacks an instruction that the module uses. Try --target android-arm64."
        )
    reason = said.strip()[-_SHOWN_CHARACTERS:] or "it gave no reason"
    return DeviceError(
        f"adb could not {purpose} (status {status}): {reason}\nCheck that the phone is still attached."
    )


def disk_full(detail: str) -> DeviceError:
    return DeviceError(f"The phone's storage is full: {detail}. Free some space, or use a smaller model.")


def _find_adb() -> str:
    sdk = os.environ.get("ANDROID_HOME")
    if found := shutil.which("adb") or (sdk and shutil.which("adb", path=Path(sdk, "platform-tools"))):
        return found
    raise DeviceError("There is no `adb` on PATH. Install Android's platform tools, or set ANDROID_HOME.")


def _choose(states: dict[str, str], serial: str | None) -> str:
    if not states:
        raise DeviceError("No phone is attached. Connect one, and turn on USB debugging in its settings.")
    attached = ", ".join(states)
    if not serial and len(states) > 1:
        raise DeviceError(f"Several devices are attached: {attached}. Choose one with --serial.")
    serial = serial or next(iter(states))
    if serial not in states:
        raise DeviceError(f"No device has the serial {serial!r}. Choose from: {attached}.")
    if states[serial].strip() != "device":
        raise DeviceError(
            f"adb reports {serial} as {states[serial].strip()!r}. "
            "Unlock the phone and allow USB debugging, or plug it in again."
        )
    return serial
