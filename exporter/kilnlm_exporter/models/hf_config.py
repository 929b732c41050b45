"""What the families' checkpoints share: config.json as transformers reads it, and the names of tensors."""

import re
from typing import Any, ClassVar

import msgspec
import numpy as np

from kilnlm_exporter.gguf.header import quoted
from kilnlm_exporter.models import rope
from kilnlm_exporter.models.hf_tensors import Tensors
from kilnlm_exporter.models.layers import periodic

Keys = dict[str, Any]  # GGUF's, without the architecture's prefix
QKV = ("attn_q", "attn_k", "attn_v")
ATTENTION, FEED_FORWARD = (*QKV, "attn_output"), ("ffn_gate", "ffn_up", "ffn_down")


def expert_keys(count: int | None, used: int | None, width: int | None) -> Keys:
    return {"expert_count": count, "expert_used_count": used, "expert_feed_forward_length": width}


class RopeParameters(msgspec.Struct, forbid_unknown_fields=True):
    rope_type: str = ""
    type: str = "default"  # the older name
    rope_theta: float = 0.0
    factor: float | None = None
    original_max_position_embeddings: int = 0
    partial_rotary_factor: float = 0.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_fast: float | None = None
    beta_slow: float | None = None
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    short_factor: list[float] = []
    long_factor: list[float] = []
    llama_4_scaling_beta: float = 0.0
    # transformers ignores these.
    attn_factor: Any = None
    extrapolation_factor: Any = None
    finetuned: Any = None
    max_position_embeddings: Any = None
    # These matter only to images.
    mrope_section: Any = None
    mrope_interleaved: Any = None


class HFConfig(msgspec.Struct, kw_only=True):
    """The fields and their defaults are those of transformers. A subclass stands for one `model_type`."""

    model_type: ClassVar[str]
    classes: ClassVar[tuple[str, ...]]  # what `architectures` may say
    activations: ClassVar[tuple[str, ...]] = ("silu", "swish")
    layer_kinds: ClassVar[tuple[str, ...]] = ("full_attention", "sliding_attention")
    quantisations: ClassVar[tuple[str, ...]] = ()  # the values of `quant_method` that convert
    bidirectional: ClassVar[bool] = False
    # Of a reranker that only its name tells from a chat model: that name, and the words that it answers with.
    known_by: ClassVar[str]
    answer_words: ClassVar[tuple[str, ...]]
    # It gives a tensor's layer, and the rest of its name.
    tensor_pattern: ClassVar[re.Pattern[str]] = re.compile(
        r"(?:model\.|language_model\.)*(?:layers\.(\d+)\.)?(.*)", re.DOTALL
    )
    # GGUF's names for the modules that have a `.weight` or a `.bias`, and for tensors that are neither.
    modules: ClassVar[dict[str, str]] = {
        "embed_tokens": "token_embd",
        "norm": "output_norm",
        "lm_head": "output",
        "input_layernorm": "attn_norm",
        "self_attn.q_proj": "attn_q",
        "self_attn.k_proj": "attn_k",
        "self_attn.v_proj": "attn_v",
        "self_attn.o_proj": "attn_output",
        "self_attn.q_norm": "attn_q_norm",
        "self_attn.k_norm": "attn_k_norm",
        "post_attention_layernorm": "ffn_norm",
        "mlp.gate_proj": "ffn_gate",
        "mlp.up_proj": "ffn_up",
        "mlp.down_proj": "ffn_down",
        "mlp.gate": "ffn_gate_inp",
        **{f"mlp.experts.{name}_proj": f"ffn_{name}_exps" for name in ("gate", "up", "down")},
    }
    parameters: ClassVar[dict[str, str]] = {
        "mlp.experts.gate_up_proj": "ffn_gate_up_exps.weight",
        "mlp.experts.down_proj": "ffn_down_exps.weight",
    }

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    max_position_embeddings: int = 2048
    original_max_position_embeddings: int | None = None
    rms_norm_eps: float = 1e-6
    hidden_act: str = "silu"
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    rope_theta: float = rope.DEFAULT_BASE
    rope_scaling: RopeParameters | None = None
    rope_parameters: Any = None  # its name since transformers 5
    partial_rotary_factor: float | None = None
    sliding_window: int | None = None
    layer_types: list[str] | None = None

    @classmethod
    def standard(cls, config: dict[str, Any], problems: list[str]) -> dict[str, Any]:
        """config.json, under transformers' names."""
        return config

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // max(self.num_attention_heads, 1)

    @property
    def activation(self) -> str:
        return self.hidden_act

    def architecture(self, usual: str) -> str:
        """GGUF's name for it. `usual` is that of the family that lists this kind of checkpoint."""
        return usual

    def rope(self) -> RopeParameters:
        return self.completed(self.rope_scaling or self.rope_parameters, self.rope_theta)

    def completed(self, parameters: Any, base: float) -> RopeParameters:
        given = msgspec.convert(parameters or {}, RopeParameters)
        original = self.original_max_position_embeddings or given.original_max_position_embeddings
        return msgspec.structs.replace(
            given,
            rope_type=given.rope_type or given.type,
            rope_theta=given.rope_theta or base,
            original_max_position_embeddings=original or self.max_position_embeddings,
            partial_rotary_factor=given.partial_rotary_factor or self.partial_rotary_factor or 1.0,
        )

    def biased(self) -> tuple[str, ...]:
        """The projections that have a bias."""
        return ATTENTION * self.attention_bias + FEED_FORWARD * self.mlp_bias

    def windowed(self) -> list[bool]:
        """Whether each layer sees only `sliding_window` positions."""
        return [False] * self.num_hidden_layers

    def sliding_layers(self, default: list[bool]) -> list[bool]:
        return [kind == "sliding_attention" for kind in self.layer_types] if self.layer_types else default

    def keys(self, problems: list[str]) -> Keys:
        if self.activation not in self.activations:
            problems.append(f"its activation is {quoted(self.activation)}, not {self.activations[0]}")
        for kind in sorted(set(self.layer_types or ()) - set(self.layer_kinds)):
            problems.append(f"it has layers of the type {quoted(kind)}")
        keys = {
            "vocab_size": self.vocab_size,
            "context_length": self.max_position_embeddings,
            "block_count": self.num_hidden_layers,
            "embedding_length": self.hidden_size,
            "feed_forward_length": self.intermediate_size,
            "attention.head_count": self.num_attention_heads,
            "attention.head_count_kv": self.num_key_value_heads or self.num_attention_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": self.rms_norm_eps,
            "rope.dimension_count": self.head_size,
            "rope.freq_base": self.rope().rope_theta,
        }
        return keys | self.rope_keys(self.rope(), problems) | self.window_keys()

    def metadata(self) -> Keys:
        """The keys that lack the architecture's prefix."""
        return {}

    def rope_keys(self, scaling: RopeParameters, problems: list[str]) -> Keys:
        if scaling.partial_rotary_factor != 1:
            problems.append("it rotates only part of each head (partial_rotary_factor)")
        return self.scaling_keys(scaling, problems)

    def scaling_keys(self, scaling: RopeParameters, problems: list[str]) -> Keys:
        if scaling.rope_type == "yarn":
            return self._yarn_keys(scaling)
        if scaling.rope_type in ("linear", "llama3") and not (scaling.factor or 0) > 0:
            problems.append(f"its {scaling.rope_type} RoPE scaling has no positive factor")
        if scaling.rope_type in ("default", "llama3"):
            return {}
        return {"rope.scaling.type": scaling.rope_type, "rope.scaling.factor": scaling.factor or 1.0}

    def window_keys(self) -> Keys:
        if not self.sliding_window or not any(self.windowed()):
            return {}
        return {
            "attention.sliding_window": self.sliding_window,
            "attention.sliding_window_pattern": self.windowed(),
            # llama.cpp reads neither key for most families. Within the first window, it is right.
            "context_length": min(self.max_position_embeddings, self.sliding_window),
        }

    def periodic_window_keys(self, period: int) -> Keys:
        """For the families whose window llama.cpp reads. Its older releases take only a period."""
        depth = self.num_hidden_layers
        sliding = self.sliding_layers(periodic(depth, period))
        periods = (each for each in (period, *range(depth + 1)) if periodic(depth, each) == sliding)
        window = self.sliding_window or self.max_position_embeddings
        return {
            "attention.sliding_window": window,
            "attention.sliding_window_pattern": next(periods, sliding),
        }

    def vectors(self) -> dict[str, np.ndarray]:
        """The tensors in which GGUF keeps parts of the config."""
        scaling = self.rope()
        if scaling.rope_type != "llama3":
            return {}
        frequencies = rope.plain_frequencies(scaling.rope_theta, self.head_size)
        turns, original = (
            (scaling.low_freq_factor, scaling.high_freq_factor),
            scaling.original_max_position_embeddings,
        )
        return {rope.DIVISORS: rope.llama3_divisors(frequencies, scaling.factor or 1.0, *turns, original)}

    def gguf_name(self, name: str) -> str:
        """A name that the family does not know is returned as it is."""
        match = self.tensor_pattern.fullmatch(name)
        assert match
        module, _, kind = match[2].rpartition(".")
        known = (
            f"{self.modules[module]}.{kind}"
            if module in self.modules and kind in ("weight", "bias")
            else None
        )
        own = self.parameters.get(match[2], known)
        return name if own is None else f"blk.{match[1]}.{own}" if match[1] else own

    def is_unused(self, name: str) -> bool:
        return name.startswith(("mtp.", "model.mtp."))

    def head_layer(self) -> Keys:
        """What a head for drafts adds to the keys that have a value for each layer."""
        return {}

    def take_keys(self, tensors: Tensors) -> Keys:
        """Removes the tensors that GGUF keeps as keys."""
        return {}

    def holds_bytes(self, name: str) -> bool:
        """Whether a tensor holds integers, for `arrange` or `take_keys`."""
        return False

    def arrange(self, tensors: Tensors) -> None:
        """Change the renamed tensors into those that GGUF holds."""
        for name in [name for name in tensors if "ffn_gate_up_exps" in name]:
            halves = tensors.pop(name).split()
            tensors |= zip((name.replace("gate_up", half) for half in ("gate", "up")), halves, strict=True)

    def _yarn_keys(self, scaling: RopeParameters) -> Keys:
        original = scaling.original_max_position_embeddings
        factor = scaling.factor or self.max_position_embeddings / max(original, 1)
        magnitude = usual = rope.yarn_magnitude(factor)
        if scaling.attention_factor is not None:
            magnitude = scaling.attention_factor
        elif scaling.mscale and scaling.mscale_all_dim:
            magnitude = rope.yarn_magnitude(factor, scaling.mscale) / rope.yarn_magnitude(
                factor, scaling.mscale_all_dim
            )
        keys = {
            "type": "yarn",
            "factor": factor,
            "original_context_length": original,
            "yarn_beta_fast": scaling.beta_fast or rope.YARN_FAST_TURNS,
            "yarn_beta_slow": scaling.beta_slow or rope.YARN_SLOW_TURNS,
            "yarn_truncate": scaling.truncate,
        }
        keys |= {} if magnitude == usual else {"attn_factor": magnitude / usual}
        return {f"rope.scaling.{key}": value for key, value in keys.items()}
