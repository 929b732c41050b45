"""Files with the faults that Ollama's loader corrects are the same models as the standard files.

They are imitations, made from standard files by the list in Ollama's `llama/compat`.
"""

import json
import re
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest

from kilnlm_exporter.convert.to_gguf import convert
from kilnlm_exporter.gguf.file import GGUFFile
from kilnlm_exporter.gguf.writer import write_gguf
from kilnlm_exporter.models.architectures import family_of, open_model
from kilnlm_exporter.verify.reference import Reference
from kilnlm_runtime.errors import UnsupportedModelError
from tests.support.checkpoints import TOKENS, save_checkpoint, transformers_logits
from tests.support.families import CASES, TOLERANCE
from tests.support.tiny_models import write_tiny, write_tiny_hybrid
from tests.support.vocabularies import load, small_tokenizer, write_vocabulary

QWEN35 = {"attention.head_count_kv": [0, 0, 0, 2], "rope.dimension_sections": [3, 3, 2]} | dict.fromkeys(
    ["attention.recurrent_layers", "full_attention_interval", "nextn_predict_layers"]
)
QWEN35["block_count"] = 4
QWEN35_NAMES = {r"ssm_dt\.bias": "ssm_dt", r"^blk\.4\.": "mtp."}
# Changes to the keys (None removes one) and to the tensors' names, and tensors of the model's other parts.
QUIRKS = {
    "qwen35": (QWEN35, QWEN35_NAMES, ["v.blk.0.attn_q.weight"]),
    "qwen35moe": (
        QWEN35 | {"feed_forward_length": 0, "ssm.v_head_reordered": True},
        QWEN35_NAMES,
        ["v.pos_embed.weight"],
    ),
    "gemma4-experts": (
        {},
        {r"ffn_down_exps\.scale": "ffn_gate_inp.per_expert_scale"},
        ["a.blk.0.norm.weight", "mm.input_projection.weight", "model.vision_tower.std_bias"],
    ),
    "gpt-oss": (
        dict.fromkeys(["rope.scaling.type", "expert_feed_forward_length", "feed_forward_length"]),
        {"attn_output": "attn_out", r"sinks\.weight": "sinks", "post_attention_norm": "ffn_norm"},
        [],
    ),
    "lfm2": ({"feed_forward_length": 96}, {"token_embd_norm": "output_norm"}, []),
    "mistral3": (
        {"rope.scaling.mscale": 1.0, "rope.scaling.mscale_all_dim": 0.5}
        | {"rope.scaling.beta_fast": 2.0, "rope.scaling_beta": 0.3, "attention.temperature_scale": None}
        | dict.fromkeys(["rope.scaling.yarn_beta_fast", "rope.scaling.attn_factor"]),
        {},
        ["v.patch_conv.weight", "mm.norm.weight"],
    ),
}
PRE_TOKENIZERS = {"gpt-oss": "gpt-4o", "lfm2": "lfm2", "mistral3": "tekken"}


def imitate(path, keys, names=(), others=()):
    file = GGUFFile(path)
    standard = file.metadata["general.architecture"]
    own = standard.replace("gpt-oss", "gptoss")
    metadata = {key.replace(f"{standard}.", f"{own}."): value for key, value in file.metadata.items()}
    metadata |= {f"{own}.{key}": value for key, value in keys.items()} | {"general.architecture": own}
    if standard in PRE_TOKENIZERS:
        metadata["tokenizer.ggml.pre"] = "default"
    origins = {name: name for name in file.tensors} | dict.fromkeys(others, "token_embd.weight")
    for pattern in names:
        origins = {re.sub(pattern, names[pattern], name): origin for name, origin in origins.items()}
    source = SimpleNamespace(
        tensors={
            name: msgspec.structs.replace(file.tensors[old], name=name) for name, old in origins.items()
        },
        read=lambda name, start, stop: file.read(origins[name], start, stop),
    )
    kept = {key: value for key, value in metadata.items() if value is not None}
    shapes = {name: file.shapes[origin] for name, origin in origins.items()}
    write_gguf(path.with_name("sha256-blob"), kept, source, shapes=shapes)
    return path.with_name("sha256-blob")


def summary(config):
    """A file holds RoPE's magnitude as a float32, or the keys from which it is computed."""
    return json.loads(msgspec.json.encode(msgspec.structs.replace(config, keys={})), parse_float=np.float32)


@pytest.mark.parametrize("name", QUIRKS)
def test_ollamas_file_runs_as_the_checkpoint_does(tmp_path, name):
    folder = save_checkpoint(tmp_path, CASES[name][0], **CASES[name][1])
    standard = convert(folder, folder / "a.gguf")
    model, plain = open_model(imitate(standard, *QUIRKS[name])), open_model(standard, head=False)
    logits = Reference(model.config, model.source).logits(TOKENS)
    assert np.abs(logits - transformers_logits(folder)).max() < TOLERANCE
    assert model.file.metadata["tokenizer.ggml.pre"] == PRE_TOKENIZERS.get(name, "gpt-2")
    assert model.source.tensors == plain.source.tensors
    assert summary(model.config) == summary(plain.config)
    key = f"{model.config.architecture}.attention.temperature_scale"
    assert model.config.keys.get(key) == plain.config.keys.get(key)


def test_devstrals_older_keys_leave_ropes_magnitude_at_one(tmp_path):
    scaling = {"type": "yarn", "factor": 48.0, "mscale": 1.0, "mscale_all_dim": 1.0}
    keys = {f"rope.scaling.{key}": value for key, value in scaling.items()}
    config = open_model(write_tiny(tmp_path / "a.gguf", "mistral3", keys=keys)).config
    assert config.layers[0].rope.magnitude == 1


def test_mistral_small_3_1_has_an_empty_kind_of_scaling(tmp_path):
    keys = {"rope.scaling.type": "", "rope.scaling.factor": 0.0, "rope.scaling.yarn_beta_fast": 0.0}
    path = write_tiny(tmp_path / "a.gguf", "mistral3")
    model, plain = open_model(imitate(path, keys)), open_model(path)
    assert np.array_equal(*(Reference(each.config, each.source).logits(TOKENS) for each in (model, plain)))


def test_value_heads_in_another_order_are_refused(tmp_path):
    with pytest.raises(UnsupportedModelError, match="v_head_reordered = False"):
        open_model(imitate(write_tiny_hybrid(tmp_path / "a.gguf"), {"ssm.v_head_reordered": False}))


def test_gemma_4s_vocabulary_is_bpe_though_ollama_calls_it_sentencepiece(tmp_path):
    keys = {"tokens": ["<unk>", "<s>", "</s>", "a", "b", "c", "ab", "bc"], "merges": ["a b", "b c"]}
    keys |= {"model": "llama", "pre": "gemma4", "scores": [*map(float, range(8))]}  # which put "bc" first
    assert load(write_vocabulary(tmp_path / "v.gguf", **keys)).encode("abc") == [6, 5]


@pytest.mark.parametrize("system", [[], [{"role": "system", "content": "Be brief."}]])
def test_gemma_3_chats_though_its_blob_has_no_template(tmp_path, system):
    keys, metadata = {"mm.tokens_per_image": 256}, {"tokenizer.chat_template": None}
    tokenizer = load(write_tiny(tmp_path / "a.gguf", "gemma3", keys=keys, metadata=metadata))
    turns = [("user", "a "), ("assistant", "b"), ("user", "c")]
    ids = tokenizer.encode_chat(system + [{"role": role, "content": text} for role, text in turns])
    first = "Be brief.\n\na" if system else "a"
    assert ids[0] == tokenizer.bos
    assert ids[1:] == tokenizer.encode(
        f"<start_of_turn>user\n{first}<end_of_turn>\n<start_of_turn>model\nb<end_of_turn>\n"
        "<start_of_turn>user\nc<end_of_turn>\n<start_of_turn>model\n"
    )


def test_every_listed_end_token_ends_an_answer(tmp_path):
    tokenizer = small_tokenizer(tmp_path, control=("<s>", "</s>", "<done>"), eos_token_ids=[258, 259, 999])
    assert set(tokenizer.end_tokens) == {258, 259}


def test_an_older_bundle_that_holds_ollamas_keys_rebuilds_the_same_family(tmp_path):
    config = open_model(write_tiny(tmp_path / "a.gguf", "gemma3")).config
    keys = {key: value for key, value in config.keys.items() if not key.endswith(("epsilon", "freq_base"))}
    family = family_of(msgspec.structs.replace(config, keys=keys | {"gemma3.rope.global.freq_base": 1000.0}))
    assert family.epsilon == 1e-6
    assert np.array_equal(family.ropes[0].frequencies, family_of(config).ropes[0].frequencies)
