"""Qwen2 and Qwen2.5: RoPE rotates the halves of a head."""

from typing import ClassVar

from kilnlm_exporter.models.families.llama import Llama
from kilnlm_exporter.models.family import Checkpoints
from kilnlm_exporter.models.hf_config import QKV, HFConfig
from kilnlm_exporter.models.layers import Block
from kilnlm_toolchain.ir.step import Activation


class Qwen2Config(HFConfig, kw_only=True):
    model_type = "qwen2"
    classes: ClassVar[tuple[str, ...]] = ("Qwen2ForCausalLM", "Qwen2Model")

    num_key_value_heads: int | None = 32
    max_position_embeddings: int = 32768
    use_sliding_window: bool = False
    sliding_window: int | None = 4096
    max_window_layers: int | None = 28

    def biased(self) -> tuple[str, ...]:
        return QKV

    def windowed(self) -> list[bool]:
        late = [index >= (self.max_window_layers or 0) for index in range(self.num_hidden_layers)]
        return [self.use_sliding_window and sliding for sliding in self.sliding_layers(late)]


class Qwen2(Llama):
    checkpoints: Checkpoints = (Qwen2Config,)

    def attention(self, x: Activation, block: Block, at: int) -> Activation:
        mixed = block.attention(x, self.heads[at], self.ropes[at], "halves", self.windows[at])
        return block.add(x, mixed, "attn_output")
