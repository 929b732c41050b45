"""A checkpoint's tokenizer files, as GGUF metadata."""

import re
from pathlib import Path
from typing import Any

import tokenizers
from gguf import TokenType

from kilnlm_exporter.convert.checkpoint import read_json
from kilnlm_exporter.gguf.header import quoted
from kilnlm_runtime.errors import ModelFileError

Json = dict[str, Any]

# llama.cpp has a name for each way of cutting text into words. These are the steps that stand for each.
_CONTRACTIONS, _LEAD, _SPACES = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)",
    r"[^\r\n\p{L}\p{N}]?",
    r"\s*[\r\n]+|\s+(?!\S)|\s+",
)
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LLAMA3 = rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
_TEKKEN = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
)
_PRE_NAMES = {
    ("GPT-2 words",): "gpt-2",
    ("single digits", "GPT-2 words"): "smollm",
    (_LLAMA3, "bytes", "whole words"): "llama-bpe",
    (_LLAMA3, "bytes"): "smaug-bpe",
    (_LLAMA3.replace("{1,3}", ""), "bytes"): "qwen2",
    (_TEKKEN, "bytes", "whole words"): "tekken",
}
_SPACE_MARK = "▁"
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE_MARK}
_PREPEND_MARK = {"type": "Prepend", "prepend": _SPACE_MARK}


def tokenizer_metadata(folder: Path, vocab: int, problems: list[str]) -> Json:
    definition = read_json(folder, "tokenizer.json")
    if not definition:
        problems.append("it has no tokenizer.json, which `AutoTokenizer.save_pretrained` writes")
        return {}
    try:
        tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:  # the library has no class of its own
        raise ModelFileError(
            f"Cannot read {folder / 'tokenizer.json'}: {error}. Download it again."
        ) from error
    if not isinstance(tokenizer.model, tokenizers.models.BPE):
        problems.append(f"its tokenizer is {type(tokenizer.model).__name__}, not BPE")
        return {}
    ids = tokenizer.get_vocab()
    if (needed := max(ids.values(), default=0) + 1) > vocab:
        problems.append(f"its tokenizer has {needed} tokens, but vocab_size is {vocab}")
        return {}

    model = definition["model"]
    tokens, types = _tokens(ids, definition.get("added_tokens", []), vocab, bool(model.get("byte_fallback")))
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    values = {"tokens": tokens, "token_type": types}
    if model.get("byte_fallback"):
        values |= _sentencepiece(definition, tokens, merges, problems)
        if model.get("unk_token") in ids:
            types[ids[model["unk_token"]]] = int(TokenType.UNKNOWN)
    else:
        values |= _byte_level(definition, merges, problems)
    settings = read_json(folder, "tokenizer_config.json")
    values |= _special_tokens(folder, settings, tokenizer, vocab)
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()} | _chat_template(
        folder, settings
    )


def _tokens(
    ids: dict[str, int], added: list[Json], vocab: int, has_bytes: bool
) -> tuple[list[str], list[int]]:
    tokens, types = [f"[PAD{index}]" for index in range(vocab)], [TokenType.UNUSED] * vocab
    for text, index in ids.items():
        is_byte = has_bytes and re.fullmatch("<0x[0-9A-F]{2}>", text)
        tokens[index], types[index] = text, TokenType.BYTE if is_byte else TokenType.NORMAL
    for token in added:
        types[ids[token["content"]]] = TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
    return tokens, [int(type) for type in types]


def _steps(part: Json | None) -> list[Json]:
    """A normaliser or a pre-tokenizer, as a flat list."""
    if part and part["type"] == "Sequence":
        return [
            step
            for inner in part.get("normalizers") or part.get("pretokenizers", [])
            for step in _steps(inner)
        ]
    return [part] if part else []


def _sentencepiece(definition: Json, tokens: list[str], merges: list[list[str]], problems: list[str]) -> Json:
    space_prefix = False
    for step in _steps(definition.get("normalizer")) + _steps(definition.get("pre_tokenizer")):
        if step["type"] == "Metaspace" and step["replacement"] == _SPACE_MARK and not step.get("split", True):
            space_prefix |= step.get("prepend_scheme") != "never"
        elif step == _PREPEND_MARK:
            space_prefix = True
        elif step != _MARK_SPACES:
            problems.append(f"its tokenizer has the step {quoted(step)}, which GGUF cannot express")
    # SentencePiece merges the pair whose result scores highest, so a score is minus a merge's rank.
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    scores = [-float(ranks.get(token, len(merges))) for token in tokens]
    return {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": space_prefix}


def _byte_level(definition: Json, merges: list[list[str]], problems: list[str]) -> Json:
    steps = [_describe(step) for step in _steps(definition.get("pre_tokenizer"))]
    if definition["model"].get("ignore_merges"):
        steps.append("whole words")
    if tuple(steps) not in _PRE_NAMES:
        problems.append(f"its pre-tokenizer is not a known one: {', '.join(map(quoted, steps)) or 'none'}")
    for step in _steps(definition.get("normalizer")):
        if step["type"] != "NFC":  # which leaves nearly all text as it is; llama.cpp drops it too
            problems.append(
                f"its tokenizer has the normaliser {quoted(step['type'])}, which GGUF cannot express"
            )
    return {
        "model": "gpt2",
        "pre": _PRE_NAMES.get(tuple(steps)),
        "merges": [" ".join(pair) for pair in merges],
    }


def _describe(step: Json) -> str:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "GPT-2 words" if step.get("use_regex", True) else "bytes"
        case {"type": "Digits", "individual_digits": True}:
            return "single digits"
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
            return pattern
    return str(step)


def _special_tokens(folder: Path, settings: Json, tokenizer: tokenizers.Tokenizer, vocab: int) -> Json:
    configs = [read_json(folder, name) for name in ("generation_config.json", "config.json")]
    named = read_json(folder, "special_tokens_map.json") | settings

    def candidates(role: str) -> list[int]:
        token = named.get(f"{role}_token")
        text = token.get("content") if isinstance(token, dict) else token
        found = [tokenizer.token_to_id(text)] if isinstance(text, str) else []
        for listed in (config.get(f"{role}_token_id") for config in configs):
            found += listed if isinstance(listed, list) else [listed]
        return list(dict.fromkeys(index for index in found if type(index) is int and 0 <= index < vocab))

    values: Json = {}
    # A model may have several end tokens. GGUF has three keys that end a text.
    roles = {"bos": ["bos"], "eos": ["eos", "eot", "eom"], "unk": ["unknown"], "pad": ["padding"]}
    for role, keys in roles.items():
        values |= {f"{key}_token_id": index for key, index in zip(keys, candidates(role), strict=False)}
    adds_bos = tokenizer.encode("").ids[:1] == [values.get("bos_token_id")]
    return values | {"add_bos_token": adds_bos or bool(settings.get("add_bos_token"))}


def _chat_template(folder: Path, settings: Json) -> Json:
    path, template = folder / "chat_template.jinja", settings.get("chat_template")
    if path.exists():
        template = path.read_text("utf-8", "replace")
    elif isinstance(template, list):
        template = next(
            (
                each.get("template")
                for each in template
                if isinstance(each, dict) and each.get("name") == "default"
            ),
            None,
        )
    return {"tokenizer.chat_template": template} if isinstance(template, str) else {}
