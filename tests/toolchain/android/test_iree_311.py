"""IREE 3.11.0, the release inside SKaiNET's Android library."""

import os
import subprocess
import sys

import pytest

import kilnlm
from kilnlm_runtime.bundle import Bundle
from tests.support.emulation import Emulated
from tests.support.needs import require
from tests.support.tiny_models import TEXT, write_tiny

TARGET = "android-arm64-i8mm"


@pytest.fixture(scope="module")
def old_iree(tmp_path_factory):
    folder = tmp_path_factory.mktemp("iree")
    command = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", f"--target={folder}"]
    done = subprocess.run([*command, "iree-base-compiler==3.11.0", "iree-base-runtime==3.11.0"])
    require(done.returncode == 0, "a download of IREE 3.11.0")
    return folder


def test_a_bundle_moves_to_3_11_and_back_and_gives_the_same_tokens(old_iree, tmp_path):
    gguf = write_tiny(tmp_path / "a.gguf", context=300, type="Q8_0")
    path, tokens = kilnlm.export(gguf, tmp_path / "bundle", [TARGET], seq=24), list(TEXT.encode() * 4)
    exported = Bundle(path).manifest

    def results(folder):
        emulated = Emulated(Bundle(path), TARGET, tmp_path / folder)
        return emulated.redecode(tokens[:24]).tolist(), emulated.generate(tokens, 12)

    expected = results("new")
    environment = os.environ | {"PYTHONPATH": str(old_iree)}
    subprocess.run([sys.executable, "-m", "kilnlm", "recompile", path], env=environment, check=True)
    assert Bundle(path).manifest.iree_version == "3.11.0"
    assert results("old") == expected
    kilnlm.recompile(path)
    assert Bundle(path).manifest == exported
