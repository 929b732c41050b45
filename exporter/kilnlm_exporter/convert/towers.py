"""A checkpoint's tower to an `mmproj` file, as llama.cpp reads it."""

import dataclasses
import math
import re
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from kilnlm_exporter.convert import checkpoint
from kilnlm_exporter.convert.to_gguf import check_request
from kilnlm_exporter.gguf.header import quoted
from kilnlm_exporter.gguf.writer import write_gguf
from kilnlm_exporter.models.hf_tensors import LazyTensor, Tensors, held
from kilnlm_exporter.models.problems import refusal
from kilnlm_exporter.vision.kinds import KINDS
from kilnlm_runtime.images.settings import Kind
from kilnlm_toolchain.ir.tensors import Weight, quantize

_KINDS: dict[str, Kind] = {
    "idefics3|smolvlm": "idefics3",
    r"qwen(3_5|4)\w*": "qwen3vl_merger",
    "gemma3": "gemma3",
    "gemma4": "gemma4v",
}
_OWN = re.compile(
    r"(?:model\.)?(?:(?:vision_tower\.)?vision_model\.|vision_tower\.|visual\.|connector\.|embed_vision\."
    r"|multi_modal_projector\.)(?!head\.)(?:(?:encoder\.layers|blocks)\.(\d+)\.)?(.*?)(?:\.linear)?"
    r"([._]weight|\.bias|\.(?:in|out)put_m(?:in|ax)|)",
    re.DOTALL,
)
_MODULES = {
    **dict.fromkeys(
        ["embeddings.patch_embedding", "patch_embed.proj", "patch_embedder.input_proj"], "v.patch_embd"
    ),
    **dict.fromkeys(["embeddings.position_embedding", "pos_embed"], "v.position_embd"),
    **dict.fromkeys(["post_layernorm", "merger.norm"], "v.post_ln"),
    **dict.fromkeys(["mm_input_projection", "embedding_projection"], "mm.input_projection"),
    **dict.fromkeys(["layer_norm1", "norm1", "input_layernorm"], "ln1"),
    **dict.fromkeys(["layer_norm2", "norm2", "pre_feedforward_layernorm"], "ln2"),
    **dict.fromkeys(["self_attn.out_proj", "self_attn.o_proj", "attn.proj"], "attn_out"),
    **dict.fromkeys(["mlp.fc1", "mlp.linear_fc1", "mlp.up_proj"], "ffn_up"),
    **dict.fromkeys(["mlp.fc2", "mlp.linear_fc2", "mlp.down_proj"], "ffn_down"),
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    "attn.qkv": "attn_qkv",
    "mlp.gate_proj": "ffn_gate",
    "post_attention_layernorm": "attn_post_norm",
    "post_feedforward_layernorm": "ffn_post_norm",
    "patch_embedder.position_embedding_table": "v.position_embd.weight",
    "std_bias": "v.std_bias",
    "std_scale": "v.std_scale",
    "modality_projection.proj": "mm.model.fc",
    "merger.linear_fc1": "mm.0",
    "merger.linear_fc2": "mm.2",
    "mm_soft_emb_norm": "mm.soft_emb_norm",
}
_PATCHES = "v.patch_embd.weight"
# Where config.json is silent, transformers' defaults hold.
_DEFAULTS: dict[Kind, dict[str, Any]] = {
    "idefics3": {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32},
    "qwen3vl_merger": {"hidden_size": 1152, "num_attention_heads": 16, "num_hidden_layers": 27},
    "gemma3": {},
    "gemma4v": {"num_hidden_layers": 16},
}


class _Vision(msgspec.Struct):
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    patch_size: int = 16
    image_size: int = 224
    layer_norm_eps: float = 1e-6
    hidden_act: str = "gelu_pytorch_tanh"
    spatial_merge_size: int = 2
    pooling_kernel_size: int = 3
    rope_parameters: dict[str, Any] | None = None


class _Processor(msgspec.Struct):
    image_mean: tuple[float, float, float] | None = None
    image_std: tuple[float, float, float] | None = None
    size: dict[str, int | None] | None = None
    do_normalize: bool | None = None
    do_image_splitting: bool | None = True
    min_pixels: int | None = None
    max_pixels: int | None = None
    max_soft_tokens: int = 280


class _Outer(msgspec.Struct):
    scale_factor: int = 2
    mm_tokens_per_image: int = 256


_SYNONYMS = {
    "depth": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "rms_norm_eps": "layer_norm_eps",
    "hidden_activation": "hidden_act",
}


def has_tower(folder: Path) -> bool:
    return isinstance(checkpoint.read_json(folder, "config.json").get("vision_config"), dict)


def convert_tower(model: str | Path, folder: Path, output: Path, type: str | None = None) -> Path:
    """`type` is the model's. A tower suffers more from rounding, so it gets at least Q8_0."""
    check_request(output, type)
    config = checkpoint.read_json(folder, "config.json")
    if not has_tower(folder):
        raise refusal(model, ["it has no tower for images"])
    name = str(config.get("model_type"))
    if not (kind := next((kind for known, kind in _KINDS.items() if re.fullmatch(known, name)), None)):
        raise refusal(model, [f"its tower, of the model_type {quoted(name)}, is not one that kilnlm runs"])
    try:
        tensors = _tensors(model, folder, kind)
        metadata = _metadata(model, folder, config, kind, tensors)
    except (ValueError, LookupError, ArithmeticError) as error:
        raise refusal(model, [f"its tower does not fit its settings, or lacks a tensor: {error}"]) from error
    source = _Converted(tensors, "Q8_0" if type == "q4_0" else type and type.upper())
    write_gguf(output, metadata, source, shapes={name: tensor.shape for name, tensor in tensors.items()})
    return output


def _tensors(model: str | Path, folder: Path, kind: Kind) -> Tensors:
    tensors: Tensors = {}
    for name, stored in checkpoint.stored_tensors(folder).items():
        if match := _OWN.fullmatch(name):
            if stored.dtype not in checkpoint.DTYPES:
                raise refusal(model, [f"its tower has weights of the type {stored.dtype}"])
            shape, layer = stored.shape or (1,), f"v.blk.{match[1]}." if match[1] else ""
            rows = dataclasses.replace(
                stored, shape=(math.prod(shape[:-1]), shape[-1]) if shape[1:] else shape
            )
            own = layer + _MODULES.get(match[2], f"v.{match[2]}") + match[3].replace("_weight", ".weight")
            tensors[own] = LazyTensor(shape, stored.dtype, rows.read)
    patches = tensors[_PATCHES].values()
    if kind == "qwen3vl_merger":
        tensors[_PATCHES], tensors[f"{_PATCHES}.1"] = map(held, np.moveaxis(patches, 2, 0))
    elif kind == "gemma4v":
        side = math.isqrt(patches.shape[1] // 3)
        tensors[_PATCHES] = held(np.moveaxis(patches.reshape(len(patches), side, side, 3), 3, 1))
    elif kind == "gemma3":
        tensors["mm.soft_emb_norm.weight"] = tensors["mm.soft_emb_norm.weight"].changed(lambda x: x + 1)
    return tensors


def _metadata(
    model: str | Path, folder: Path, config: dict[str, Any], kind: Kind, tensors: Tensors
) -> dict[str, Any]:
    given = {_SYNONYMS.get(key, key): value for key, value in config["vision_config"].items()}
    vision, outer = msgspec.convert(_DEFAULTS[kind] | given, _Vision), msgspec.convert(config, _Outer)
    nested = checkpoint.read_json(folder, "processor_config.json").get("image_processor")
    processor = msgspec.convert(
        nested or checkpoint.read_json(folder, "preprocessor_config.json"), _Processor
    )
    if vision.hidden_act != "gelu_pytorch_tanh":
        raise refusal(model, [f"its tower's activation is {quoted(vision.hidden_act)}"])
    usual_theta = 100 if kind == "gemma4v" else 10_000
    if (theta := (vision.rope_parameters or {}).get("rope_theta", usual_theta)) != usual_theta:
        raise refusal(model, [f"its tower's rope_theta is {quoted(theta)}, not {usual_theta}"])
    normalises = kind != "gemma4v" if processor.do_normalize is None else processor.do_normalize
    size = processor.size or {}
    keys = {
        "embedding_length": vision.hidden_size,
        "feed_forward_length": tensors["v.blk.0.ffn_up.weight"].shape[0],
        "projection_dim": tensors[KINDS[kind].output].shape[kind == "gemma3"],
        "block_count": vision.num_hidden_layers,
        "attention.head_count": vision.num_attention_heads,
        "attention.layer_norm_epsilon": vision.layer_norm_eps,
        "patch_size": vision.patch_size,
        "image_size": vision.image_size,
        "image_mean": list(processor.image_mean or [0.5] * 3) if normalises else [0.0] * 3,
        "image_std": list(processor.image_std or [0.5] * 3) if normalises else [1.0] * 3,
    }
    if kind == "idefics3":
        longest = (
            (size.get("longest_edge") or 4 * vision.image_size) if processor.do_image_splitting else None
        )
        keys |= {"projector.scale_factor": outer.scale_factor, "preproc_image_size": longest}
    elif kind == "gemma3":
        side = vision.image_size // vision.patch_size
        keys["projector.scale_factor"] = side // math.isqrt(outer.mm_tokens_per_image)
    elif kind == "gemma4v":
        keys["projector.scale_factor"] = vision.pooling_kernel_size
        keys["image_max_pixels"] = (
            processor.max_soft_tokens * (vision.patch_size * vision.pooling_kernel_size) ** 2
        )
    else:
        keys["image_size"] = math.isqrt(tensors["v.position_embd.weight"].rows) * vision.patch_size
        keys["spatial_merge_size"] = vision.spatial_merge_size
        keys["image_min_pixels"] = processor.min_pixels or size.get("shortest_edge")
        keys["image_max_pixels"] = processor.max_pixels or size.get("longest_edge")
    if any(type(value) is int and not 0 < value < 1 << 31 for value in keys.values()):
        raise ValueError("a size is out of range")
    general = {"general.architecture": "clip", "general.type": "mmproj", "clip.projector_type": kind}
    flags = {"clip.has_vision_encoder": True, "clip.use_gelu": True}
    return general | flags | {f"clip.vision.{key}": value for key, value in keys.items() if value is not None}


class _Converted:
    """With no `type`, matrices keep the checkpoint's, but F32 ones become BF16, as the model's do."""

    def __init__(self, stored: Tensors, type: str | None) -> None:
        self._stored, self.tensors = stored, {}
        for name, tensor in stored.items():
            own = type or ("F16" if tensor.dtype == "F16" else "BF16")
            if len(tensor.shape) != 2 or "_embd" in name:
                own = "F32"
            elif own == "Q8_0" and (tensor.shape[1] % 32 or "input_projection" in name):
                own = "F16"
            self.tensors[name] = Weight(name, math.prod(tensor.shape[:-1]), tensor.shape[-1], own)

    def read(self, name: str, start: int, stop: int) -> np.ndarray:
        tensor, stored = self.tensors[name], self._stored[name]
        values = stored.values().reshape(1, -1) if tensor.rows == 1 else stored.read(start, stop)
        return quantize(np.ascontiguousarray(values, np.float32), tensor.type)
