"""Gather `iree-run-module` and the libraries that it needs, with their licences.

The runner in IREE's Linux wheel is linked against glibc, which Android lacks. So it travels with glibc's
own loader and libraries, taken from Debian's or Ubuntu's packages.
"""

import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from kilnlm_runtime.bundle import abi
from kilnlm_runtime.devices import host
from kilnlm_runtime.errors import BundleError, DeviceError

Contents = dict[str, Path | bytes]  # a flat folder: each file's bytes, or where they are

SCRIPT = "run.sh"
_RUNNER = "iree-run-module"
_SYSTEM = Path("/usr")
_LOADERS = {"aarch64": "ld-linux-aarch64.so.1", "x86_64": "ld-linux-x86-64.so.2"}
_DEBIAN_NAMES = {"aarch64": "arm64", "x86_64": "amd64"}
_LIBRARIES = ("libc.so.6", "libm.so.6", "libdl.so.2", "libpthread.so.0", "libstdc++.so.6", "libgcc_s.so.1")
_LICENCES = ("Apache-2.0", "LGPL-2.1", "GPL-2", "GPL-3")
_NOTICE = """\
{runner} is from iree-base-runtime {version} (https://github.com/iree-org/iree), under the Apache
License 2.0 with LLVM exceptions.

libstdc++ and libgcc_s are from GCC, under the GPL 3 with the GCC Runtime Library Exception.
The loader and the other libraries are from the GNU C Library, under the LGPL 2.1 or later.
They are unchanged from the packages {packages}. `apt-get source` gives their source.

The files named LICENSE.* and COPYRIGHT.* hold the terms.
"""


def runner_files(architecture: str, iree_version: str, archive: str, wheels: Path) -> Contents:
    """Everything but the model. IREE's wheel is downloaded into `wheels`, unless it is there."""
    suffix = "" if architecture == host.architecture() else f"-{_DEBIAN_NAMES[architecture]}-cross"
    libc, gcc = f"libc6{suffix}", f"libstdc++6{suffix}"
    libraries = _SYSTEM / (f"{architecture}-linux-gnu/lib" if suffix else f"lib/{architecture}-linux-gnu")
    installed = {name: libraries / name for name in (_LOADERS[architecture], *_LIBRARIES)}
    installed |= {f"LICENSE.{name}": _SYSTEM / "share/common-licenses" / name for name in _LICENCES}
    installed |= {
        f"COPYRIGHT.{name}": _SYSTEM / "share/doc" / package / "copyright"
        for name, package in (("glibc", libc), ("gcc", gcc))
    }
    if missing := [path for path in installed.values() if not path.is_file()]:
        raise DeviceError(
            f"The phone's runner needs {missing[0]}, which is missing. On Debian or Ubuntu, run "
            f"`apt-get install {libc} {gcc}`. Elsewhere, use kilnlm's container, `scripts/container.sh`."
        )
    script = (
        f'cd "$(dirname "$0")" && exec ./{_LOADERS[architecture]} --library-path . ./{_RUNNER} \\\n'
        f'  --device=local-task --parameters={abi.PARAMETER_SCOPE}={archive} "$@"\n'
    )
    notice = _NOTICE.format(runner=_RUNNER, version=iree_version, packages=f"{libc} and {gcc}")
    runner = _read_runner(_wheel(architecture, iree_version, wheels))
    return {**installed, _RUNNER: runner, SCRIPT: script.encode(), "NOTICE": notice.encode()}


def loader_name(architecture: str) -> str:
    """The one file that must be executable."""
    return _LOADERS[architecture]


def _wheel(architecture: str, version: str, wheels: Path) -> Path:
    if not re.fullmatch(r"[0-9][0-9a-z.]*", version):
        raise BundleError(f"The bundle is damaged: {version!r} is no IREE version. Export the model again.")
    pattern = f"iree_base_runtime-{version}-*linux*_{architecture}.whl"
    if found := sorted(wheels.glob(pattern)):
        return found[0]
    wheels.mkdir(parents=True, exist_ok=True)
    wanted = ["--no-deps", "--only-binary=:all:", f"--platform=manylinux_2_28_{architecture}"]
    wanted += ["--python-version=3.11", f"iree-base-runtime=={version}"]  # the runner is alike for each
    with tempfile.TemporaryDirectory(dir=wheels) as partial:
        command = [sys.executable, "-m", "pip", "download", "--dest", partial, *wanted]
        result = subprocess.run(command, capture_output=True, text=True)
        for path in Path(partial).glob(pattern):
            return path.replace(wheels / path.name)
    reason = (result.stderr.strip().splitlines() or ["no wheel came"])[-1]
    raise DeviceError(
        f"Cannot download IREE {version}'s runner for {architecture}: {reason}. Check the network, or run "
        f"`pip download --dest {wheels} {' '.join(wanted)}` yourself."
    )


def _read_runner(wheel: Path) -> bytes:
    try:
        with zipfile.ZipFile(wheel) as files:
            return files.read(f"iree/_runtime_libs/{_RUNNER}")
    except (zipfile.BadZipFile, KeyError) as error:
        raise DeviceError(f"{wheel} is damaged: {error}. Delete it, and it is downloaded again.") from None
