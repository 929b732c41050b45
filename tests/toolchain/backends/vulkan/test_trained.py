"""A trained model, exported and run as a user would."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from iree import _runtime_libs

import kilnlm
from kilnlm_exporter.models.architectures import open_model
from kilnlm_exporter.verify import runs
from kilnlm_exporter.verify.checks import verify
from kilnlm_exporter.verify.inspect_bundle import inspect_bundle
from kilnlm_exporter.verify.reference import Reference
from kilnlm_runtime.bundle import abi
from kilnlm_runtime.bundle.folder import Bundle
from kilnlm_runtime.bundle.state import UNIT
from kilnlm_runtime.engine.engine import sequence_rows
from kilnlm_runtime.engine.loading import open_engine
from kilnlm_runtime.generation.options import Options
from kilnlm_runtime.generation.sampling import Sampler
from kilnlm_toolchain.benchmark.profile import profile_step
from kilnlm_toolchain.bundles.stored import spec_of
from kilnlm_toolchain.tuning.candidates import build_candidates
from tests.support import sampled_runs
from tests.support.handmade_checks import row_errors
from tests.support.vulkan import thorough

pytestmark = pytest.mark.large
TOKENS = np.random.default_rng(0).integers(0, 512, 80).tolist()
SEQ = 8
TOLERANCE = 1.5e-3  # with keys and values as halves, 5e-4 was measured


@pytest.fixture(scope="module")
def gguf(shared):
    return shared / "data" / "stories260K.gguf"


@pytest.fixture(scope="module")
def bundle(gguf, tmp_path_factory):
    return kilnlm.export(
        gguf, tmp_path_factory.mktemp("trained") / "bundle", ["vulkan"], seq=SEQ, cache_type="f16"
    )


@pytest.fixture(scope="module")
def engine(bundle):
    engine = open_engine(Bundle(bundle))
    engine.reserve(2)
    yield engine
    engine.close()


@pytest.fixture(scope="module")
def expected(gguf):
    source = open_model(gguf)
    return Reference(source.config, source.source, torch.float64).logits(TOKENS)


def run_stock(bundle, function, *inputs, **settings):
    """IREE's own runner takes the first device."""
    runner = Path(next(iter(_runtime_libs.__path__)), "iree-run-module")
    files = "--module=vulkan.vmfb", "--parameters=model=model-vulkan.irpa", "--output=@out.bin"
    command = [runner, "--device=vulkan", *files, f"--function={function}", *(f"--input={x}" for x in inputs)]
    subprocess.run(command, cwd=bundle, check=True, env=os.environ | settings, timeout=200)
    return np.fromfile(bundle / "out.bin", np.int32).tolist()


def test_it_tells_its_story_here_and_in_the_stock_runner(bundle):
    with kilnlm.load(bundle) as model:
        story = model.generate("Once upon a time", max_tokens=9)
    assert story.text.startswith(", there was a little girl")
    prompt = f"{len(story.prompt_tokens)}xi32={' '.join(map(str, story.prompt_tokens))}"
    assert run_stock(bundle, "generate", prompt, 4) == story.tokens[:4]


def test_prompts_and_answers_of_two_sequences(engine, expected):
    first, second = sequence_rows(TOKENS), sequence_rows(TOKENS, 1)
    mixed = [row for pair in zip(first[37:42], second[:5], strict=True) for row in pair]
    for rows in (first[:37], mixed + first[42:77], [*first[77:79], second[5]], first[79:]):
        found = engine.logits(rows, last=min(len(rows), 4))
        errors = row_errors(found, expected[[row.position for row in rows[-4:]]])
        assert errors.max() < TOLERANCE


def test_a_prompt_has_the_same_bits_however_it_is_cut(engine):
    rows, other = sequence_rows(TOKENS[:45]), sequence_rows(TOKENS[::-1], 1)
    with engine.using(abi.Arithmetic.AS_PROMPT):
        whole = engine.logits(rows, last=1)
        engine.prefill([*other[:3], *rows[:20], *other[3:9], *rows[20:44]])
        np.testing.assert_array_equal(engine.logits(rows[44:]), whole)


def test_an_answer_has_the_same_bits_alone_and_beside_others(engine):
    rows = sequence_rows(TOKENS[:4])
    np.testing.assert_array_equal(engine.logits(rows), np.concatenate([engine.logits([row]) for row in rows]))


@pytest.mark.parametrize("settings", [sampled_runs.SETTINGS[at] for at in (0, 5, 8, 11, 12)], ids=str)
def test_sampling(engine, settings, monkeypatch):
    monkeypatch.setattr(sampled_runs, "STEPS", 4)
    sampled_runs.check_each_draw(engine, settings)


def test_masks_and_log_probabilities(engine):
    rows = sequence_rows(TOKENS[:3])
    allowed = np.random.default_rng(0).random((len(rows), engine.vocab)) < 0.1
    masks = list(np.packbits(allowed, axis=1, bitorder="little").view(np.int32))
    samplers = [Sampler(Options(temperature=row.position, seed=0), TOKENS) for row in rows]
    records = [sampler.record(1) for sampler in samplers]
    (lines,) = engine.choose(rows, len(rows), records=records, masks=masks, alternatives=5)
    for words, logits, mask, sampler in zip(lines, engine.logits(rows), allowed, samplers, strict=True):
        assert words[0] == sampler(np.where(mask, logits, -1e30).astype(np.float32))
        assert words[2::2].tolist() == np.argsort(-logits)[:5].tolist()
        exact = torch.tensor(logits).double().log_softmax(0)
        np.testing.assert_allclose(words[1::2].view(np.float32), exact[words[::2]], atol=1e-5)


def test_the_cache_survives_the_growth_of_its_buffer(engine):
    rows = sequence_rows(TOKENS[:4])
    before, pool = engine.logits(rows)[-1:], engine.slots.pool
    size = engine.module.size_of(pool.state)
    pool.release(pool.allocate(size // UNIT, lambda: False))
    assert engine.module.size_of(pool.state) > size
    np.testing.assert_array_equal(engine.logits(rows[-1:]), before)


@pytest.mark.parametrize(
    "row", [(-1, 0, 0), (512, 0, 0), (1, 2, 0), (1, -1, 0), (1, 0, -1), (1, 0, 2**31 - 1)]
)
def test_a_bad_row_gives_the_error_token(engine, row):
    module = engine.module
    token, _ = module.call("prefill", module.upload(np.array([row]).T), module.call("new_state", 2))
    assert module.download(token).tolist() == [abi.BAD_ROW]


def test_cached_redecode_follows_redecode(engine):
    """It copies between buffers, which IREE gets wrong where it replays a command buffer."""
    found = runs.redecode_cached(engine, TOKENS[: SEQ - 1])
    np.testing.assert_array_equal(found, engine.redecode(TOKENS[: SEQ - 1]))


@pytest.mark.parametrize("bits", [128, thorough(512)])
def test_the_stock_runner_redecodes_with_other_subgroups(bundle, expected, bits):
    """Mesa's software device has a lane for every 32 bits of its vectors."""
    tokens = f"1x{SEQ}xi32={' '.join(map(str, TOKENS[:SEQ]))}"
    found = run_stock(bundle, "redecode", tokens, LP_NATIVE_VECTOR_WIDTH=str(bits))
    assert found == expected[:SEQ].argmax(1).tolist()


def test_a_profile_without_a_clock(engine, bundle):
    step = spec_of(Bundle(bundle), "vulkan").step
    times = profile_step(engine, step, sequence_rows([1]), repeats=1)
    assert sum(time.calls for time in times) == len(step.ops)
    assert sum(time.share for time in times) >= 0.999 and min(time.share for time in times) >= 0


def test_a_layer_takes_five_dispatches(bundle):
    (target,) = inspect_bundle(bundle).targets.values()
    # Besides the layers: the start, the embedding, the rotation, the output matrix, the choice and the end.
    assert target.plan.dispatches_per_step == 5 * 5 + 6


def test_there_is_nothing_to_tune(bundle, tmp_path):
    with pytest.raises(kilnlm.UsageError, match="no settings to tune"):
        build_candidates(Bundle(bundle), "vulkan", tmp_path, ["1"])


@pytest.mark.thorough
def test_verify_passes(bundle, gguf):
    report = verify(bundle, gguf, tokens=48)
    assert report.passed, report.checks


@pytest.mark.thorough
def test_bench_checks_and_times_it(bundle, gguf):
    options = "--source", gguf, "--prompt", "40", "--tokens", "8", "--rounds", "1", "--profile", "--json"
    figures = json.loads(subprocess.check_output([sys.executable, "-m", "kilnlm", "bench", bundle, *options]))
    assert figures["tokens_per_s"]["decode"] > 0 and figures["profile"]["decode"]
