"""Both distributions, installed away from the checkout, have all that they need."""

import json
import os
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import kilnlm
from tests.support.needs import require

ROOT = Path(__file__).resolve().parents[1]


class Environment:
    def __init__(self, folder):
        self.folder, self.python = folder, folder / "venv/bin/python"
        self.run(sys.executable, "-m", "venv", "--without-pip", "venv")
        (self.site,) = folder.glob("venv/lib/*/site-packages")

    def run(self, *command):
        variables = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
        result = subprocess.run(command, cwd=self.folder, env=variables, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def install(self, project, origin, *options):
        if origin == "wheel":  # by way of the source distribution
            self.run(sys.executable, "-m", "build", "--outdir", "dist", ROOT / project)
            (requirement,) = self.folder.glob("dist/*.whl")
        else:
            require((ROOT / ".git").exists(), "a git checkout")
            requirement = f"git+{ROOT.as_uri()}#subdirectory={project}"
        self.run(sys.executable, "-m", "pip", "--python", self.python, "install", *options, requirement)

    def borrow_dependencies(self):
        """This environment's editable kilnlm stays hidden, as .pth files do not nest."""
        (self.site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))


@pytest.fixture
def expected(tiny_bundle):
    return kilnlm.load(tiny_bundle).generate("kiln", 8).tokens


def test_an_installed_copy_exports_and_generates(tiny_gguf, expected, tmp_path):
    """From a clean checkout, an install from git has every file that this wheel has."""
    new, program = Environment(tmp_path), tmp_path / "venv/bin/kilnlm"
    new.install(".", "wheel", "--no-deps")
    new.borrow_dependencies()
    for package in ("kilnlm_toolchain", "kilnlm_runtime"):
        assert new.run(new.python, "-c", f"import {package} as p; print(p.__file__)").startswith(
            str(new.site)
        )
    new.run(program, "export", tiny_gguf, "-o", "bundle", "--no-cache")
    assert (
        json.loads(new.run(program, "generate", "bundle", "kiln", "-n", "8", "--json"))["tokens"] == expected
    )


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_runtime_alone_generates_and_is_small(tiny_bundle, expected, tmp_path, origin):
    new = Environment(tmp_path)
    if origin == "wheel":
        new.install("runtime", origin)
        assert sum(path.stat().st_size for path in new.site.rglob("*") if path.is_file()) < 200e6
    else:
        new.install("runtime", origin, "--no-deps")
        new.borrow_dependencies()
    assert [path.name for path in new.site.glob("kilnlm*") if "-" not in path.name] == ["kilnlm_runtime"]
    text = new.run(new.python, "-m", "kilnlm_runtime", "generate", tiny_bundle, "kiln", "-n", "8", "--json")
    assert json.loads(text)["tokens"] == expected


def test_the_whole_distribution_requires_all_that_the_runtime_does():
    whole, runtime = (
        tomllib.loads((ROOT / folder / "pyproject.toml").read_text())["project"]
        for folder in (".", "runtime")
    )
    assert whole["version"] == runtime["version"]
    assert whole["optional-dependencies"]["serve"] == runtime["optional-dependencies"]["serve"]
    ranges = {each.name: set(each.specifier) for each in map(Requirement, whole["dependencies"])}
    for each in map(Requirement, runtime["dependencies"]):
        assert ranges[each.name] <= set(each.specifier)
