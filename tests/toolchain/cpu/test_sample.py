"""The module's sampler makes the choices of the Python one, which test_sampling.py holds to transformers."""

import numpy as np
import pytest

import kilnlm
from kilnlm_runtime.bundle import Bundle
from kilnlm_runtime.engine import Row, sequence_rows
from kilnlm_runtime.options import Options
from kilnlm_runtime.sampling import Sampler
from tests.support.tiny_models import write_tiny

PROMPT, STEPS = [5, 9, 9, 77, 299], 200
SETTINGS = [
    {},
    {"temperature": 0.05},
    {"temperature": 1.7, "top_k": 40},
    {"top_k": 1},
    {"top_k": 10**12},
    {"top_p": 0.9},
    {"top_p": 0.0},
    {"min_p": 0.05},
    {"top_k": 20, "min_p": 0.3},
    {"top_p": 0.95, "min_p": 0.1},
    {"temperature": 0.0, "repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.1},
    {"frequency_penalty": -0.02, "logit_bias": {0: 4.0, 299: 3.0, 7: -100.0}},
    {"temperature": 0.7, "top_k": 50, "top_p": 0.8, "min_p": 0.02, "repetition_penalty": 1.4},
]


@pytest.fixture(scope="module", params=["distinct", "equal"])
def engine(request, tiny_bundle, tmp_path_factory):
    """With an output matrix of zeros, every cut falls among ties."""
    if request.param == "equal":
        folder = tmp_path_factory.mktemp("ties")
        gguf = write_tiny(folder / "model.gguf", tensors={"output.weight": np.zeros_like})
        tiny_bundle = kilnlm.export(gguf, folder / "bundle")
    engine = Bundle(tiny_bundle).engine()
    engine.reserve(2)
    return engine


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_each_draw_gives_the_token_that_python_gives(engine, settings):
    options = [Options(**{"temperature": 1.0, "seed": 3} | settings), Options(temperature=0.9, seed=4)]
    samplers = [Sampler(each, PROMPT) for each in options]
    for slot in range(2):
        engine.prefill(sequence_rows(PROMPT[:-1], slot))
    rows = [Row(PROMPT[-1], slot, len(PROMPT) - 1) for slot in range(2)]
    chosen = engine.decode(rows, STEPS, records=[sampler.record(STEPS) for sampler in samplers])
    assert chosen.shape == (STEPS, 2)
    for sampler, tokens in zip(samplers, chosen.T.tolist(), strict=True):
        all_logits = engine.logits(sequence_rows(PROMPT + tokens[:-1]), last=STEPS)
        for token, logits in zip(tokens, all_logits, strict=True):
            assert token == sampler(logits)
            sampler.observe(token)


def test_a_seed_gives_the_same_text_with_and_without_log_probabilities(tiny_bundle):
    model, options = kilnlm.load(tiny_bundle), {"temperature": 1.2, "top_p": 0.9, "presence_penalty": 0.5}
    results = [model.generate(PROMPT, 100, ignore_eos=True, seed=1, logprobs=n, **options) for n in (None, 0)]
    assert results[0].tokens == results[1].tokens
    assert len(set(results[0].tokens)) > 30
