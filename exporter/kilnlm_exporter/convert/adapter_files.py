"""Reads a LoRA adapter, from a GGUF file or from PEFT's folder, as updates to a model's matrices."""

import functools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from kilnlm_exporter.convert import checkpoint
from kilnlm_exporter.convert.checkpoint import StoredTensor
from kilnlm_exporter.convert.description import ADAPTER_FILE
from kilnlm_exporter.gguf.file import GGUFFile
from kilnlm_exporter.gguf.header import quoted
from kilnlm_exporter.models.config import ModelConfig
from kilnlm_exporter.models.families import FAMILIES
from kilnlm_exporter.models.hf_tensors import swapped_axes
from kilnlm_exporter.models.problems import type_problems
from kilnlm_exporter.models.weights import Shape, Shapes
from kilnlm_runtime.errors import ModelFileError
from kilnlm_toolchain.ir.tensors import read_floats

PEFT_WEIGHTS = "adapter_model.safetensors"
EMBEDDING, OUTPUT = "token_embd.weight", "output.weight"

_PEFT_TENSOR = re.compile(
    r"base_model\.model\.(?P<module>(?:model\.|language_model\.|backbone\.|text_model\.)*"
    r"(?:layers\.(?P<layer>\d+)\.)?(?P<kind>.*?))"
    r"\.(?P<part>lora_[AB]\.weight|lora_embedding_[AB]|base_layer\.weight|weight)"
)
_NOT_TEXT = re.compile(
    r"\.(vision_tower|vision_model|visual|audio_tower|multi_modal_projector|embed_vision|embed_audio)\."
)
_UNSUPPORTED_OPTIONS = (
    *("use_dora", "use_qalora", "use_bdlora", "fan_in_fan_out", "layer_replication", "target_parameters"),
    *("alora_invocation_tokens", "trainable_token_indices", "ensure_weight_tying", "arrow_config"),
)


@dataclass(frozen=True)
class LowRank:
    """Adds `scale * b @ a` to a matrix. Experts have a pair each: a is [experts, rank, columns]."""

    name: str
    scale: float
    a: Callable[[], np.ndarray]
    b: Callable[[], np.ndarray]


@dataclass(frozen=True)
class Replacement:
    """A whole matrix that was trained beside the adapter."""

    name: str
    tensor: StoredTensor


Update = LowRank | Replacement
Order = np.ndarray | slice
_ALL = slice(None)


class _PeftConfig(msgspec.Struct):
    lora_alpha: float = 8
    use_rslora: bool = False
    alpha_pattern: Annotated[dict[str, float], msgspec.Meta(max_length=1 << 12)] | None = None


def gguf_updates(path: Path, config: ModelConfig, shapes: Shapes, problems: list[str]) -> list[Update]:
    file = GGUFFile(path)
    metadata = file.metadata
    if metadata.get("adapter.type") != "lora":
        raise ModelFileError(f"{path} is not a LoRA adapter. Give it as the model, or name an adapter.")
    if (architecture := metadata.get("general.architecture")) != config.architecture:
        problems.append(f"it is for the architecture {quoted(architecture)}, not {config.architecture}")
    if "adapter.alora.invocation_tokens" in metadata:
        problems.append("it applies only after certain tokens (aLoRA), so it cannot be merged")
    if not isinstance(alpha := metadata.get("adapter.lora.alpha", 0.0), int | float):
        problems.append(f"its alpha is {quoted(alpha)}")
    problems += type_problems(file)
    if problems:
        return []

    def floats(name: str, flip: bool) -> np.ndarray:
        values = read_floats(file, name).reshape(file.shapes[name])
        return values.T if flip else values

    updates: list[Update] = []
    for name in dict.fromkeys(re.sub(r"\.lora_[ab]$", "", name) for name in file.shapes):
        a, b, flip = f"{name}.lora_a", f"{name}.lora_b", name == EMBEDDING
        a, b = (b, a) if flip else (a, b)  # an embedding's `a` is looked up by token, so it is the tall one
        a_shape = file.shapes.get(a, ())[:: -1 if flip else 1]
        if _fits(name, a_shape, file.shapes.get(b, ()), shapes, problems):
            scale = alpha / a_shape[-2] if alpha else 1.0
            updates.append(
                LowRank(name, scale, functools.partial(floats, a, flip), functools.partial(floats, b, False))
            )
    return updates


def peft_updates(folder: Path, config: ModelConfig, shapes: Shapes, problems: list[str]) -> list[Update]:
    settings = _peft_config(folder, problems)
    modules: dict[tuple[str, str], dict[str, StoredTensor]] = {}
    for key, tensor in checkpoint.read_header(folder / PEFT_WEIGHTS).items():
        match = _PEFT_TENSOR.fullmatch(key)
        if _NOT_TEXT.search(key):
            continue
        if match and (name := _gguf_name(config, match)) and len(tensor.shape) == 2:
            modules.setdefault((match["module"], name), {})[match["part"]] = tensor
        else:
            problems.append(f"it changes {quoted(key)}, which cannot be merged")
        if tensor.dtype not in checkpoint.DTYPES:
            problems.append(f"it has weights of the type {tensor.dtype}")

    updates: list[Update] = []
    for (module, name), parts in modules.items():
        if whole := parts.pop("weight", None) or parts.pop("base_layer.weight", None):
            if name not in (EMBEDDING, OUTPUT) or whole.shape != shapes[name]:
                problems.append(f"it replaces {quoted(module)} with a matrix of the shape {whole.shape}")
            updates.append(Replacement(name, whole))
        flip = "lora_embedding_A" in parts  # an embedding is stored by token, so its update is transposed
        a, b = map(
            parts.get,
            ("lora_embedding_B", "lora_embedding_A") if flip else ("lora_A.weight", "lora_B.weight"),
        )
        a_shape, b_shape = (part.shape[:: -1 if flip else 1] if part else () for part in (a, b))
        if parts and _fits(name, a_shape, b_shape, shapes, problems) and a and b:
            rank = a_shape[0]
            scale = _alpha(settings, module) / (math.sqrt(rank) if settings.use_rslora else rank)
            rows, columns = _orders(config, name, shapes[name])
            read_a, read_b = (
                functools.partial(_floats, a, flip, _ALL, columns),
                functools.partial(_floats, b, flip, rows, _ALL),
            )
            updates.append(LowRank(name, scale, read_a, read_b))
    return updates


def _peft_config(folder: Path, problems: list[str]) -> _PeftConfig:
    given = checkpoint.read_json(folder, ADAPTER_FILE)
    if not given:
        raise ModelFileError(f"{folder} has no {ADAPTER_FILE}. Name an adapter's folder, or its GGUF file.")
    if given.get("peft_type", "LORA") != "LORA":
        problems.append(f"it is of the kind {quoted(given['peft_type'])}, not LORA")
    problems += [f"it uses {option}" for option in _UNSUPPORTED_OPTIONS if given.get(option)]
    if str(start := given.get("init_lora_weights")).startswith(
        ("pissa", "olora", "corda", "loftq", "lora_ga")
    ):
        problems.append(f"it was trained on a changed base model (init_lora_weights is {quoted(start)})")
    try:
        settings = msgspec.convert(given, _PeftConfig)
        _alpha(settings, "")
    except (msgspec.ValidationError, re.error) as error:
        raise ModelFileError(f"{folder / ADAPTER_FILE} is damaged: {error}. Download it again.") from None
    return settings


def _alpha(settings: _PeftConfig, module: str) -> float:
    patterns = (settings.alpha_pattern or {}).items()
    return next((a for key, a in patterns if re.fullmatch(rf"(.*\.)?({key})", module)), settings.lora_alpha)


def _gguf_name(config: ModelConfig, match: re.Match[str]) -> str | None:
    kinds: Any = getattr(FAMILIES[config.architecture], "checkpoints", ())
    module = next((kind.modules[match["kind"]] for kind in kinds if match["kind"] in kind.modules), None)
    layer = match["layer"]
    return module and (f"blk.{layer}.{module}.weight" if layer else f"{module}.weight")


def _orders(config: ModelConfig, name: str, shape: Shape) -> tuple[Order, Order]:
    """Where GGUF's rows and columns lie in transformers' matrix."""
    module = name.split(".")[-2]
    if module in ("attn_q", "attn_k") and config.pairing == "neighbours":
        return swapped_axes(2, config.head_size // 2, outer=shape[0] // config.head_size), _ALL
    if not config.architecture.startswith(("qwen35", "qwen4")):
        return _ALL, _ALL
    # GGUF deals DeltaNet's value heads out to the key heads in turn.
    shared, count, size = (
        config.keys[f"{config.architecture}.ssm.{key}"]
        for key in ("group_count", "time_step_rank", "state_size")
    )
    heads, values = (swapped_axes(shared, count // shared, each) for each in (1, size))
    channels = np.concatenate([np.arange(2 * shared * size), 2 * shared * size + values])
    rows = {"attn_qkv": channels, "attn_gate": values, "ssm_alpha": heads, "ssm_beta": heads}
    return rows.get(module, _ALL), values if module == "ssm_out" else _ALL


def _floats(tensor: StoredTensor, flip: bool, rows: Order, columns: Order) -> np.ndarray:
    values = tensor.read(0, tensor.shape[0]).astype(np.float32)
    return (values.T if flip else values)[rows][:, columns]


def _fits(name: str, a: tuple[int, ...], b: tuple[int, ...], shapes: Shapes, problems: list[str]) -> bool:
    shape = shapes.get(name, ())
    if len(shape) < 2:
        problems.append(f"it changes {quoted(name)}, which is no matrix of this model")
    elif len(a) < 2 or not a[-2] or (a, b) != ((*shape[:-2], a[-2], shape[-1]), (*shape[:-1], a[-2])):
        problems.append(f"its factors of {quoted(name)} are {b} and {a}, which do not multiply to {shape}")
    else:
        return True
    return False
