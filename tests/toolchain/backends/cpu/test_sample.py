"""The module's sampler makes the choices of the Python one."""

import numpy as np
import pytest

import kilnlm
from kilnlm_runtime.bundle.folder import Bundle
from kilnlm_runtime.engine.loading import open_engine
from tests.support.sampled_runs import PROMPT, SETTINGS, check_each_draw
from tests.support.tiny_models import write_tiny


@pytest.fixture(scope="module", params=["distinct", "equal"])
def engine(request, tiny_bundle, tmp_path_factory):
    """With an output matrix of zeros, every cut falls among ties."""
    if request.param == "equal":
        folder = tmp_path_factory.mktemp("ties")
        gguf = write_tiny(folder / "model.gguf", tensors={"output.weight": np.zeros_like})
        tiny_bundle = kilnlm.export(gguf, folder / "bundle")
    engine = open_engine(Bundle(tiny_bundle))
    engine.reserve(2)
    return engine


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_each_draw_gives_the_token_that_python_gives(engine, settings):
    check_each_draw(engine, settings)


def test_a_seed_gives_the_same_text_with_and_without_log_probabilities(tiny_bundle):
    model, options = kilnlm.load(tiny_bundle), {"temperature": 1.2, "top_p": 0.9, "presence_penalty": 0.5}
    results = [model.generate(PROMPT, 100, ignore_eos=True, seed=1, logprobs=n, **options) for n in (None, 0)]
    assert results[0].tokens == results[1].tokens
    assert len(set(results[0].tokens)) > 30
