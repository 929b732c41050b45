"""Tiny GGUF files of any architecture, in which a wrong detail shows.

Attention is far from flat, norm weights are far from 1, and biases are not small. The vocabulary is
`synthetic_vocabulary`: ids 0 to 255 are the bytes, 256 is <|im_start|>, and 257 is <|im_end|>, the end token.
"""

import zlib

import numpy as np

from kilnlm_exporter.gguf.writer import write_gguf
from kilnlm_toolchain.ir.tensors import Weight, quantize
from tests.support.presets import (
    Preset,
    ngram_keys,
    qwen4_keys,
    qwen35_keys,
    synthetic_vocabulary,
    write_preset,
)
from tests.support.seeded import random_rows

# 68 tokens, one for each byte. With an odd vocabulary, llama-results needs a multiple of 4.
TEXT = "THE QUICK BROWN FOX JUMPS OVER 13 LAZY DOGS; (WHY? NOBODY KNOWS!) #x"
QKV = ("attn_q", "attn_k", "attn_v")
PROJECTIONS = (*QKV, "attn_output", "ffn_gate", "ffn_up", "ffn_down")


def write_tiny(
    path,
    architecture="llama",
    *,
    vocab=300,
    context=256,
    depth=2,
    width=64,
    ffn_width=96,
    heads=4,
    kv_heads=2,
    head_size=None,
    tied=False,
    biases=None,
    type="F32",
    types=None,
    keys=None,
    metadata=None,
    tensors=None,
    seed=0,
):
    """Write a model, and return its path. A tensor depends only on its name, shape, type and the seed.

    `type` is for matrices, and `types` overrides it by name: {"attn_v": "Q6_K", "blk.1.ffn_up": "F16"}.
    `keys` (without the architecture's prefix), `metadata` and `tensors` add or replace; None removes.
    A value of `tensors` is an array, or a function of the usual one. It is stored as F32.
    """
    size = head_size or width // heads
    layer = {
        "attn_norm": (width,),
        "ffn_norm": (width,),
        "attn_q": (heads * size, width),
        **dict.fromkeys(["attn_k", "attn_v"], (kv_heads * size, width)),
        "attn_output": (width, heads * size),
        **dict.fromkeys(["ffn_gate", "ffn_up"], (ffn_width, width)),
        "ffn_down": (width, ffn_width),
    }
    if architecture in ("qwen3", "gemma3"):
        layer |= dict.fromkeys(["attn_q_norm", "attn_k_norm"], (size,))
    if architecture == "gemma3":
        layer |= dict.fromkeys(["post_attention_norm", "post_ffw_norm"], (width,))
    if biases is None:
        biases = QKV if architecture == "qwen2" else ()

    shapes = {"token_embd.weight": (vocab, width), "output_norm.weight": (width,)}
    shapes |= {} if tied else {"output.weight": (vocab, width)}
    for index in range(depth):
        shapes |= {f"blk.{index}.{name}.weight": shape for name, shape in layer.items()}
        shapes |= {f"blk.{index}.{name}.bias": layer[name][:1] for name in biases}

    source = _Arrays()
    for name, shape in shapes.items():
        chosen = next((each for part, each in (types or {}).items() if f".{part}." in f".{name}"), type)
        source.draw(name, shape, chosen, np.random.default_rng([seed, zlib.crc32(name.encode())]))
    for name, values in (tensors or {}).items():
        source.replace(name, values)

    usual = {
        "context_length": context,
        "block_count": depth,
        "embedding_length": width,
        "feed_forward_length": ffn_width,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 1000.0,
    }
    entries = {"general.architecture": architecture, "general.name": "tiny", **synthetic_vocabulary(vocab)}
    entries |= {f"{architecture}.{key}": value for key, value in (usual | (keys or {})).items()}
    entries |= metadata or {}
    write_gguf(path, {key: value for key, value in entries.items() if value is not None}, source)
    return path


def write_tiny_hybrid(path, quant="q8_0", head=False):
    """A `qwen35moe` with a recurrent layer and an attending one, and the same vocabulary."""
    experts = {"expert_count": 6, "expert_used_count": 2, "expert_shared_feed_forward_length": 32}
    keys = qwen35_keys(1, 2, size=32) | experts | {"full_attention_interval": 2}
    write_preset(Preset(300, 1024, 2, 64, 96, 2, 1, 1e3, True, 0, "qwen35moe", keys, head=head), quant, path)
    return path


def write_tiny_qwen35(path, quant="q8_0", head=True, width=64):
    keys = qwen35_keys(1, 2, size=32) | {"full_attention_interval": 2}
    write_preset(Preset(300, 1024, 2, width, 96, 2, 1, 1e3, True, 0, "qwen35", keys, head=head), quant, path)
    return path


def tiny_qwen4(head=True, budget=32, table_rows=500):
    """Its second layer attends to `budget` positions. Its table has `table_rows` for each of 4 heads."""
    experts = {"expert_count": 6, "expert_used_count": 2, "expert_shared_feed_forward_length": 32}
    keys = qwen35_keys(1, 2, size=32) | experts | {"full_attention_interval": 2}
    keys |= qwen4_keys(32, 8, 32, budget) | ngram_keys(table_rows, 2, 32) | {"expert_feed_forward_length": 96}
    return Preset(300, 1024, 2, 128, 96, 2, 1, 1e3, True, 0, "qwen4exp", keys, head=head)


def write_tiny_qwen4(path, quant="q8_0", **options):
    write_preset(tiny_qwen4(**options), quant, path)
    return path


class _Arrays:
    def __init__(self):
        self.tensors, self.rows = {}, {}

    def read(self, name, start, stop):
        return self.rows[name][start:stop]

    def draw(self, name, shape, type, rng):
        if len(shape) == 1:
            self.replace(name, rng.uniform(0.4, 1.9, shape) if "norm" in name else rng.normal(0, 0.5, shape))
            return
        gain = 1.5 if name.split(".")[-2] in ("attn_q", "attn_k", "token_embd", "output") else 1.0
        self.tensors[name] = Weight(name, *shape, type)
        self.rows[name] = random_rows(type, *shape, gain / np.sqrt(shape[1]), rng)

    def replace(self, name, values):
        if values is None:
            del self.tensors[name]
            return
        values = np.atleast_2d(values(self.rows[name].view(np.float32)) if callable(values) else values)
        self.tensors[name], self.rows[name] = Weight(name, *values.shape, "F32"), quantize(values, "F32")
