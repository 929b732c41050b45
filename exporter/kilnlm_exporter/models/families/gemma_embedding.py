"""EmbeddingGemma: Gemma 3, with attention in both directions."""

from kilnlm_exporter.models.encoder import Encoder
from kilnlm_exporter.models.families.gemma3 import Gemma3, Gemma3Config
from kilnlm_exporter.models.hf_config import Keys
from kilnlm_exporter.models.hyperparameters import Hyperparameters
from kilnlm_exporter.models.layers import Block
from kilnlm_toolchain.ir.step import Activation


class GemmaEmbeddingConfig(Gemma3Config, kw_only=True):
    classes = ("Gemma3TextModel",)
    bidirectional = True

    use_bidirectional_attention: bool | None = False

    def keys(self, problems: list[str]) -> Keys:
        if not self.use_bidirectional_attention:
            problems.append(
                "it has no output matrix, and its attention is causal (use_bidirectional_attention)"
            )
        return super().keys(problems)


class GemmaEmbedding(Encoder, Gemma3):
    checkpoints = (GemmaEmbeddingConfig,)

    def read_windows(self, keys: Hyperparameters) -> list[int]:
        """The file gives the span of both sides together."""
        return [window and window // 2 + 1 for window in super().read_windows(keys)]

    def attention(self, x: Activation, block: Block, at: int, causal: bool = False) -> Activation:
        return super().attention(x, block, at, causal)
