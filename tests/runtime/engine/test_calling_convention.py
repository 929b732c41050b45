"""The entry points, called as a host without kilnlm's checks might call them."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kilnlm
from kilnlm_runtime.bundle import abi
from kilnlm_runtime.bundle.folder import Bundle
from kilnlm_runtime.bundle.state import UNIT
from kilnlm_runtime.engine.choosing import Choice, choose, choose_on_host
from kilnlm_runtime.engine.engine import Row, sequence_rows
from kilnlm_runtime.engine.loading import open_engine
from kilnlm_runtime.generation.options import Options
from kilnlm_runtime.generation.sampling import Sampler
from tests.support.cached_redecode import check_edits, edits
from tests.support.float_reference import reference_of
from tests.support.tiny_models import write_tiny

TOKENS = np.random.default_rng(0).integers(0, 256, 300).tolist()


@pytest.fixture(scope="module")
def engine(windowed_bundle):
    engine = open_engine(Bundle(windowed_bundle))
    engine.reserve(64)
    return engine


def call(module, name, *arguments):
    return module.call(name, *(module.upload(np.array(x)) if isinstance(x, list) else x for x in arguments))


def columns(rows):
    return np.array(rows).T.tolist()


@pytest.mark.parametrize(
    "row",
    [
        (300, 0, 1),
        (-1, 0, 1),
        (1, 2, 0),
        (1, -1, 0),
        (1, 1 << 30, 0),
        (1, 0, 4096),
        (1, 0, -1),
        (1, 0, 2**31 - 1),
    ],
)
def test_a_bad_row_gives_the_error_token_and_touches_nothing(engine, row):
    module, rows = engine.module, columns([(9, 1, 0), row])
    _, state = call(module, "prefill", columns([(5, 1, 0)]), call(module, "new_state", 2))
    before, state = call(module, "logits", columns([(6, 1, 1)]), 0, state)
    for name, *arguments in [
        ("prefill",),
        ("logits", 0),
        ("hidden", 1),
        ("residual", 3),
        ("decode", 2, [-1] * 16),
    ]:
        result, *_, state = call(module, name, rows, *arguments, state)
        assert (module.download(result).view(np.int32) == abi.BAD_ROW).all(), name
    after, state = call(module, "logits", columns([(6, 1, 1)]), 0, state)
    np.testing.assert_array_equal(module.download(after), module.download(before))


def test_steps_records_tables_and_prompts_are_checked_too(engine):
    module, stop, row = engine.module, [-1] * 16, columns([(1, 0, 0)])

    def first(name, *arguments):
        return module.download(call(module, name, *arguments)[0]).flat[0]

    state = call(module, "new_state", 1)
    assert first("decode", columns([(1, 0, 4090)]), 7, stop, state) == abi.BAD_ROW
    good = Sampler(Options(repetition_penalty=2, logit_bias={3: 1}), [4]).record(1).tolist()
    assert first("sample", row, 1, stop, [good], state) >= 0
    for word, value in [(abi.SamplingField.HISTORY, 9), (abi.SamplingField.BIASES, -1), (11, 300), (12, -1)]:
        assert first("sample", row, 1, stop, [[*good[:word], value, *good[word + 1 :]]], state) == abi.BAD_ROW
    pool = call(module, "new_pool", 64, 0)
    end = module.size_of(pool) // UNIT
    assert first("prefill", row, pool) == abi.BAD_ROW
    for place, valid in [(end - 32, True), (end - 31, False), (0, False), (end - 65, False), (-5, False)]:
        pool = call(module, "map_pages", [[[end - 64]], [[place]]], pool)
        assert (first("prefill", row, pool) >= 0) == valid
    for prompt in ([300, 1], [1, 300]):
        assert module.download(call(module, "generate", prompt, 5)).tolist() == [abi.BAD_ROW]


def test_pages_past_4_gib(engine):
    module, rows = engine.module, sequence_rows(TOKENS[:40])
    pool = call(module, "new_pool", (9 << 29) // UNIT, 0)  # only what is touched takes memory
    end = module.size_of(pool) // UNIT
    pool = call(module, "map_pages", [[[(5 << 29) // UNIT]], [[end - 64]]], pool)
    _, pool = call(module, "prefill", columns(rows[:30]), pool)
    pool = call(module, "copy_pages", pool, end - 64, end - 32, 32, pool)
    pool = call(module, "map_pages", [[[(5 << 29) // UNIT]], [[end - 32]]], pool)
    engine.prefill(rows[:30])
    logits, _ = call(module, "logits", columns(rows[30:]), 0, pool)
    np.testing.assert_array_equal(module.download(logits), engine.logits(rows[30:]))


def test_one_call_mixes_prompts_and_decoding_with_masks_and_log_probabilities(engine, windowed_gguf):
    reference, rng = reference_of(windowed_gguf), np.random.default_rng(1)
    texts = [TOKENS[slot : 3 * slot + 2] for slot in range(63)] + [TOKENS[:150]]
    engine.prefill([row for slot, text in enumerate(texts[:63]) for row in sequence_rows(text[:-1], slot)])
    rows = sequence_rows(texts[63][:-1], 63) + [
        Row(text[-1], slot, len(text) - 1) for slot, text in enumerate(texts)
    ]
    masks = [rng.integers(0, 2**32, 10, np.uint32).view(np.int32) if slot % 3 else None for slot in range(64)]
    options = [
        Options(temperature=slot % 2, top_k=slot % 5, seed=slot, repetition_penalty=1.5) for slot in range(64)
    ]
    choices = [
        Choice(Sampler(*pair), mask, slot % 21)
        for slot, (*pair, mask) in enumerate(zip(options, texts, masks, strict=True))
    ]
    for text, choice, ((token, logprob),) in zip(texts, choices, choose(engine, rows, choices), strict=True):
        logits = reference(text)[-1]
        assert token == choose_on_host(logits.astype(np.float32), choice).token
        assert choice.mask is None or choice.mask[token // 32] >> token % 32 & 1
        exact = logits - np.logaddexp.reduce(logits)
        assert [each for each, _ in logprob.top] == np.argsort(-exact)[: choice.alternatives].tolist()
        for each, value in [(token, logprob.logprob), *logprob.top]:
            assert value == pytest.approx(exact[each], abs=2e-4)


def test_hidden_is_what_the_output_matrix_multiplies(engine):
    rows = sequence_rows(TOKENS)
    hidden, logits = engine.hidden(rows), engine.logits(rows)
    matrix = np.linalg.lstsq(hidden, logits, rcond=None)[0]
    assert np.abs(hidden @ matrix - logits).max() < 1e-4
    np.testing.assert_array_equal(engine.hidden(rows, 3), hidden[-3:])


def test_a_row_that_is_not_finite_fails_alone(tmp_path):
    def spoil(table):
        return np.where(np.arange(len(table))[:, None] == 299, np.nan, table)

    gguf = write_tiny(tmp_path / "model.gguf", tensors={"token_embd.weight": spoil})
    model = kilnlm.load(kilnlm.export(gguf, tmp_path / "bundle"))
    # The second answer's first token is the spoiled one, which then meets the first answer in a step.
    jobs = [model.jobs.for_prompt([5], Options(max_tokens=9, logit_bias={299: bias})) for bias in (-100, 100)]
    model.batcher.reserve(2)
    for job in jobs:
        model.batcher.add(job)
    while not all(job.done for job in jobs):
        model.batcher.step()
    assert jobs[0].result().tokens == model.generate([5], 9, logit_bias={299: -100}).tokens
    assert isinstance(jobs[1].error, kilnlm.NumericalError)


@pytest.mark.parametrize("threads", [16, 64])
def test_many_threads_give_the_same_logits(engine, windowed_bundle, threads):
    crowded, rows = open_engine(Bundle(windowed_bundle), threads=threads), sequence_rows(TOKENS * 2)
    for part in (rows[:597], rows[597:599], rows[599:]):
        np.testing.assert_allclose(crowded.logits(part), engine.logits(part), atol=2e-5)


@pytest.mark.parametrize("bundle", ["tiny_bundle", "windowed_bundle", "recurrent_bundle"])
def test_cached_redecode_equals_redecode_whatever_came_before(request, bundle):
    module = open_engine(Bundle(request.getfixturevalue(bundle)), threads=1).module

    @settings(max_examples=40)
    @given(st.lists(edits(64), max_size=12))
    def check(changes):
        check_edits(changes, 64, lambda name, padded: module.download(call(module, name, [padded])))

    check()
