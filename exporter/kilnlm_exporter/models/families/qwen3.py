"""Qwen3: as Qwen2, with a norm on each head of Q and K."""

from typing import ClassVar

from kilnlm_exporter.models.families.llama import Llama
from kilnlm_exporter.models.families.qwen2 import Qwen2Config
from kilnlm_exporter.models.family import Checkpoints
from kilnlm_exporter.models.hf_config import ATTENTION
from kilnlm_exporter.models.layers import Block
from kilnlm_toolchain.ir.step import Activation


class Qwen3Config(Qwen2Config, kw_only=True):
    model_type = "qwen3"
    classes: ClassVar[tuple[str, ...]] = ("Qwen3ForCausalLM", "Qwen3Model")

    head_dim: int | None = 128

    def biased(self) -> tuple[str, ...]:
        return ATTENTION * self.attention_bias


class Qwen3(Llama):
    checkpoints: Checkpoints = (Qwen3Config,)

    def attention(self, x: Activation, block: Block, at: int) -> Activation:
        norms = "attn_q_norm", "attn_k_norm"
        mixed = block.attention(x, self.heads[at], self.ropes[at], "halves", self.windows[at], norms=norms)
        return block.add(x, mixed, "attn_output")
