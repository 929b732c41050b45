"""An archive is copied if there is room, and a mapped one cannot change under a model."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

import kilnlm
from kilnlm_runtime.devices import host
from kilnlm_runtime.devices.cpu import archives
from kilnlm_runtime.devices.mapped import Mapped


def test_only_an_archive_that_fits_easily_is_copied(monkeypatch, tmp_path):
    contents, archive = np.random.default_rng(0).bytes((33 << 20) + 5), tmp_path / "model.irpa"
    archive.write_bytes(contents)
    monkeypatch.setattr(host, "available_memory", lambda: 4 * len(contents))
    assert bytes(archives.read(archive, 2)) == contents
    monkeypatch.setattr(host, "available_memory", lambda: 4 * len(contents) - 1)
    assert archives.read(archive, 2) is None


def test_a_copy_gives_the_logits_of_a_mapping(tiny_bundle, monkeypatch):
    monkeypatch.setattr(archives, "_HUGE_PAGE_BYTES", 4096)
    assert archives.read(tiny_bundle / "model.irpa", 1)
    copied = kilnlm.load(tiny_bundle).logits([1, 299, 3])
    monkeypatch.setenv("KILNLM_MAP_WEIGHTS", "1")
    assert archives.read(tiny_bundle / "model.irpa", 1) is None
    np.testing.assert_array_equal(kilnlm.load(tiny_bundle).logits([1, 299, 3]), copied)


@pytest.mark.parametrize("size", [0, None])
def test_writing_over_a_mapped_archive_is_an_error(tiny_bundle, tmp_path, size):
    archive = shutil.copytree(tiny_bundle, tmp_path / "bundle") / "model.irpa"
    model = kilnlm.load(archive.parent)
    model.generate("kiln", 2)
    archive.write_bytes(archive.read_bytes()[::-1][:size])
    with pytest.raises(kilnlm.BundleError, match="was written to after it was loaded"):
        model.generate("kiln", 2)


def test_a_writer_waits_for_the_call_in_progress(tmp_path):
    (archive := tmp_path / "model.irpa").write_bytes(b"weights")
    script = "import sys; print(flush=True); open(sys.argv[1], 'w')"
    with Mapped(archive).unchanged():
        writer = subprocess.Popen([sys.executable, "-c", script, archive], stdout=subprocess.PIPE)
        writer.stdout.readline()
        with pytest.raises(subprocess.TimeoutExpired):
            writer.wait(0.3)
        assert archive.read_bytes() == b"weights"
    assert writer.wait(10) == 0 and archive.read_bytes() == b""
