"""Stands in for `adb`, with a folder for a phone. Commands run in a real shell, and the runner under qemu.

STAND_IN_PHONE names the folder. Its `phone.json` describes the phone, and `pushed.log` records each push.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(os.environ["STAND_IN_PHONE"])
PHONE = json.loads((ROOT / "phone.json").read_text())


def local(text):
    for path in ("/data/local/tmp", "/proc/cpuinfo", "/proc/meminfo", "/sys/devices/system/cpu"):
        text = text.replace(path, f"{ROOT}/{Path(path).name}")
    return text


def free_bytes():
    return PHONE["capacity"] - sum(path.stat().st_size for path in ROOT.glob("tmp/*/*"))


def push(*sources, destination):
    for source in map(Path, sources):
        target = Path(local(destination), source.name)
        if source.stat().st_size > free_bytes():
            target.write_bytes(b"cut short")
            sys.exit(f"adb: error: failed to copy '{source}': remote write failed: No space left on device")
        shutil.copyfile(source, target)
        if source.name.startswith("ld-linux"):  # in place of the kernel, which cannot start a foreign program
            real = target.replace(ROOT / "loader")
            real.chmod(0o755)
            target.write_text(f'#!/bin/sh\nexec {PHONE["qemu"]} {real} "$@"\n')
        with (ROOT / "pushed.log").open("a") as log:
            print(source.name, file=log)


def shell(command):
    (ROOT / "cpuinfo").write_text("".join(f"processor\t: {n}\n{x}\n\n" for n, x in enumerate(PHONE["cores"])))
    (ROOT / "meminfo").write_text(f"MemFree: 1 kB\nMemAvailable: {PHONE['memory'] >> 10} kB\n")
    for name, values in PHONE.get("speeds", {}).items():
        for core, value in enumerate(values):
            (path := ROOT / f"cpu/cpu{core}/{name}").parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{value}\n")
    with (ROOT / "commands.log").open("a") as log:
        print(command, file=log)
    free = PHONE.get("claimed_free", free_bytes()) // 1024
    table = f"Filesystem 1K-blocks Used Available Use% Mounted on\n/dev/block/dm-5 1 1 {free} 50% /data"
    android = f"getprop() {{ echo {PHONE['abi']}; }}; df() {{ echo '{table}'; }}; "
    sys.exit(subprocess.run(["sh", "-c", f"{android}{local(command)}; exit $?"]).returncode)


match sys.argv[1:]:
    case ["devices"]:
        print("List of devices attached", *(f"{k}\t{v}" for k, v in PHONE["devices"].items()), "", sep="\n")
    case ["-s", serial, "push", *sources, destination] if PHONE["devices"].get(serial) == "device":
        push(*sources, destination=destination)
    case ["-s", serial, "shell", command] if PHONE["devices"].get(serial) == "device":
        shell(command)
    case _:
        sys.exit(f"adb: cannot do {sys.argv[1:]}")
