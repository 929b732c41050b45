"""Phi-3, Phi-3.5 and Phi-4: fused matrices, a window in every layer, and LongRoPE."""

import math
from dataclasses import replace

import numpy as np

from kilnlm_exporter.gguf.header import quoted
from kilnlm_exporter.models.families.qwen2 import Qwen2
from kilnlm_exporter.models.family import Stream
from kilnlm_exporter.models.hf_config import HFConfig, Keys, RopeParameters
from kilnlm_exporter.models.hyperparameters import Hyperparameters
from kilnlm_exporter.models.layers import Block
from kilnlm_exporter.models.rope import Rope, original_context
from kilnlm_toolchain.ir.step import Activation

_SHORT, _LONG = "rope_factors_short.weight", "rope_factors_long.weight"


class Phi3Config(HFConfig, kw_only=True):
    model_type = "phi3"
    classes = ("Phi3ForCausalLM",)
    modules = HFConfig.modules | {"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"}

    max_position_embeddings: int = 4096
    original_max_position_embeddings: int | None = 4096
    rms_norm_eps: float = 1e-5

    def biased(self) -> tuple[str, ...]:
        return ()

    def rope_keys(self, scaling: RopeParameters, problems: list[str]) -> Keys:
        keys: Keys = {"rope.dimension_count": int(self.head_size * scaling.partial_rotary_factor)}
        if scaling.rope_type == "default":
            return keys
        if scaling.rope_type not in ("longrope", "su", "yarn"):  # all three mean LongRoPE here
            problems.append(f"its RoPE scaling is {quoted(scaling.rope_type)}, not longrope")
        if {len(scaling.short_factor), len(scaling.long_factor)} != {keys["rope.dimension_count"] // 2}:
            problems.append("its short_factor and long_factor do not have one number for each rotated pair")
        original = max(scaling.original_max_position_embeddings, 2)
        stretch = max(scaling.factor or self.max_position_embeddings / original, 1)
        magnitude = scaling.attention_factor or math.sqrt(1 + math.log(stretch, original))
        return keys | {
            "rope.scaling.original_context_length": original,
            "rope.scaling.attn_factor": magnitude,
        }

    def window_keys(self) -> Keys:
        return {"attention.sliding_window": self.sliding_window or 0}

    def vectors(self) -> dict[str, np.ndarray]:
        scaling = self.rope()
        factors = {_SHORT: np.array(scaling.short_factor), _LONG: np.array(scaling.long_factor)}
        return {} if scaling.rope_type == "default" else factors


class Phi3(Qwen2):
    """LongRoPE has one set of factors for texts within the original context, and another for longer ones.

    An export with a fixed context has only the set for that length, as in llama.cpp.
    """

    checkpoints = (Phi3Config,)

    def __init__(self, keys: Hyperparameters, context: int | None) -> None:
        self.original, self.fixed = original_context(keys), context
        self.stretched = self.original < keys.integer("context_length")
        super().__init__(keys, context)
        if not self.stretched:
            self.ignored += (_LONG,)
        elif context:
            self.ignored += (_SHORT if context > self.original else _LONG,)
            self.context = self.context if context > self.original else self.original

    def read_windows(self, keys: Hyperparameters) -> list[int]:
        window = keys.integer("attention.sliding_window", 0, least=0)
        return [window if window < self.context else 0] * self.depth

    def read_ropes(self, keys: Hyperparameters) -> list[Rope]:
        short = replace(super().read_ropes(keys)[0], divisors=_SHORT, needs_divisors=self.stretched)
        long = replace(short, divisors=_LONG)
        if self.stretched and not self.fixed:
            long = replace(long, name="rope.long_frequencies")
            return [replace(short, long=long, short_context=self.original)] * self.depth
        return [long if self.stretched and (self.fixed or 0) > self.original else short] * self.depth

    def feed_forward(self, x: Activation, block: Block, at: int) -> Stream:
        block.fuse("ffn_up", dict.fromkeys(["ffn_gate", "ffn_up"], self.ffn_widths[at]), self.width)
        return super().feed_forward(x, block, at)
