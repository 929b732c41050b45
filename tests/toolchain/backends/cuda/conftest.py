import functools

import pytest

from kilnlm_exporter.bundling.precision import StoredSource
from kilnlm_exporter.bundling.trace import trace_step
from kilnlm_exporter.models.architectures import open_model
from kilnlm_toolchain.backends.cuda import backend
from tests.support.gpu_cases import EVERY_CASE


@pytest.fixture(scope="session")
def traced(tmp_path_factory):
    """The config, source and step of one of the GPU suite's models."""

    @functools.cache
    def trace(name, cache_type="f32"):
        model = open_model(EVERY_CASE[name].write(tmp_path_factory.mktemp(name) / "model.gguf"))
        source = StoredSource(model.source, backend.NATIVE_TYPES)
        return model.config, source, trace_step(model.config, source.tensors, 32, cache_type)

    return trace
