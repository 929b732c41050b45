"""gpt-oss: experts with biases and a clamped gate, attention sinks, and a window in every other layer."""

import re

import numpy as np

from kilnlm_exporter.models.families.llama import Llama
from kilnlm_exporter.models.family import Stream
from kilnlm_exporter.models.hf_config import ATTENTION, HFConfig, Keys, RopeParameters, expert_keys
from kilnlm_exporter.models.hf_tensors import LazyTensor, Tensors
from kilnlm_exporter.models.hyperparameters import Hyperparameters
from kilnlm_exporter.models.layers import Block, read_rotated, read_windows
from kilnlm_exporter.models.rope import DEFAULT_BASE, Rope, read_rope
from kilnlm_toolchain.ir.step import CLAMPED_LIMIT, CLAMPED_SLOPE, Activation

_PERIOD = 2
_USUAL_ROPE = RopeParameters("yarn", factor=32.0, original_max_position_embeddings=4096, truncate=False)
_EXPERTS = {"gate_up_proj": "ffn_gate_up_exps", "down_proj": "ffn_down_exps"}
_PARTS = {"": "weight", "_bias": "bias", "_blocks": "blocks", "_scales": "scales"}


def _mxfp4(blocks: LazyTensor, scales: LazyTensor) -> LazyTensor:
    """In a checkpoint, a byte holds two neighbours. In GGML's block, it holds columns j and j + 16."""
    experts, rows, count = scales.shape
    if blocks.shape != (*scales.shape, 16):
        raise ValueError(f"blocks of {blocks.shape} have scales of {scales.shape}")

    def read(start: int, stop: int) -> np.ndarray:
        pairs = blocks.read(start * count, stop * count)
        nibbles = np.stack([pairs & 15, pairs >> 4], -1).reshape(-1, 32)
        fields = [scales.read(start, stop).reshape(-1, 1), nibbles[:, :16] | nibbles[:, 16:] << 4]
        return np.concatenate(fields, 1).reshape(stop - start, -1)

    return LazyTensor((experts, rows, 32 * count), "MXFP4", read)


class GptOssConfig(HFConfig, kw_only=True):
    model_type = "gpt_oss"
    classes = ("GptOssForCausalLM",)
    quantisations = ("mxfp4",)
    modules = HFConfig.modules | {
        "post_attention_layernorm": "post_attention_norm",
        "mlp.router": "ffn_gate_inp",
    }
    parameters = {"self_attn.sinks": "attn_sinks.weight"} | {
        f"mlp.experts.{name}{suffix}": f"{own}.{part}"
        for name, own in _EXPERTS.items()
        for suffix, part in _PARTS.items()
    }

    num_key_value_heads: int | None = 8
    head_dim: int | None = 64
    max_position_embeddings: int = 131072
    rms_norm_eps: float = 1e-5
    rope_theta: float = 150000.0
    attention_bias: bool = True
    sliding_window: int | None = 128
    num_local_experts: int = 128
    num_experts_per_tok: int = 4
    swiglu_alpha: float = CLAMPED_SLOPE
    swiglu_limit: float = CLAMPED_LIMIT

    def rope(self) -> RopeParameters:
        return self.completed(self.rope_scaling or self.rope_parameters or _USUAL_ROPE, self.rope_theta)

    def biased(self) -> tuple[str, ...]:
        return (
            *ATTENTION * self.attention_bias,
            "ffn_gate_inp",
            "ffn_gate_exps",
            "ffn_up_exps",
            "ffn_down_exps",
        )

    def holds_bytes(self, name: str) -> bool:
        return name.endswith(("_proj_blocks", "_proj_scales"))

    def window_keys(self) -> Keys:
        return self.periodic_window_keys(_PERIOD)

    def keys(self, problems: list[str]) -> Keys:
        if (self.swiglu_alpha, self.swiglu_limit) != (CLAMPED_SLOPE, CLAMPED_LIMIT):
            problems.append(f"its swiglu_alpha and swiglu_limit are not {CLAMPED_SLOPE} and {CLAMPED_LIMIT}")
        experts = expert_keys(self.num_local_experts, self.num_experts_per_tok, self.intermediate_size)
        return super().keys(problems) | experts

    def arrange(self, tensors: Tensors) -> None:
        """The rows of gate and up alternate, and matrices of floats are transposed."""
        for name in list(filter(re.compile(r"_exps\.(weight|blocks)$").search, tensors)):
            stem, tensor = name.rpartition(".")[0], tensors.pop(name)
            packed = name.endswith("blocks")
            tensors[f"{stem}.weight"] = (
                _mxfp4(tensor, tensors.pop(f"{stem}.scales")) if packed else tensor.transposed()
            )
        for name in [name for name in tensors if "gate_up" in name]:
            both = tensors.pop(name)
            if name.endswith("bias"):
                halves = [
                    both.changed(lambda values: values[:, ::2]),
                    both.changed(lambda values: values[:, 1::2]),
                ]
            else:
                halves = both.split(alternating=True)
            tensors |= zip((name.replace("gate_up", half) for half in ("gate", "up")), halves, strict=True)


class GptOss(Llama):
    checkpoints = (GptOssConfig,)

    def __init__(self, keys: Hyperparameters, context: int | None) -> None:
        super().__init__(keys, context)
        keys.integer("expert_count")

    def read_windows(self, keys: Hyperparameters) -> list[int]:
        return read_windows(keys, self.depth, _PERIOD)

    def read_ropes(self, keys: Hyperparameters) -> list[Rope]:
        """The published files are older than the key that says not to truncate YaRN's ramp."""
        base = keys.real("rope.freq_base", DEFAULT_BASE, above=1.0)
        return [read_rope(keys, read_rotated(keys, self.heads[0].size), base, truncate=False)] * self.depth

    def attention(self, x: Activation, block: Block, at: int) -> Activation:
        sinks = block.weight("attn_sinks", self.heads[at].count)
        mixed = block.attention(x, self.heads[at], self.ropes[at], "halves", self.windows[at], sinks=sinks)
        return block.add(x, mixed, "attn_output")

    def feed_forward(self, x: Activation, block: Block, at: int) -> Stream:
        assert self.mixture
        return self.mixture.layer(x, block, "post_attention_norm", "clamped")
