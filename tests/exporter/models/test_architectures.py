"""How metadata is read, judged through the torch reference. test_compiled_models.py runs the modules."""

import numpy as np
import pytest

from kilnlm_exporter.models.architectures import open_model
from kilnlm_exporter.verify.reference import Reference
from kilnlm_runtime.errors import ModelFileError, UnsupportedModelError
from kilnlm_toolchain.ir.tensors import read_floats
from tests.support import llama_cpp
from tests.support.model_cases import CASES, YARN, logit_tolerance
from tests.support.presets import synthetic_vocabulary
from tests.support.tiny_models import QKV, TEXT, write_tiny

WINDOW = {"attention.sliding_window": 4}
# These change only numbers that the compiled cases also have.
MORE_CASES = {
    "llama with qwen2's weights": {"biases": QKV},
    "qwen2 with llama's weights": {"architecture": "qwen2", "biases": ()},
    "YaRN with Llama 3 scaling": {"keys": YARN, "tensors": {"rope_freqs.weight": np.linspace(1, 4, 8)}},
    "YaRN with no original context": {"keys": YARN | {"rope.scaling.original_context_length": None}},
    "an attention factor": {"keys": {"rope.scaling.attn_factor": 1.2}},
    "YaRN as DeepSeek-R1-0528-Qwen3-8B has it": {
        "architecture": "qwen3",
        "keys": YARN | {"rope.scaling.yarn_attn_factor": 0.87824886},
    },
    "gemma3 with a cap": {"architecture": "gemma3", "keys": {"final_logit_softcapping": 2.0}},
    "gemma3 with no window": {"architecture": "gemma3"},
    "gemma3 with YaRN": {"architecture": "gemma3", "depth": 6, "keys": WINDOW | YARN},
    "gemma3 with a pattern": {
        "architecture": "gemma3",
        "keys": WINDOW | {"attention.sliding_window_pattern": 2},
    },
}


def error_from_llama_cpp(path):
    tokens, expected = llama_cpp.logits(path, TEXT)
    model = open_model(path)
    return np.abs(Reference(model.config, model.source).logits(tokens) - expected)


@pytest.mark.parametrize("name", CASES | MORE_CASES)
def test_the_reference_agrees_with_llama_cpp(tmp_path, name):
    case = (CASES | MORE_CASES)[name]
    assert error_from_llama_cpp(write_tiny(tmp_path / "a.gguf", **case)).max() < logit_tolerance(case)


def test_gemma3_27b_scales_scores_by_its_width(tmp_path):
    path = write_tiny(tmp_path / "a.gguf", "gemma3", depth=62, head_size=24)
    assert open_model(path).config.attention_scale == 16**-0.5
    assert error_from_llama_cpp(path).mean() < 1e-2


VISION = {"v.blk.0.attn_q.weight": np.ones((4, 8)), "mm.mm_soft_emb_norm.weight": np.ones(8)}
OLLAMA_1B = {"rope.global.freq_base": 500.0, "rope.local.freq_base": 30.0, "final_logit_softcapping": 30.0}
# The depth, Ollama's keys, and those with which llama.cpp runs the same model.
OLLAMA = {
    "text only": (
        4,
        OLLAMA_1B | {"attention.sliding_window_pattern": [True, False, True, False]},
        {"rope.freq_base": 500.0, "rope.freq_base_swa": 30.0, "attention.sliding_window_pattern": 2},
    ),
    "4B": (34, {"mm.tokens_per_image": 256}, {"rope.freq_base": 1e6, "rope.scaling.factor": 8.0}),
}


@pytest.mark.parametrize("name", OLLAMA)
def test_ollamas_gemma3_is_the_same_model_as_llama_cpps(tmp_path, name):
    depth, own, usual = OLLAMA[name]
    epsilon, shape = (
        "attention.layer_norm_rms_epsilon",
        {"architecture": "gemma3", "depth": depth, "tied": True},
    )
    keys = WINDOW | own | {epsilon: None, "rope.freq_base": None}
    one_more = synthetic_vocabulary(301)  # for images, with no row of its own
    model = open_model(write_tiny(tmp_path / "a.gguf", **shape, keys=keys, tensors=VISION, metadata=one_more))
    plain = write_tiny(tmp_path / "b.gguf", **shape, keys=WINDOW | usual | {epsilon: 1e-6})
    tokens, expected = llama_cpp.logits(plain, TEXT)
    assert np.abs(Reference(model.config, model.source).logits(tokens) - expected).mean() < 3e-3
    assert len(model.file.metadata["tokenizer.ggml.tokens"]) == model.config.vocab == 300
    assert model.source.tensors == open_model(plain).source.tensors


def test_a_fused_qkv_is_the_same_model(tmp_path):
    plain = open_model(write_tiny(tmp_path / "a.gguf", biases=QKV))
    tensors = {}
    for kind, axis in (("weight", 0), ("bias", 1)):
        names = [f"blk.1.{name}.{kind}" for name in QKV]
        fused = np.concatenate([read_floats(plain.source, name) for name in names], axis)
        tensors |= dict.fromkeys(names) | {f"blk.1.attn_qkv.{kind}": fused}
    model = open_model(write_tiny(tmp_path / "b.gguf", biases=QKV, tensors=tensors))
    assert model.source.tensors == plain.source.tensors
    assert all(
        np.array_equal(read_floats(model.source, n), read_floats(plain.source, n))
        for n in plain.source.tensors
    )


def test_the_reference_names_each_value_of_the_stream(tiny_gguf):
    model = open_model(tiny_gguf)
    trace = Reference(model.config, model.source).trace([1, 2])
    layers = [f"layer {index} ({part})" for index in range(2) for part in ("attention", "feed-forward")]
    assert trace.parts == ["the embedding", *layers] and len(trace.residuals) == 5


@pytest.mark.parametrize("kind", [np.uint8, np.int16, np.int32, np.uint64, np.int64])
def test_any_integer_type_is_taken(tiny_gguf, tmp_path, kind):
    keys = {"block_count": kind(2), "embedding_length": kind(64), "attention.head_count_kv": kind(2)}
    assert open_model(write_tiny(tmp_path / "a.gguf", keys=keys)).config == open_model(tiny_gguf).config


REFUSALS = {
    "the architecture 'mamba'": {"architecture": "mamba"},
    "expert_used_count is missing": {"keys": {"expert_count": 8}},
    "'blk.0.ffn_gate_exps.weight'": {"tensors": {"blk.0.ffn_gate_exps.weight": np.ones((4, 64))}},
    "does not use: 'made.up'": {"tensors": {"made.up": np.ones(4)}},
    "does not use: 'blk.0.attn_q_norm.weight'": {"tensors": {"blk.0.attn_q_norm.weight": np.ones(16)}},
    "does not use: 'blk.1.attn_norm.weight'": {"keys": {"block_count": 1}},
    "missing: 'blk.1.ffn_up.weight'": {"tensors": {"blk.1.ffn_up.weight": None}},
    "is [96, 64], but the metadata calls for [97, 64]": {"keys": {"feed_forward_length": 97}},
    "the shape of 'rope_freqs.weight'": {"tensors": {"rope_freqs.weight": np.ones(5)}},
    "scaling of the kind 'longrope'": {"keys": {"rope.scaling.type": "longrope"}},
    "yarn_ext_factor = 0.5": {"keys": YARN | {"rope.scaling.yarn_ext_factor": 0.5}},
    "final_logit_softcapping = 30.0": {"keys": {"final_logit_softcapping": 30.0}},
    "attention.causal = False": {"keys": {"attention.causal": False}},
    "value_length = 8": {"keys": {"attention.value_length": 8}},
    "head_count_kv is [2, 4, 2]": {"keys": {"attention.head_count_kv": [2, 4, 2]}},
    "pooling_type = 4": {"keys": {"pooling_type": 4}},
    "residual_scale = 0.5": {"keys": {"residual_scale": 0.5}},
    "4 heads cannot share 3": {"kv_heads": 3},
    "cannot rotate 18": {"keys": {"rope.dimension_count": 18}},
    "llama.embedding_length is missing": {"keys": {"embedding_length": None}},
    "pre-tokenizer 'new'": {"metadata": {"tokenizer.ggml.pre": "new"}},
    "LoRA adapter": {"metadata": {"general.type": "adapter"}},
    "projector": {"architecture": "clip"},
}


def refusal(path):
    with pytest.raises(UnsupportedModelError) as caught:
        open_model(path)
    return str(caught.value)


@pytest.mark.parametrize("words", REFUSALS)
def test_the_rest_is_refused_by_name(tmp_path, words):
    assert words in refusal(write_tiny(tmp_path / "a.gguf", **REFUSALS[words]))


def test_one_message_has_all_the_reasons(tmp_path):
    keys = {"logit_scale": 4.0, "rope.scaling.type": "longrope"}
    extra = {"made.up": np.ones(4), "odd": np.ones(4), "int": np.ones(4)}
    path = write_tiny(tmp_path / "a.gguf", keys=keys, tensors=extra, metadata={"tokenizer.ggml.pre": "new"})
    data = bytearray(path.read_bytes())
    for name, type_id in ((b"odd", 99), (b"int", 26)):
        data[data.index(name + b"\1\0\0\0") + len(name) + 12] = type_id
    path.write_bytes(data)
    message = refusal(path)
    for words in (
        "logit_scale",
        "longrope",
        "made.up",
        "'new'",
        "number 99, used by 'odd'",
        "I32, used by 'int'",
    ):
        assert words in message


def test_a_vocabulary_only_file_is_refused(shared):
    assert "no tensors" in refusal(shared / "data/vocab/ggml-vocab-gpt-2.gguf")


def test_a_rope_divisor_of_zero_is_refused(tmp_path):
    with pytest.raises(ModelFileError, match="rope_freqs"):
        open_model(write_tiny(tmp_path / "a.gguf", tensors={"rope_freqs.weight": np.zeros(8)}))
