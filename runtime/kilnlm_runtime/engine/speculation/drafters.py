"""Drafts from the text, or from a smaller model. Each follows one job, and learns how often it is right."""

import time
from bisect import bisect_right
from typing import Protocol

from kilnlm_runtime.engine.engine import Engine, Row, sequence_rows
from kilnlm_runtime.engine.prefixes import common_length
from kilnlm_runtime.engine.speculation.rates import Rate

LONGEST_DRAFT = 15
# The longer a repeat has gone on, the likelier it is to go on. These odds hold until the job's own are known.
_MATCH_ODDS = {1: 0.1, 2: 0.25, 3: 0.4, 4: 0.5, 6: 0.65, 9: 0.8, 16: 0.95}
_MATCH_LENGTHS = list(_MATCH_ODDS)
_EDIT_ODDS = (0.4, 0.3)  # that a copy goes on after one new token, and after more
_COPYING = 3  # the least length of a match that is followed through an edit
_AFTER_AN_EDIT = 0.7  # what is left of that length, for each token that is new, and for a cut
_LONGEST_CUT = 8  # tokens that an edit may leave out
_LONGEST_REPLACEMENT, _MOST_REPLACEMENTS = 3, 16
_SCRIPT_TOKENS = 2048
_MODEL_ODDS = 0.65


class Drafter(Protocol):
    def cost(self, jobs: int, plain: float) -> float:
        """Of drafting one token, in plain steps of so many jobs, which take `plain` seconds."""

    def odds(self, history: list[int]) -> list[float]:
        """For each token that it could draft, the chance that it is right if those before it are."""


class SuffixDrafter:
    """Goes on as the text did where its ending last occurred. It learns from guesses that go unused too.

    That continuation is its script. It keeps its place there through a small edit, and makes a replacement
    again in the rest of the script, as in renaming.
    """

    def __init__(self) -> None:
        self._text = ""  # a character for each token, as strings are quick to search
        self._rates = [Rate(odds) for odds in _MATCH_ODDS.values()]
        self._edit_rates = [Rate(odds) for odds in _EDIT_ODDS]
        self._script = self._guess = ""
        self._matched = 0.0  # tokens before the script; those before an edit count for less
        self._edit = ""  # the tokens since the last one that matched
        self._replacements: dict[str, str] = {}

    def cost(self, jobs: int, plain: float) -> float:
        return 0.0

    def odds(self, history: list[int]) -> list[float]:
        if new := "".join(map(chr, history[len(self._text) :])):
            for offset, (guessed, actual) in enumerate(zip(self._guess, new, strict=False)):
                self._rate(offset).add(guessed == actual)
                if guessed != actual:
                    break
            self._text += new
            for token in new:
                if not self._script:
                    break
                self._follow(token)
            self._search()
            self._guess = self._script[len(self._edit) : len(self._edit) + LONGEST_DRAFT]
        return [self._rate(offset).value for offset in range(len(self._guess))]

    def draft(self, history: list[int], count: int, slot: int) -> list[int]:
        return list(map(ord, self._guess[:count]))

    def _rate(self, offset: int) -> Rate:
        if self._edit and not offset:
            return self._edit_rates[len(self._edit) > 1]
        return self._rates[bisect_right(_MATCH_LENGTHS, self._matched + offset) - 1]

    def _follow(self, token: str) -> None:
        at = self._script.find(token, 0, len(self._edit) + _LONGEST_CUT)
        if at < 0:
            if self._matched < (1 if self._edit else _COPYING):
                self._script, self._edit, self._matched = "", "", 0
            else:
                self._edit, self._matched = self._edit + token, self._matched * _AFTER_AN_EDIT
            return
        old, self._script = self._script[:at], self._script[at + 1 :]
        if old and self._edit:
            self._replace(old, self._edit)
        elif old:
            self._matched *= _AFTER_AN_EDIT
        self._edit, self._matched = "", min(self._matched + 1, _MATCH_LENGTHS[-1])

    def _replace(self, old: str, new: str) -> None:
        if max(len(old), len(new)) > _LONGEST_REPLACEMENT:
            return
        self._script = self._script.replace(old, new)
        if self._replacements.pop(new, None) != old:  # else this only takes one back
            self._replacements = dict([*self._replacements.items(), (old, new)][-_MOST_REPLACEMENTS:])

    def _search(self) -> None:
        """Start a new script at the longest exact match, if that is longer or the script is running out."""
        text, end, found = self._text, len(self._text) - 1, 0
        for length in (*_MATCH_LENGTHS, 32, 64):
            if length > end or (at := text.rfind(text[-length:], 0, end)) < 0:
                break
            end, found = at + length, length
        if found > (self._matched if len(self._script) >= LONGEST_DRAFT else 0):
            # A repeat that runs into the present goes on repeating.
            script = (text[end : end + _SCRIPT_TOKENS] * LONGEST_DRAFT)[:_SCRIPT_TOKENS]
            for old, new in self._replacements.items():
                script = script.replace(old, new)
            self._script, self._edit, self._matched = script, "", found


class ModelDrafter:
    """A smaller model's greedy tokens. `cached` is what each of its slots holds, and outlives the job."""

    def __init__(self, engine: Engine, cached: dict[int, list[int]]) -> None:
        self._engine, self._cached = engine, cached
        self._rate, self._start, self._guess = Rate(_MODEL_ODDS), 0, list[int]()
        self.token_seconds = 0.0

    def cost(self, jobs: int, plain: float) -> float:
        return self.token_seconds / plain

    def odds(self, history: list[int]) -> list[float]:
        self._rate.judge(self._guess, history[self._start : self._start + len(self._guess)])
        self._guess = []
        # Until its cost is known, one token is all that is risked.
        return [self._rate.value] * min(
            self._engine.context - len(history), LONGEST_DRAFT if self.token_seconds else 1
        )

    def draft(self, history: list[int], count: int, slot: int) -> list[int]:
        engine, cached, known = self._engine, self._cached[slot], history[:-1]
        engine.reserve(slot + 1)
        kept = engine.slots.keep(slot, common_length(cached, known))
        del cached[kept:]
        if kept < len(known):
            engine.prefill(sequence_rows(known[kept:], slot, kept))
        engine.slots.mark(slot)
        cached[:], started = known, time.perf_counter()
        self._guess = engine.decode([Row(history[-1], slot, len(known))], count)[:, 0].tolist()
        cached += [history[-1], *self._guess[:-1]]
        self._start, self.token_seconds = len(history), (time.perf_counter() - started) / count
        return self._guess
