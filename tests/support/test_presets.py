import pytest

from kilnlm_exporter.gguf.file import GGUFFile
from kilnlm_exporter.models.architectures import open_model
from kilnlm_runtime.errors import UsageError
from tests.support import llama_cpp, presets

PUBLISHED = {
    "smollm2-135m": 134_515_008,
    "smollm2-1.7b": 1_711_376_384,
    "llama-3.2-1b": 1_235_814_400,
    "llama-3-8b": 8_030_261_248,
    "lfm2-1.2b": 1_170_340_608,
    "qwen3.5-0.8b": 752_393_024,  # without its vision model and its drafting layer
    "qwen3-30b-a3b": 30_532_122_624,
    "gpt-oss-20b": 20_914_757_184,
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_parameter_counts(name):
    _, source = presets.preset(name, "bf16")
    assert sum(t.rows * t.columns for t in source.tensors.values() if "rope" not in t.name) == PUBLISHED[name]


@pytest.mark.parametrize(
    ("quant", "width", "tied"),
    [
        ("q4_k_m", 256, False),
        ("q4_k_m", 96, True),
        ("q4_0", 256, True),
        ("q3_k_m", 256, True),
        ("iq4_xs", 256, False),
    ],
)
def test_types_are_those_of_llama_quantize(tmp_path, monkeypatch, quant, width, tied):
    monkeypatch.setitem(
        presets.PRESETS, "small", presets.Preset(300, 64, 10, width, 256, 4, 2, 1e4, tied, 8.0)
    )
    presets.write_preset("small", "bf16", tmp_path / "bf16.gguf")
    presets.write_preset("small", quant, tmp_path / "ours.gguf")
    theirs = llama_cpp.quantize(tmp_path / "bf16.gguf", tmp_path / "theirs.gguf", quant)
    assert GGUFFile(tmp_path / "ours.gguf").tensors == GGUFFile(theirs).tensors
    assert open_model(theirs).config == presets.preset("small", quant)[0]


def test_a_name_may_change_the_depth_the_table_and_the_head():
    config, source = presets.preset("qwen4-35b-a3b", "bf16")
    assert config.variant.drafts and round(source.tensors["ngrams"].size / 2**30) == 38
    config, source = presets.preset("qwen4-35b-a3b,layers=8,ngrams=1000,head=0", "q4_k_m")
    assert (config.depth, config.variant.drafts, source.tensors["ngrams"].rows // 1000) == (8, False, 16)


def test_an_unknown_preset_lists_the_known():
    with pytest.raises(UsageError, match="llama-3-8b"):
        presets.preset("gpt-2", "bf16")
