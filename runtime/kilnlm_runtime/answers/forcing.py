"""Finds the text that a grammar forces. llguidance's own search has no bound, and can take gigabytes."""

import codecs
from collections.abc import Callable

import numpy as np
from llguidance import LLMatcher

NOT_BY_LLGUIDANCE = '%llguidance {"no_forcing": true}\n'
_MOST_FORCED = 256  # bytes in one step
_MOST_WORDS = 256  # that are not zero, in a mask that is worth a look for forced text


class Forcing:
    def __init__(self, tokens: list[bytes], spell: Callable[[str], list[int]]) -> None:
        """Control tokens are empty."""
        self._tokens, self._spell = tokens, spell
        self._firsts = np.array([text[0] if text else -1 for text in tokens], np.int16)
        self._lengths = np.array(list(map(len, tokens)), np.int32)

    def choices(self, mask: np.ndarray) -> np.ndarray | None:
        """The tokens that it allows, if that is one control token, or all start with the same byte."""
        if not 0 < np.count_nonzero(mask) <= _MOST_WORDS:
            return None
        (words,) = mask.nonzero()
        (bits,) = np.unpackbits(mask[words].view(np.uint8), bitorder="little").nonzero()
        allowed = 32 * words[bits >> 5] + (bits & 31)
        firsts = self._firsts[allowed]
        return allowed if len(allowed) == 1 or firsts.min() == firsts.max() >= 0 else None

    def tokens(self, native: LLMatcher, mask: np.ndarray) -> list[int]:
        """Follows the grammar in a copy, a byte or a control token at a time."""
        forced, text = list[int](), b""
        reaches: list[int] = []  # how far in the text the longest token from each byte would go
        for step in range(_MOST_FORCED):
            if (allowed := self.choices(mask)) is None or native.is_accepting():
                break
            lengths = self._lengths[allowed]
            token = int(allowed[lengths.argmin()])
            if lengths.min() > 1:
                break
            if self._tokens[token]:
                reaches.append(len(text) + int(lengths.max()))
                text += self._tokens[token]
            elif text and not self._spelled(text, reaches):
                break
            else:
                forced, text, reaches = [*forced, *self._spelled(text, reaches), token], b"", []
            native = native if step else native.deep_copy()
            native.consume_token(token)
            mask = np.frombuffer(native.compute_bitmask(), np.int32, len(mask))
        return forced + self._spelled(text, reaches)

    def _spelled(self, text: bytes, reaches: list[int]) -> list[int]:
        try:
            whole = codecs.getincrementaldecoder("utf-8")().decode(text)
        except UnicodeDecodeError:  # the last token ended inside a character
            return []
        tokens, at = [], 0
        for token in self._spell(whole) if whole else ():
            if reaches[at] > len(text):  # the model may want a token that runs on into what it chooses
                break
            tokens.append(token)
            at += len(self._tokens[token])
        return tokens
