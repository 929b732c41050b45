"""Run iree-compile."""

import subprocess
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from kilnlm_runtime.devices.module import runtime_version
from kilnlm_runtime.errors import ExportError

_SHOWN_CHARACTERS = 2000


def compiler_version() -> str:
    """The IREE release that modules are compiled for. The installed runtime must be able to load them."""
    version = metadata.version("iree-base-compiler")
    if version != runtime_version():
        raise ExportError(
            f"IREE's compiler is {version}, but its runtime is {runtime_version()}. "
            f"Match them: pip install iree-base-runtime=={version}"
        )
    return version


def compile_module(mlir: str, flags: Sequence[str], output: Path) -> None:
    from iree.compiler.tools.binaries import find_tool

    # The input is still verified. Doing so again after every pass takes a third of the time.
    command = [
        find_tool("iree-compile"),
        "-",
        "--verify=false",
        "--mlir-print-op-on-diagnostic=false",
        *flags,
    ]
    result = subprocess.run(command, input=mlir.encode(), capture_output=True)
    if result.returncode:
        lines = result.stderr.decode(errors="replace").splitlines()
        reason = (
            "\n".join(line[:300] for line in lines)[:_SHOWN_CHARACTERS] or "It may have run out of memory."
        )
        raise ExportError(
            f"iree-compile failed with status {result.returncode}:\n{reason}\n"
            "Check the memory and disk. If they suffice, report this, with what `kilnlm inspect` says."
        )
    output.write_bytes(result.stdout)
