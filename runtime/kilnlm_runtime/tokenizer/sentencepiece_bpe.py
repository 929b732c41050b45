"""SentencePiece's BPE, from the scores in a GGUF file."""

import functools
import heapq
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from kilnlm_runtime.errors import PromptError
from kilnlm_runtime.tokenizer.hf_tokenizers import SPACE_MARK

_SHORT_TEXT = 2000  # characters; not worth listing the vocabulary's pairs for
_SHORT_WORD = 32
_STEPS_PER_CHECK = 4096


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
        self._encode_short = functools.lru_cache(1 << 16)(self._encode)

    def encode(self, text: str, check: Callable[[], None]) -> list[int]:
        tokens = []
        for number, word in enumerate(self._words(self._prefix + text.replace(" ", SPACE_MARK))):
            if number % _STEPS_PER_CHECK == 0:
                check()
            tokens += self._encode_short(word) if len(word) <= _SHORT_WORD else self._encode(word, check)
        return tokens

    def _words(self, text: str) -> list[str]:
        """Cuts between characters that are neighbours in no token, as nothing can join across them."""
        if len(text) < _SHORT_TEXT:
            return [text]
        cuts = np.flatnonzero(~np.isin(_pairs(text), self._joinable)) + 1
        return [text[start:end] for start, end in itertools.pairwise([0, *cuts.tolist(), len(text)])]

    @functools.cached_property
    def _joinable(self) -> np.ndarray:
        return np.unique(_pairs("\0".join(self._ids)))

    def _encode(self, word: str, check: Callable[[], None] = lambda: None) -> list[int]:
        tokens = []
        for piece in self._pieces(word, check):
            tokens += [self._ids[piece]] if piece in self._ids else self._fallback(piece)
        return tokens

    def _pieces(self, text: str, check: Callable[[], None]) -> list[str]:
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
        steps = 0
        while offers:
            if (steps := steps + 1) % _STEPS_PER_CHECK == 0:
                check()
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


def _pairs(text: str) -> np.ndarray:
    """A number for each two neighbouring characters."""
    codes = np.frombuffer(text.encode("utf-32-le"), "<u4").astype(np.int64)
    return codes[:-1] << 21 | codes[1:]
