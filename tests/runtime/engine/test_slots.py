"""Pages: memory follows the positions in use, and moving, sharing or dropping them changes no result."""

import subprocess
import sys

import numpy as np
import pytest

import kilnlm
from kilnlm_runtime.bundle.folder import Bundle
from kilnlm_runtime.bundle.state import UNIT
from kilnlm_runtime.devices import host
from kilnlm_runtime.engine.engine import sequence_rows
from tests.support.float_reference import reference_of
from tests.support.tiny_models import write_tiny

TEXTS = np.random.default_rng(0).integers(0, 256, (2, 1400)).tolist()
PAGE_BYTES = 256 * 2 * 2 * 32 * 4  # of one layer: keys and values of 2 heads, padded to 32 floats
TOLERANCE = 2e-3  # the largest error is 5e-4, from RoPE's angles in f32; a wrong page gives over 0.5


@pytest.fixture(scope="module")
def expected(windowed_gguf):
    return [reference_of(windowed_gguf)(text) for text in TEXTS]


@pytest.fixture
def engine(windowed_bundle):
    engine = Bundle(windowed_bundle).engine(threads=1)
    engine.reserve(8)
    return engine


def error(engine, expected, text, slot, start, end):
    logits = engine.logits(sequence_rows(TEXTS[text][start:end], slot, start))
    return np.abs(logits - expected[text][start:end]).max()


def test_a_window_keeps_only_its_pages(engine, expected):
    assert engine.slots.used_bytes == 0
    assert error(engine, expected, 0, 3, 0, 1399) < TOLERANCE
    assert error(engine, expected, 0, 3, 1399, 1400) < TOLERANCE
    assert engine.slots.used_bytes == (6 + 2) * PAGE_BYTES == engine.plan.state.bytes(1400)


def test_going_back_past_the_window_is_refused(engine, expected):
    engine.prefill(sequence_rows(TEXTS[0]))
    assert error(engine, expected, 0, 0, 1100, 1110) < TOLERANCE
    with pytest.raises(kilnlm.UsageError, match="lacks what position 500 builds on"):
        engine.prefill(sequence_rows([1], start=500))
    assert engine.slots.keep(0, 500) == engine.slots.used_bytes == 0


def test_the_pool_grows_with_its_contents(engine, expected):
    first = engine.module.size_of(engine.slots.state)
    for start in range(0, 1400, 350):
        for slot in range(8):
            assert error(engine, expected, slot % 2, slot, start, start + 350) < TOLERANCE
    assert engine.module.size_of(engine.slots.state) > first + 30 * PAGE_BYTES


def test_a_shared_page_is_copied_before_it_is_written(engine, expected):
    engine.prefill(sequence_rows(TEXTS[0][:310]))
    before = engine.slots.used_bytes
    engine.slots.share(0, 1, 300)
    assert engine.slots.used_bytes == before
    engine.prefill(sequence_rows(TEXTS[1][:10], 0, 300))
    engine.slots.share(1, 2, 300)
    engine.prefill(sequence_rows(TEXTS[1][:10], 2, 295))
    engine.slots.keep(0, 0)
    engine.prefill(sequence_rows(TEXTS[1][:600]))
    assert error(engine, expected, 0, 1, 300, 330) < TOLERANCE


def test_without_memory_one_job_fails_and_idle_prefixes_go_first(windowed_bundle, monkeypatch):
    model, options = kilnlm.load(windowed_bundle, threads=1), {"max_tokens": 2, "reuse_prefix": True}
    alone = kilnlm.load(windowed_bundle, threads=1).generate([7] * 3500, 2).tokens
    model.generate_batch([TEXTS[0][:600], TEXTS[1][:600]], **options)
    monkeypatch.setattr(host, "available_memory", lambda: UNIT)
    with pytest.raises(kilnlm.DeviceError, match="no memory for the cache to grow"):
        model.generate([7] * 8000, 2)
    assert model.generate([7] * 3500, **options).tokens == alone


def test_the_context_is_chosen_at_load(windowed_bundle):
    assert kilnlm.load(windowed_bundle).engine.context == 9000
    short = kilnlm.load(windowed_bundle, context=20)
    result = short.generate([1] * 15, None, ignore_eos=True)
    assert (len(result.tokens), result.context_full) == (5, True)
    for context, message in [(9001, "at most 9000"), (1, "at least 2"), (2.5, "whole number")]:
        with pytest.raises(kilnlm.UsageError, match=message):
            kilnlm.load(windowed_bundle, context=context)


def test_the_modules_own_generate_goes_round_its_ring(engine, windowed_gguf):
    module, prompt = engine.module, TEXTS[0] + TEXTS[1][:100]
    tokens = module.download(module.call("generate", module.upload(np.array(prompt)), 50)).tolist()
    logits = reference_of(windowed_gguf)(prompt + tokens[:-1])[-len(tokens) :]
    assert len(tokens) > 10
    assert tokens == logits.argmax(1).tolist()


def test_a_recurrent_model_reuses_a_prefix_and_answers_the_same(recurrent_bundle):
    model, prompt = kilnlm.load(recurrent_bundle, threads=1), TEXTS[0][:300]
    first = model.generate(prompt, 8, ignore_eos=True, reuse_prefix=True)
    for later in ([*prompt, *first.tokens, 5, 6], [*prompt[:200], 7]):
        found = model.generate(later, 8, ignore_eos=True, reuse_prefix=True)
        assert (
            found.tokens
            == kilnlm.load(recurrent_bundle, threads=1).generate(later, 8, ignore_eos=True).tokens
        )
        assert found.timings.cached_tokens >= 280 or len(later) < 300


def test_a_q8_0_cache_is_smaller_and_verifies(tmp_path):
    gguf = write_tiny(tmp_path / "a.gguf", depth=1, context=600, head_size=64, type="Q8_0")
    bundle = kilnlm.export(gguf, tmp_path / "bundle", graphs=["kv"], cache_type="q8_0")
    as_f16 = 512 * 2 * 2 * 64 * 2
    assert Bundle(bundle).module("cpu").plan.state.bytes(512) < 0.6 * as_f16
    subprocess.run([sys.executable, "-m", "kilnlm", "verify", bundle, "--source", gguf], check=True)
    with pytest.raises(kilnlm.UsageError, match="custom CPU kernels"):
        kilnlm.export(gguf, tmp_path / "stock", kernels="stock", cache_type="q8_0")


def test_room_that_is_set_aside_keeps_the_pages_and_spares_a_later_move(engine, expected):
    engine.prefill(sequence_rows(TEXTS[0][:300]))
    engine.slots.set_aside()
    size = engine.module.size_of(engine.slots.state)
    assert error(engine, expected, 0, 0, 300, 330) < TOLERANCE
    for slot in range(1, 8):
        engine.prefill(sequence_rows(TEXTS[1], slot))
    assert engine.module.size_of(engine.slots.state) == size
