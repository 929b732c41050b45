"""Decides how long each job's draft is: so that a step gives the most tokens for its time."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple
from weakref import WeakKeyDictionary

from kilnlm_runtime.engine.engine import Engine
from kilnlm_runtime.engine.scheduler import Running
from kilnlm_runtime.engine.speculation.costs import StepCosts
from kilnlm_runtime.engine.speculation.drafters import Drafter, ModelDrafter, SuffixDrafter
from kilnlm_runtime.generation.job import Job

_LEAST_GAIN = 1.05  # for a draft to be tried, as its odds and its cost are only estimates
_LOOK_SECONDS = 0.05  # the longest run of plain steps between two looks for a draft


class _Offer(NamedTuple):
    chance: float  # that this token and all before it are right
    job: int
    drafter: Drafter


class Speculator:
    def __init__(self, engine: Engine, costs: StepCosts, draft_engine: Engine | None = None) -> None:
        self._engine, self._costs, self._draft_engine = engine, costs, draft_engine
        self._drafters: WeakKeyDictionary[Job, list[Drafter]] = WeakKeyDictionary()
        self._draft_caches: dict[int, list[int]] = defaultdict(list)
        self._steps = 1

    def applies(self, job: Job) -> bool:
        return job.options.speculate and "choose" in self._engine.plan.entry_points

    def patience(self, jobs: int) -> int:
        """How many plain steps to take before the next look. A call's cost is spread as drafts stay away."""
        self._steps = min(2 * self._steps, 1 << 10)
        return max(1, min(self._steps // 2, int(_LOOK_SECONDS / (self._costs.plain(jobs) or _LOOK_SECONDS))))

    def drafts(self, ready: Sequence[Running]) -> list[list[int]]:
        """One for each job. Most are empty."""
        histories = [each.job.prompt + each.job.tokens if self.applies(each.job) else [] for each in ready]
        offers = [
            self._offers(index, each.job, histories[index], len(ready)) for index, each in enumerate(ready)
        ]
        ranked = sorted((offer for own in offers for offer in own), key=lambda offer: -offer.chance)
        count, gain = self._best(ranked[: self._engine.plan.batch - len(ready)], len(ready))
        taken = [offer.job for offer in ranked[:count]] if gain >= _LEAST_GAIN else []
        if taken:
            self._steps = 1
        return [
            own[0].drafter.draft(history, taken.count(index), ready[index].slot) if index in taken else []
            for index, (own, history) in enumerate(zip(offers, histories, strict=True))
        ]

    def _offers(self, index: int, job: Job, history: list[int], jobs: int) -> list[_Offer]:
        """Those of the job's most promising drafter."""
        if not history or self._costs.plain(jobs) is None:
            return []
        if job not in self._drafters:
            small = self._draft_engine
            self._drafters[job] = [
                SuffixDrafter(),
                *([ModelDrafter(small, self._draft_caches)] if small else []),
            ]
        options = [
            [_Offer(chance, index, drafter) for chance in accumulate(drafter.odds(history), mul)][
                : job.remaining - 1
            ]
            for drafter in self._drafters[job]
        ]
        return options[0] if len(options) == 1 else max(options, key=lambda own: self._best(own, jobs)[1])

    def _best(self, offers: list[_Offer], jobs: int) -> tuple[int, float]:
        """How many of them to take, and the speed that gives over plain decoding."""
        best, tokens, drafting = (0, 1.0), float(jobs), 0.0
        for count, offer in enumerate(offers, 1):
            tokens += offer.chance
            drafting += offer.drafter.token_seconds / (self._costs.plain(jobs) or 1)
            cost = self._costs.ratio(jobs, count)
            if self._engine.plan.state.recurrent:  # after a wrong guess, the right ones go in again
                cost += (1 - offer.chance) * (cost - 1)
            best = max(best, (count, tokens / jobs / (cost + drafting)), key=lambda pair: pair[1])
        return best
