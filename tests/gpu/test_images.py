"""Each kind of tower, and the decoder that takes its rows, against transformers."""

import numpy as np
import pytest

import kilnlm
from kilnlm_toolchain.benchmark.agreement import compare_logits, shortfalls
from tests.support.towers import CASES, MESSAGES, prompt_of


@pytest.mark.parametrize("name", CASES)
def test_rows_and_logits_are_transformers(folder, name):
    home = folder / f"seeing {name}"
    expected = np.load(home / "transformers.npz")
    with kilnlm.load(home / "bundle") as model:
        tokens, spans = prompt_of(model)
        rows = np.concatenate([model.batcher.tower.encode(span) for span in spans])
        error = np.linalg.norm(rows - expected["rows"]) / np.linalg.norm(expected["rows"])
        kl = compare_logits(expected["logits"], model.logits(tokens, images=spans)).kl
        assert error < 6e-3 and kl < 1.2e-3  # in f16, up to 3.4e-3 and 6.1e-4 were measured
        answer = model.chat(MESSAGES, 12, temperature=0, ignore_eos=True).tokens
        later = model.logits(tokens + answer[:-1], images=spans)[len(tokens) - 1 :]
        assert shortfalls(later, answer).max() < 0.02
