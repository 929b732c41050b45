"""Reads the stages of a tokenizer.json: which of llama.cpp's tokenizers it is, and what it adds to a text."""

import warnings
from typing import Any

from kilnlm_exporter.gguf.header import quoted
from kilnlm_runtime.tokenizer.hf_tokenizers import SPACE_MARK

Json = dict[str, Any]

# llama.cpp has a name for each way of cutting text into words. These are the steps that stand for each.
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LLAMA3 = rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
_QWEN35 = rf"{_CONTRACTIONS}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(number: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_PRE_NAMES = {
    ("GPT-2 words",): "gpt-2",
    ("single digits", "GPT-2 words"): "smollm",
    (_LLAMA3, "bytes"): "llama-bpe",
    (_LLAMA3.replace("{1,3}", ""), "bytes"): "qwen2",
    (_QWEN35, "bytes"): "qwen35",
    (_cased_words(r"\p{N}"), "bytes"): "tekken",
    (_cased_words(r"\p{N}{1,3}", f"{_CONTRACTIONS}?"), "bytes"): "gpt-4o",
}
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}
_UNMARK_SPACES = {"type": "Replace", "pattern": {"String": SPACE_MARK}, "content": " "}
_PREPEND_MARK = {"type": "Prepend", "prepend": SPACE_MARK}
_STRIP_SPACE = {"type": "Strip", "content": " ", "start": 1, "stop": 0}


def adds_space_prefix(definition: Json, problems: list[str]) -> bool:
    """For a SentencePiece-style tokenizer."""
    space_prefix = False
    for step in steps_of(definition, "normalizer") + steps_of(definition, "pre_tokenizer"):
        if step["type"] == "Metaspace" and step["replacement"] == SPACE_MARK and not step.get("split", True):
            space_prefix |= step.get("prepend_scheme") != "never"
        elif step == _PREPEND_MARK:
            space_prefix = True
        elif step != _MARK_SPACES and not (step["type"] == "Split" and step["pattern"] == {"String": " "}):
            problems.append(f"its tokenizer has the step {quoted(step)}, which GGUF cannot express")
    return space_prefix


def pre_tokenizer_name(definition: Json, problems: list[str]) -> str:
    """For a byte-level tokenizer."""
    for step in steps_of(definition, "normalizer"):
        if step["type"] != "NFC":  # which leaves nearly all text as it is, so that llama.cpp can do without
            problems.append(
                f"its tokenizer has the normaliser {quoted(step['type'])}, which GGUF cannot express"
            )
    steps = tuple(map(_describe, steps_of(definition, "pre_tokenizer")))
    name, listed = _PRE_NAMES.get(steps, "default"), ", ".join(map(quoted, steps)) or "none"
    if steps[-1:] not in (("bytes",), ("GPT-2 words",)):
        problems.append(f"its pre-tokenizer is not a plain byte-level one: {listed}")
    elif name == "default":
        warnings.warn(
            f"GGUF has no name for this pre-tokenizer: {listed}. kilnlm keeps it, but other programs that "
            "read the converted file will cut text differently.",
            stacklevel=1,
        )
    return "smaug-bpe" if name == "llama-bpe" and not definition["model"].get("ignore_merges") else name


def strips_space(definition: Json, problems: list[str]) -> bool:
    """Whether decoding drops a text's first space."""
    strips = False
    for step in steps_of(definition, "decoder"):
        if step == _STRIP_SPACE or (step["type"] == "Metaspace" and step.get("prepend_scheme") != "never"):
            strips = True
        elif step != _UNMARK_SPACES and step["type"] not in (
            "ByteLevel",
            "ByteFallback",
            "Fuse",
            "Metaspace",
        ):
            problems.append(f"its tokenizer has the decoder {quoted(step)}")
    return strips


def surrounding_tokens(
    definition: Json, problems: list[str], is_bert: bool = False
) -> tuple[list[int], list[int]]:
    """The ids that go before and after a plain prompt."""
    sides: tuple[list[int], list[int]] = [], []
    for step in steps_of(definition, "post_processor"):
        if step["type"] == "TemplateProcessing":
            side = 0
            for item in step["single"]:
                if "Sequence" in item:
                    side = 1
                else:
                    sides[side].extend(step["special_tokens"][item["SpecialToken"]["id"]]["ids"])
        elif is_bert and step["type"] in ("BertProcessing", "RobertaProcessing"):
            sides[0].append(step["cls"][1])
            sides[1].append(step["sep"][1])
        elif step["type"] != "ByteLevel":
            problems.append(f"its tokenizer has the post-processor {quoted(step['type'])}")
    if len(sides[0]) > 1:
        problems.append(f"its tokenizer starts every text with {len(sides[0])} tokens, and GGUF has only one")
    return sides


def steps_of(definition: Json, stage: str) -> list[Json]:
    def flat(part: Json) -> list[Json]:
        if part["type"] != "Sequence":
            return [part]
        return [
            step
            for inner in part.values()
            if isinstance(inner, list)
            for each in inner
            for step in flat(each)
        ]

    return flat(definition[stage]) if definition.get(stage) else []


def _describe(step: Json) -> str:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "GPT-2 words" if step.get("use_regex", True) else "bytes"
        case {"type": "Digits", "individual_digits": True}:
            return "single digits"
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
            return pattern
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Removed", "invert": True}:
            return pattern  # the same, as the known patterns match every character
    return str(step)
