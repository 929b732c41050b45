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
from kilnlm_runtime.bundle import Bundle
from kilnlm_runtime.engine import sequence_rows
from kilnlm_runtime.errors import UnsupportedModelError
from kilnlm_toolchain.agreement import compare_logits, shortfalls
from tests.support import llama_cpp
from tests.support.checkpoints import TOKENS, convert_with_llama_cpp, save_checkpoint, transformers_logits
from tests.support.emulation import Emulated
from tests.support.tiny_models import TEXT, write_tiny_hybrid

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
GEMMA4 = {
    **{"head_dim": 16, "global_head_dim": 32, "sliding_window": 5, "final_logit_softcapping": 3.0},
    **{"layer_types": ["sliding_attention", "full_attention"] * 2, "num_hidden_layers": 4},
    "vocab_size_per_layer_input": 300,
}
CASES = {
    "mixtral": ("mixtral", EXPERTS),
    "granitemoe": ("granitemoe", GRANITE | EXPERTS),
    "qwen3moe": ("qwen3_moe", QWEN_EXPERTS | {"norm_topk_prob": True, "head_dim": 16}),
    "qwen35": ("qwen3_5_text", QWEN35),
    "qwen35moe": ("qwen3_5_moe_text", QWEN35 | QWEN_EXPERTS | {"shared_expert_intermediate_size": 24}),
    "lfm2": (
        "lfm2",
        {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "block_multiple_of": 24},
    ),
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
# test_compiled_models.py runs the others.
COMPILED = [name for name in JUDGED_BY_BOTH if name not in ("qwen2", "qwen3", "smollm3", "gemma3")]
EVERY_OP = ["qwen35moe", "gemma2", "gemma4", "gpt-oss"]
TOLERANCE = 2e-4  # for logits whose deviation is above 1; the largest error is 3e-5
PEER_KL = 1e-5  # llama.cpp rounds to f16, which gives up to 1.2e-6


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
    assert compare_logits(transformers_logits(folders[name]), logits).kl < PEER_KL


@pytest.fixture(scope="module")
def bundle_of(folders):
    @functools.cache
    def export(name, kernels="custom"):
        return kilnlm.export(folders[name] / "theirs.gguf", folders[name] / kernels, kernels=kernels, seq=16)

    return export


def assert_runs_as_transformers(folder, engine):
    """Whole, a token at a time, without a cache, and beside another sequence in slots that have been used."""
    expected = [transformers_logits(folder, tokens) for tokens in (TOKENS, TOKENS[::-1])]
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


@pytest.mark.parametrize("name", COMPILED)
def test_the_compiled_module_agrees_with_both_judges(folders, bundle_of, name):
    model, gguf = kilnlm.load(bundle_of(name), threads=2), folders[name] / "theirs.gguf"
    assert_runs_as_transformers(folders[name], model.engine)
    if name == "qwen35":  # the converter joins matrices in a way that is newer than conda-forge's llama.cpp
        gguf = convert(folders[name], folders[name] / "ours.gguf", "f16")
    assert compare_logits(llama_cpp.logits(gguf, TEXT)[1], model.logits(TOKENS)).kl < PEER_KL


@pytest.mark.large
@pytest.mark.parametrize("name", EVERY_OP)
def test_the_stock_kernels(folders, bundle_of, name):
    assert_runs_as_transformers(folders[name], kilnlm.load(bundle_of(name, "stock"), threads=2).engine)


@pytest.mark.parametrize("name", ["qwen35moe", "lfm2", "gemma4"])
def test_a_chat_prefills_only_what_is_new_and_answers_as_if_afresh(bundle_of, name):
    model, messages = kilnlm.load(bundle_of(name), threads=2), [{"role": "user", "content": TEXT}]
    first = model.chat(messages, max_tokens=8, temperature=0)
    messages += [{"role": "assistant", "content": "ANOTHER ANSWER"}, {"role": "user", "content": "AND THEN?"}]
    second = model.chat(messages, max_tokens=24, temperature=0)
    assert second.timings.cached_tokens >= first.timings.prompt_tokens - 16
    assert second.tokens == model.chat(messages, max_tokens=24, temperature=0, reuse_prefix=False).tokens


@pytest.mark.parametrize(
    ("name", "words"), [("granitemoe", "Route, Experts"), ("gemma2", "Attend.cap, Head.cap")]
)
def test_cuda_names_what_it_lacks(folders, tmp_path, name, words):
    with pytest.raises(UnsupportedModelError, match=f"{words}.*--target cpu"):
        kilnlm.export(folders[name] / "theirs.gguf", tmp_path / "bundle", ["cpu", "cuda-sm_80"])
    report = inspect_gguf(folders[name] / "theirs.gguf")
    assert ", ".join(report.missing_kernels["cuda"]) == words and list(report.memory) == ["cpu"]


def test_verify_passes_a_quantised_hybrid_and_an_arm_module_gives_the_same_tokens(tmp_path):
    gguf, target = write_tiny_hybrid(tmp_path / "a.gguf"), "android-arm64-i8mm"
    bundle = Bundle(kilnlm.export(gguf, tmp_path / "bundle", ["cpu", target], graphs=["kv"]))
    report = verify(bundle.path, gguf)
    assert report.passed, report
    tokens = list(Emulated(bundle, target, tmp_path / "phone").generate(TOKENS, 16))
    logits = bundle.engine("cpu").logits(sequence_rows(TOKENS + tokens[:-1]), last=len(tokens))
    assert len(tokens) > 8 and shortfalls(logits, tokens).max() < 0.05


def test_longrope_keeps_to_the_original_context_unless_a_longer_one_is_fixed(folders):
    gguf = folders["phi3"] / "theirs.gguf"
    assert [open_model(gguf, context).config.context for context in (None, 256, 257)] == [256, 256, 512]


def test_mistral3_stops_where_its_queries_would_be_scaled(folders):
    gguf = folders["mistral3"] / "theirs.gguf"
    assert open_model(gguf).config.context == open_model(gguf, 128).config.context == 128
    with pytest.raises(UnsupportedModelError, match="--context of at most 128"):
        open_model(gguf, 129)
