"""What a test needs from outside the repository. Without it the test skips, but in CI it fails."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from kilnlm_toolchain.backends.cpu.targets import CPU_TIERS


def exact_cpu():
    """This machine's best target that leaves the inputs of BF16 weights unrounded, as `cpu` may not."""
    return next(tier.name for tier in CPU_TIERS if tier.runs_here() and not tier.name.endswith("bf16"))


def require(available, what):
    if not available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def require_program(name):
    path = shutil.which(name)
    require(path, f"{name} on PATH")
    return path


def install_from_conda_forge(prefix, *arguments):
    create = [require_program("micromamba"), "create", "--yes", "--quiet", "--channel=conda-forge"]
    subprocess.run([*create, "--prefix", prefix, *arguments], check=True)


def shared_folder():
    folder = Path(__file__).resolve().parents[3] / "shared"
    require((folder / "data").is_dir(), "the public test data in ../shared")
    return folder
