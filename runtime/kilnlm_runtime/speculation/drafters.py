"""The two sources of drafts. Each follows one job, and learns how often it is right."""

import time
from bisect import bisect_right
from collections.abc import Sequence
from typing import Protocol

from kilnlm_runtime.engine import Engine, Row, sequence_rows
from kilnlm_runtime.prefixes import common_length

LONGEST_DRAFT = 15
# The longer a repeat has gone on, the likelier it is to go on. These odds hold until the job's own are known.
_MATCH_ODDS = {1: 0.1, 2: 0.25, 3: 0.4, 4: 0.5, 6: 0.65, 9: 0.8, 16: 0.93}
_MATCH_LENGTHS = list(_MATCH_ODDS)
_LONGEST_CUT = 8  # tokens that an edit may leave out
_AFTER_AN_EDIT = 0.6  # what is left of a match's length, for each token that is new
_MODEL_ODDS = 0.65


class Drafter(Protocol):
    token_seconds: float  # the cost of drafting one

    def odds(self, history: Sequence[int]) -> list[float]:
        """For each token that it could draft, the chance that it is right if those before it are."""

    def draft(self, history: Sequence[int], count: int) -> list[int]: ...


class _Rate:
    """A share of successes, which starts at a guess and forgets old trials."""

    def __init__(self, guess: float) -> None:
        self._guess, self._hits, self._trials = guess, 0.0, 0.0

    @property
    def value(self) -> float:
        return (self._hits + 4 * self._guess) / (self._trials + 4)

    def fade(self) -> None:
        self._hits, self._trials = 0.98 * self._hits, 0.98 * self._trials

    def add(self, hit: bool) -> None:
        self.fade()
        self._hits, self._trials = self._hits + hit, self._trials + 1


class SuffixDrafter:
    """Goes on as the text did where its ending last occurred. It learns from guesses that go unused too.

    It keeps its place through a small edit, and repeats a token's replacement, as in renaming.
    """

    token_seconds = 0.0

    def __init__(self) -> None:
        self._text = ""  # a character for each token, as strings are quick to search
        self._rates = [_Rate(odds) for odds in _MATCH_ODDS.values()]
        self._place, self._guess = 0, ""  # where the guess comes from
        self._matched = 0.0  # tokens before that place; those before an edit count for less
        self._edit = ""  # the tokens since the last one that matched
        self._replacements: dict[int, str] = {}

    def odds(self, history: Sequence[int]) -> list[float]:
        if new := "".join(map(chr, history[len(self._text) :])):
            for offset, (guessed, actual) in enumerate(zip(self._guess, new, strict=False)):
                self._rate(offset).add(guessed == actual)
                if guessed != actual:
                    break
            self._text += new
            for at in range(len(self._text) - len(new), len(self._text)):
                if self._matched < 1:
                    break
                self._follow(at)
            self._search()
            # A repeat that runs into the present goes on repeating.
            following = self._text[self._place :][:LONGEST_DRAFT] * LONGEST_DRAFT * (self._matched >= 1)
            self._guess = following[:LONGEST_DRAFT].translate(self._replacements)
        return [self._rate(offset).value for offset in range(len(self._guess))]

    def draft(self, history: Sequence[int], count: int) -> list[int]:
        return list(map(ord, self._guess[:count]))

    def _rate(self, offset: int) -> _Rate:
        return self._rates[bisect_right(_MATCH_LENGTHS, self._matched + offset) - 1]

    def _follow(self, at: int) -> None:
        """Move the place on by the text's token at `at`."""
        text, token, place = self._text, self._text[at], self._place
        if token in (text[place], text[place].translate(self._replacements)):
            if token == text[place]:
                self._replacements.pop(ord(token), None)
            if len(self._edit) == 1:
                self._replacements[ord(text[place - 1])] = self._edit
        elif (place := text.find(token, place - len(self._edit), min(place + _LONGEST_CUT, at))) < 0:
            self._place, self._edit = self._place + 1, self._edit + token
            self._matched *= _AFTER_AN_EDIT
            return
        self._place, self._edit, self._matched = place + 1, "", min(self._matched + 1, _MATCH_LENGTHS[-1])

    def _search(self) -> None:
        """Move to the longest exact match, if that is longer."""
        text, end = self._text, len(self._text) - 1
        for length in (*_MATCH_LENGTHS, 32, 64):
            if length > end or (at := text.rfind(text[-length:], 0, end)) < 0:
                return
            end = at + length
            if length > self._matched:
                self._place, self._edit, self._matched = end, "", length


class ModelDrafter:
    """A smaller model's greedy tokens. `cached` is what its slot holds, and outlives the job."""

    def __init__(self, engine: Engine, slot: int, cached: list[int]) -> None:
        self._engine, self._slot, self._cached = engine, slot, cached
        self._rate, self._start, self._guess = _Rate(_MODEL_ODDS), 0, list[int]()
        self.token_seconds = 0.0

    def odds(self, history: Sequence[int]) -> list[float]:
        self._rate.fade()  # so that it is tried again some time after it has failed
        for guessed, actual in zip(self._guess, history[self._start :], strict=False):
            self._rate.add(guessed == actual)
            if guessed != actual:
                break
        self._guess = []
        # Until its cost is known, one token is all that is risked.
        return [self._rate.value] * min(
            self._engine.context - len(history), LONGEST_DRAFT if self.token_seconds else 1
        )

    def draft(self, history: Sequence[int], count: int) -> list[int]:
        engine, slot, known = self._engine, self._slot, list(history[:-1])
        engine.reserve(slot + 1)
        kept = engine.slots.keep(slot, common_length(self._cached, known))
        del self._cached[kept:]
        if kept < len(known):
            engine.prefill(sequence_rows(known[kept:], slot, kept))
        engine.slots.mark(slot, "call")
        self._cached[:], started = known, time.perf_counter()
        self._guess = engine.decode([Row(history[-1], slot, len(known))], count)[:, 0].tolist()
        self._cached += [history[-1], *self._guess[:-1]]
        self._start, self.token_seconds = len(history), (time.perf_counter() - started) / count
        return self._guess
