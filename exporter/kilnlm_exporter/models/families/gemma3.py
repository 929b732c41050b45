"""Gemma 3's text model: as Gemma 2, with norms on Q and K, and in the sliding layers a RoPE of their own."""

from typing import Any, ClassVar

import msgspec

from kilnlm_exporter.models.families.gemma2 import Gemma2, GemmaConfig, score_scale
from kilnlm_exporter.models.family import Checkpoints
from kilnlm_exporter.models.hf_config import Keys, RopeParameters
from kilnlm_exporter.models.hf_tensors import Tensors
from kilnlm_exporter.models.hyperparameters import Hyperparameters
from kilnlm_exporter.models.layers import Block, read_rotated, read_windows
from kilnlm_exporter.models.rope import DEFAULT_BASE, LOCAL, Rope, plain_frequencies, read_rope
from kilnlm_toolchain.ir.step import Activation

_PERIOD, _GLOBAL_BASE, _DEPTH_27B = 6, 1e6, 62


class Gemma3Config(GemmaConfig, kw_only=True):
    model_type = "gemma3_text"
    classes: ClassVar[tuple[str, ...]] = ("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration")

    vocab_size: int = 262208
    rope_theta: float = _GLOBAL_BASE
    rope_local_base_freq: float = DEFAULT_BASE
    sliding_window_pattern: int = _PERIOD

    def rope(self) -> RopeParameters:
        own = self._rope_of("full_attention", self.rope_theta)
        return self.completed(self.rope_scaling, own.rope_theta) if self.rope_scaling else own

    def keys(self, problems: list[str]) -> Keys:
        keys, local = super().keys(problems), self._rope_of("sliding_attention", self.rope_local_base_freq)
        if local.rope_type != "default" or local.partial_rotary_factor != 1:
            problems.append("the RoPE of its sliding layers is scaled")
        if "rope.scaling.attn_factor" in keys:  # which GGUF would apply to the sliding layers too
            problems.append("its YaRN has its own attention_factor")
        return keys | {"rope.freq_base_swa": local.rope_theta}

    def window_keys(self) -> Keys:
        return self.periodic_window_keys(self.sliding_window_pattern)

    def arrange(self, tensors: Tensors) -> None:
        super().arrange(tensors)
        sizes = self.hidden_size, self.num_attention_heads, self.head_size
        factor = self.query_pre_attn_scalar**-0.5 / score_scale(self.num_hidden_layers == _DEPTH_27B, *sizes)
        for name, tensor in tensors.items():
            if name.endswith("attn_q_norm.weight"):  # so that llama.cpp scales the scores rightly too
                tensors[name] = tensor.changed(lambda values: values * factor)

    def _rope_of(self, kind: str, base: float) -> RopeParameters:
        kinds = msgspec.convert(self.rope_parameters or {}, dict[str, dict[str, Any] | None])
        return self.completed(kinds.get(kind), base)


class Gemma3(Gemma2):
    checkpoints: Checkpoints = (Gemma3Config,)

    def read_scales(self, keys: Hyperparameters) -> None:
        self.score_scale = score_scale(
            self.depth == _DEPTH_27B, self.width, self.heads[0].count, self.heads[0].size
        )
        self.logit_cap = keys.cap("final_logit_softcapping")

    def read_windows(self, keys: Hyperparameters) -> list[int]:
        return read_windows(keys, self.depth, _PERIOD)

    def read_ropes(self, keys: Hyperparameters) -> list[Rope]:
        rotated = read_rotated(keys, self.heads[0].size)
        whole = read_rope(keys, rotated, keys.real("rope.freq_base", DEFAULT_BASE, above=1.0))
        frequencies = plain_frequencies(keys.real("rope.freq_base_swa", DEFAULT_BASE, above=1.0), rotated)
        local = Rope(frequencies, keys.real("rope.scaling.attn_factor", 1.0), LOCAL)
        return [local if window else whole for window in self.windows]

    def attention(self, x: Activation, block: Block, at: int, causal: bool = True) -> Activation:
        heads, rope, norms = self.heads[at], self.ropes[at], ("attn_q_norm", "attn_k_norm")
        sight = {"causal": causal, "ahead": block.run.images}
        mixed = block.attention(
            x, heads, rope, "halves", self.windows[at], scale=self.score_scale, norms=norms, **sight
        )
        return block.add(x, mixed, "attn_output", norm="post_attention_norm")
