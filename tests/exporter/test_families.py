"""Each family against transformers and llama.cpp, from files whose keys and names are not of our making."""

import numpy as np
import pytest

import kilnlm
from kilnlm_exporter.convert.to_gguf import convert
from kilnlm_exporter.models.architectures import open_model
from kilnlm_exporter.verify.reference import Reference
from kilnlm_runtime.engine import sequence_rows
from kilnlm_runtime.errors import UnsupportedModelError
from kilnlm_toolchain.agreement import compare_logits
from tests.support import llama_cpp
from tests.support.checkpoints import TOKENS, convert_with_llama_cpp, save_checkpoint, transformers_logits
from tests.support.tiny_models import TEXT

YARN = {"rope_type": "yarn", "rope_theta": 1000.0, "factor": 4.0, "original_max_position_embeddings": 128}
LONGROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": np.linspace(1, 2, 6).tolist(),
    "long_factor": np.linspace(1.5, 30, 6).tolist(),
}
GEMMA_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5000.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.15,
    "residual_multiplier": 0.22,
    "logits_scaling": 1.5,
}
CASES = {
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 32, "rope_parameters": YARN | {"attn_factor": 0.8782488562869419}}),
    "smollm3": ("smollm3", {"num_hidden_layers": 5}),
    "gemma3": (
        "gemma3_text",
        {"num_hidden_layers": 6, "head_dim": 24, "query_pre_attn_scalar": 24, "sliding_window": 5}
        | {"rope_parameters": GEMMA_ROPES},
    ),
    # The epsilon is large enough to count.
    "granite": ("granite", GRANITE | {"rms_norm_eps": 0.05, "attention_bias": True}),
    "phi3": ("phi3", {"original_max_position_embeddings": 256, "rope_parameters": LONGROPE}),
    "mistral3": (
        "ministral3",
        {"head_dim": 16}
        | {
            "rope_parameters": YARN
            | {"mscale": 1.0, "mscale_all_dim": 0.5, "beta_fast": 8.0, "llama_4_scaling_beta": 0.1}
        },
    ),
    # llama.cpp is no judge of these.
    "phi3 with a window": ("phi3", {"sliding_window": 5, "original_max_position_embeddings": 512}),
    "phi3 past its original context": (
        "phi3",
        {"original_max_position_embeddings": 32, "rope_parameters": LONGROPE},
    ),
    "YaRN's further keys": (
        "qwen3",
        {"head_dim": 16}
        | {
            "rope_parameters": YARN
            | {"attention_factor": 1.3, "beta_fast": 4.0, "beta_slow": 2.0, "truncate": False}
        },
    ),
}
JUDGED_BY_BOTH = [name for name in CASES if " " not in name]
NEW_OPS_OR_WEIGHTS = ["granite", "phi3", "mistral3"]  # test_compiled_models.py runs the others
TOLERANCE = 3e-4  # for logits whose deviation is above 1


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = {
        name: save_checkpoint(tmp_path_factory.mktemp("checkpoint"), kind, **config)
        for name, (kind, config) in CASES.items()
    }
    convert_with_llama_cpp(list(made.values()))
    return made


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
    assert compare_logits(transformers_logits(folders[name]), logits).kl < 2e-5


@pytest.mark.parametrize("name", NEW_OPS_OR_WEIGHTS)
def test_the_compiled_module_agrees_with_both_judges(folders, tmp_path, name):
    gguf = folders[name] / "theirs.gguf"
    model = kilnlm.load(kilnlm.export(gguf, tmp_path / "bundle", graphs=["kv"]), threads=2)
    stepwise = np.concatenate([model.engine.logits([row]) for row in sequence_rows(TOKENS)])
    for expected in (transformers_logits(folders[name]), llama_cpp.logits(gguf, TEXT)[1]):
        for logits in (model.logits(TOKENS), stepwise):
            assert np.abs(logits - expected).max() < TOLERANCE


def test_longrope_keeps_to_the_original_context_unless_a_longer_one_is_fixed(folders):
    gguf = folders["phi3"] / "theirs.gguf"
    assert [open_model(gguf, context).config.context for context in (None, 256, 257)] == [256, 256, 512]


def test_mistral3_stops_where_its_queries_would_be_scaled(folders):
    gguf = folders["mistral3"] / "theirs.gguf"
    assert open_model(gguf).config.context == open_model(gguf, 128).config.context == 128
    with pytest.raises(UnsupportedModelError, match="--context of at most 128"):
        open_model(gguf, 129)
