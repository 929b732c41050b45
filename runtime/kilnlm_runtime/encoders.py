"""The two ways from plain text to ids. Neither sees control or user-defined tokens."""

import heapq
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

import tokenizers

from kilnlm_runtime.errors import PromptError

SPACE_MARK = "\N{LOWER ONE EIGHTH BLOCK}"
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def _byte_alphabet() -> dict[str, int]:
    """Byte-level vocabularies spell a visible Latin-1 byte as itself, and the others from U+0100 up."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != 0x20]
    hidden = sorted(set(range(256)) - set(visible))
    return {chr(byte): byte for byte in visible} | {chr(256 + n): byte for n, byte in enumerate(hidden)}


BYTE_ALPHABET = _byte_alphabet()


class Encoder(Protocol):
    def encode(self, text: str) -> list[int]: ...

    def spelling(self, piece: str) -> bytes:
        """The bytes that an entry of the vocabulary stands for."""


class ByteLevelEncoder:
    def __init__(self, definition: str) -> None:
        whole = tokenizers.Tokenizer.from_str(definition)
        self._plain = tokenizers.Tokenizer(whole.model)  # the same, less its added tokens
        self._plain.pre_tokenizer = whole.pre_tokenizer

    def encode(self, text: str) -> list[int]:
        return self._plain.encode(text).ids

    def spelling(self, piece: str) -> bytes:
        try:
            return bytes(BYTE_ALPHABET[character] for character in piece)
        except KeyError:  # a token that was added as plain text
            return piece.encode()


class SentencePieceEncoder:
    """Joins the neighbours that make the best-scored token, the leftmost of equals, until none is left.

    A list of merges cannot express equal scores, and some widespread files give every token the same one.
    """

    def __init__(
        self,
        vocabulary: Mapping[str, int],
        scores: Sequence[float],
        control: Collection[str],
        unknown: int | None,
        space_prefix: bool,
    ) -> None:
        self._ids = {piece: token for piece, token in vocabulary.items() if piece not in control}
        self._scores, self._unknown = scores, unknown
        self._prefix = SPACE_MARK if space_prefix else ""

    def encode(self, text: str) -> list[int]:
        tokens = []
        for piece in self._pieces(self._prefix + text.replace(" ", SPACE_MARK)):
            if piece in self._ids:
                tokens.append(self._ids[piece])
            else:
                tokens.extend(self._fallback(piece))
        return tokens

    def spelling(self, piece: str) -> bytes:
        byte = _BYTE_TOKEN.fullmatch(piece)
        return bytes.fromhex(byte[1]) if byte else piece.replace(SPACE_MARK, " ").encode()

    def _pieces(self, text: str) -> list[str]:
        size = len(text)
        # The piece that starts at i ends at ends[i] (0 once absorbed), and follows the one at before[i].
        ends, before = list(range(1, size + 1)), list(range(-1, size))
        offers: list[tuple[float, int, int]] = []

        def offer(start: int) -> None:
            if start >= 0 and ends[start] < size:
                end = ends[ends[start]]
                if (token := self._ids.get(text[start:end])) is not None:
                    heapq.heappush(offers, (-self._scores[token], start, end))

        for start in range(size):
            offer(start)
        while offers:
            _, start, end = heapq.heappop(offers)
            middle = ends[start]
            if 0 < middle < size and ends[middle] == end:
                ends[start], ends[middle], before[end] = end, 0, start
                offer(before[start])
                offer(start)
        return [text[start:end] for start, end in enumerate(ends) if end]

    def _fallback(self, character: str) -> list[int]:
        names = [f"<0x{byte:02X}>" for byte in character.encode()]
        if all(name in self._ids for name in names):
            return [self._ids[name] for name in names]
        if self._unknown is None:
            raise PromptError(f"This model's vocabulary cannot spell {character!r}. Remove it from the text.")
        return [self._unknown]
