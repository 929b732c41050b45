"""The distribution, installed away from the checkout, has all that it needs."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import kilnlm
from tests.support.needs import require

ROOT = Path(__file__).resolve().parents[1]


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_exports_and_generates(tiny_gguf, tiny_bundle, tmp_path, origin):
    def run(*command):
        environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    if origin == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        require((ROOT / ".git").exists(), "a git checkout")
        requirement = f"git+{ROOT.as_uri()}"
    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    python, program = tmp_path / "venv/bin/python", tmp_path / "venv/bin/kilnlm"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement)
    # Borrow this environment's dependencies. Its editable kilnlm stays hidden, as .pth files do not nest.
    (site,) = tmp_path.glob("venv/lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    assert run(python, "-c", "import kilnlm_toolchain as t; print(t.__file__)").startswith(str(site))
    run(program, "export", tiny_gguf, "-o", "bundle", "--no-cache")
    text = run(program, "generate", "bundle", "kiln", "--max-tokens", "8", "--json")
    assert json.loads(text)["tokens"] == kilnlm.load(tiny_bundle).generate("kiln", 8).tokens
