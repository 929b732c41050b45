"""Gemma 2: GELU, a norm after each branch, a window in every other layer, and caps on scores and logits."""

import math
from typing import ClassVar

from kilnlm_exporter.models.families.llama import Llama
from kilnlm_exporter.models.family import Checkpoints, Stream
from kilnlm_exporter.models.hf_config import ATTENTION, HFConfig, Keys
from kilnlm_exporter.models.hf_tensors import Tensors
from kilnlm_exporter.models.hyperparameters import Hyperparameters
from kilnlm_exporter.models.layers import Block, read_windows
from kilnlm_toolchain.ir.step import Activation

_DEPTH_27B = 46


def score_scale(largest: bool, width: int, heads: int, size: int) -> float:
    """No key gives it. The 27B models differ, and llama.cpp knows them by their depth."""
    return (max(width // heads, 1) if largest else size) ** -0.5


class GemmaConfig(HFConfig, kw_only=True):
    activations = ("gelu_pytorch_tanh", "gelu_new")
    period: ClassVar[int]  # every so many layers, one sees the whole context
    modules = HFConfig.modules | {
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    }

    num_attention_heads: int = 8
    num_key_value_heads: int | None = 4
    head_dim: int | None = 256
    max_position_embeddings: int = 131072
    hidden_activation: str = "gelu_pytorch_tanh"
    tie_word_embeddings: bool = True
    query_pre_attn_scalar: float = 256
    sliding_window: int | None = 4096
    attn_logit_softcapping: float | None = None
    final_logit_softcapping: float | None = None

    @property
    def activation(self) -> str:
        return self.hidden_activation

    def biased(self) -> tuple[str, ...]:
        return ATTENTION * self.attention_bias

    def keys(self, problems: list[str]) -> Keys:
        if not self.query_pre_attn_scalar > 0:
            problems.append("its query_pre_attn_scalar is not positive")
        caps = {
            name: getattr(self, name) or 0.0 for name in ("attn_logit_softcapping", "final_logit_softcapping")
        }
        return super().keys(problems) | caps

    def window_keys(self) -> Keys:
        return self.periodic_window_keys(self.period)

    def arrange(self, tensors: Tensors) -> None:
        for name, tensor in tensors.items():
            if name.endswith("norm.weight"):
                tensors[name] = tensor.changed(lambda values: values + 1)


class Gemma2Config(GemmaConfig, kw_only=True):
    model_type = "gemma2"
    classes = ("Gemma2ForCausalLM",)
    period = 2

    max_position_embeddings: int = 8192
    attn_logit_softcapping: float | None = 50.0
    final_logit_softcapping: float | None = 30.0

    def keys(self, problems: list[str]) -> Keys:
        return super().keys(problems) | {"attention.scale": max(self.query_pre_attn_scalar, 1e-9) ** -0.5}


class Gemma2(Llama):
    checkpoints: Checkpoints = (Gemma2Config,)

    def __init__(self, keys: Hyperparameters, context: int | None) -> None:
        super().__init__(keys, context)
        self.embedding_scale = math.sqrt(self.width)
        self.read_scales(keys)

    def read_scales(self, keys: Hyperparameters) -> None:
        usual = score_scale(self.depth == _DEPTH_27B, self.width, self.heads[0].count, self.heads[0].size)
        self.score_scale = keys.scale("attention.scale", usual)
        self.score_cap = keys.cap("attn_logit_softcapping", 50.0)
        self.logit_cap = keys.cap("final_logit_softcapping", 30.0)

    def read_windows(self, keys: Hyperparameters) -> list[int]:
        return read_windows(keys, self.depth, Gemma2Config.period, 4096)

    def attention(self, x: Activation, block: Block, at: int) -> Activation:
        heads, rope, window = self.heads[at], self.ropes[at], self.windows[at]
        mixed = block.attention(x, heads, rope, "halves", window, scale=self.score_scale, cap=self.score_cap)
        return block.add(x, mixed, "attn_output", norm="post_attention_norm")

    def feed_forward(self, x: Activation, block: Block, at: int) -> Stream:
        hidden = block.gated(x, self.ffn_widths[at], "gelu")
        yield "feed-forward", block.add(x, hidden, "ffn_down", norm="post_ffw_norm")
