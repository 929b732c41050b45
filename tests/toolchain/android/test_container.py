"""What can be checked without building the image. `scripts/checks/container.sh` does the rest."""

import os
import subprocess
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[3]


def test_the_image_pins_every_dependency_within_its_range():
    lines = (ROOT / "toolchain/requirements.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if not line.startswith("#"))
    pins |= dict.fromkeys(["iree-base-compiler", "iree-base-runtime"], "3.11.0")
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    for dependency in map(Requirement, dependencies):
        assert pins[dependency.name] in dependency.specifier, dependency


@pytest.fixture
def container(tmp_path):
    """Runs the script with engines that only print their arguments."""
    for engine in ("docker", "podman", "buildah"):
        (tmp_path / engine).write_text(f'#!/bin/sh\necho {engine} "$@"\n')
        (tmp_path / engine).chmod(0o755)

    def run(*arguments, **variables):
        environment = {"PATH": f"{tmp_path}:{os.defpath}", **variables}
        command = [ROOT / "scripts/container.sh", *arguments]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    return run


@pytest.mark.parametrize(("engine", "user"), [("docker", f"{os.getuid()}:{os.getgid()}"), ("podman", "0:0")])
def test_the_script_builds_the_chosen_release_and_runs_as_the_caller(container, tmp_path, engine, user):
    done = container("export", "a.gguf", "-o", "out/bundle", ENGINE=engine, IREE_VERSION="3.11.0")
    assert done.stderr.startswith(f"{engine} build") and "--build-arg IREE_VERSION=3.11.0" in done.stderr
    assert done.stdout.startswith(f"{engine} run --rm --user {user} ")
    assert done.stdout.endswith(
        f"{tmp_path}:/data localhost/kilnlm:iree-3.11.0 export a.gguf -o out/bundle\n"
    )


@pytest.mark.parametrize("output", ["/bundle", "../bundle", "--output=/bundle", "a/../../bundle"])
def test_a_path_that_the_container_cannot_see_is_refused(container, output):
    done = container("export", "a.gguf", output)
    assert (done.returncode, done.stdout) == (2, "")
    assert "outside the current folder" in done.stderr
