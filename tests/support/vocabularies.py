"""Vocabulary-only GGUF files, and awkward text to tokenize."""

import functools
import random
import unicodedata
from types import SimpleNamespace

from gguf import TokenType

from kilnlm_exporter.gguf.file import GGUFFile
from kilnlm_exporter.gguf.writer import write_gguf
from kilnlm_exporter.tokenizer.vocabulary import tokenizer_from_gguf
from kilnlm_runtime.tokenizer.hf_tokenizers import BYTE_ALPHABET

BYTES = sorted(BYTE_ALPHABET, key=BYTE_ALPHABET.get)
_WORDS = """'s 'S 't 're 'RE 'Ve 'm 'll 'lL 'd ' \u017f the The THE camelCase HTTPServer naïve Straße e\u0301
    привет Привет 你好 こんにちは 한국어 مرحبا नमस्ते 👩\u200d👩\u200d👧
    1 12 123 1234567 3.14 ... !? // $+ ~ ^ | ` _"""
_SPACES = "\n\t\v\f\x1c\x85\xa0\u1680\u2003\u2028\u3000\u180e\u200b\ufeff\u2581"  # and lookalikes


def write_vocabulary(path, template=None, general=(), **keys):
    """`keys` go under `tokenizer.ggml.`; None leaves one out. `general` goes under `general.`."""
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items() if value is not None}
    metadata |= {"tokenizer.chat_template": template} if template else {}
    metadata |= {f"general.{key}": value for key, value in dict(general).items()}
    write_gguf(path, {"general.architecture": "llama", **metadata}, SimpleNamespace(tensors={}))
    return path


def load(path):
    return tokenizer_from_gguf(GGUFFile(path))


def small_tokenizer(folder, control=("<s>", "</s>"), user_defined=(), **keys):
    """Ids 0 to 255 are the bytes, then come "ab", the control tokens and the user-defined ones."""
    types = [TokenType.NORMAL] * 257 + [TokenType.CONTROL] * len(control)
    usual = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": [*BYTES, "ab", *control, *user_defined],
        "token_type": [*map(int, types + [TokenType.USER_DEFINED] * len(user_defined))],
        "merges": ["a b"],
        "bos_token_id": 257,
        "eos_token_id": 258,
    }
    return load(write_vocabulary(folder / "vocabulary.gguf", **usual | keys))


@functools.cache
def _characters_by_category():
    categories = {}
    for code in range(1, 0x20000):
        categories.setdefault(unicodedata.category(chr(code)), []).append(chr(code))
    # Unassigned characters depend on each library's Unicode version.
    return [members for name, members in categories.items() if name not in ("Cn", "Cs")]


def awkward_text(seed, pieces=4000, extra=()):
    """Runs of every Unicode category, between contractions, numbers and all kinds of white space."""
    rng = random.Random(seed)
    common = [*_WORDS.split(), *_SPACES, *" " * 3, "  ", " " * 19, "\n\n", "\r\n", *extra]
    text = []
    for _ in range(pieces):
        pool = common if rng.random() < 0.7 else rng.choice(_characters_by_category())
        text += rng.choices(pool, k=rng.randint(1, 2))
    return "".join(text)
