"""Heads for drafts: where they come from, and their logits against transformers' and llama.cpp's."""

import numpy as np
import pytest

import kilnlm
from kilnlm_exporter.bundling.trace import trace_step
from kilnlm_exporter.convert.to_gguf import convert
from kilnlm_exporter.models.architectures import open_model
from kilnlm_exporter.verify.checks import verify
from kilnlm_exporter.verify.reference import Reference
from kilnlm_runtime.engine.engine import sequence_rows
from kilnlm_runtime.errors import UnsupportedModelError
from tests.support.checkpoints import TOKENS, convert_with_llama_cpp, edit_weights, save_checkpoint
from tests.support.families import BEFORE_THE_DRAFT, CASES, DRAFTED, TOLERANCE, WITH_A_HEAD
from tests.support.head_judges import assistant_drafts, llama_cpp_drafts, save_assistant, transformers_drafts
from tests.support.tiny_models import write_tiny, write_tiny_qwen4, write_tiny_qwen35

pytestmark = pytest.mark.large


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Each of the Qwens also has llama.cpp's two files: no-mtp.gguf and mtp.gguf."""
    made = {
        name: save_checkpoint(tmp_path_factory.mktemp("model"), CASES[name][0], **CASES[name][1])
        for name in [*WITH_A_HEAD, "gemma4"]
    }
    made["assistant"] = save_assistant(tmp_path_factory.mktemp("assistant"))
    for name in ("qwen35", "qwen4exp"):
        (made[name] / "apart").touch()
    convert_with_llama_cpp(list(made.values()))
    return made


def drafts(gguf, **options):
    model = open_model(gguf, **options)
    return Reference(model.config, model.source).draft_logits(BEFORE_THE_DRAFT, DRAFTED)


@pytest.mark.parametrize("name", WITH_A_HEAD)
def test_the_files_of_both_converters_draft_as_transformers_does(folders, name):
    expected = transformers_drafts(folders[name], BEFORE_THE_DRAFT, DRAFTED)
    for gguf in (folders[name] / "theirs.gguf", convert(folders[name], folders[name] / "ours.gguf")):
        assert np.abs(drafts(gguf) - expected).max() < TOLERANCE, gguf


@pytest.mark.parametrize("name", ["qwen35", "qwen35moe", "qwen4exp"])
def test_llama_cpp_drafts_the_same_from_our_file(folders, name):
    gguf = convert(folders[name], folders[name] / "ours.gguf", "f16")
    assert np.abs(drafts(gguf) - llama_cpp_drafts(gguf, BEFORE_THE_DRAFT, DRAFTED)).max() < TOLERANCE


@pytest.mark.parametrize("name", ["qwen35", "qwen4exp"])
def test_a_head_in_a_file_of_its_own(folders, name):
    whole, plain, head = (folders[name] / f"{each}.gguf" for each in ("theirs", "no-mtp", "mtp"))
    assert not open_model(plain).config.variant.drafts
    for model in (plain, whole):
        assert np.array_equal(drafts(model, draft=head), drafts(whole))
    with pytest.raises(UnsupportedModelError, match=r"only a head.*kilnlm export MODEL --draft"):
        open_model(head)


def test_gemmas_assistant_drafts_as_in_transformers(folders):
    model, assistant = folders["gemma4"], folders["assistant"]
    expected = assistant_drafts(model, assistant, BEFORE_THE_DRAFT, DRAFTED)
    for head in (assistant / "theirs.gguf", convert(assistant, assistant / "ours.gguf")):
        assert np.abs(drafts(model / "theirs.gguf", draft=head) - expected).max() < TOLERANCE, head
        with pytest.raises(UnsupportedModelError, match="only a head"):
            open_model(head)


def test_gemmas_compiled_assistant_drafts_the_same_and_verify_needs_its_file(folders, tmp_path):
    model, head = (folders[name] / "theirs.gguf" for name in ("gemma4", "assistant"))
    bundle = kilnlm.export(model, tmp_path / "bundle", graphs=["kv"], draft=head)
    engine = kilnlm.load(bundle, threads=2).engine
    *text, first = sequence_rows(BEFORE_THE_DRAFT + DRAFTED[:1])
    engine.prefill(text)
    drafted = engine.draft([first], 7)[:, 0].tolist()
    expected = assistant_drafts(model.parent, head.parent, BEFORE_THE_DRAFT, [first.token, *drafted[:-1]])
    assert drafted == expected.argmax(1).tolist()
    assert np.abs(engine.draft_logits([first]) - expected[0]).max() < TOLERANCE
    assert "Give it with --draft" in verify(bundle, model).checks[-1].detail
    report = verify(bundle, model, draft=head)
    assert report.passed and "drafts" in report.errors, report


def test_a_head_that_does_not_fit_is_refused(folders, tmp_path):
    qwen, gemma, assistant = (folders[name] / "theirs.gguf" for name in ("qwen35", "gemma4", "assistant"))
    other_heads = convert(save_assistant(tmp_path, head_dim=32), tmp_path / "assistant.gguf")
    two_layers = write_tiny_qwen35(tmp_path / "two.gguf")
    narrow = write_tiny_qwen4(tmp_path / "narrow.gguf")
    for model, head, reason in [
        (qwen, write_tiny(tmp_path / "llama.gguf"), "no nextn layer"),
        (qwen, narrow, "for the architecture 'qwen4exp', not 'qwen35'"),
        (qwen, assistant, "for the architecture 'gemma4', not 'qwen35'"),
        (qwen, two_layers, "follows 2 layers, not 4"),
        (two_layers, write_tiny_qwen35(tmp_path / "wide.gguf", width=96), "the shape of .*eh_proj"),
        (gemma, other_heads, "other keys and values"),
    ]:
        with pytest.raises(UnsupportedModelError, match=f"(?s)is no head for.*{reason}.*Give --draft"):
            open_model(model, draft=head)


def test_a_checkpoint_that_was_saved_without_its_head_converts(tmp_path):
    folder = save_checkpoint(tmp_path, CASES["qwen35"][0], **CASES["qwen35"][1])
    edit_weights(folder, lambda weights: {name: None for name in weights if name.startswith("mtp.")})
    model = open_model(convert(folder, folder / "a.gguf"))
    assert not model.config.variant.drafts and model.file.metadata["qwen35.block_count"] == 4


def test_the_head_changes_no_logit_and_can_be_left_out(folders):
    models = [open_model(folders["qwen4exp"] / "theirs.gguf", head=head) for head in (True, False)]
    assert np.array_equal(*(Reference(each.config, each.source).logits(TOKENS) for each in models))
    step = trace_step(models[1].config, models[1].source.tensors, 64, "f32")
    assert not step.draft and not any(each.name.startswith("blk.4.") for each in step.tensors)
