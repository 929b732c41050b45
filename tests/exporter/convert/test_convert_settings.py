"""Checkpoints as people really save them run as in transformers, or are refused by name."""

import shutil

import numpy as np
import pytest
import torch

from kilnlm_exporter.convert.to_gguf import convert
from kilnlm_exporter.models.architectures import open_model
from kilnlm_exporter.verify.reference import Reference
from kilnlm_runtime.errors import UnsupportedModelError
from tests.support.checkpoints import (
    SIZES,
    TOKENS,
    convert_with_llama_cpp,
    edit_json,
    edit_weights,
    save_checkpoint,
    save_model,
    transformers_logits,
)
from tests.support.families import NEMOTRON

EMBEDDING, OUTPUT = "model.embed_tokens.weight", "lm_head.weight"
SLIDING = ["sliding_attention", "full_attention"]
GEMMA = {"head_dim": 16, "sliding_window": 5, "num_hidden_layers": 3}
OLD_ROPE = {"rope_parameters": ..., "rope_theta": 300}


def converted(folder):
    return open_model(convert(folder, folder / "a.gguf"))


def assert_as_in_transformers(folder, **options):
    model = converted(folder)
    error = Reference(model.config, model.source).logits(TOKENS) - transformers_logits(folder, **options)
    assert np.abs(error).max() < 3e-4
    return model


# The model's type, its settings, and changes to the config.json that was saved.
CONFIGS = {
    "Mistral's window": ("mistral", {"sliding_window": 5}, {}),
    "Mistral's defaults": (
        "mistral",
        {},
        {"sliding_window": ..., "rope_parameters": ..., "rms_norm_eps": ...},
    ),
    "Qwen2's later layers slide": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
        {"layer_types": ...},
    ),
    "Qwen2 names a window and has none": (
        "qwen2",
        {},
        {"layer_types": ..., "sliding_window": 5, "max_window_layers": 0},
    ),
    "Qwen3 with biases, and heads of 128 by default": ("qwen3", {"attention_bias": True}, {"head_dim": ...}),
    "SmolLM3's own pattern": ("smollm3", {"no_rope_layers": [0, 1]}, {"rope_parameters": ...}),
    "SmolLM3's interval and window": (
        "smollm3",
        {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 5},
        {"no_rope_layers": ..., "layer_types": ..., "tie_word_embeddings": ...},
    ),
    "Gemma's own scale and layers": (
        "gemma3_text",
        GEMMA | {"query_pre_attn_scalar": 40, "layer_types": [*SLIDING[::-1], SLIDING[0]]},
        {},
    ),
    "Gemma before transformers 5": (
        "gemma3_text",
        GEMMA,
        OLD_ROPE
        | {"rope_local_base_freq": 50, "rope_scaling": {"rope_type": "linear", "factor": 8}}
        | {"layer_types": ..., "_sliding_window_pattern": ..., "sliding_window_pattern": 2},
    ),
    "experts whose weights are not normalised": (
        "qwen3_moe",
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
        {"norm_topk_prob": ...},
    ),
    "LFM2's older names": (
        "lfm2",
        {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
        {"layer_types": ..., "full_attn_idxs": [1], "intermediate_size": ..., "block_ff_dim": 96},
    ),
    "Gemma 2's own scale, and no caps": (
        "gemma2",
        GEMMA
        | {"query_pre_attn_scalar": 40, "attn_logit_softcapping": None, "final_logit_softcapping": None},
        {},
    ),
    "Gemma 4's older name for its larger heads": (
        "gemma4_text",
        GEMMA | {"global_head_dim": 32, "hidden_size_per_layer_input": 0},
        {"per_layer_config": ..., "global_head_dim": 32},
    ),
    "YaRN with its original length outside": (
        "llama",
        {},
        OLD_ROPE
        | {"rope_scaling": {"type": "yarn", "factor": None, "mscale": 2, "mscale_all_dim": 1}}
        | {"original_max_position_embeddings": 64},
    ),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config(tmp_path, name):
    kind, settings, changes = CONFIGS[name]
    edit_json(save_checkpoint(tmp_path, kind, **settings) / "config.json", changes)
    assert_as_in_transformers(tmp_path)


def test_the_text_model_of_one_that_also_sees(tmp_path):
    from transformers import Gemma3Config, Gemma3ForConditionalGeneration

    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = Gemma3Config(
        text_config=SIZES | GEMMA,
        vision_config=vision | {"image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
    )
    torch.manual_seed(0)
    save_model(tmp_path, Gemma3ForConditionalGeneration(config))
    assert_as_in_transformers(tmp_path, loader="Gemma3ForConditionalGeneration")


def test_gpt_oss_keeps_its_mxfp4_blocks(tmp_path):
    """Its published checkpoints hold them. llama.cpp's converter is the judge."""
    config = {"num_local_experts": 3, "num_experts_per_tok": 2, "head_dim": 16}

    def packed(weights):
        changes = {}
        for name, weight in weights.items():
            if name.endswith("_proj") and "experts" in name:
                shape = (len(weight), weight.shape[2], weight.shape[1] // 32)
                changes[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
                changes |= {name: None, f"{name}_scales": torch.randint(120, 125, shape, dtype=torch.uint8)}
        return changes

    edit_weights(save_checkpoint(tmp_path, "gpt_oss", **config), packed)
    edit_json(tmp_path / "config.json", {"quantization_config": {"quant_method": "mxfp4"}})
    convert_with_llama_cpp([tmp_path])
    ours, theirs = converted(tmp_path), open_model(tmp_path / "theirs.gguf")
    assert sum(tensor.type == "MXFP4" for tensor in ours.source.tensors.values()) == 6
    logits = [Reference(model.config, model.source).logits(TOKENS) for model in (ours, theirs)]
    assert np.abs(logits[0] - logits[1]).max() < 1e-4


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("tied"), "llama", tie_word_embeddings=True)


@pytest.fixture
def folder(tied, tmp_path):
    return shutil.copytree(tied, tmp_path / "checkpoint")


def last_row_negated(matrix):
    return torch.cat([matrix[:-1], -matrix[-1:]])


TIES = {
    "a merged adapter changed the output": (lambda w: {OUTPUT: last_row_negated(w[EMBEDDING])}, True),
    "both are saved": (lambda w: {OUTPUT: w[EMBEDDING].bfloat16()}, False),
    "only the output is saved": (lambda w: {OUTPUT: w[EMBEDDING], EMBEDDING: None}, False),
}


@pytest.mark.parametrize("name", TIES)
def test_a_tied_output_is_kept_only_if_it_differs(folder, name):
    change, kept = TIES[name]
    edit_weights(folder, change)
    assert ("output.weight" in assert_as_in_transformers(folder).file.tensors) == kept


def test_an_embedding_model_has_no_prefix_and_keeps_its_pooling(folder):
    edit_weights(folder, lambda w: dict.fromkeys(w) | {name.removeprefix("model."): w[name] for name in w})
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(
        '{"pooling_mode_cls_token": false, "pooling_mode_lasttoken": true}'
    )
    assert assert_as_in_transformers(folder).config.pooling == "last"


# Changes to config.json, and to the weights.
REFUSALS = {
    "does not use: 'blk.0.attn_q.bias'": ({}, {"model.layers.0.self_attn.q_proj.bias": torch.ones(64)}),
    "missing: 'blk.0.ffn_gate.bias'": ({"mlp_bias": True}, {}),
    "missing: 'output.weight'": ({"tie_word_embeddings": False}, {}),
    "does not use: 'score.weight'": ({}, {"score.weight": torch.ones(1, 64)}),
    "under two names": ({}, {"norm.weight": torch.ones(64)}),
    "of the type I8": ({}, {"model.norm.weight": torch.ones(64, dtype=torch.int8)}),
    "LlamaForSequenceClassification": ({"architectures": ["LlamaForSequenceClassification"]}, {}),
    "not causal": ({"is_causal": False}, {}),
    "'chunked_attention'": ({"layer_types": ["chunked_attention"] * 2}, {}),
    "partial_rotary_factor": ({"partial_rotary_factor": 0.5, "rope_parameters": ...}, {}),
    "no positive factor": ({"rope_scaling": {"rope_type": "llama3"}}, {}),
    "made_up": ({"rope_parameters": {"made_up": 1}}, {}),
    "num_hidden_layers is 1000000000": ({"num_hidden_layers": 10**9}, {}),
}


@pytest.mark.parametrize("words", REFUSALS)
def test_what_transformers_would_make_up_or_pass_over_is_refused(folder, words):
    config, weights = REFUSALS[words]
    edit_json(folder / "config.json", config)
    edit_weights(folder, lambda _: weights)
    with pytest.raises(UnsupportedModelError) as caught:
        converted(folder)
    assert words in str(caught.value)


def test_an_adapter_beside_the_weights_is_not_passed_over(folder):
    (folder / "adapter_config.json").write_text("{}")
    with pytest.raises(UnsupportedModelError, match="adapter_config"):
        converted(folder)


def test_another_class_is_told_those_that_work_and_not_to_use_a_gguf(folder):
    edit_json(folder / "config.json", {"architectures": ["MambaForCausalLM"], "model_type": "mamba"})
    with pytest.raises(UnsupportedModelError, match=r"MambaForCausalLM.*Qwen3ForCausalLM") as caught:
        converted(folder)
    assert "GGUF" not in str(caught.value)


@pytest.mark.large
def test_nemotrons_config_as_nvidia_writes_it_gives_the_same_file(tmp_path):
    folder = save_checkpoint(tmp_path, "nemotron_h", **NEMOTRON)
    saved = convert(folder, tmp_path / "saved.gguf").read_bytes()
    older = {
        "layers_block_type": ...,
        "hybrid_override_pattern": "M-*M-",
        "time_step_limit": [0.0, float("inf")],
    }
    edit_json(folder / "config.json", older | {"n_groups": ..., "mamba_n_groups": 2})
    assert convert(folder, tmp_path / "older.gguf").read_bytes() == saved
    edit_json(folder / "config.json", {"time_step_limit": [0.0, 0.1]})
    with pytest.raises(UnsupportedModelError, match="time_step_limit"):
        convert(folder, tmp_path / "limited.gguf")
