"""Qwen4's checkpoints, with experts or without."""

import re
from typing import ClassVar

import numpy as np

from kilnlm_exporter.gguf.writer import Uint64s
from kilnlm_exporter.models.drafts import ENTRY
from kilnlm_exporter.models.families.qwen35 import Qwen35Config
from kilnlm_exporter.models.family import Checkpoints
from kilnlm_exporter.models.hf_config import Keys, expert_keys
from kilnlm_exporter.models.hf_tensors import Tensors, end_to_end, side_by_side

TABLE = "per_layer_token_embd.weight"
OUTPUT_GATE = "ssm.output_gate"  # llama.cpp has no such key, and always takes a sigmoid
_SHARD = re.compile(r".*\.ngram_embedding\.(?:shard_(\d{1,9})\.)?weight")
_HASHING = {
    "layer_multipliers": "ple.layer_multipliers",
    "ngram_heads_offsets": "ple.head_offsets",
    "ngram_heads_vocab_sizes": "ple.head_vocab_sizes",
}
_CONNECTIONS = {
    "attn_hyper_connection": "hc_attn",
    "mlp_hyper_connection": "hc_ffn",
    "hyper_connection_mixer": "output_hc",
    "mtp.hyper_connection_mixer": "nextn.hc_head",
}
_MIXING = {
    "hc_norm": "norm",
    "input_mix_weight_down": "down",
    "input_mix_weight_up": "up",
    "block_inject_weight": "inject",
}


class Qwen4Config(Qwen35Config, kw_only=True):
    model_type = "qwen4_text"
    classes: ClassVar[tuple[str, ...]] = ("Qwen4ForCausalLM", "Qwen4ForConditionalGeneration")
    layer_kinds = ("full_attention", "indexed_attention", "linear_attention")
    modules = Qwen35Config.modules | {
        **{f"{a}.{b}": f"{_CONNECTIONS[a]}_{_MIXING[b]}" for a in _CONNECTIONS for b in _MIXING},
        "self_attn.indexer.index_qk_proj": "indexer.qk_proj",
        **{f"self_attn.indexer.{name}_layernorm": f"indexer.{name}_norm" for name in "qk"},
        **{f"ple.{name}_proj": f"ple_{name}" for name in ("key", "value")},
        **{f"ple.{name}": f"ple_{name}" for name in ("norm_key", "norm_query", "norm_conv", "conv1d")},
        **{f"mtp.fc_{name}": f"nextn.fc_{name}" for name in ("embedding", "hidden")},
    }

    intermediate_size: int = 12288
    num_key_value_heads: int | None = 2
    partial_rotary_factor: float | None = None
    hc_count: int = 4
    hc_lowrank: int = 320
    indexer_n_heads: int = 16
    indexer_kv_heads: int = 1
    indexer_head_dim: int = 256
    indexer_budget: int = 2048
    indexer_compress_ratio: int = 4
    output_gate_type: str | None = None

    def keys(self, problems: list[str]) -> Keys:
        keys, layers = super().keys(problems), range(1, self.num_hidden_layers + 1)
        if self.indexer_kv_heads != 1:
            problems.append("its indexer has more than one key head")
        period = max(self.full_attention_interval, 1)
        recurrent = keys.get("attention.recurrent_layers") or [number % period > 0 for number in layers]
        return keys | {
            OUTPUT_GATE: self.output_gate_type or "silu",
            "hyper_connection.count": self.hc_count,
            "hyper_connection.low_rank": self.hc_lowrank,
            "attention.indexer.head_count": self.indexer_n_heads,
            "attention.indexer.key_length": self.indexer_head_dim,
            "attention.indexer.top_k": self.indexer_budget,
            "attention.compress_ratios": [0 if each else self.indexer_compress_ratio for each in recurrent],
        }

    def head_layer(self) -> Keys:
        return super().head_layer() | {"attention.compress_ratios": self.indexer_compress_ratio}

    def arrange(self, tensors: Tensors) -> None:
        super().arrange(tensors)
        for name, tensor in list(tensors.items()):
            if name.endswith("indexer.qk_proj.weight"):
                queries = tensors.pop(name).rows - self.indexer_head_dim
                tensors[name.replace("qk_", "q_")] = tensor.taken(np.arange(queries))
                tensors[name.replace("qk_", "k_")] = tensor.taken(np.arange(queries, tensor.rows))
            elif name.endswith("nextn.fc_embedding.weight"):
                halves = tensors.pop(name), tensors.pop(name.replace("embedding", "hidden"))
                tensors[name.replace("nextn.fc_embedding", ENTRY)] = side_by_side(*halves)
            elif ".ple_norm_" in name:
                tensors[name] = tensor.changed(lambda values: values + 1)
            elif name.endswith("ple_conv1d.weight"):
                tensors[name] = tensor.changed(lambda values: values.squeeze(1))
        shards = {
            int(match[1] or 0): tensors.pop(match[0])
            for match in map(_SHARD.fullmatch, list(tensors))
            if match
        }
        if shards:
            tensors[TABLE] = end_to_end([shards[number] for number in range(len(shards))])


class Qwen4MoeConfig(Qwen4Config, kw_only=True):
    model_type = "qwen4_moe_text"
    classes: ClassVar[tuple[str, ...]] = ("Qwen4MoeForCausalLM", "Qwen4MoeForConditionalGeneration")

    intermediate_size: int = 0
    indexer_n_heads: int = 4
    num_experts: int = 512
    num_experts_per_tok: int = 10
    moe_intermediate_size: int = 512
    shared_expert_intermediate_size: int = 512
    norm_topk_prob: bool = True
    ple_layer_ids: list[int] | None = None  # from 1
    ple_embed_dim: int | None = None
    ple_conv_kernel_size: int = 4
    ngram_size: int = 3
    heads_per_ngram: int = 8
    eos_token_id: int | list[int] | None = None
    image_token_id: int | None = None

    def keys(self, problems: list[str]) -> Keys:
        keys = expert_keys(self.num_experts, self.num_experts_per_tok, self.moe_intermediate_size) | {
            "expert_shared_feed_forward_length": self.shared_expert_intermediate_size,
            "expert_weights_norm": self.norm_topk_prob,
        }
        return super().keys(problems) | keys | (self._ngram_keys() if self.ple_layer_ids else {})

    def holds_bytes(self, name: str) -> bool:
        return name.endswith(tuple(_HASHING))

    def take_keys(self, tensors: Tensors) -> Keys:
        keys = {}
        for ending, key in _HASHING.items() if self.ple_layer_ids else ():
            tensor = tensors.pop(next((name for name in tensors if name.endswith(ending)), ending))
            keys[key] = Uint64s(tensor.read(0, tensor.rows).ravel().tolist())
        return keys

    def _ngram_keys(self) -> Keys:
        """The hash's numbers lie among the weights, so ones stand in for them until those are read."""
        heads = max((self.ngram_size - 1) * self.heads_per_ngram, 1)
        ends = self.eos_token_id if isinstance(self.eos_token_id, list) else [self.eos_token_id]
        return {
            "ple.layers": sorted({number - 1 for number in self.ple_layer_ids or ()}),
            "ple.ngram_size": self.ngram_size,
            "ple.heads_per_ngram": self.heads_per_ngram,
            "ple.conv_kernel": self.ple_conv_kernel_size,
            "ple.eos_token_id": next(iter(ends), None),
            "embedding_length_per_layer_input": (self.ple_embed_dim or self.hidden_size) // heads,
            **dict.fromkeys(_HASHING.values(), [1] * min(heads + 1, 1024)),
            **({"ple.image_token_id": self.image_token_id} if self.image_token_id else {}),
        }


class Qwen4ExpConfig(Qwen4MoeConfig, kw_only=True):
    model_type = "qwen4_exp_text"
    classes = ("Qwen4ExpForCausalLM", "Qwen4ExpForConditionalGeneration")


CHECKPOINTS: Checkpoints = (Qwen4MoeConfig, Qwen4ExpConfig, Qwen4Config)
