"""Tiny checkpoints that transformers makes and runs, with every weight far from neutral.

Their vocabulary is `synthetic_vocabulary`, so the ids of `TEXT` are its bytes.
"""

import json
import subprocess
import sys
from pathlib import Path

import tokenizers
import torch
from safetensors.torch import load_file, save_file

from tests.support import llama_cpp_source
from tests.support.presets import synthetic_vocabulary
from tests.support.tiny_models import TEXT

VOCAB, TOKENS = 300, list(TEXT.encode())
SIZES = {
    **{"vocab_size": VOCAB, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512},
    **{"bos_token_id": 256, "eos_token_id": 257, "pad_token_id": None},
}


def save_checkpoint(folder, model_type, **config):
    """Weights are exact in BF16, so converting loses nothing."""
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SIZES | config))
    return save_model(folder, model)


def save_model(folder, model):
    with torch.no_grad():
        scalars = {name: value for name, value in model.named_buffers() if name.endswith(("scalar", "_bias"))}
        for name, weight in (dict(model.named_parameters()) | scalars).items():
            noise = torch.randn_like(weight) * (0.3 if weight.ndim == 1 else 0.17)
            # Some norms start at 0, and add the 1 themselves. A slow decay lets early positions count.
            weight.copy_((noise + (-3 if name.endswith("A_log") else (weight == 1).all())).bfloat16())
    model.save_pretrained(folder)
    if any(getattr(model.config, key, 0) for key in ("mtp_num_hidden_layers", "num_nextn_predict_layers")):
        edit_weights(folder, lambda weights: _drafting_layer(weights, model.config))
    return save_tokenizer(folder)


def save_tokenizer(folder):
    words = synthetic_vocabulary(VOCAB)
    ids = {token: index for index, token in enumerate(words["tokenizer.ggml.tokens"])}
    merges = [tuple(merge.split()) for merge in words["tokenizer.ggml.merges"]]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    return folder


def _drafting_layer(weights, config):
    """A head for drafts, which transformers' model passes over. Its layers are the last ones, shuffled."""
    depth, width = config.num_hidden_layers, config.hidden_size

    def like(part, name):
        return {
            name + key.partition(part)[2]: each.roll(1, 0) for key, each in weights.items() if part in key
        }

    def drawn(shapes, mean=0):
        return {name: (mean + 0.2 * torch.randn(shape)).bfloat16().float() for name, shape in shapes.items()}

    if config.model_type == "nemotron_h":
        norms = [f"mtp.layers.{name}.weight" for name in ("0.enorm", "0.hnorm", "1.final_layernorm")]
        own = drawn(dict.fromkeys(norms, width), 1) | drawn(
            {"mtp.layers.0.eh_proj.weight": (width, 2 * width)}
        )
        return (
            like(f"layers.{depth - 2}.", "mtp.layers.0.")
            | like(f"layers.{depth - 1}.", "mtp.layers.1.")
            | own
        )
    shapes = {"pre_fc_norm_embedding": width, "pre_fc_norm_hidden": width * getattr(config, "hc_count", 1)}
    if hasattr(config, "hc_count"):
        shapes |= dict.fromkeys(["fc_embedding", "fc_hidden"], (width, width))
    else:
        shapes |= {"norm": width, "fc": (width, 2 * width)}
    own = drawn({f"mtp.{name}.weight": shape for name, shape in shapes.items()})
    mixer = like("hyper_connection_mixer.", "mtp.hyper_connection_mixer.")
    return like(f"layers.{depth - 1}.", "mtp.layers.0.") | mixer | own


def transformers_logits(folder, tokens=TOKENS, loader="AutoModelForCausalLM"):
    import transformers

    model = getattr(transformers, loader).from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].numpy()


def convert_with_llama_cpp(folders):
    """Writes theirs.gguf into each folder."""
    vocabulary = folders[0] / "usual_vocabulary.txt"
    vocabulary.write_text(json.dumps(synthetic_vocabulary(VOCAB)))
    script = Path(__file__).with_name("their_converter.py")
    command = [sys.executable, script, llama_cpp_source.folder(), vocabulary, *folders]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-1000:]


def edit_json(path, changes):
    """A value of ... removes its key."""
    edited = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in edited.items() if value is not ...}))


def edit_weights(folder, change):
    weights = load_file(folder / "model.safetensors")
    edited = weights | change(weights)
    kept = {name: weight.clone() for name, weight in edited.items() if weight is not None}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
