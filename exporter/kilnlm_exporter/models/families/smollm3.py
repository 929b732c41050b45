"""SmolLM3: every fourth layer has no RoPE."""

from kilnlm_exporter.models.families.llama import Llama
from kilnlm_exporter.models.hf_config import HFConfig, Keys
from kilnlm_exporter.models.hyperparameters import Hyperparameters

_PERIOD = 4


def _rotating(depth: int, period: int) -> list[bool]:
    return [number % period > 0 for number in range(1, depth + 1)]


class SmolLM3Config(HFConfig, kw_only=True):
    model_type = "smollm3"
    classes = ("SmolLM3ForCausalLM",)

    num_key_value_heads: int | None = 4
    max_position_embeddings: int = 32768
    rope_theta: float = 2e6
    tie_word_embeddings: bool = True
    use_sliding_window: bool = False
    no_rope_layers: list[int] | None = None  # despite its name, 1 for a layer with RoPE
    no_rope_layer_interval: int = _PERIOD

    def rotating(self) -> list[bool]:
        given = [bool(each) for each in self.no_rope_layers or ()][: self.num_hidden_layers]
        return given or _rotating(self.num_hidden_layers, max(self.no_rope_layer_interval, 1))

    def windowed(self) -> list[bool]:
        return self.sliding_layers([self.use_sliding_window and not rotates for rotates in self.rotating()])

    def keys(self, problems: list[str]) -> Keys:
        return super().keys(problems) | {"attention.rope_pattern": self.rotating()}


class SmolLM3(Llama):
    checkpoints = (SmolLM3Config,)

    def rotating_layers(self, keys: Hyperparameters) -> list[bool]:
        return _rotating(self.depth, _PERIOD)
