"""A model's hyperparameters, with every default and architecture's quirk already resolved."""

import msgspec

from kilnlm_toolchain.step import Gate, Pairing

DEFAULT_CONTEXT = 4096  # of an export, unless the model's is smaller


class Rope(msgspec.Struct, frozen=True):
    # The name of an F32 vector that the model's tensor source derives: radians per position for each
    # rotated pair, with all scaling applied. It is a weight, so no RoPE base is compiled in.
    frequencies: str
    magnitude: float = 1.0  # multiplies both cos and sin


class LayerConfig(msgspec.Struct, frozen=True):
    rope: Rope | None
    window: int = 0  # positions that a token sees, its own included; 0 for all


class ModelConfig(msgspec.Struct, frozen=True):
    """Biases, Q/K norms, post-norms and a separate output matrix are used wherever their tensors exist."""

    architecture: str
    vocab: int
    context: int  # as trained
    width: int
    ffn_width: int
    heads: int
    kv_heads: int
    head_size: int
    norm_epsilon: float
    embedding_scale: float
    attention_scale: float
    gate: Gate
    pairing: Pairing
    layers: tuple[LayerConfig, ...]
