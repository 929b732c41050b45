"""Granite, with or without experts: Llama with scales on embedding, scores, branches and logits.

None needs arithmetic of its own. The stream is kept divided by the branches' scale, which a norm cannot tell
once its epsilon is divided by the square. The logits' scale goes into the last norm's weights.
"""

from kilnlm_exporter.models.families.llama import Llama
from kilnlm_exporter.models.family import Checkpoints
from kilnlm_exporter.models.hf_config import HFConfig, Keys, expert_keys
from kilnlm_exporter.models.hyperparameters import Hyperparameters
from kilnlm_exporter.models.layers import Block, Run
from kilnlm_exporter.models.weights import Derived
from kilnlm_toolchain.ir.step import Activation
from kilnlm_toolchain.ir.tensors import Weight


class GraniteConfig(HFConfig, kw_only=True):
    model_type = "granite"
    classes = ("GraniteForCausalLM",)

    embedding_multiplier: float = 1.0
    attention_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: float = 1.0

    def keys(self, problems: list[str]) -> Keys:
        scales = {
            "embedding_scale": self.embedding_multiplier,
            "attention.scale": self.attention_multiplier,
            "residual_scale": self.residual_multiplier,
            "logit_scale": self.logits_scaling,
        }
        problems += [
            f"its {key} is 0, which GGUF takes for none" for key, scale in scales.items() if not scale
        ]
        return super().keys(problems) | scales


class GraniteMoeConfig(GraniteConfig, kw_only=True):
    model_type = "granitemoe"
    classes = ("GraniteMoeForCausalLM",)
    modules = HFConfig.modules | {
        "block_sparse_moe.router.layer": "ffn_gate_inp",
        "block_sparse_moe.input_linear": "ffn_gate_up_exps",
        "block_sparse_moe.output_linear": "ffn_down_exps",
    }

    num_local_experts: int = 8
    num_experts_per_tok: int = 2

    def keys(self, problems: list[str]) -> Keys:
        experts = expert_keys(self.num_local_experts, self.num_experts_per_tok, self.intermediate_size)
        return super().keys(problems) | experts


class Granite(Llama):
    checkpoints: Checkpoints = (GraniteConfig,)

    def __init__(self, keys: Hyperparameters, context: int | None) -> None:
        super().__init__(keys, context)
        branch_scale = keys.scale("residual_scale")
        self.embedding_scale = keys.scale("embedding_scale") / branch_scale
        self.epsilon /= branch_scale**2
        self.score_scale = keys.scale("attention.scale", 0.0)
        self.logit_divisor = keys.real("logit_scale")

    def rotating_layers(self, keys: Hyperparameters) -> list[bool]:
        """Granite's files use this key to turn RoPE off."""
        return [bool(keys.get("rope.scaling.finetuned", True))] * self.depth

    def attention(self, x: Activation, block: Block, at: int) -> Activation:
        mixed = block.attention(
            x, self.heads[at], self.ropes[at], "neighbours", self.windows[at], scale=self.score_scale
        )
        return block.add(x, mixed, "attn_output")

    def output_norm(self, run: Run) -> Weight:
        scaled = Derived(
            "output_norm.scaled", (self.width,), "output_norm.weight", lambda x: x / self.logit_divisor
        )
        return run.weights.derive(scaled)

    def output_bias(self, run: Run) -> None:
        """It has none."""


class GraniteMoe(Granite):
    checkpoints = (GraniteMoeConfig,)
