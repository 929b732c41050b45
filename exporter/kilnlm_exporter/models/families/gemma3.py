"""Gemma 3's text model: GELU, a norm after each branch, and in most layers a window with its own RoPE."""

import math
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from kilnlm_exporter.models.families.llama import Llama
from kilnlm_exporter.models.hf_config import ATTENTION, HFConfig, Keys, RopeParameters
from kilnlm_exporter.models.hyperparameters import Hyperparameters
from kilnlm_exporter.models.layers import Block
from kilnlm_exporter.models.rope import DEFAULT_BASE, Rope, plain_frequencies, read_rope

if TYPE_CHECKING:
    from torch import Tensor

_PERIOD, _GLOBAL_BASE, _EPSILON = 6, 1e6, 1e-6
# No key tells the sizes apart, so llama.cpp and Ollama go by the depth.
_DEPTH_4B, _DEPTH_12B, _DEPTH_27B = 34, 48, 62
_OLLAMA_KEYS = ("rope.global.freq_base", "rope.local.freq_base", "mm.tokens_per_image", "vision.block_count")


def _sliding(depth: int, period: int) -> list[bool]:
    """Every `period`th layer sees the whole context."""
    return [not period or number % period > 0 for number in range(1, depth + 1)]


def _score_scale(depth: int, width: int, heads: int, size: int) -> float:
    return (max(width // heads, 1) if depth == _DEPTH_27B else size) ** -0.5


class Gemma3Config(HFConfig, kw_only=True):
    model_type = "gemma3_text"
    classes = ("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration")
    activations = ("gelu_pytorch_tanh", "gelu_new")
    modules = HFConfig.modules | {
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    }

    vocab_size: int = 262208
    num_attention_heads: int = 8
    num_key_value_heads: int | None = 4
    head_dim: int | None = 256
    max_position_embeddings: int = 131072
    hidden_activation: str = "gelu_pytorch_tanh"
    tie_word_embeddings: bool = True
    rope_theta: float = _GLOBAL_BASE
    rope_local_base_freq: float = DEFAULT_BASE
    query_pre_attn_scalar: float = 256
    sliding_window: int | None = 4096
    sliding_window_pattern: int = _PERIOD
    attn_logit_softcapping: float | None = None
    final_logit_softcapping: float | None = None

    @property
    def activation(self) -> str:
        return self.hidden_activation

    def rope(self) -> RopeParameters:
        own = self._rope_of("full_attention", self.rope_theta)
        return self.completed(self.rope_scaling, own.rope_theta) if self.rope_scaling else own

    def biased(self) -> tuple[str, ...]:
        return ATTENTION * self.attention_bias

    def keys(self, problems: list[str]) -> Keys:
        keys, local = super().keys(problems), self._rope_of("sliding_attention", self.rope_local_base_freq)
        if local.rope_type != "default" or local.partial_rotary_factor != 1:
            problems.append("the RoPE of its sliding layers is scaled")
        if "rope.scaling.attn_factor" in keys:  # which GGUF would apply to the sliding layers too
            problems.append("its YaRN has its own attention_factor")
        if not self.query_pre_attn_scalar > 0:
            problems.append("its query_pre_attn_scalar is not positive")
        caps = {name: getattr(self, name) for name in ("attn_logit_softcapping", "final_logit_softcapping")}
        return (
            keys | {name: cap for name, cap in caps.items() if cap} | {"rope.freq_base_swa": local.rope_theta}
        )

    def window_keys(self) -> Keys:
        depth = self.num_hidden_layers
        sliding = self.sliding_layers(_sliding(depth, self.sliding_window_pattern))
        # Older releases of llama.cpp read only a period.
        periods = (period for period in (_PERIOD, *range(depth + 1)) if _sliding(depth, period) == sliding)
        window = self.sliding_window or self.max_position_embeddings
        return {
            "attention.sliding_window": window,
            "attention.sliding_window_pattern": next(periods, sliding),
        }

    def stored_vector(self, name: str, values: np.ndarray) -> np.ndarray:
        if name.endswith("attn_q_norm.weight"):  # GGUF has no key for the scores' scale
            sizes = self.num_hidden_layers, self.hidden_size, self.num_attention_heads, self.head_size
            return (values + 1) * (self.query_pre_attn_scalar**-0.5 / _score_scale(*sizes))
        return values + 1 if name.endswith("norm.weight") else values

    def _rope_of(self, kind: str, base: float) -> RopeParameters:
        kinds = msgspec.convert(self.rope_parameters or {}, dict[str, dict[str, Any] | None])
        return self.completed(kinds.get(kind), base)


class Gemma3(Llama):
    """Ollama's files have keys of their own, leave some out, and hold the vision model and its token too."""

    checkpoints = (Gemma3Config,)

    def __init__(self, keys: Hyperparameters, context: int | None) -> None:
        self.from_ollama = any(keys.get(key) is not None for key in _OLLAMA_KEYS)
        super().__init__(keys, context)
        self.embedding_scale = math.sqrt(self.width)
        self.ignored, self.spare_tokens = ("v.", "mm."), self.from_ollama
        # Ollama wrote a cap that Google's models do not have. Others, which do, use no window.
        if self.from_ollama and 0 < max(self.windows) < self.context:
            keys.get("final_logit_softcapping")

    def read_epsilon(self, keys: Hyperparameters) -> float:
        return keys.real("attention.layer_norm_rms_epsilon", _EPSILON if self.from_ollama else None)

    def read_windows(self, keys: Hyperparameters) -> list[int]:
        key, window = "attention.sliding_window_pattern", keys.integer("attention.sliding_window", 0, least=0)
        if not window:
            return [0] * self.depth
        sliding = keys.flags(key, self.depth) or _sliding(self.depth, keys.integer(key, _PERIOD, least=0))
        return [window * each for each in sliding]

    def read_ropes(self, keys: Hyperparameters, rotated: int) -> list[Rope]:
        def base(key: str, ollama_key: str, default: float) -> float:
            return keys.real(key, keys.real(ollama_key, default, above=1.0), above=1.0)

        global_base = base(
            "rope.freq_base", "rope.global.freq_base", _GLOBAL_BASE if self.from_ollama else DEFAULT_BASE
        )
        stretched = self.from_ollama and self.depth in (_DEPTH_4B, _DEPTH_12B, _DEPTH_27B)
        whole = read_rope(keys, rotated, global_base, factor=8.0 if stretched else 1.0)
        frequencies = plain_frequencies(
            base("rope.freq_base_swa", "rope.local.freq_base", DEFAULT_BASE), rotated
        )
        local = Rope(frequencies, keys.real("rope.scaling.attn_factor", 1.0), "rope.local_frequencies")
        return [local if window else whole for window in self.windows]

    def attention(self, x: "Tensor", block: Block, at: int) -> "Tensor":
        heads, norms = self.heads[at], ("attn_q_norm", "attn_k_norm")
        scale = _score_scale(self.depth, self.width, heads.count, heads.size)
        mixed = block.attention(x, heads, self.ropes[at], "halves", self.windows[at], scale, norms)
        return block.add(x, mixed, "attn_output", norm="post_attention_norm")

    def feed_forward(self, x: "Tensor", block: Block, at: int) -> "Tensor":
        return block.add(x, block.gated(x, self.ffn_widths[at], "gelu"), "ffn_down", norm="post_ffw_norm")
