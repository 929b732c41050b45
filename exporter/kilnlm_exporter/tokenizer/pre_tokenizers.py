"""How each `tokenizer.ggml.pre` cuts text into words before byte-level BPE.

Patterns apply in turn, each to the pieces that the last one left. They cut where llama.cpp cuts, which for
a few of them is not quite where the model's makers do.
"""

import hashlib
import re
from collections.abc import Sequence
from typing import NamedTuple


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]
    whole_words: bool = False  # a word that is in the vocabulary skips the merges
    add_bos: bool = False  # when the file does not say


_CONTRACTION = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
# llama.cpp knows the case of ASCII letters only. Any other letter, and a mark, counts as both.
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
# DeepSeek LLM's letters: nearly those that have a case.
_CASED_RANGES = """41-5A 61-7A B5 C0-D6 D8-F6 F8-1BA 1BC-1BF 1C4-293 295-2AF 370-373 376 377 37B-37D 37F 386
    388-38A 38C 38E-3A1 3A3-3F5 3F7-481 48A-52F 531-556 10A0-10C5 13A0-13F5 13F8-13FD 1C90-1CBA 1CBD-1CBF
    1D00-1D2B 1D6B-1D77 1D79-1D9A 1E00-1F15 1F18-1F1D 1F20-1F45 1F48-1F4D 1F50-1F57 1F59 1F5B 1F5D 1F5F-1F7D
    1F80-1FB4 1FB6-1FBC 1FBE 1FC2-1FC4 1FC6-1FCC 1FD0-1FD3 1FD6-1FDB 1FE0-1FEC 1FF2-1FF4 1FF6-1FFC 2102 2107
    210A-2113 2115 2119-211D 2124 2126 2128 212A-212D 212F-2134 2139 213C-213F 2145-2149 214E 2183 2184
    2C00-2C7B 2C7E-2CE4 2CEB-2CEE 2CF2 2CF3 A640-A66D A680-A69B A722-A76F A771-A787 A78B-A78E AB70-ABBF
    FB00-FB06 FB13-FB17 FF21-FF3A FF41-FF5A 10400-1044F 104B0-104D3 104D8-104FB 10C80-10CB2 10CC0-10CF2
    118A0-118DF 1E900-1E943"""
_ASIAN_WORD = r"[[\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}]&&\S]+"


def _one_of(ranges: str) -> str:
    return "[" + re.sub(r"\s*(\w+)", r"\\x{\1}", ranges) + "]"


def _words(number: str, letters: str = r"\p{L}") -> str:
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{number}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(number: str, ending: str = "") -> str:
    word = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{word}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_BY_NAMES = {
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo jais trillion gigachat mellum": PreTokenizer((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": PreTokenizer((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 lfm2 midm-2.0": PreTokenizer(
        (_words(_THREE_DIGITS),), whole_words=True, add_bos=True
    ),
    "smaug-bpe dbrx": PreTokenizer((_words(_THREE_DIGITS),)),
    "qwen2 deepseek-r1-qwen stablelm2 megrez": PreTokenizer((_words(_DIGIT),)),
    "qwen35": PreTokenizer((_words(_DIGIT, r"\p{L}\p{M}"),)),
    "tekken pixtral": PreTokenizer((_cased_words(_DIGIT),), whole_words=True, add_bos=True),
    "gpt-4o": PreTokenizer((_cased_words(_THREE_DIGITS, f"(?:{_CONTRACTION})?"),)),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN_WORD, _DIGIT)),
    "deepseek-llm": PreTokenizer(
        (
            r"[\r\n]",
            rf"\s?{_one_of(_CASED_RANGES)}+",
            rf"\s?{_one_of('21-2F 3A-7E FF01-FF0F FF1A-FF5E 2018-201F 3001 3002')}+",
            r"\s+\z",
            _ASIAN_WORD,
            r"\p{N}+",
        )
    ),
}

PRE_TOKENIZERS = {name: rule for names, rule in _BY_NAMES.items() for name in names.split()}

# Files from before `tokenizer.ggml.pre` are known by their pieces, from id 1,000 up to the count given.
# Fine-tuning renames and adds tokens only at the two ends.
_FINGERPRINTS = {
    "llama-bpe": (128_000, "73372d54e42f72ce"),
    "qwen2": (151_000, "25f189ebf462090f"),
    "gpt-2": (50_000, "efb1b92d0c40ea15"),
    "mpt": (50_000, "58188072e1bc6c78"),
    "falcon": (65_000, "7842d3ba2133d791"),
    "starcoder": (49_000, "9f555777782c54f4"),
    "refact": (49_000, "0293637a358446eb"),
    "smollm": (49_000, "5385d22d07d15335"),
    "command-r": (250_000, "871efd2d7830fd0f"),
    "deepseek-coder": (32_000, "2e211f67fbb1c2c4"),
    "deepseek-llm": (100_000, "7922ec67454fc000"),
}


def recognised_name(pieces: Sequence[str]) -> str | None:
    for name, (count, fingerprint) in _FINGERPRINTS.items():
        if hashlib.sha256("\n".join(pieces[1000:count]).encode()).hexdigest().startswith(fingerprint):
            return name
    return None
