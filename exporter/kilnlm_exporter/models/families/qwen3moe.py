"""Qwen3 with experts. `Llama` reads experts where the keys declare them, so only the checkpoint differs."""

from kilnlm_exporter.models.families.qwen3 import Qwen3, Qwen3Config
from kilnlm_exporter.models.hf_config import Keys, expert_keys


class Qwen3MoeConfig(Qwen3Config, kw_only=True):
    model_type = "qwen3_moe"
    classes = ("Qwen3MoeForCausalLM",)

    num_key_value_heads: int | None = 4
    head_dim: int | None = None
    num_experts: int = 128
    num_local_experts: int | None = None  # another name for the same
    num_experts_per_tok: int = 8
    moe_intermediate_size: int = 768
    norm_topk_prob: bool = False

    def windowed(self) -> list[bool]:
        return [self.use_sliding_window] * self.num_hidden_layers

    def keys(self, problems: list[str]) -> Keys:
        experts = expert_keys(
            self.num_local_experts or self.num_experts, self.num_experts_per_tok, self.moe_intermediate_size
        )
        return super().keys(problems) | experts | {"expert_weights_norm": self.norm_topk_prob}


class Qwen3Moe(Qwen3):
    checkpoints = (Qwen3MoeConfig,)
