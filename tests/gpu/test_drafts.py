"""A model's own head: its logits against float64, and rounds of drafts against plain steps."""

import numpy as np
import pytest

from kilnlm_runtime.bundle import abi
from kilnlm_runtime.engine.engine import Row, sequence_rows
from kilnlm_runtime.generation.options import Options
from kilnlm_runtime.generation.sampling import Sampler
from tests.support.gpu_cases import WITH_A_HEAD

TOKENS = np.random.default_rng(3).integers(0, 300, 150).tolist()
STEPS = 60


@pytest.mark.parametrize("name", WITH_A_HEAD)
def test_the_heads_logits(load, name):
    built, errors = load(name), []
    for length in (3, 20, 70, 100, 140):
        built.engine.prefill(sequence_rows(TOKENS[:length], 1))
        drafted = TOKENS[length : length + 3]
        found = np.concatenate(
            [built.engine.draft_logits([row]) for row in sequence_rows(drafted, 1, length)]
        )
        expected = built.reference.draft_logits(TOKENS[:length], drafted)
        errors += list(np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1))
    assert np.quantile(errors, 0.7) < 2e-2  # a near-tie in a router or the indexer may move a few


@pytest.mark.parametrize("name", WITH_A_HEAD)
def test_a_draft_is_the_best_of_the_first_tokens(load, name):
    engine, rows = load(name).engine, [Row(7, 0, 50), Row(9, 2, 20)]
    engine.prefill(sequence_rows(TOKENS[:50]) + sequence_rows(TOKENS[60:80], 2))
    for tokens in engine.draft(rows, abi.MAX_DRAFT, 150):
        assert tokens.tolist() == engine.draft_logits(rows)[:, :150].argmax(1).tolist()
        rows = [Row(int(token), row.slot, row.position + 1) for token, row in zip(tokens, rows, strict=True)]


@pytest.mark.parametrize(("drafts", "sampled"), [(1, False), (3, True), (7, True)])
@pytest.mark.parametrize("name", WITH_A_HEAD)
def test_rounds_give_the_plain_answer(load, name, drafts, sampled):
    """The biases make the three tokens that a draft may have likely, so many drafts are right."""
    engine, prompt = load(name).engine, TOKENS[:21]
    options = Options(
        temperature=1.0, seed=1, repetition_penalty=1.01, logit_bias=dict.fromkeys(range(3), 40)
    )

    def choice(steps):
        return {"records": [Sampler(options, prompt).record(steps)], "alternatives": 2} if sampled else {}

    *rows, last = sequence_rows(prompt)
    engine.prefill(rows)
    expected = engine.choose([last], 1, STEPS, **choice(STEPS))[:, 0]
    for stop in ((), (int(expected[30, 0]),)):
        taken = expected[:, 0].tolist().index(*stop) + 1 if stop else STEPS
        following = Row(int(expected[taken - 1, 0]), 0, len(rows) + taken)
        engine.prefill(rows)
        engine.choose([last], 1, taken, **choice(taken))
        after = engine.logits([following])
        engine.prefill(rows)
        found, rounds = engine.speculate(last, drafts, STEPS, 3, stop, **choice(STEPS))
        np.testing.assert_array_equal(found, expected[:taken])
        assert 0 < rounds <= taken - 5 * (sampled and not stop)
        np.testing.assert_array_equal(engine.logits([following]), after)
