import pytest

from kilnlm_runtime.bundle.folder import Bundle
from tests.support.scripted_answers import Family


@pytest.fixture
def family(tiny_bundle, tmp_path):
    return lambda name, *pieces: Family(Bundle(tiny_bundle).manifest, tmp_path, name, pieces)
