"""Each row gets the arithmetic that its job was promised, from a module that has several, as a GPU's does."""

import msgspec
import numpy as np
import pytest

import kilnlm
from kilnlm_runtime.bundle.abi import ARITHMETIC_SHIFT, Arithmetic
from tests.support.disturbed_jobs import check_drafts_without_a_seed, check_seeded_jobs


@pytest.fixture(params=["windowed_bundle", "recurrent_bundle"])
def model(request, monkeypatch):
    """In place of rounding differently, each arithmetic reads other tokens."""
    model = kilnlm.load(request.getfixturevalue(request.param), threads=1)
    engine, step = model.engine, model.engine._step

    def in_its_arithmetic(name, chunk, *arguments):
        (arithmetic,), rows = set(chunk[1] >> ARITHMETIC_SHIFT), chunk.shape[1]
        fastest = rows * (rows > engine.plan.answer_rows)
        shift = {Arithmetic.FASTEST: fastest, Arithmetic.AS_PROMPT: 1, Arithmetic.AS_ANSWER: 0}[arithmetic]
        tokens, slots = (chunk[0] + shift) % engine.vocab, chunk[1] % (1 << ARITHMETIC_SHIFT)
        return step(name, np.stack([tokens, slots, chunk[2]]), *arguments)

    engine.plan = msgspec.structs.replace(engine.plan, answer_rows=8)
    monkeypatch.setattr(engine, "_step", in_its_arithmetic)
    return model


@pytest.mark.parametrize("seed", range(3))
def test_nothing_disturbs_a_seeded_job(model, seed):
    check_seeded_jobs(model, seed)


def test_drafts_change_no_bit_without_a_seed(model):
    check_drafts_without_a_seed(model, 0)


def test_a_seeded_job_reuses_prompts_but_no_answer(model):
    prompt, options = list(range(100)), {"ignore_eos": True, "reuse_prefix": True}
    first = model.generate(prompt, 20, seed=1, **options)
    assert model.generate([*prompt, *first.tokens, 1], 1, seed=2, **options).timings.cached_tokens == 100
    assert model.generate([*prompt, 1], 1, **options).timings.cached_tokens == 0


def test_a_seeded_prompt_has_the_same_scores_in_any_chunks(model):
    def scores():
        found = model.generate(list(range(60)), 0, seed=1, prompt_logprobs=0).prompt_logprobs
        return [each.logprob for each in found[1:]]

    whole = scores()
    model.engine.plan = msgspec.structs.replace(model.engine.plan, chunk=7)
    assert scores() == whole
