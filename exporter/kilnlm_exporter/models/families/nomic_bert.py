"""nomic-embed-text: as BERT, with RoPE in place of the table of positions, and a gated feed-forward layer."""

from typing import Any

from kilnlm_exporter.models.families.bert import Bert, BertConfig
from kilnlm_exporter.models.hf_config import Keys
from kilnlm_exporter.models.hyperparameters import Hyperparameters
from kilnlm_exporter.models.layers import Block, read_rotated
from kilnlm_exporter.models.rope import read_rope
from kilnlm_toolchain.ir.step import Activation

_BASE = 1000.0
# Nomic's own code has other names for the settings.
_OWN_NAMES = {
    "n_embd": "hidden_size",
    "n_inner": "intermediate_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "layer_norm_epsilon": "layer_norm_eps",
    "rotary_emb_base": "rope_theta",
    "max_trained_positions": "max_position_embeddings",
}
_FIXED = {
    "activation_function": "swiglu",
    "rotary_emb_fraction": 1,
    **dict.fromkeys(("prenorm", "rotary_emb_interleaved", "rotary_emb_scale_base", "moe_every_n_layers"), 0),
    **dict.fromkeys(("causal", "use_rms_norm", "parallel_block"), 0),
}


class NomicBertConfig(BertConfig, kw_only=True):
    model_type = "nomic_bert"
    classes = ("NomicBertModel",)
    activations = ("silu",)
    modules = BertConfig.modules | {
        "emb_ln": "token_embd_norm",
        "attn.Wqkv": "attn_qkv",
        "attn.out_proj": "attn_output",
        "norm1": "attn_output_norm",
        "mlp.fc11": "ffn_up",
        "mlp.fc12": "ffn_gate",
        "mlp.fc2": "ffn_down",
        "norm2": "layer_output_norm",
    }

    hidden_act: str = "silu"
    max_position_embeddings: int = 2048
    rope_theta: float = _BASE

    @classmethod
    def standard(cls, config: dict[str, Any], problems: list[str]) -> dict[str, Any]:
        problems += (
            f"its {name} is {config[name]!r:.50}"
            for name, value in _FIXED.items()
            if (config.get(name, value) or 0) != value
        )
        return config | {name: config[own] for own, name in _OWN_NAMES.items() if config.get(own)}

    def keys(self, problems: list[str]) -> Keys:
        rope = self.rope()
        return super().keys(problems) | {"rope.freq_base": rope.rope_theta} | self.rope_keys(rope, problems)

    def biased(self) -> tuple[str, ...]:
        return ()


class NomicBert(Bert):
    checkpoints = (NomicBertConfig,)

    def __init__(self, keys: Hyperparameters, context: int | None) -> None:
        super().__init__(keys, context)
        rotated = read_rotated(keys, self.heads[0].size)
        self.ropes = [read_rope(keys, rotated, keys.real("rope.freq_base", _BASE, above=1.0))] * self.depth

    def hidden(self, x: Activation, block: Block) -> Activation:
        width = self.ffn_widths[block.index]
        return block.project(x, {"ffn_gate": width, "ffn_up": width}, gate="silu")[0]
