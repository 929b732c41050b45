"""The `generate` entry point, which needs no host code."""

import numpy as np
import pytest

import kilnlm
from kilnlm_runtime.errors import DeviceError
from tests.support.tiny_models import write_tiny

PROMPT = [72, 69, 76, 76, 79]


def generate(model, prompt, budget):
    module = model.engine.module
    return module.download(module.call("generate", module.upload(np.array(prompt)), budget)).tolist()


@pytest.fixture(scope="module")
def model(tiny_bundle):
    return kilnlm.load(tiny_bundle)


@pytest.mark.parametrize(("prompt", "budget"), [(PROMPT[:1], 1), (PROMPT, 20), (PROMPT * 50, 1000)])
def test_it_gives_the_hosts_tokens_until_the_budget_or_the_context_ends(model, prompt, budget):
    expected = model.generate(prompt, max_tokens=budget).tokens
    assert len(expected) == min(budget, 256 - len(prompt))
    assert generate(model, prompt, budget) == expected


def test_it_stops_after_an_end_token(model, tmp_path):
    usual = generate(model, PROMPT, 20)
    gguf = write_tiny(tmp_path / "a.gguf", metadata={"tokenizer.ggml.eos_token_id": usual[5]})
    stopping = kilnlm.load(kilnlm.export(gguf, tmp_path / "bundle"))
    assert generate(stopping, PROMPT, 20) == usual[: usual.index(usual[5]) + 1]


@pytest.mark.parametrize(("prompt", "budget"), [(PROMPT, 0), (PROMPT, -1), ([1] * 256, 4), ([1] * 300, 4)])
def test_it_refuses_a_prompt_or_budget_that_leaves_nothing_to_do(model, prompt, budget):
    with pytest.raises(DeviceError, match="generate needs a prompt"):
        generate(model, prompt, budget)
