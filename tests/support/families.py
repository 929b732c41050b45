"""The settings of a tiny checkpoint of each family, and what a compiled module of one is held to."""

import itertools

import numpy as np

from kilnlm_exporter.convert.to_gguf import convert
from kilnlm_runtime.engine.engine import sequence_rows
from kilnlm_toolchain.benchmark.agreement import shortfalls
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
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
QWEN35 = {
    **{"num_hidden_layers": 4, "head_dim": 32, "linear_key_head_dim": 16, "linear_value_head_dim": 16},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 6, "mtp_num_hidden_layers": 1},
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e3,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
    },
}
# It attends to 16 of TOKENS' 68 positions. With fewer heads, the indexer's scores would tie at zero.
QWEN4_DENSE = QWEN35 | {
    **{"indexer_n_heads": 8, "indexer_kv_heads": 1, "indexer_head_dim": 32},
    **{"indexer_budget": 16, "indexer_compress_ratio": 4, "hc_lowrank": 24, "full_attention_interval": 2},
}
QWEN4 = QWEN4_DENSE | {
    **QWEN_EXPERTS,
    **{"shared_expert_intermediate_size": 24, "output_gate_type": "sigmoid", "ple_layer_ids": [3]},
    **{"hidden_size": 128, "heads_per_ngram": 2, "ngram_vocab_size_base": 200, "split_ngram_parts": 4},
    "eos_token_id": ord("O"),  # so that the n-grams of TOKENS start afresh here and there
}
LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
NEMOTRON = {
    **{"head_dim": 16, "ssm_state_size": 32, "mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": 2},
    **{"hybrid_override_pattern": "M-*M-", "chunk_size": 16},
}
NEMOTRON_MOE = NEMOTRON | {
    **{"hybrid_override_pattern": "MEM*E", "n_routed_experts": 5, "num_experts_per_tok": 2},
    **{"moe_intermediate_size": 40, "moe_shared_expert_intermediate_size": 24, "routed_scaling_factor": 1.5},
}
GEMMA4 = {
    **{"head_dim": 16, "global_head_dim": 32, "sliding_window": 5, "final_logit_softcapping": 3.0},
    **{"layer_types": ["sliding_attention", "full_attention"] * 2, "num_hidden_layers": 4},
    "vocab_size_per_layer_input": 300,
}
LONG_PHI, SHORT = "phi3 past its original context", 32
CASES = {
    "mixtral": ("mixtral", EXPERTS),
    "granitemoe": ("granitemoe", GRANITE | EXPERTS),
    "qwen3moe": ("qwen3_moe", QWEN_EXPERTS | {"norm_topk_prob": True, "head_dim": 16}),
    "qwen35": ("qwen3_5_text", QWEN35),
    "qwen35moe": ("qwen3_5_moe_text", QWEN35 | QWEN_EXPERTS | {"shared_expert_intermediate_size": 24}),
    "qwen4exp": ("qwen4_exp_text", QWEN4),
    "lfm2": ("lfm2", LFM2 | {"block_multiple_of": 24}),
    "lfm2moe": ("lfm2_moe", LFM2 | QWEN_EXPERTS | {"num_dense_layers": 1}),
    "nemotron_h": ("nemotron_h", NEMOTRON),
    "nemotron_h_moe": ("nemotron_h", NEMOTRON_MOE),
    "nemotron-latent": ("nemotron_h", NEMOTRON_MOE | {"moe_latent_size": 32, "num_nextn_predict_layers": 1}),
    "gemma2": (
        "gemma2",
        {"head_dim": 24, "query_pre_attn_scalar": 24, "sliding_window": 5}
        | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    ),
    "gemma4": (
        "gemma4_text",
        GEMMA4 | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "hidden_size_per_layer_input": 24},
    ),
    "gemma4-experts": (
        "gemma4_text",
        GEMMA4
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 40},
    ),
    "gpt-oss": (
        "gpt_oss",
        EXPERTS | {"head_dim": 16, "sliding_window": 5, "rope_parameters": YARN | {"truncate": True}},
    ),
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
            | {"mscale": 1.0, "mscale_all_dim": 0.5, "beta_fast": 2.0, "llama_4_scaling_beta": 0.3}
            | {"original_max_position_embeddings": 24}
        },
    ),
    # llama.cpp is no judge of these.
    "phi3 with a window": ("phi3", {"sliding_window": 5, "original_max_position_embeddings": 512}),
    LONG_PHI: ("phi3", {"original_max_position_embeddings": SHORT, "rope_parameters": LONGROPE}),
    "YaRN's further keys": (
        "qwen3",
        {"head_dim": 16}
        | {
            "rope_parameters": YARN
            | {"attention_factor": 1.3, "beta_fast": 4.0, "beta_slow": 2.0, "truncate": False}
        },
    ),
}
COMPILED = [name for name in CASES if " " not in name]
# conda-forge's llama.cpp cannot load these. llama-cpp-python judges them.
NEWER_THAN_LLAMA_CPP = ["qwen4exp", "nemotron-latent"]
JUDGED_BY_BOTH = [name for name in COMPILED if name not in NEWER_THAN_LLAMA_CPP]
WITH_A_HEAD = ["qwen35", "qwen35moe", "qwen4exp", "nemotron-latent"]
# The draft finishes two of the indexer's blocks, the first of which the decoder began.
BEFORE_THE_DRAFT, DRAFTED = TOKENS[:62], TOKENS[10:17]
EVERY_OP = ["qwen35moe", "gemma2", "gemma4", "gpt-oss", "mistral3"]
TOLERANCE = 2e-4  # for logits whose deviation is above 1; the largest error is 3e-5
PEER_KL = 1e-5  # llama.cpp rounds to f16, which gives up to 1.2e-6


def save_checkpoints(folders):
    """From each case's name to the folder that gets its checkpoint, and theirs.gguf."""
    for name, folder in folders.items():
        save_checkpoint(folder, CASES[name][0], **CASES[name][1])
    convert_with_llama_cpp(list(folders.values()))
    return folders


def transformers_both_ways(folder):
    return np.stack([transformers_logits(folder, tokens) for tokens in (TOKENS, TOKENS[::-1])])


def llama_cpp_logits(name, folder):
    # The converter writes these in a way that is newer than conda-forge's llama.cpp.
    too_new = name in ("qwen35", "nemotron_h", "nemotron_h_moe")
    gguf = convert(folder, folder / "ours.gguf", "f16") if too_new else folder / "theirs.gguf"
    return llama_cpp.logits(gguf, TEXT)[1]


def assert_runs_as_transformers(expected, engine):
    """Whole, a token at a time, without a cache, and beside another sequence in slots that have been used."""
    first, second = sequence_rows(TOKENS), sequence_rows(TOKENS[::-1], slot=1)
    engine.reserve(2)
    assert np.abs(engine.logits(first) - expected[0]).max() < TOLERANCE
    assert np.abs(np.concatenate([engine.logits([row]) for row in second]) - expected[1]).max() < TOLERANCE
    assert shortfalls(expected[0][:16], engine.redecode(TOKENS[:16])).max() < TOLERANCE
    mixed = [*first[:9], *second[:2], first[9], *itertools.chain(*zip(first[10:], second[2:], strict=False))]
    for start, stop in itertools.pairwise([0, 12, 14, 19, 80, len(mixed)]):
        rows = mixed[start:stop]
        wanted = [expected[row.slot][row.position] for row in rows[-3:]]
        assert np.abs(engine.logits(rows, last=len(wanted)) - wanted).max() < TOLERANCE


def assert_drafts(expected, engine):
    """The head's logits for DRAFTED, twice, after a wrong draft that the decoder has written over."""
    rows, start = sequence_rows(BEFORE_THE_DRAFT + DRAFTED), len(BEFORE_THE_DRAFT)
    engine.prefill(rows[: start - 5])
    engine.draft([rows[start - 5]._replace(token=1)], 7)
    engine.prefill(rows[start - 5 : start])
    for _ in range(2):
        logits = np.concatenate([engine.draft_logits([row]) for row in rows[start:]])
        assert np.abs(logits - expected).max() < TOLERANCE


def assert_chat_reuses_its_prefix(model):
    messages = [{"role": "user", "content": TEXT}]
    first = model.chat(messages, max_tokens=8, temperature=0)
    messages += [{"role": "assistant", "content": "ANOTHER ANSWER"}, {"role": "user", "content": "AND THEN?"}]
    second = model.chat(messages, max_tokens=24, temperature=0)
    assert second.timings.cached_tokens >= first.timings.prompt_tokens - 16
    assert second.tokens == model.chat(messages, max_tokens=24, temperature=0, reuse_prefix=False).tokens


def long_phi_expectations(folder):
    """The logits of a short text and of a long one, and a greedy text that starts short and becomes long."""
    text = TOKENS[: SHORT - 6]
    while len(text) < SHORT + 10:
        text.append(int(transformers_logits(folder, text)[-1].argmax()))
    short, long = (transformers_logits(folder, each) for each in (TOKENS[:SHORT], TOKENS))
    assert np.abs(short - long[:SHORT]).max() > 1
    return {"short": short, "long": long, "text": np.array(text)}


def assert_takes_the_factors_for_each_length(expected, model):
    text, start = expected["text"].tolist(), SHORT - 6
    assert np.abs(model.logits(TOKENS[:SHORT]) - expected["short"]).max() < TOLERANCE
    assert np.abs(model.logits(TOKENS) - expected["long"]).max() < TOLERANCE
    prompts = [text[:start], text[:-4], text[:SHORT]]
    for _ in range(2):  # the second time, prefixes of both kinds are cached
        results = model.generate_batch(prompts, max_tokens=16, temperature=0, reuse_prefix=True)
        assert [each.tokens[:4] for each in results[1:]] == [text[-4:], text[SHORT : SHORT + 4]]
        assert results[0].tokens == text[start:]
    assert all(each.timings.cached_tokens for each in results)

    def in_the_module(prompt):
        module = model.engine.module
        return module.download(module.call("generate", module.upload(np.array(prompt)), 9)).tolist()

    assert in_the_module(text[:start]) == text[start : SHORT + 1]
    assert in_the_module(text[: SHORT + 1]) == text[SHORT + 1 :]
