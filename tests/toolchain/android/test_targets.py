"""Each Android module, run by IREE's own runner on an emulated CPU that has just its features."""

import numpy as np
import pytest

import kilnlm
from kilnlm_exporter.models.architectures import open_model
from kilnlm_exporter.verify.reference import Reference
from kilnlm_runtime.bundle.folder import Bundle
from kilnlm_runtime.engine.engine import sequence_rows
from kilnlm_runtime.engine.loading import open_engine
from kilnlm_toolchain.benchmark.agreement import compare_logits, shortfalls
from tests.support import llama_cpp
from tests.support.emulation import ANDROID_TARGETS, Emulated
from tests.support.tiny_models import write_tiny

TOKENS = np.random.default_rng(0).integers(0, 256, 270).tolist()  # more than one chunk


def assert_agrees_with_the_reference(bundle, emulated, near_tie):
    model = open_model(bundle.path.with_name("a.gguf"))
    reference = Reference(model.config, model.source)
    expected = reference.logits(TOKENS[:24])
    assert shortfalls(expected, emulated.redecode(TOKENS[:24])).max() <= near_tie
    for prompt in (TOKENS[:1], TOKENS):
        answer = emulated.generate(prompt, 12)
        assert len(answer) == 12 or answer[-1] == 257
        expected = reference.logits(prompt + answer[:-1])[-len(answer) :]
        assert shortfalls(expected, answer).max() <= near_tie


@pytest.mark.parametrize("target", ANDROID_TARGETS)
def test_redecode_and_generate_agree_with_the_reference_on_every_format(every_format, tmp_path, target):
    assert_agrees_with_the_reference(every_format, Emulated(every_format, target, tmp_path), near_tie=0.15)


@pytest.mark.parametrize("target", ANDROID_TARGETS)
def test_logits_are_as_near_the_float_reference_as_the_hosts(every_format, tmp_path, target):
    emulated, model = (
        Emulated(every_format, target, tmp_path),
        open_model(every_format.path.with_name("a.gguf")),
    )
    host = open_engine(every_format, "cpu")
    ways = (
        Reference(model.config, model.source).logits,
        emulated.logits,
        lambda ids: host.logits(sequence_rows(ids)),
    )
    # GEMVs, of which one alone would be too noisy a sample, and a GEMM with an odd row.
    for texts in ([[token] for token in TOKENS[:12]], [TOKENS[:37]]):
        expected, *others = (np.concatenate([way(text) for text in texts]) for way in ways)
        found, hosts = (compare_logits(expected, logits) for logits in others)
        assert found.kl < 1.5 * hosts.kl


@pytest.mark.large
@pytest.mark.parametrize(
    ("quantization", "target"), [("Q8_0", "android-arm64"), ("Q4_K_M", "android-arm64-i8mm")]
)
def test_the_files_that_llama_quantize_makes(tmp_path, quantization, target):
    """`every_format` has each type on each target."""
    floats = write_tiny(tmp_path / "f32.gguf", context=300, width=256, ffn_width=256, tied=True)
    gguf = llama_cpp.quantize(floats, tmp_path / "a.gguf", quantization)
    bundle = Bundle(kilnlm.export(gguf, tmp_path / "bundle", [target], seq=24))
    assert_agrees_with_the_reference(bundle, Emulated(bundle, target, tmp_path / target), near_tie=0.15)


def test_the_targets_share_one_archive_and_state_their_features(every_format):
    modules = every_format.manifest.targets
    assert {module.archive for module in modules.values()} == {"model.irpa"}
    assert modules["android-arm64-i8mm"].features == ("neon", "dotprod", "i8mm")
