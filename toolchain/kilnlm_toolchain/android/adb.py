"""One attached phone, through the `adb` program."""

import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from kilnlm_runtime import host
from kilnlm_runtime.errors import DeviceError

_ARCHITECTURES = {"arm64-v8a": "aarch64", "x86_64": "x86_64"}
_SHOWN_CHARACTERS = 600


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

    def features(self) -> frozenset[str]:
        return host.parse_cpu_features(self.shell("cat /proc/cpuinfo", "read the phone's CPU features"))

    def free_bytes(self, folder: str) -> int | None:
        """None if `df` does not say."""
        columns = self.shell(f"df -k {folder} || true", "read the phone's free space").split()
        return int(columns[-3]) * 1024 if len(columns) > 3 and columns[-3].isdecimal() else None

    def shell(self, command: str, purpose: str) -> str:
        return self._run(purpose, "-s", self.serial, "shell", command)

    def push(self, files: Sequence[Path], folder: str) -> None:
        self._run("copy files to the phone", "-s", self.serial, "push", *map(str, files), f"{folder}/")

    def _run(self, purpose: str, *arguments: str) -> str:
        result = subprocess.run(
            [self._adb, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if result.returncode == 0:
            return result.stdout
        said = (result.stderr.strip() or result.stdout.strip())[:_SHOWN_CHARACTERS]
        if "No space left" in result.stderr + result.stdout:
            raise disk_full("a file did not fit")
        raise DeviceError(
            f"adb could not {purpose} (status {result.returncode}): {said or 'it gave no reason'}\n"
            "Check that the phone is still attached, and that it has memory for the model."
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
