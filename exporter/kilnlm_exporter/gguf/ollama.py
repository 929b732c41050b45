"""Ollama's own files have keys and tensor names of their own. This gives them llama.cpp's.

Each correction is made only where its fault shows, so a standard file passes unchanged.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from kilnlm_exporter.gguf.header import Metadata, array_length

Shapes = Mapping[str, tuple[int, ...]]

_KEYS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
    "norm_top_k_prob": "expert_weights_norm",
}
_QWEN35_NAMES = {r"\.ssm_dt$": ".ssm_dt.bias"}
_NAMES = {
    "gemma4": {r"\.ffn_gate_inp\.per_expert_scale$": ".ffn_down_exps.scale"},
    "gpt-oss": {
        r"\.attn_out\.": ".attn_output.",
        r"\.attn_sinks$": ".attn_sinks.weight",
        r"\.ffn_norm\.": ".post_attention_norm.",
    },
    "lfm2": {r"^output_norm\.": "token_embd_norm."},
    "qwen35": _QWEN35_NAMES,
    "qwen35moe": _QWEN35_NAMES,
}
# One file also holds the parts that see, hear and draft, which a text never passes through.
_OTHER_PARTS = ("v.", "a.", "mm.", "model.vision_tower.", "mtp.")
_WITH_OTHER_PARTS = ("gemma3", "gemma4", "mistral3", "qwen35", "qwen35moe")
_PRE_TOKENIZERS = {"gpt-oss": "gpt-4o", "lfm2": "lfm2", "mistral3": "tekken"}
_GEMMA3_SIGNS = ("rope.global.freq_base", "rope.local.freq_base", "mm.tokens_per_image", "vision.block_count")
_GEMMA3_STRETCHED_DEPTHS = (34, 48, 62)  # 4B, 12B and 27B
# The blobs have none. A system message opens the first turn.
_GEMMA3_TEMPLATE = (
    "{{ bos_token }}{% set system = messages[0] if messages[0].role == 'system' %}"
    "{% for message in messages[1 if system else 0:] %}"
    "<start_of_turn>{{ 'model' if message.role == 'assistant' else 'user' }}\n"
    "{{ system.content ~ '\n\n' if system and loop.first }}{{ message.content | trim }}<end_of_turn>\n"
    "{% endfor %}{{ '<start_of_turn>model\n' if add_generation_prompt }}"
)


def standard_metadata(metadata: Metadata, shapes: Shapes) -> Metadata:
    given = metadata.get("general.architecture")
    if not isinstance(given, str):
        return metadata
    architecture = "gpt-oss" if given == "gptoss" else given
    keys = {key.removeprefix(f"{given}."): metadata[key] for key in metadata if key.startswith(f"{given}.")}
    keys = {new: keys[old] for old, new in _KEYS.items() if old in keys} | keys
    if keys.get("rope.scaling.type") in ("", "default"):
        keys["rope.scaling.type"] = "none"
    if given in _CORRECTIONS:
        keys = _CORRECTIONS[given](keys, shapes)
    changes = {f"{architecture}.{key}": value for key, value in keys.items()}
    changes |= _tokenizer_changes(architecture, metadata, keys, shapes)
    if architecture == "gemma3" and _is_ollamas_gemma3(keys):
        changes["tokenizer.chat_template"] = metadata.get("tokenizer.chat_template", _GEMMA3_TEMPLATE)
    return metadata.updated(changes | {"general.architecture": architecture})


def standard_names(architecture: Any, names: Iterable[str]) -> dict[str, str]:
    """From the standard name of each tensor of the text model to its name in the file."""
    standard = {name: name for name in names}
    for name in list(standard):
        if architecture in _WITH_OTHER_PARTS and name.startswith(_OTHER_PARTS):
            del standard[name]
            continue
        for pattern, replacement in _NAMES.get(str(architecture), {}).items():
            if (new := re.sub(pattern, replacement, name)) not in standard:
                standard[new] = standard.pop(name)
                break
    return standard


def _tokenizer_changes(
    architecture: str, metadata: Mapping[str, Any], keys: dict[str, Any], shapes: Shapes
) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    if architecture in _PRE_TOKENIZERS and metadata.get("tokenizer.ggml.pre") in (None, "", "default"):
        changes["pre"] = _PRE_TOKENIZERS[architecture]
    if [metadata.get(f"tokenizer.ggml.{key}") for key in ("model", "pre")] == ["llama", "gemma4"]:
        changes["model"] = "gemma4"
    if architecture == "gemma3" and _is_ollamas_gemma3(keys) and (rows := _rows(shapes, "token_embd")):
        for key in ("tokens", "scores", "token_type"):  # the image's token has no row
            if (array_length(metadata, f"tokenizer.ggml.{key}") or 0) > rows:
                changes[key] = metadata[f"tokenizer.ggml.{key}"][:rows]
    return {f"tokenizer.ggml.{key}": value for key, value in changes.items()}


def _rows(shapes: Shapes, name: str) -> int:
    """Of a matrix, or of each expert's. 0 if there is none."""
    shape = shapes.get(f"{name}.weight", ())
    return shape[-2] if len(shape) > 1 else 0


def _is_ollamas_gemma3(keys: dict[str, Any]) -> bool:
    return any(key in keys for key in _GEMMA3_SIGNS)


def _gemma3(keys: dict[str, Any], shapes: Shapes) -> dict[str, Any]:
    if not _is_ollamas_gemma3(keys):
        return keys
    left_out = {"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6}
    if keys.get("block_count") in _GEMMA3_STRETCHED_DEPTHS:
        left_out["rope.scaling.factor"] = 8.0
    # Ollama wrote a cap that Google's models do not have. Others, which do, use no window.
    window, context = keys.get("attention.sliding_window"), keys.get("context_length")
    pattern = keys.get("attention.sliding_window_pattern")
    slides = any(pattern) if isinstance(pattern, list) else pattern != 1
    if slides and isinstance(window, int) and isinstance(context, int) and 0 < window < context:
        keys = keys | {"final_logit_softcapping": 0.0}
    return left_out | keys


def _gpt_oss(keys: dict[str, Any], shapes: Shapes) -> dict[str, Any]:
    return {
        "rope.scaling.type": "yarn",
        "expert_feed_forward_length": _rows(shapes, "blk.0.ffn_gate_exps"),
    } | keys


def _lfm2(keys: dict[str, Any], shapes: Shapes) -> dict[str, Any]:
    """The width may be the checkpoint's setting, before LFM2's rule has cut it."""
    if "output_norm.weight" not in shapes:
        return keys
    return keys | {"feed_forward_length": _rows(shapes, "blk.0.ffn_gate")}


def _qwen35(keys: dict[str, Any], shapes: Shapes) -> dict[str, Any]:
    """A layer with no KV heads is recurrent."""
    counts = keys.get("attention.head_count_kv")
    if not isinstance(counts, list) or 0 not in counts:
        return keys
    recurrent = [count == 0 for count in counts]
    return {"attention.recurrent_layers": recurrent} | keys | {"attention.head_count_kv": max(counts)}


_CORRECTIONS: dict[str, Callable[[dict[str, Any], Shapes], dict[str, Any]]] = {
    "gemma3": _gemma3,
    "gptoss": _gpt_oss,
    "lfm2": _lfm2,
    "qwen35": _qwen35,
    "qwen35moe": _qwen35,
}
