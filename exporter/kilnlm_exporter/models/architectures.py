"""The supported architectures, and how a GGUF's metadata becomes a config or a refusal."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kilnlm_exporter.gguf.file import GGUFFile
from kilnlm_exporter.gguf.header import array_length, quoted
from kilnlm_exporter.models import rope, weights
from kilnlm_exporter.models.config import LayerConfig, ModelConfig, Rope
from kilnlm_exporter.models.hyperparameters import Hyperparameters
from kilnlm_exporter.tokenizer.vocabulary import vocabulary_problems
from kilnlm_runtime.errors import ModelFileError, UnsupportedModelError
from kilnlm_toolchain.step import Gate, Pairing
from kilnlm_toolchain.tensors import WeightSource, read_floats

MAX_LAYERS = 1024
MAX_HEAD_SIZE = 4096


@dataclass(frozen=True)
class Architecture:
    """How a family differs from Llama."""

    pairing: Pairing = "neighbours"
    gate: Gate = "silu"
    extra_norms: tuple[str, ...] = ()  # tensors that every layer has
    scaled_embedding: bool = False  # by the root of the width
    no_rope_period: int = 0  # every Nth layer has no RoPE
    # Every Nth layer sees the whole context. The others see a window, and have their own unscaled RoPE.
    window_period: int = 0
    # At this depth, scores are scaled by width / heads rather than by the head size. No key says so.
    width_scaled_depth: int = 0


_QK_NORMS = ("attn_q_norm", "attn_k_norm")
ARCHITECTURES = {
    "llama": Architecture(),
    "qwen2": Architecture(pairing="halves"),
    "qwen3": Architecture(pairing="halves", extra_norms=_QK_NORMS),
    "smollm3": Architecture(no_rope_period=4),
    "gemma3": Architecture(
        pairing="halves",
        gate="gelu",
        extra_norms=(*_QK_NORMS, "post_attention_norm", "post_ffw_norm"),
        scaled_embedding=True,
        window_period=6,
        width_scaled_depth=62,
    ),
}

# Keys that would change the result, with the values at which they do not.
_NEUTRAL_VALUES = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.scale": (0,),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "embedding_scale": (0, 1),
    "logit_scale": (0, 1),
    "residual_scale": (0, 1),
}
_GLOBAL_ROPE, _LOCAL_ROPE = "rope.frequencies", "rope.local_frequencies"


@dataclass(frozen=True)
class Blueprint:
    """What the metadata alone says about a model."""

    config: ModelConfig
    frequencies: dict[str, np.ndarray]
    required: weights.Shapes
    optional: weights.Shapes

    def with_frequencies(self, source: WeightSource) -> WeightSource:
        """The tensors that the forward pass reads: those of `source`, and RoPE's frequencies."""
        frequencies = dict(self.frequencies)
        if weights.ROPE_DIVISORS in source.tensors:
            divisors = read_floats(source, weights.ROPE_DIVISORS)[0]
            if not (divisors > 0).all():
                raise ModelFileError(f"{weights.ROPE_DIVISORS} is not all positive. Convert the model again.")
            frequencies = {name: values / divisors for name, values in frequencies.items()}
        return weights.WithVectors(source, frequencies, without=weights.ROPE_DIVISORS)


@dataclass(frozen=True)
class SourceModel:
    name: str
    config: ModelConfig
    source: WeightSource
    file: GGUFFile


def open_model(path: str | Path) -> SourceModel:
    file = GGUFFile(path)
    blueprint, problems = examine(file)
    if blueprint is None or problems:
        raise refusal(path, problems)
    return SourceModel(model_name(file), blueprint.config, blueprint.with_frequencies(file), file)


def model_name(file: GGUFFile) -> str:
    name = file.metadata.get("general.name")
    return name[:200] if name and isinstance(name, str) else file.paths[0].stem


def refusal(model: str | Path, problems: list[str]) -> UnsupportedModelError:
    reasons = "".join(f"\n  - {problem}" for problem in problems)
    return UnsupportedModelError(
        f"{model} is not supported:{reasons}\nUse another model or file; docs/models.md lists what works."
    )


def examine(file: GGUFFile) -> tuple[Blueprint | None, list[str]]:
    """A file's blueprint, if its metadata gives one, and every reason why it cannot be exported."""
    if kind := _other_kind(file):
        return None, [kind]
    problems: list[str] = []
    blueprint = read_blueprint(file.metadata, _vocab(file), problems)
    if blueprint:
        problems += weights.shape_problems(file.shapes, blueprint.required, blueprint.optional)
    return blueprint, [*problems, *weights.type_problems(file), *vocabulary_problems(file.metadata)]


def read_blueprint(metadata: Mapping[str, Any], vocab: int, problems: list[str]) -> Blueprint | None:
    """Adds to `problems`. Returns None if they leave the model's shapes unknown."""
    name = metadata.get("general.architecture")
    values = Hyperparameters(metadata, str(name), problems)
    if experts := values.get("expert_count"):
        problems.append(f"it is a mixture of {quoted(experts)} experts")
    if not isinstance(name, str) or name not in ARCHITECTURES:
        problems.append(f"the architecture {quoted(name)} is not one of {', '.join(ARCHITECTURES)}")
        return None
    architecture = ARCHITECTURES[name]
    for key, neutral in _NEUTRAL_VALUES.items():
        values.expect(key, *neutral)

    width, heads = values.integer("embedding_length"), values.integer("attention.head_count")
    kv_heads = values.integer("attention.head_count_kv", heads)
    depth, context = values.integer("block_count", most=MAX_LAYERS), values.integer("context_length")
    derived_size = max(width // heads, 1) if values.complete else 2
    head_size = values.integer("attention.key_length", derived_size, most=MAX_HEAD_SIZE)
    rotated = values.integer("rope.dimension_count", head_size)
    if values.complete:
        problems += _head_problems(values, heads, kv_heads, head_size, rotated)
    rotated = min(rotated, head_size)

    layers, frequencies = _layers(values, architecture, depth, rotated, context)
    config = ModelConfig(
        architecture=name,
        vocab=vocab,
        context=context,
        width=width,
        ffn_width=values.integer("feed_forward_length"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        norm_epsilon=values.real("attention.layer_norm_rms_epsilon"),
        embedding_scale=math.sqrt(width) if architecture.scaled_embedding else 1.0,
        attention_scale=(derived_size if depth == architecture.width_scaled_depth else head_size) ** -0.5,
        gate=architecture.gate,
        pairing=architecture.pairing,
        layers=layers,
    )
    if not values.complete:
        return None
    required = weights.required_shapes(config, architecture.extra_norms)
    return Blueprint(config, frequencies, required, weights.optional_shapes(required, rotated // 2))


def _other_kind(file: GGUFFile) -> str | None:
    kind, architecture = file.metadata.get("general.type"), file.metadata.get("general.architecture")
    if kind == "adapter" or "adapter.type" in file.metadata:
        return "it is a LoRA adapter, not a model: merge it into its base model with llama-export-lora"
    if kind in ("mmproj", "projector", "clip-vision") or architecture == "clip":
        return "it is a multimodal projector, not a language model: use the GGUF that goes with it"
    if kind == "imatrix":
        return "it is an importance matrix, not a model"
    return None if file.shapes else "it holds no tensors, as a vocabulary-only file does"


def _vocab(file: GGUFFile) -> int:
    embedding = file.tensors.get("token_embd.weight")
    return array_length(file.metadata, "tokenizer.ggml.tokens") or (embedding.rows if embedding else 0)


def _head_problems(
    values: Hyperparameters, heads: int, kv_heads: int, size: int, rotated: int
) -> Iterator[str]:
    if heads % kv_heads:
        yield f"{heads} heads cannot share {kv_heads} KV heads evenly"
    if rotated % 2 or rotated > size:
        yield f"RoPE cannot rotate {rotated} elements of a head of {size}"
    for key in ("attention.value_length", "attention.key_length_swa", "attention.value_length_swa"):
        values.expect(key, size)
    values.expect("rope.dimension_count_swa", rotated)


def _layers(
    values: Hyperparameters, architecture: Architecture, depth: int, rotated: int, context: int
) -> tuple[tuple[LayerConfig, ...], dict[str, np.ndarray]]:
    scaled, scaling_magnitude = rope.scaled_frequencies(values, rotated, context)
    magnitude = values.real("rope.scaling.attn_factor", 1.0)
    frequencies = {_GLOBAL_ROPE: scaled}
    window = values.integer("attention.sliding_window", 0, least=0) if architecture.window_period else 0
    period = 1
    if window:
        period = values.integer("attention.sliding_window_pattern", architecture.window_period, least=0)
        local_base = values.real("rope.freq_base_swa", rope.DEFAULT_BASE, above=1.0)
        frequencies[_LOCAL_ROPE] = rope.plain_frequencies(local_base, rotated)

    def layer(number: int) -> LayerConfig:
        if architecture.no_rope_period and number % architecture.no_rope_period == 0:
            return LayerConfig(None)
        if period and number % period == 0:
            return LayerConfig(Rope(_GLOBAL_ROPE, magnitude * scaling_magnitude))
        return LayerConfig(Rope(_LOCAL_ROPE, magnitude), window)

    layers = tuple(layer(number) for number in range(1, depth + 1))
    used = {layer.rope.frequencies for layer in layers if layer.rope}
    return layers, {name: vector for name, vector in frequencies.items() if name in used}
