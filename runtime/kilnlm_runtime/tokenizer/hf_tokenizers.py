"""Runs a tokenizer.json with Hugging Face's `tokenizers`, 0.x or 1.x, and spells a vocabulary's entries."""

import re
import threading
from typing import Any

import msgspec
import tokenizers

SPACE_MARK = "\N{LOWER ONE EIGHTH BLOCK}"
INNER_MARK = "##"  # WordPiece puts it before each piece of a word but the first
BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")

Stage = dict[str, Any]


def _byte_alphabet() -> dict[str, int]:
    """Byte-level vocabularies spell a visible Latin-1 byte as itself, and the others from U+0100 up."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != 0x20]
    hidden = sorted(set(range(256)) - set(visible))
    return {chr(byte): byte for byte in visible} | {chr(256 + n): byte for n, byte in enumerate(hidden)}


BYTE_ALPHABET = _byte_alphabet()


def byte_level_spelling(piece: str) -> bytes:
    try:
        return bytes(BYTE_ALPHABET[character] for character in piece)
    except KeyError:  # a token that was added as plain text
        return piece.encode()


def sentencepiece_spelling(piece: str) -> bytes:
    byte = BYTE_TOKEN.fullmatch(piece)
    return bytes.fromhex(byte[1]) if byte else piece.replace(SPACE_MARK, " ").encode()


def wordpiece_spelling(piece: str) -> bytes:
    return (piece.removeprefix(INNER_MARK) if piece.startswith(INNER_MARK) else f" {piece}").encode()


def piece_ids(vocabulary: dict[str, int] | list[tuple[str, float]]) -> dict[str, int]:
    """Unigram's is a list, with a score for each piece."""
    if isinstance(vocabulary, dict):
        return vocabulary
    return {piece: token for token, (piece, _) in enumerate(vocabulary)}


def split_stage(pattern: str, behavior: str = "Isolated") -> Stage:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": False}


def removal_stages(missing: list[int]) -> list[Stage]:
    """A byte that has no token is dropped, but nothing may merge across the gap."""
    characters = "".join(rf"\x{{{byte:X}}}" for byte in missing if byte < 0x80)
    return [split_stage(f"[{characters}]", "Removed")] if characters else []


class LibraryEncoder:
    def __init__(self, definition: str | bytes, **changes: Any) -> None:
        """`changes` replace parts of the definition."""
        parts = msgspec.json.decode(definition, type=dict[str, msgspec.Raw]) | changes
        loaded: Any = tokenizers.Tokenizer.from_str(msgspec.json.encode(parts).decode())
        self._is_1 = hasattr(loaded, "compile")
        self._tokenizer, self._lock = loaded.compile() if self._is_1 else loaded, threading.Lock()

    def encode(self, text: str, control: bool = True) -> list[int]:
        """With `control=False`, control tokens stay text."""
        if self._is_1:
            options = {"add_special_tokens": False, "encode_special_tokens": not control}
            return self._tokenizer.encode(text, **options).ids
        with self._lock:
            self._tokenizer.encode_special_tokens = not control
            return self._tokenizer.encode(text, add_special_tokens=False).ids


def plain_encoder(definition: str, pre_tokenizer: Stage | None) -> LibraryEncoder:
    """One that knows no added tokens."""
    match pre_tokenizer:
        # Format 1 removed bytes after spelling them, which `tokenizers` 1.0 refuses.
        case {"pretokenizers": [*cuts, {"type": "ByteLevel"} as to_bytes, {"pattern": {"Regex": letters}}]}:
            missing = [BYTE_ALPHABET[chr(int(code, 16))] for code in re.findall("[0-9A-F]+", letters)]
            pre_tokenizer = {"type": "Sequence", "pretokenizers": [*cuts, *removal_stages(missing), to_bytes]}
    return LibraryEncoder(definition, pre_tokenizer=pre_tokenizer, added_tokens=[], post_processor=None)
