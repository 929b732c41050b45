"""Seeded weights in the shapes and types of well-known models, to measure speed without a download."""

import itertools
import string
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from kilnlm_exporter.gguf.writer import write_gguf
from kilnlm_exporter.models import rope
from kilnlm_exporter.models.architectures import Blueprint, read_blueprint
from kilnlm_exporter.models.config import ModelConfig
from kilnlm_exporter.models.weights import WithVectors
from kilnlm_runtime.errors import UsageError
from kilnlm_toolchain.tensors import Weight, WeightSource
from scripts.seeded import SeededSource


@dataclass(frozen=True)
class Preset:
    vocab: int
    context: int
    depth: int
    width: int
    ffn_width: int
    heads: int
    kv_heads: int
    rope_base: float
    tied: bool = True
    llama3_factor: float = 0.0


PRESETS = {
    "smollm2-135m": Preset(49152, 8192, 30, 576, 1536, 9, 3, 1e5),
    "llama-3.2-1b": Preset(128256, 131072, 16, 2048, 8192, 32, 8, 5e5, llama3_factor=32.0),
    "llama-3-8b": Preset(128256, 8192, 32, 4096, 14336, 32, 8, 5e5, tied=False),
}
QUANTS = ("bf16", "q8_0", "q4_0", "q4_k_m")
# What llama-quantize uses when a row is not a whole number of K blocks.
_NARROW_ROW_TYPES = {"Q4_K": "Q5_0", "Q6_K": "Q8_0"}


def preset(name: str, quant: str) -> tuple[ModelConfig, WeightSource]:
    _, blueprint, source = _build(name, quant)
    return blueprint.config, blueprint.survey.source(source)


def write_preset(name: str, quant: str, path: str | Path) -> None:
    """Write a GGUF file that llama.cpp runs too. Its text is nonsense."""
    metadata, blueprint, source = _build(name, quant)
    write_gguf(Path(path), metadata | synthetic_vocabulary(blueprint.config.vocab), source)


def synthetic_vocabulary(size: int) -> dict[str, Any]:
    """The metadata of a byte-level BPE: ids 0 to 255 are the bytes, then come ChatML's tokens, then words."""
    visible = {*range(33, 127), *range(161, 173), *range(174, 256)}
    stand_ins = itertools.count(256)
    tokens = [chr(byte if byte in visible else next(stand_ins)) for byte in range(256)]
    controls = ["<|im_start|>", "<|im_end|>"]
    spellings = (itertools.product(string.ascii_lowercase, repeat=length) for length in itertools.count(2))
    words = ["".join(word) for word in itertools.islice(itertools.chain.from_iterable(spellings), size - 258)]
    normal, control = int(gguf.TokenType.NORMAL), int(gguf.TokenType.CONTROL)
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens + controls + words,
        "tokenizer.ggml.token_type": [normal] * 256 + [control] * 2 + [normal] * len(words),
        "tokenizer.ggml.merges": [f"{word[:-1]} {word[-1]}" for word in words],
        "tokenizer.ggml.bos_token_id": 256,
        "tokenizer.ggml.eos_token_id": 257,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": (
            "{% for message in messages %}"
            "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
            "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
        ),
    }


def _build(name: str, quant: str) -> tuple[dict[str, Any], Blueprint, WeightSource]:
    if name not in PRESETS or quant not in QUANTS:
        raise UsageError(
            f"No preset {name!r} in {quant!r}. Choose from {', '.join(PRESETS)}, in {', '.join(QUANTS)}."
        )
    model = PRESETS[name]
    metadata = {
        "general.architecture": "llama",
        "general.name": f"{name} (seeded weights)",
        "general.file_type": int(gguf.LlamaFileType[f"MOSTLY_{quant.upper()}"]),
        "llama.context_length": model.context,
        "llama.block_count": model.depth,
        "llama.embedding_length": model.width,
        "llama.feed_forward_length": model.ffn_width,
        "llama.attention.head_count": model.heads,
        "llama.attention.head_count_kv": model.kv_heads,
        "llama.attention.layer_norm_rms_epsilon": float(np.float32(1e-5)),  # as a file would hold it
        "llama.rope.freq_base": model.rope_base,
    }
    output = {} if model.tied else {"output.weight": (model.vocab, model.width)}
    blueprint = read_blueprint(metadata, model.vocab, [], output)
    assert blueprint
    shapes = blueprint.survey.required | output
    source: WeightSource = SeededSource(_tensor(model, quant, *item) for item in shapes.items())
    if model.llama3_factor:
        frequencies = rope.plain_frequencies(model.rope_base, blueprint.config.head_size)
        divisors = rope.llama3_divisors(frequencies, model.llama3_factor, low=1, high=4, original=8192)
        source = WithVectors(source, {rope.DIVISORS: divisors})
    return metadata, blueprint, source


def _tensor(model: Preset, quant: str, name: str, shape: tuple[int, ...]) -> Weight:
    """A tensor of the type that llama-quantize would give it."""
    if len(shape) == 1:
        return Weight(name, 1, shape[0], "F32")
    rows, columns = shape
    type = quant.upper().removesuffix("_M")
    if type.startswith("Q4") and name == ("token_embd.weight" if model.tied else "output.weight"):
        type = "Q6_K"
    elif type == "Q4_K" and name.endswith(("attn_v.weight", "ffn_down.weight")):
        layer, eighth = int(name.split(".")[1]), model.depth // 8
        if not eighth <= layer < 7 * model.depth // 8 or (layer - eighth) % 3 == 2:
            type = "Q6_K"
    return Weight(name, rows, columns, _NARROW_ROW_TYPES.get(type, type) if columns % 256 else type)
