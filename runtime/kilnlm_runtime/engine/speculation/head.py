"""Drafts from a model's own prediction head."""

import time
from bisect import bisect_left
from collections.abc import Collection, Sequence
from itertools import takewhile
from typing import NamedTuple

from kilnlm_runtime.bundle import abi
from kilnlm_runtime.engine.engine import Engine, Row
from kilnlm_runtime.engine.speculation.rates import Rate

_ODDS, _STEP_COST = 0.7, 0.1  # until they are measured
# A vocabulary's first tokens are its commonest. Of Qwen's 152,000, these cover 92% to 95% of English.
_LEAST_VOCABULARY, _VOCABULARY_STEP = 1 << 15, 1 << 14
_COVERED, _RECENT_TOKENS = 0.9, 256
_CUT_SHORT = 0.3  # of a round: what a call's last one loses, as its tokens are counted


class Wish(NamedTuple):
    drafter: "HeadDrafter"
    history: list[int]
    slot: int
    length: int


class Head:
    """What all jobs share."""

    def __init__(self, engine: Engine, control_tokens: Collection[int]) -> None:
        self.engine, self._control_tokens = engine, control_tokens
        self.rate, self.step_cost = Rate(_ODDS), Rate(_STEP_COST)  # the latter in plain steps

    def vocabulary(self, history: Sequence[int]) -> int:
        """How many of the first tokens to draft from. The output matrix is most of a draft's cost."""
        recent = sorted(token for token in history[-_RECENT_TOKENS:] if token not in self._control_tokens)
        needed = recent[int(_COVERED * (len(recent) - 1))] + 1 if recent else 0
        return min(max(needed + -needed % _VOCABULARY_STEP, _LEAST_VOCABULARY), self.engine.vocab)

    def draft(self, wishes: Sequence[Wish], plain: float) -> list[list[int]]:
        """With as many of them in each call as it takes."""
        if not wishes:
            self.step_cost.fade()  # so that one slow call cannot rule it out for ever
        for start in range(0, len(wishes), abi.DRAFT_ROWS):
            own, started = wishes[start : start + abi.DRAFT_ROWS], time.perf_counter()
            rows = [Row(wish.history[-1], wish.slot, len(wish.history) - 1) for wish in own]
            room = self.engine.context - max(row.position for row in rows)
            steps = min(max(wish.length for wish in own), room)
            drafts = self.engine.draft(rows, steps, max(self.vocabulary(wish.history) for wish in own))
            self.step_cost.add(min((time.perf_counter() - started) / plain, steps), steps)
            for wish, tokens in zip(own, drafts.T.tolist(), strict=True):
                wish.drafter.start = len(wish.history)
                wish.drafter.guess = list(takewhile(lambda token: token >= 0, tokens))
        return [wish.drafter.guess[: wish.length] for wish in wishes]


class HeadDrafter:
    """Follows one job. Its odds start from those of the jobs before it."""

    def __init__(self, head: Head) -> None:
        self._head, self._rate = head, Rate(head.rate)
        self.start, self.guess = 0, list[int]()

    def cost(self, jobs: int, plain: float) -> float:
        return self._head.step_cost.value * -(-jobs // abi.DRAFT_ROWS) / jobs

    def odds(self, history: list[int]) -> list[float]:
        self._rate.judge(self.guess, history[self.start : self.start + len(self.guess)])
        self.guess = []
        return [self._rate.value] * abi.MAX_DRAFT

    def learn(self, drafts: int, rounds: int, tokens: int) -> None:
        """From `speculate`, which does not say where each round ended. One rate is fitted to their mean."""
        accepted = tokens - rounds
        mean = accepted / (rounds - _CUT_SHORT)
        percent = bisect_left(
            range(100), mean, key=lambda p: sum((p / 100) ** (n + 1) for n in range(drafts))
        )
        self._rate.add(accepted, 100 * accepted / percent if accepted else rounds)
