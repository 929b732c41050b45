"""These tests need a GPU, and the folder that tests/gpu/build.py wrote, named by KILNLM_GPU_BUNDLES."""

import functools
import os
from pathlib import Path

import pytest
import torch

from kilnlm_exporter.models.architectures import open_model
from kilnlm_exporter.verify.reference import Reference
from kilnlm_runtime.bundle import Bundle
from kilnlm_toolchain.cuda.program import Program
from kilnlm_toolchain.stored import spec_of
from tests.gpu.cases import CASES


class Built:
    def __init__(self, home):
        self.home, self.bundle = home, Bundle(home / "bundle")
        self.model = open_model(home / "model.gguf")
        self.program = Program(spec_of(self.bundle, self.bundle.choose_target()))
        self.reference = Reference(self.model.config, self.model.source, torch.float64)
        self.engine = self.bundle.engine()
        self.engine.reserve(3)


@pytest.fixture(scope="session")
def folder():
    if not os.environ.get("KILNLM_GPU_BUNDLES"):
        pytest.skip("needs a GPU and KILNLM_GPU_BUNDLES; see docs/cuda.md")
    return Path(os.environ["KILNLM_GPU_BUNDLES"])


@pytest.fixture(scope="session")
def load(folder):
    return functools.cache(lambda name: Built(folder / name))


@pytest.fixture(params=CASES)
def built(request, load):
    return load(request.param)
