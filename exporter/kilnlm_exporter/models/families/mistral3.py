"""Ministral 3 and Devstral 2: Llama, with queries that grow with each multiple of the original context."""

from kilnlm_exporter.models.families.llama import Llama, MistralConfig
from kilnlm_exporter.models.hf_config import Keys, RopeParameters
from kilnlm_exporter.models.hyperparameters import Hyperparameters
from kilnlm_exporter.models.layers import Block
from kilnlm_exporter.models.rope import original_context
from kilnlm_toolchain.ir.step import Activation, Growth

_USUAL_ROPE = RopeParameters(
    "yarn",
    rope_theta=1e6,
    factor=16.0,
    original_max_position_embeddings=16384,
    attention_factor=1.0,
    llama_4_scaling_beta=0.1,
)


class Ministral3Config(MistralConfig, kw_only=True):
    model_type = "ministral3"
    classes = ("Ministral3ForCausalLM", "Mistral3ForConditionalGeneration")

    head_dim: int | None = 128
    max_position_embeddings: int = 262144
    rms_norm_eps: float = 1e-5
    sliding_window: int | None = None

    def rope(self) -> RopeParameters:
        return self.completed(self.rope_scaling or self.rope_parameters or _USUAL_ROPE, self.rope_theta)

    def keys(self, problems: list[str]) -> Keys:
        return super().keys(problems) | {
            "attention.temperature_scale": self.rope().llama_4_scaling_beta,
            "rope.scaling.original_context_length": self.rope().original_max_position_embeddings,
        }


class Mistral3(Llama):
    checkpoints = (Ministral3Config,)

    def __init__(self, keys: Hyperparameters, context: int | None) -> None:
        super().__init__(keys, context)
        rate = keys.scale("attention.temperature_scale", 0.0)
        self.growth = Growth(rate, original_context(keys)) if rate else None

    def attention(self, x: Activation, block: Block, at: int) -> Activation:
        heads, rope, window = self.heads[at], self.ropes[at], self.windows[at]
        mixed = block.attention(x, heads, rope, "neighbours", window, growth=self.growth)
        return block.add(x, mixed, "attn_output")
