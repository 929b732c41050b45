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
# Between them they export, download, generate, constrain and serve. transformers would refuse the floors.
AT_THE_FLOORS = [
    "cli/test_generate.py",
    "exporter/convert/test_sources.py",
    "runtime/answers/test_constraints.py",
    "runtime/server/test_protocol.py",
]


class Environment:
    def __init__(self, folder):
        self.folder, self.python = folder, folder / "venv/bin/python"
        self.run(sys.executable, "-m", "venv", "--without-pip", "venv")
        (self.site,) = folder.glob("venv/lib/*/site-packages")

    def run(self, *command):
        variables = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
        result = subprocess.run(command, cwd=self.folder, env=variables, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def install(self, project, origin, *options):
        if origin == "wheel":  # by way of the source distribution
            self.run(sys.executable, "-m", "build", "--outdir", "dist", ROOT / project)
            (requirement,) = self.folder.glob("dist/*.whl")
        else:
            require((ROOT / ".git").exists(), "a git checkout")
            requirement = f"git+{ROOT.as_uri()}#subdirectory={project}"
        self.pip_install(*options, requirement)

    def pip_install(self, *arguments):
        self.run(sys.executable, "-m", "pip", "--python", self.python, "install", *arguments)

    def borrow_dependencies(self):
        """This environment's editable kilnlm stays hidden, as .pth files do not nest."""
        (self.site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))


@pytest.fixture
def expected(tiny_bundle):
    return kilnlm.load(tiny_bundle).generate("kiln", 8).tokens


@pytest.mark.large
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_exports_and_generates(tiny_gguf, expected, tmp_path, origin):
    new, program = Environment(tmp_path), tmp_path / "venv/bin/kilnlm"
    new.install(".", origin, "--no-deps")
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


@pytest.mark.large
def test_the_oldest_releases_that_are_allowed_work(tmp_path):
    """But for torch, whose older builds on PyPI take several GB."""
    from tests.support.checkpoints import save_checkpoint

    new, project = Environment(tmp_path), read_project(".")
    floors = []
    for each in map(Requirement, project["dependencies"] + project["optional-dependencies"]["serve"]):
        (floor,) = (bound.version for bound in each.specifier if bound.operator in (">=", "=="))
        floors += [f"{each.name}=={floor}"] * (each.name != "torch")
    new.pip_install("--no-compile", *floors)
    new.borrow_dependencies()
    sources = (str(ROOT / folder) for folder in (".", "exporter", "toolchain", "runtime"))
    (new.site / "checkout.pth").write_text("\n".join(sources))

    assert "--lora" in new.run(new.python, "-m", "kilnlm", "export", "--help")
    new.run(new.python, "-c", "from gguf.quants import MXFP4, NVFP4")
    checkpoint = save_checkpoint(tmp_path / "checkpoint", "llama")
    new.run(new.python, "-m", "kilnlm", "convert", checkpoint, "-o", "old.gguf")
    converted = kilnlm.convert(checkpoint, tmp_path / "new.gguf")
    assert (tmp_path / "old.gguf").read_bytes() == converted.read_bytes()
    options = ["--disable-plugin-autoload", "-p", "no:cacheprovider", "--basetemp=tests", "-k", "not damaged"]
    new.run(new.python, "-m", "pytest", "-q", *options, *(ROOT / "tests" / name for name in AT_THE_FLOORS))


def read_project(folder):
    return tomllib.loads((ROOT / folder / "pyproject.toml").read_text())["project"]


def test_the_whole_distribution_requires_all_that_the_runtime_does():
    whole, runtime = read_project("."), read_project("runtime")
    assert whole["version"] == runtime["version"]
    assert whole["optional-dependencies"]["serve"] == runtime["optional-dependencies"]["serve"]
    ranges = {each.name: set(each.specifier) for each in map(Requirement, whole["dependencies"])}
    for each in map(Requirement, runtime["dependencies"]):
        assert ranges[each.name] <= set(each.specifier)
