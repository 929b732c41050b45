import functools
import gc
import os

import pytest
from hypothesis import settings

import kilnlm
from tests.support.needs import exact_cpu, shared_folder
from tests.support.tiny_models import write_tiny, write_tiny_hybrid

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
gc.set_threshold(50_000)  # with torch loaded, the default's collections take a tenth of a trace


def pytest_addoption(parser):
    parser.addoption("--large", action="store_true", help="also run the tests that are marked `large`")


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "large: slow, as it installs, emulates or exports much; runs only with --large"
    )
    config.addinivalue_line("markers", "thorough: too slow for a software Vulkan device, unless asked for")


def pytest_runtest_setup(item):
    if item.get_closest_marker("large") and not item.config.getoption("--large"):
        pytest.skip("runs only with --large")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps the tests out of the user's cache. The workers of one run share it."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "kilnlm-cache"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KILNLM_CACHE", str(folder))
        yield folder


@pytest.fixture(scope="session")
def shared():
    return shared_folder()


@pytest.fixture(scope="session")
def tiny_gguf(tmp_path_factory):
    """An F32 Llama with a context of 256, and 300 tokens: the bytes, two for ChatML, and letter pairs."""
    return write_tiny(tmp_path_factory.mktemp("tiny") / "tiny.gguf")


@pytest.fixture(scope="session")
def tiny_bundle(tiny_gguf):
    """The folder of `tiny_gguf`'s default export. Copy it before changing it."""
    folder = tiny_gguf.with_name("bundle")
    kilnlm.export(tiny_gguf, folder)
    return folder


@pytest.fixture(scope="session")
def windowed_gguf(tmp_path_factory):
    """Trained on 9,000 positions. Its first layer sees 40 of them, and its second all."""
    keys = {"attention.sliding_window": 40, "attention.sliding_window_pattern": 2}
    return write_tiny(
        tmp_path_factory.mktemp("windowed") / "windowed.gguf", "gemma3", context=9000, keys=keys
    )


@pytest.fixture(scope="session")
def windowed_bundle(windowed_gguf):
    return kilnlm.export(windowed_gguf, windowed_gguf.with_name("bundle"))


@pytest.fixture(scope="session")
def recurrent_bundle(tmp_path_factory):
    gguf = write_tiny_hybrid(tmp_path_factory.mktemp("recurrent") / "recurrent.gguf", "f16")
    return kilnlm.export(gguf, gguf.with_name("bundle"))


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory):
    """Gives the checkpoint of a case in `support/encoders.py`. It holds a `model.gguf` and its `bundle`."""
    from tests.support.encoders import save_encoder

    parent = tmp_path_factory.mktemp("encoders")

    @functools.cache
    def exported(name):
        folder = save_encoder(parent, name)
        kilnlm.export(kilnlm.convert(folder, folder / "model.gguf"), folder / "bundle", [exact_cpu()])
        return folder

    return exported


@pytest.fixture(scope="session")
def tiny_seeing(tmp_path_factory):
    """Gives the checkpoint of a case in `support/towers.py`. It holds its `bundle`."""
    from kilnlm_exporter.convert.sources import find_projector
    from tests.support.towers import contents, save_seeing, written

    parent = tmp_path_factory.mktemp("seeing")

    @functools.cache
    def exported(name):
        folder = save_seeing(parent / name, name)
        exact = written(folder / "mmproj.gguf", *contents(find_projector(folder, None)))  # others are rounded
        kilnlm.export(folder, folder / "bundle", [exact_cpu()], graphs=["kv"], cache_type="f32", mmproj=exact)
        return folder

    return exported
