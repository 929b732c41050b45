"""A converted file is judged by llama.cpp running it, against transformers running the checkpoint."""

import json
import shutil

import numpy as np
import pytest
import tokenizers
import torch
from tokenizers import Regex, normalizers, pre_tokenizers

from kilnlm_exporter.convert import weights
from kilnlm_exporter.convert.sources import resolve_model
from kilnlm_exporter.convert.to_gguf import convert
from kilnlm_exporter.gguf.file import GGUFFile
from kilnlm_exporter.verify.checks import TEXT
from kilnlm_runtime.errors import ExportError, KilnError, UsageError
from kilnlm_toolchain.benchmark.agreement import compare_logits
from kilnlm_toolchain.ir import tensors
from tests.support import llama_cpp
from tests.support.checkpoints import edit_json

TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ORIGINAL = {"original_max_position_embeddings": 128}


def train_tokenizer(kind):
    specials = ["<unk>", "<s>", "</s>", "<stop>"]
    if kind == "sentencepiece":
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>", byte_fallback=True))
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        specials += [f"<0x{byte:02X}>" for byte in range(256)]
        alphabet = []
    else:
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=kind == "llama-bpe"))
        cut = pre_tokenizers.Split(Regex(LLAMA3_WORDS), "isolated")
        steps = [cut if kind == "llama-bpe" else pre_tokenizers.Digits(individual_digits=True)]
        steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind != "llama-bpe"))
        tokenizer.pre_tokenizer, alphabet = (
            pre_tokenizers.Sequence(steps),
            pre_tokenizers.ByteLevel.alphabet(),
        )
    options = {
        "vocab_size": 380,
        "special_tokens": specials,
        "initial_alphabet": alphabet,
        "show_progress": False,
    }
    tokenizer.train_from_iterator([TEXT[:250]], tokenizers.trainers.BpeTrainer(**options))
    if kind != "smollm":
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", 1)]
        )
    definition = json.loads(tokenizer.to_str())
    del definition["added_tokens"][4:]  # byte tokens belong to the model alone
    return tokenizers.Tokenizer.from_str(json.dumps(definition))


def save_checkpoint(folder, tokenizer_kind="smollm", dtype=torch.bfloat16, shard="1GB", **changes):
    """Returns the tokenizer's ids for the text, and the logits that transformers gives them."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 384, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**sizes, eos_token_id=[2, 3], **changes))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.copy_((torch.randn_like(weight) * 0.17 + ("norm" in name)).to(dtype))
        tokenizer = train_tokenizer(tokenizer_kind)
        ids = tokenizer.encode(TEXT).ids
        logits = model(torch.tensor([ids])).logits[0].numpy()
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return ids, logits


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    save_checkpoint(folder)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "checkpoint")


CHECKPOINTS = {
    "Llama 3": {
        "tokenizer_kind": "llama-bpe",
        "rope_parameters": LLAMA3_ROPE | ORIGINAL,
        "tie_word_embeddings": True,
    },
    "Llama 2 in shards": {"tokenizer_kind": "sentencepiece", "dtype": torch.float16, "shard": "50KB"},
    "biases and wide heads": {"attention_bias": True, "mlp_bias": True, "head_dim": 24},
    "linear": {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}},
    "YaRN": {"rope_parameters": {"rope_type": "yarn", "factor": 4.0} | ORIGINAL},
}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_llama_cpp_runs_the_file_as_transformers_runs_the_checkpoint(tmp_path, monkeypatch, name):
    monkeypatch.setattr(tensors, "BLOCK_ELEMENTS", 64 * 7)  # blocks of rows then begin inside heads
    ids, expected = save_checkpoint(tmp_path, **CHECKPOINTS[name])
    their_ids, logits = llama_cpp.logits(convert(tmp_path, tmp_path / "a.gguf"), TEXT)
    assert their_ids == ids
    assert compare_logits(expected, logits).kl < 2e-4  # llama.cpp may round activations to bf16


@pytest.mark.parametrize("type", ["f16", "q8_0", "q4_0"])
def test_each_type_gives_the_logits_of_llama_quantize(folder, tmp_path, type):
    ours = convert(folder, tmp_path / "ours.gguf", type)
    theirs = llama_cpp.quantize(convert(folder, tmp_path / "bf16.gguf"), tmp_path / "theirs.gguf", type)
    assert GGUFFile(ours).tensors == GGUFFile(theirs).tensors
    assert np.array_equal(llama_cpp.logits(ours, TEXT)[1], llama_cpp.logits(theirs, TEXT)[1])


def test_the_template_and_every_end_token_are_kept(folder, tmp_path):
    metadata = GGUFFile(convert(folder, tmp_path / "a.gguf")).metadata
    assert metadata["tokenizer.chat_template"] == TEMPLATE
    assert [metadata[f"tokenizer.ggml.{role}_token_id"] for role in ("bos", "eos", "eot")] == [1, 2, 3]
    (folder / "chat_template.jinja").write_text("newer")
    assert GGUFFile(convert(folder, tmp_path / "a.gguf")).metadata["tokenizer.chat_template"] == "newer"


def test_a_config_from_before_transformers_5_and_a_window(folder, tmp_path):
    old = {"rope_parameters": None, "rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 2}}
    edit_json(folder / "config.json", old | {"architectures": ["MistralForCausalLM"], "sliding_window": 100})
    metadata = GGUFFile(convert(folder, tmp_path / "a.gguf")).metadata
    keys = ("rope.freq_base", "rope.scaling.type", "rope.scaling.factor", "context_length")
    assert [metadata[f"llama.{key}"] for key in keys] == [500, "linear", 2, 100]


REFUSALS = {
    "GPT2LMHeadModel": ("config.json", {"architectures": ["GPT2LMHeadModel"]}),
    "'gelu'": ("config.json", {"hidden_act": "gelu"}),
    "already quantised": ("config.json", {"quantization_config": {"bits": 4}}),
    "'dynamic'": ("config.json", {"rope_parameters": {"rope_type": "dynamic", "factor": 2}}),
    "hidden_size": ("config.json", {"hidden_size": "wide"}),
    "missing: 'blk.2": ("config.json", {"num_hidden_layers": 3}),
    "vocab_size is 100": ("config.json", {"vocab_size": 100}),
    "Whitespace": ("tokenizer.json", {"pre_tokenizer": {"type": "Whitespace"}}),
    "Lowercase": ("tokenizer.json", {"normalizer": {"type": "Lowercase"}}),
    "no config.json": ("config.json", None),
    "no tokenizer.json": ("tokenizer.json", None),
    "model.safetensors is missing": ("model.safetensors", None),
    "truncated": ("model.safetensors", 5000),
    "Cannot read": ("tokenizer_config.json", 5),
}


@pytest.mark.parametrize("words", REFUSALS)
def test_the_rest_is_refused_by_name(folder, tmp_path, words):
    name, change = REFUSALS[words]
    if change is None:
        (folder / name).unlink()
    elif isinstance(change, int):
        (folder / name).write_bytes((folder / name).read_bytes()[:change])
    else:
        edit_json(folder / name, change)
    with pytest.raises(KilnError) as caught:
        convert(folder, tmp_path / "a.gguf")
    assert words in str(caught.value).replace(str(tmp_path), "")


@pytest.mark.parametrize(
    ("fault", "raised"), [(OSError(28, "No space"), ExportError), (KeyboardInterrupt, KeyboardInterrupt)]
)
def test_a_failure_leaves_the_earlier_file_and_nothing_else(original, tmp_path, monkeypatch, fault, raised):
    def fail(*_):
        raise fault

    (tmp_path / "a.gguf").write_bytes(b"earlier")
    monkeypatch.setattr(weights, "quantize", fail)
    with pytest.raises(raised):
        convert(original, tmp_path / "a.gguf")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"a.gguf": b"earlier"}


def test_only_a_gguf_is_overwritten(folder):
    with pytest.raises(UsageError, match=r"not a \.gguf"):
        convert(folder, folder / "model.safetensors")


def test_a_folder_is_converted_once_until_it_changes(folder):
    first = resolve_model(folder)
    written = first.stat().st_mtime_ns
    assert resolve_model(str(folder)) == first and first.stat().st_mtime_ns == written
    edit_json(folder / "config.json", {"rms_norm_eps": 0.25})
    assert np.isclose(
        GGUFFile(resolve_model(folder)).metadata["llama.attention.layer_norm_rms_epsilon"], 0.25
    )
