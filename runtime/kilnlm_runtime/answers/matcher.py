"""Follows one answer through its grammar."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from llguidance import LLMatcher

from kilnlm_runtime.answers.forcing import Forcing
from kilnlm_runtime.errors import PromptError

MAX_DIGITS = 24  # in a row, in a number
# Other answers wait while a mask is made. This is the CPU time that one may save up, and what a token earns.
_MOST_SECONDS, _SECONDS_A_TOKEN = 1.0, 0.02

Result = TypeVar("Result")


@dataclass(frozen=True)
class Digits:
    """Ends a number that runs on. llguidance's own have no bound, even between a minimum and a maximum."""

    tokens: dict[int, int]  # those that hold only digits, and how many
    others: np.ndarray  # a mask without them
    letter: list[int]  # which may follow digits in a text, and never in a number
    ends: list[int]  # of a number

    def bounded(self, mask: np.ndarray) -> np.ndarray:
        def allows(tokens: list[int]) -> bool:
            return any(mask[token >> 5] >> (token & 31) & 1 for token in tokens)

        return mask & self.others if allows(self.ends) and not allows(self.letter) else mask


class Matcher:
    """How far one answer has come in its grammar, or in each of several until they part."""

    def __init__(self, natives: list[LLMatcher], words: int, forcing: Forcing, digits: Digits | None) -> None:
        self._natives, self._words, self._forcing, self._digits = natives, words, forcing, digits
        self._mask: np.ndarray | None = None
        self._digits_seen, self._seconds = 0, _MOST_SECONDS

    def __or__(self, other: "Matcher") -> "Matcher":
        """Within one grammar, llguidance would settle on one side at the first byte that both take."""
        return Matcher(self._natives + other._natives, self._words, self._forcing, self._digits)

    def copy(self) -> "Matcher":
        return Matcher(
            [native.deep_copy() for native in self._natives], self._words, self._forcing, self._digits
        )

    @property
    def complete(self) -> bool:
        return all(native.is_stopped() for native in self._natives)

    @property
    def may_end(self) -> bool:
        return any(native.is_accepting() for native in self._natives)

    def mask(self) -> np.ndarray:
        if self._mask is None:
            masks = [
                np.frombuffer(bits, np.int32, self._words) for bits in self._each(LLMatcher.compute_bitmask)
            ]
            self._mask = functools.reduce(np.bitwise_or, masks)
            if self._digits and self._digits_seen >= MAX_DIGITS:
                self._mask = self._digits.bounded(self._mask)
        return self._mask

    def masks_after(self, draft: list[int]) -> list[np.ndarray]:
        """The mask after each of the tokens, for as long as they are allowed and leave a choice."""
        if len(self._natives) > 1:
            return []
        started, digits, masks = time.thread_time(), self._digits_seen, []
        native = self._natives[0].deep_copy()
        for token in draft:
            digits = self._digits_after(digits, token)
            if digits >= MAX_DIGITS or time.thread_time() - started > _SECONDS_A_TOKEN:
                break
            if not native.try_consume_tokens([token]) or native.is_stopped():
                break
            mask = np.frombuffer(native.compute_bitmask(), np.int32, self._words)
            if native.is_stopped() or self._forcing.choices(mask) is not None:
                break
            masks.append(mask)
        return masks

    def forced(self) -> list[int]:
        """The tokens that must come next."""
        if len(self._natives) > 1:
            return []
        mask = self.mask()
        return self._each(lambda native: self._forcing.tokens(native, mask))[0]

    def consume(self, token: int) -> None:
        self._mask, self._digits_seen = None, self._digits_after(self._digits_seen, token)
        self._seconds = min(self._seconds + _SECONDS_A_TOKEN, _MOST_SECONDS)
        self._each(lambda native: native.consume_token(token))

    def catch_up(self, tokens: list[int]) -> bool:
        """Takes tokens that were chosen with no mask. Returns whether the grammar allows them."""
        self._mask = None
        return all(native.try_consume_tokens(tokens) == len(tokens) for native in self._natives)

    def _digits_after(self, seen: int, token: int) -> int:
        return seen + more if self._digits and (more := self._digits.tokens.get(token)) else 0

    def _each(self, step: Callable[[LLMatcher], Result]) -> list[Result]:
        """Also drops the grammars that fail."""
        started = time.thread_time()
        results = list(map(step, self._natives))
        self._seconds -= time.thread_time() - started
        sound = [native for native in self._natives if not native.is_error()]
        if not sound or self._seconds < 0:
            cause = "it takes too long for each token" if sound else brief(self._natives[0].get_error())
            raise PromptError(f"The grammar cannot go on: {cause}. Simplify it.")
        self._natives = sound
        return results


def brief(problem: str) -> str:
    return " ".join(problem.partition("<non-verbose/>")[0][:2000].split())[:400].rstrip(".")
