"""Llama, Mistral and Mixtral. The other families state how they differ from this one."""

import re
from typing import ClassVar

from kilnlm_exporter.models.experts import Mixture, read_mixture
from kilnlm_exporter.models.family import Checkpoints, Family, Stream
from kilnlm_exporter.models.hf_config import HFConfig, Keys, expert_keys
from kilnlm_exporter.models.hyperparameters import Hyperparameters
from kilnlm_exporter.models.layers import Block, Heads, read_heads, read_rotated
from kilnlm_exporter.models.rope import DEFAULT_BASE, Rope, read_rope
from kilnlm_toolchain.ir.step import Activation


class LlamaConfig(HFConfig, kw_only=True):
    model_type = "llama"
    classes = ("LlamaForCausalLM",)


class Idefics3Config(HFConfig, kw_only=True):
    """SmolVLM's text model."""

    model_type = "llama"
    classes = ("Idefics3ForConditionalGeneration", "SmolVLMForConditionalGeneration")
    tensor_pattern = re.compile(r"(?:model\.text_model\.)?(?:layers\.(\d+)\.)?(.*)", re.DOTALL)

    def is_unused(self, name: str) -> bool:
        return name.startswith(("model.vision_model.", "model.connector."))


class MistralConfig(HFConfig, kw_only=True):
    model_type = "mistral"
    classes: ClassVar[tuple[str, ...]] = ("MistralForCausalLM", "Mistral3ForConditionalGeneration")

    num_key_value_heads: int | None = 8
    max_position_embeddings: int = 131072
    sliding_window: int | None = 4096

    def biased(self) -> tuple[str, ...]:
        return ()

    def windowed(self) -> list[bool]:
        return self.sliding_layers([True] * self.num_hidden_layers)


class MixtralConfig(MistralConfig, kw_only=True):
    model_type = "mixtral"
    classes = ("MixtralForCausalLM",)
    modules = HFConfig.modules | {
        "block_sparse_moe.gate": "ffn_gate_inp",
        "block_sparse_moe.experts.w1": "ffn_gate_exps",
        "block_sparse_moe.experts.w3": "ffn_up_exps",
        "block_sparse_moe.experts.w2": "ffn_down_exps",
    }

    rms_norm_eps: float = 1e-5
    rope_theta: float = 1e6
    sliding_window: int | None = None
    num_local_experts: int = 8
    num_experts_per_tok: int = 2

    def keys(self, problems: list[str]) -> Keys:
        experts = expert_keys(self.num_local_experts, self.num_experts_per_tok, self.intermediate_size)
        return super().keys(problems) | experts


class Llama(Family):
    checkpoints: Checkpoints = (LlamaConfig, MistralConfig, MixtralConfig, Idefics3Config)
    takes_images = True

    def __init__(self, keys: Hyperparameters, context: int | None) -> None:
        super().__init__(keys, context)
        self.windows = self.read_windows(keys)
        self.heads = self.read_heads(keys)
        self.mixture = self.read_mixture(keys)
        unused = 0 if self.mixture else None
        self.ffn_widths = keys.integers(
            "feed_forward_length", [unused] * self.depth, least=int(not self.mixture)
        )
        ropes = self.read_ropes(keys)
        rotates = keys.flags("attention.rope_pattern", self.depth) or self.rotating_layers(keys)
        self.ropes = [rope if rotating else None for rope, rotating in zip(ropes, rotates, strict=True)]

    def read_windows(self, keys: Hyperparameters) -> list[int]:
        """As in llama.cpp, a window alone means nothing here. `convert` also says which layers have it."""
        sliding = keys.flags("attention.sliding_window_pattern", self.depth) or [False] * self.depth
        return [keys.integer("attention.sliding_window", 0, least=0) if each else 0 for each in sliding]

    def read_heads(self, keys: Hyperparameters) -> list[Heads]:
        return read_heads(keys, self.width, self.depth)

    def read_mixture(self, keys: Hyperparameters) -> Mixture | None:
        return read_mixture(keys)

    def read_ropes(self, keys: Hyperparameters) -> list[Rope]:
        rotated = read_rotated(keys, self.heads[0].size)
        return [read_rope(keys, rotated, keys.real("rope.freq_base", DEFAULT_BASE, above=1.0))] * self.depth

    def rotating_layers(self, keys: Hyperparameters) -> list[bool]:
        return [True] * self.depth

    def layer(self, x: Activation, block: Block) -> Stream:
        x = self.attention(x, block, block.index)
        yield "attention", x
        yield from self.feed_forward(x, block, block.index)

    def attention(self, x: Activation, block: Block, at: int) -> Activation:
        mixed = block.attention(x, self.heads[at], self.ropes[at], "neighbours", self.windows[at])
        return block.add(x, mixed, "attn_output")

    def feed_forward(self, x: Activation, block: Block, at: int) -> Stream:
        if self.mixture:
            yield from self.mixture.layer(x, block, "ffn_norm")
        else:
            yield "feed-forward", block.add(x, block.gated(x, self.ffn_widths[at], "silu"), "ffn_down")
