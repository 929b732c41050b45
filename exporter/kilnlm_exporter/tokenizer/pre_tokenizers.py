"""How each `tokenizer.ggml.pre` cuts text into words before byte-level BPE.

Patterns apply in turn, each to the pieces that the last one left. They cut where llama.cpp cuts, which for
a few of them is not quite where the model's makers do.
"""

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
# llama.cpp knows the case of ASCII letters only. Any other letter counts as both.
_UPPER, _LOWER = r"[\p{L}&&[^a-z]]", r"[\p{L}&&[^A-Z]]"


def _words(number: str) -> str:
    return rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(number: str, ending: str = "") -> str:
    word = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{word}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_BY_NAMES = {
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo jais trillion gigachat mellum": PreTokenizer((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": PreTokenizer((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 pixtral midm-2.0": PreTokenizer(
        (_words(_THREE_DIGITS),), whole_words=True, add_bos=True
    ),
    "smaug-bpe dbrx": PreTokenizer((_words(_THREE_DIGITS),)),
    "qwen2 deepseek-r1-qwen stablelm2 megrez": PreTokenizer((_words(_DIGIT),)),
    "tekken": PreTokenizer((_cased_words(_DIGIT),), whole_words=True, add_bos=True),
    "gpt-4o": PreTokenizer((_cased_words(_THREE_DIGITS, f"(?:{_CONTRACTION})?"),)),
    "deepseek-coder": PreTokenizer(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", r"[[\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}]&&\S]+", _DIGIT)
    ),
}

PRE_TOKENIZERS = {name: rule for names, rule in _BY_NAMES.items() for name in names.split()}
