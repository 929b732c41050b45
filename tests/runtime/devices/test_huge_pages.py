import numpy as np
import pytest

import kilnlm
from kilnlm_runtime.devices import huge_pages
from tests.support.tiny_models import write_tiny


@pytest.fixture
def spare(monkeypatch):
    if not huge_pages._spare_bytes():
        pytest.skip("this machine has no transparent huge pages")
    monkeypatch.delenv("KILNLM_MAP_WEIGHTS", raising=False)
    return lambda size: monkeypatch.setattr(huge_pages, "_spare_bytes", lambda: size)


def test_only_an_archive_that_fits_easily_is_copied(spare, tmp_path):
    contents, archive = np.random.default_rng(0).bytes((33 << 20) + 5), tmp_path / "model.irpa"
    archive.write_bytes(contents)
    spare(4 * len(contents))
    assert bytes(huge_pages.read(archive, 2)) == contents
    spare(4 * len(contents) - 1)
    assert huge_pages.read(archive, 2) is None


def test_a_copy_gives_the_logits_of_a_mapping(spare, tmp_path, monkeypatch):
    bundle = kilnlm.export(write_tiny(tmp_path / "model.gguf", vocab=9000), tmp_path / "bundle")
    assert huge_pages.read(bundle / "model.irpa", 1)
    copied = kilnlm.load(bundle).logits([1, 8999, 3])
    monkeypatch.setenv("KILNLM_MAP_WEIGHTS", "1")
    assert huge_pages.read(bundle / "model.irpa", 1) is None
    np.testing.assert_array_equal(kilnlm.load(bundle).logits([1, 8999, 3]), copied)
