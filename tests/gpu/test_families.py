"""Models with recurrent layers, against the float64 reference."""

import itertools

import numpy as np
import pytest

import kilnlm
from kilnlm_runtime.engine import sequence_rows
from kilnlm_toolchain.agreement import shortfalls
from tests.gpu.cases import FAMILIES

TOKENS = np.random.default_rng(2).integers(0, 300, (2, 150)).tolist()


def assert_close(actual, expected):
    """Rounding to f16 gives up to 2.3e-3."""
    errors = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert errors.max() < 5e-3


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("size", [1, 5, 150])
def test_calls_of_each_size(load, name, size):
    built, rows = load(name), sequence_rows(TOKENS[0])
    logits = np.concatenate([built.engine.logits(rows[at : at + size]) for at in range(0, len(rows), size)])
    assert_close(logits, built.reference.logits(TOKENS[0]))


@pytest.mark.parametrize("name", FAMILIES)
def test_two_sequences_in_the_same_calls(load, name):
    built, (first, second) = load(name), (sequence_rows(each, slot) for slot, each in enumerate(TOKENS, 1))
    rows = [*first[:9], *second[:2], *itertools.chain(*zip(first[9:], second[2:], strict=False))]
    expected = [built.reference.logits(each) for each in TOKENS]
    calls = itertools.pairwise([0, 12, 14, 19, 80, len(rows)])
    logits = np.concatenate([built.engine.logits(rows[start:stop]) for start, stop in calls])
    assert_close(logits, np.array([expected[row.slot - 1][row.position] for row in rows]))


@pytest.mark.parametrize("name", FAMILIES)
def test_generation_is_greedy(load, name):
    built, prompt = load(name), TOKENS[0][:20]
    tokens = list(kilnlm.load(built.bundle.path).generate(prompt, max_tokens=60, temperature=0).tokens)
    logits = built.reference.logits(prompt + tokens[:-1])[len(prompt) - 1 :]
    assert len(tokens) > 10 and np.quantile(shortfalls(logits, tokens), 0.95) < 0.02
