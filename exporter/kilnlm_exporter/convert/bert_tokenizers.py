"""A checkpoint's WordPiece or Unigram tokenizer: as transformers loads it, and as llama.cpp reads it."""

import base64
from pathlib import Path
from typing import Any

from gguf import TokenType

from kilnlm_exporter.convert.checkpoint import read_json
from kilnlm_exporter.convert.pooling import SETTINGS_FILE
from kilnlm_exporter.convert.tokenizer_stages import steps_of
from kilnlm_exporter.tokenizer.bert_stages import WORD_CUTS, without_controls
from kilnlm_runtime.tokenizer.hf_tokenizers import INNER_MARK, SPACE_MARK

Json = dict[str, Any]

# BERT's class goes by these settings, whatever tokenizer.json says.
_NORMALISING = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


def as_loaded(folder: Path, definition: Json) -> Json:
    settings, model = read_json(folder, "tokenizer_config.json"), definition["model"]
    kind, steps = (
        str(settings.get("tokenizer_class")).removesuffix("Fast"),
        steps_of(definition, "normalizer"),
    )
    if kind == "BertTokenizer":
        given = {own: settings[name] for name, own in _NORMALISING.items() if name in settings}
        steps = [step | given if step["type"] == "BertNormalizer" else step for step in steps]
    if read_json(folder, SETTINGS_FILE).get("do_lower_case"):
        steps.insert(0, {"type": "Lowercase"})
    changes: Json = {"normalizer": {"type": "Sequence", "normalizers": steps}}
    if model["type"] == "Unigram":
        controls = {token["id"] for token in definition["added_tokens"] if token["special"]}
        changes["model"] = model | {"vocab": without_controls(model["vocab"], controls)}
        if kind == "XLMRobertaTokenizer":
            changes["pre_tokenizer"] = WORD_CUTS
    return definition | changes


def gguf_values(definition: Json, tokens: list[str], types: list[int]) -> Json:
    model, steps = definition["model"], {step["type"]: step for step in steps_of(definition, "normalizer")}
    if model["type"] == "WordPiece":
        spelt = [
            token if kind != TokenType.NORMAL else _marked(token)
            for token, kind in zip(tokens, types, strict=True)
        ]
        unknown = tokens.index(model["unk_token"])
        return {"model": "bert", "tokens": spelt, "token_type": types, "unknown_token_id": unknown}
    types[model["unk_id"]] = int(TokenType.UNKNOWN)
    scores = [float(score) for _, score in model["vocab"]] + [0.0] * (len(tokens) - len(model["vocab"]))
    values = {"model": "t5", "tokens": tokens, "token_type": types, "scores": scores}
    if table := steps.get("Precompiled", {}).get("precompiled_charsmap"):
        values["precompiled_charsmap"] = base64.b64decode(table)
    return values | {
        "unknown_token_id": model["unk_id"],
        "add_space_prefix": True,
        "remove_extra_whitespaces": True,
    }


def _marked(piece: str) -> str:
    """GGUF marks a word's first piece, where WordPiece marks the others."""
    is_inner = piece.startswith(INNER_MARK) and piece != INNER_MARK
    return piece.removeprefix(INNER_MARK) if is_inner else SPACE_MARK + piece
