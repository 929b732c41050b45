"""Each family against transformers and llama.cpp, from files whose keys and names are not of our making."""

import functools
import itertools

import numpy as np
import pytest

import kilnlm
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
from tests.support.checkpoints import TOKENS, transformers_logits
from tests.support.emulation import ANDROID_TARGETS, Emulated
from tests.support.families import (
    CASES,
    COMPILED,
    EVERY_OP,
    JUDGED_BY_BOTH,
    PEER_KL,
    TOLERANCE,
    assert_chat_reuses_its_prefix,
    assert_runs_as_transformers,
    llama_cpp_logits,
    save_checkpoints,
    transformers_both_ways,
)
from tests.support.tiny_models import TEXT, write_tiny, write_tiny_hybrid


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return save_checkpoints({name: tmp_path_factory.mktemp("checkpoint") for name in CASES})


@pytest.mark.parametrize("name", CASES)
def test_the_files_of_both_converters_run_as_the_checkpoint_does(folders, name):
    expected = transformers_logits(folders[name])
    for gguf in (folders[name] / "theirs.gguf", convert(folders[name], folders[name] / "ours.gguf")):
        model = open_model(gguf, context=len(TOKENS))
        assert np.abs(Reference(model.config, model.source).logits(TOKENS) - expected).max() < TOLERANCE, gguf


@pytest.mark.parametrize("name", JUDGED_BY_BOTH)
def test_llama_cpp_runs_our_file_as_transformers_runs_the_checkpoint(folders, name):
    tokens, logits = llama_cpp.logits(convert(folders[name], folders[name] / "ours.gguf", "f16"), TEXT)
    assert tokens == TOKENS
    assert compare_logits(transformers_logits(folders[name]), logits).kl < PEER_KL


@pytest.fixture(scope="module")
def bundle_of(folders):
    @functools.cache
    def export(name, kernels="custom"):
        return kilnlm.export(folders[name] / "theirs.gguf", folders[name] / kernels, kernels=kernels, seq=16)

    return export


@pytest.mark.parametrize("name", COMPILED)
def test_the_compiled_module_agrees_with_both_judges(folders, bundle_of, name):
    model = kilnlm.load(bundle_of(name), threads=2)
    assert_runs_as_transformers(transformers_both_ways(folders[name]), model.engine)
    assert compare_logits(llama_cpp_logits(name, folders[name]), model.logits(TOKENS)).kl < PEER_KL


@pytest.mark.parametrize(("name", "target"), list(zip(COMPILED, itertools.cycle(ANDROID_TARGETS))))
def test_the_module_agrees_with_both_judges_under_qemu(folders, tmp_path, name, target):
    bundle = Bundle(
        kilnlm.export(folders[name] / "theirs.gguf", tmp_path / "bundle", [target], graphs=["kv"])
    )
    logits = Emulated(bundle, target, tmp_path / "phone").logits(TOKENS)
    assert np.abs(logits - transformers_logits(folders[name])).max() < TOLERANCE
    assert compare_logits(llama_cpp_logits(name, folders[name]), logits).kl < PEER_KL


@pytest.mark.large
@pytest.mark.parametrize("name", EVERY_OP)
def test_the_stock_kernels(folders, bundle_of, name):
    assert_runs_as_transformers(
        transformers_both_ways(folders[name]), kilnlm.load(bundle_of(name, "stock"), threads=2).engine
    )


@pytest.mark.parametrize("name", ["qwen35moe", "lfm2", "gemma4"])
def test_a_chat_prefills_only_what_is_new_and_answers_as_if_afresh(bundle_of, name):
    assert_chat_reuses_its_prefix(kilnlm.load(bundle_of(name), threads=2))


def test_cuda_names_what_it_lacks(tmp_path):
    gguf, words = write_tiny(tmp_path / "a.gguf", head_size=520), "heads of 520 elements"
    with pytest.raises(UnsupportedModelError, match=f"{words}.*--target cpu"):
        kilnlm.export(gguf, tmp_path / "bundle", ["cpu", "cuda-sm_80"])
    report = inspect_gguf(gguf)
    assert words in report.missing_kernels["cuda"][0] and list(report.memory) == ["cpu"]


def test_verify_passes_a_quantised_hybrid_and_an_arm_module_gives_the_same_tokens(tmp_path):
    gguf, target = write_tiny_hybrid(tmp_path / "a.gguf"), "android-arm64-i8mm"
    bundle = Bundle(kilnlm.export(gguf, tmp_path / "bundle", ["cpu", target], graphs=["kv"]))
    report = verify(bundle.path, gguf)
    assert report.passed, report
    tokens = list(Emulated(bundle, target, tmp_path / "phone").generate(TOKENS, 16))
    logits = open_engine(bundle, "cpu").logits(sequence_rows(TOKENS + tokens[:-1]), last=len(tokens))
    assert len(tokens) > 8 and shortfalls(logits, tokens).max() < 0.05


def test_longrope_keeps_to_the_original_context_unless_a_longer_one_is_fixed(folders):
    gguf = folders["phi3"] / "theirs.gguf"
    assert [open_model(gguf, context).config.context for context in (None, 256, 257)] == [256, 256, 512]


def test_mistral3_stops_where_its_queries_would_be_scaled(folders):
    gguf = folders["mistral3"] / "theirs.gguf"
    assert open_model(gguf).config.context == open_model(gguf, 128).config.context == 128
    with pytest.raises(UnsupportedModelError, match="--context of at most 128"):
        open_model(gguf, 129)
