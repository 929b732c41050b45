"""A checkpoint's tokenizer.json, amended by the files beside it as transformers amends it on loading."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from kilnlm_exporter.convert.checkpoint import read_json
from kilnlm_exporter.gguf.header import quoted
from kilnlm_runtime.tokenizer.hf_tokenizers import SPACE_MARK, piece_ids

Json = dict[str, Any]

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_STANDARD_NAMES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
# The tokens that a class names when tokenizer_config.json does not.
_CLASS_DEFAULTS = {
    "LlamaTokenizer": {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"},
    "GemmaTokenizer": {f"{role}_token": f"<{role}>" for role in ("unk", "bos", "eos", "pad", "mask")},
    "GPT2Tokenizer": dict.fromkeys(("unk_token", "bos_token", "eos_token"), "<|endoftext|>"),
    "Qwen2Tokenizer": dict.fromkeys(("unk_token", "eos_token", "pad_token"), "<|endoftext|>"),
}
# For these model types, transformers goes by tokenizer.json whichever class the checkpoint names.
_CLASSLESS_TYPES = ("mistral", "mixtral", "ministral", "phi3", "granite")


@dataclass(frozen=True)
class CheckpointTokenizer:
    definition: Json
    ids: dict[str, int]  # of the added tokens too
    named: dict[str, str]  # such as `eos_token`


def load_tokenizer(folder: Path, definition: Json, vocab: int) -> CheckpointTokenizer:
    settings = read_json(folder, "tokenizer_config.json")
    declared, (_, listed) = settings.get("added_tokens_decoder"), _special_tokens(settings)
    if declared is None:
        settings |= read_json(folder, "special_tokens_map.json")
    kind = _tokenizer_class(folder, settings, definition)
    named, unnamed = _special_tokens(_CLASS_DEFAULTS.get(kind, {}) | settings)
    names = {token["content"] for token in named.values()}
    if declared is None:
        special = names | {token["content"] for token in listed}
        older = read_json(folder, "added_tokens.json")
        declared = {index: {"content": text, "special": text in special} for text, index in older.items()}
        declared |= {token["id"]: token for token in definition.get("added_tokens", [])}

    added = {token["content"]: _with_flags(token) for token in definition.get("added_tokens", [])}
    for _, given in sorted(declared.items(), key=lambda item: int(item[0])):
        token = _with_flags(given)
        added[token["content"]] = token | {"special": token["special"] or token["content"] in names}
    for token in (*named.values(), *unnamed):
        if kind == "Qwen2Tokenizer":  # which adds them all again, without their flags
            added[token["content"]] = _with_flags({"content": token["content"], "special": True})
        added.setdefault(token["content"], _with_flags(token | {"special": True}))

    ids = _numbered(piece_ids(definition["model"]["vocab"]), added, vocab)
    definition = definition | {
        "added_tokens": [{"id": ids[text], **token} for text, token in added.items() if text in ids],
        "model": definition["model"] | ({"dropout": None} if "merges" in definition["model"] else {}),
        "truncation": None,
        "padding": None,
    }
    if kind == "LlamaTokenizer":
        definition |= _llama_stages(settings)
    return CheckpointTokenizer(definition, ids, {name: token["content"] for name, token in named.items()})


def _tokenizer_class(folder: Path, settings: Json, definition: Json) -> str:
    kind = str(settings.get("tokenizer_class")).removesuffix("Fast")
    is_misnamed = kind == "LlamaTokenizer" and not definition["model"].get("byte_fallback")
    model_type = str(read_json(folder, "config.json").get("model_type"))
    return "" if is_misnamed or model_type.startswith(_CLASSLESS_TYPES) else kind


def _special_tokens(settings: Json) -> tuple[dict[str, Json], list[Json]]:
    """Those with names, in the order in which they get ids, and the others."""
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    given = dict.fromkeys(_STANDARD_NAMES) | {
        key: settings[key] for key in settings if key.endswith("_token")
    }
    if isinstance(extra, dict):
        given, extra = given | extra, settings.get("additional_special_tokens") or []
    named = {name: token for name, value in given.items() if (token := _token(value))}
    return named, [token for value in extra if (token := _token(value))]


def _token(value: Any) -> Json | None:
    token = value if isinstance(value, dict) else {"content": value}
    return token if isinstance(token.get("content"), str) and token["content"] else None


def _with_flags(token: Json) -> Json:
    token = {"normalized": not token.get("special")} | token
    return {"content": msgspec.convert(token["content"], str)} | {
        flag: bool(token.get(flag)) for flag in _FLAGS
    }


def _numbered(model_ids: dict[str, int], added: dict[str, Json], vocab: int) -> dict[str, int]:
    """New tokens take the next ids, whichever ids the files give them."""
    new = [text for text in added if text not in model_ids]
    ids = dict(zip(new, range(max(model_ids.values()) + 1, vocab), strict=False))
    if dropped := [text for text in new if text not in ids]:
        warnings.warn(
            f"The model has no embedding for the added tokens {quoted(dropped)}, so they are read as text.",
            stacklevel=1,
        )
    return model_ids | ids


def _llama_stages(settings: Json) -> Json:
    """`legacy` and `add_prefix_space` decide where a space goes, whatever tokenizer.json says."""
    has_prefix = settings.get("add_prefix_space") is not False
    scheme = "never" if not has_prefix else "always" if settings.get("legacy") else "first"
    unmark = {"type": "Replace", "pattern": {"String": SPACE_MARK}, "content": " "}
    strip = [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * has_prefix
    return {
        "normalizer": None,
        "pre_tokenizer": {
            "type": "Metaspace",
            "replacement": SPACE_MARK,
            "prepend_scheme": scheme,
            "split": False,
        },
        "decoder": {
            "type": "Sequence",
            "decoders": [unmark, {"type": "ByteFallback"}, {"type": "Fuse"}, *strip],
        },
    }
