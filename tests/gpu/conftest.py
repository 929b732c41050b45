"""These tests need a GPU, and the folder that tests/gpu/build.py wrote, named by KILNLM_GPU_BUNDLES."""

import functools
import os
from pathlib import Path

import pytest
import torch

from kilnlm_exporter.models.architectures import open_model
from kilnlm_exporter.verify.reference import Reference
from kilnlm_runtime.bundle.folder import Bundle
from kilnlm_runtime.devices.module import LoadedModule
from kilnlm_runtime.engine.loading import choose_target, open_engine
from kilnlm_toolchain.backends.cuda.program import Program
from kilnlm_toolchain.bundles.stored import spec_of
from tests.support.gpu_cases import CASES


class Built:
    def __init__(self, home):
        self.home, self.bundle = home, Bundle(home / "bundle")
        self.model = open_model(home / "model.gguf")
        self.program = Program(spec_of(self.bundle, choose_target(self.bundle)))
        self.reference = Reference(self.model.config, self.model.source, torch.float64)
        self.engine = open_engine(self.bundle)
        self.engine.reserve(3)


@pytest.fixture(scope="session")
def folder():
    if not os.environ.get("KILNLM_GPU_BUNDLES"):
        pytest.skip("needs a GPU and KILNLM_GPU_BUNDLES; see docs/cuda.md")
    return Path(os.environ["KILNLM_GPU_BUNDLES"])


@pytest.fixture(scope="session")
def load(folder):
    return functools.cache(lambda name: Built(folder / name))


@pytest.fixture
def lean_engine(load, monkeypatch):
    """Makes an engine as if the GPU had no room for the GEMMs' scratch."""
    call = LoadedModule.call

    def without_room(module, name, *arguments):
        if name in ("redecode", "generate") or (name == "new_pool" and not arguments[1]):
            name, arguments = "new_pool", ((1 << 30) - 1, 0)  # 4 TiB
        return call(module, name, *arguments)

    def make(name):
        bundle = load(name).bundle
        monkeypatch.setattr(LoadedModule, "call", without_room)
        with pytest.warns(UserWarning, match="no room for the GEMMs' scratch"):
            engine = open_engine(bundle)
            engine.reserve(20)
        return engine

    return make


@pytest.fixture(params=CASES)
def built(request, load):
    return load(request.param)
