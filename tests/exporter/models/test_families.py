"""Each family against transformers and llama.cpp, from files whose keys and names are not of our making."""

import functools
import itertools

import numpy as np
import pytest

import kilnlm
from kilnlm_exporter.bundling import kept
from kilnlm_exporter.convert.to_gguf import convert
from kilnlm_exporter.models.architectures import open_model
from kilnlm_exporter.verify.checks import verify
from kilnlm_exporter.verify.inspect_gguf import inspect_gguf
from kilnlm_exporter.verify.reference import Reference
from kilnlm_runtime.bundle.folder import Bundle
from kilnlm_runtime.engine.engine import sequence_rows
from kilnlm_runtime.engine.loading import open_engine
from kilnlm_runtime.errors import UnsupportedModelError
from kilnlm_toolchain.benchmark.agreement import compare_logits, shortfalls
from tests.support import llama_cpp
from tests.support.checkpoints import SIZES, TOKENS, transformers_logits
from tests.support.cuts import assert_any_cut_gives_the_same_bits
from tests.support.emulation import ANDROID_TARGETS, Emulated
from tests.support.families import (
    BEFORE_THE_DRAFT,
    CASES,
    COMPILED,
    DRAFTED,
    EVERY_OP,
    JUDGED_BY_BOTH,
    LONG_PHI,
    NEWER_THAN_LLAMA_CPP,
    PEER_KL,
    SHORT,
    TOLERANCE,
    WITH_A_HEAD,
    assert_chat_reuses_its_prefix,
    assert_drafts,
    assert_runs_as_transformers,
    assert_takes_the_factors_for_each_length,
    llama_cpp_logits,
    long_phi_expectations,
    save_checkpoints,
    transformers_both_ways,
)
from tests.support.head_judges import transformers_drafts
from tests.support.tiny_models import TEXT, write_tiny, write_tiny_hybrid

FOR_PHONES = [name for name in COMPILED if name != "qwen4exp"]  # whose table stays off them


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return save_checkpoints({name: tmp_path_factory.mktemp("checkpoint") for name in CASES})


@pytest.mark.parametrize("name", CASES)
def test_the_files_of_both_converters_run_as_the_checkpoint_does(folders, name):
    expected = transformers_logits(folders[name])
    for gguf in (folders[name] / "theirs.gguf", convert(folders[name], folders[name] / "ours.gguf")):
        model = open_model(gguf)
        assert np.abs(Reference(model.config, model.source).logits(TOKENS) - expected).max() < TOLERANCE, gguf


@pytest.mark.parametrize("name", JUDGED_BY_BOTH)
def test_llama_cpp_runs_our_file_as_transformers_runs_the_checkpoint(folders, name):
    tokens, logits = llama_cpp.logits(convert(folders[name], folders[name] / "ours.gguf", "f16"), TEXT)
    assert tokens == TOKENS
    assert compare_logits(transformers_logits(folders[name]), logits).kl < PEER_KL


@pytest.mark.parametrize("name", NEWER_THAN_LLAMA_CPP)
def test_the_newest_llama_cpp_runs_our_file_as_transformers_runs_the_checkpoint(folders, name):
    logits = llama_cpp.newest_logits(convert(folders[name], folders[name] / "ours.gguf", "f16"), TOKENS)
    assert compare_logits(transformers_logits(folders[name]), logits).kl < PEER_KL


@pytest.fixture(scope="module")
def bundle_of(folders):
    @functools.cache
    def export(name, kernels="custom"):
        return kilnlm.export(folders[name] / "theirs.gguf", folders[name] / kernels, kernels=kernels, seq=16)

    return export


def tier(name):
    """In the plain tier, test_compiled_models.py runs the first, and hand-made steps have the others' ops."""
    return [pytest.mark.large] * (
        name in ("qwen2", "qwen3", "smollm3", "gemma3") or name.startswith(("lfm2moe", "nemotron"))
    )


@pytest.mark.parametrize("name", [pytest.param(name, marks=tier(name)) for name in COMPILED])
def test_the_compiled_module_agrees_with_both_judges(folders, bundle_of, name):
    model = kilnlm.load(bundle_of(name), threads=2)
    assert_runs_as_transformers(transformers_both_ways(folders[name]), model.engine)
    if name in JUDGED_BY_BOTH:
        assert compare_logits(llama_cpp_logits(name, folders[name]), model.logits(TOKENS)).kl < PEER_KL


@pytest.mark.parametrize("name", [pytest.param(name, marks=tier(name)) for name in COMPILED])
def test_the_bits_follow_the_position_alone(bundle_of, name):
    def engine(threads):
        return kilnlm.load(bundle_of(name), threads=threads).engine

    assert_any_cut_gives_the_same_bits(engine, min(engine(1).context, 200), rounds=3)


@pytest.mark.large
@pytest.mark.parametrize(("name", "target"), list(zip(FOR_PHONES, itertools.cycle(ANDROID_TARGETS))))
def test_the_module_agrees_with_both_judges_under_qemu(folders, tmp_path, name, target):
    bundle = Bundle(
        kilnlm.export(folders[name] / "theirs.gguf", tmp_path / "bundle", [target], graphs=["kv"])
    )
    logits = Emulated(bundle, target, tmp_path / "phone").logits(TOKENS)
    assert np.abs(logits - transformers_logits(folders[name])).max() < TOLERANCE
    if name in JUDGED_BY_BOTH:
        assert compare_logits(llama_cpp_logits(name, folders[name]), logits).kl < PEER_KL


@pytest.mark.large
@pytest.mark.parametrize("name", [*EVERY_OP, "lfm2moe"])
def test_the_stock_kernels(folders, bundle_of, name):
    assert_runs_as_transformers(
        transformers_both_ways(folders[name]), kilnlm.load(bundle_of(name, "stock"), threads=2).engine
    )


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=tier(name))
        for name in ("qwen35moe", "lfm2", "gemma4", "qwen4exp", "nemotron_h")
    ],
)
def test_a_chat_prefills_only_what_is_new_and_answers_as_if_afresh(bundle_of, name):
    assert_chat_reuses_its_prefix(kilnlm.load(bundle_of(name), threads=2))


@pytest.mark.parametrize("name", [pytest.param(name, marks=tier(name)) for name in WITH_A_HEAD])
def test_the_compiled_head_drafts_as_in_transformers(folders, bundle_of, name):
    engine = kilnlm.load(bundle_of(name), threads=2).engine
    assert_drafts(transformers_drafts(folders[name], BEFORE_THE_DRAFT, DRAFTED), engine)


def test_cuda_names_what_it_lacks_and_is_then_passed_over(tmp_path, monkeypatch):
    gguf, words = write_tiny(tmp_path / "a.gguf", head_size=520), "heads of 520 elements"
    with pytest.raises(UnsupportedModelError, match=f"{words}.*--target cpu"):
        kilnlm.export(gguf, tmp_path / "bundle", ["cpu", "cuda-sm_80"])
    report = inspect_gguf(gguf)
    assert words in report.missing_kernels["cuda"][0] and list(report.memory) == ["cpu"]
    monkeypatch.setattr(kept, "best_target", lambda: "cuda-sm_80")
    with pytest.warns(UserWarning, match="exported for the CPU"):
        assert list(Bundle(kept.cached_bundle(gguf)).manifest.targets) == ["cpu"]


def test_verify_passes_a_quantised_hybrid_and_an_arm_module_gives_the_same_tokens(tmp_path):
    gguf, target = write_tiny_hybrid(tmp_path / "a.gguf"), "android-arm64-i8mm"
    bundle = Bundle(kilnlm.export(gguf, tmp_path / "bundle", ["cpu", target], graphs=["kv"]))
    report = verify(bundle.path, gguf)
    assert report.passed, report
    tokens = list(Emulated(bundle, target, tmp_path / "phone").generate(TOKENS, 16))
    logits = open_engine(bundle, "cpu").logits(sequence_rows(TOKENS + tokens[:-1]), last=len(tokens))
    assert len(tokens) > 8 and shortfalls(logits, tokens).max() < 0.05


@pytest.mark.parametrize("kernels", ["custom", pytest.param("stock", marks=pytest.mark.large)])
def test_longrope_takes_the_factors_for_each_length(folders, bundle_of, kernels):
    model = kilnlm.load(bundle_of(LONG_PHI, kernels), threads=2)
    assert_takes_the_factors_for_each_length(long_phi_expectations(folders[LONG_PHI]), model)
    report = verify(bundle_of(LONG_PHI, kernels), folders[LONG_PHI] / "theirs.gguf")
    assert report.passed, report


def test_a_fixed_context_has_one_set_of_longropes_factors(folders):
    for length in (SHORT, SHORT + 1):
        model, tokens = open_model(folders[LONG_PHI] / "theirs.gguf", length), TOKENS[:length]
        logits = Reference(model.config, model.source).logits(tokens[:8])
        assert np.abs(logits - transformers_logits(folders[LONG_PHI], tokens)[:8]).max() < TOLERANCE


@pytest.mark.parametrize("name", CASES)
def test_every_family_reaches_its_trained_length(folders, name):
    assert open_model(folders[name] / "theirs.gguf").config.context == SIZES["max_position_embeddings"]
