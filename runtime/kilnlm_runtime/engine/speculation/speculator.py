"""Decides how long each job's draft is: so that a step gives the most tokens for its time."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import cache, partial
from itertools import accumulate
from operator import mul
from typing import NamedTuple
from weakref import WeakKeyDictionary

from kilnlm_runtime.engine.engine import Engine
from kilnlm_runtime.engine.scheduler import Running
from kilnlm_runtime.engine.speculation.costs import StepCosts
from kilnlm_runtime.engine.speculation.drafters import Drafter, ModelDrafter, SuffixDrafter
from kilnlm_runtime.engine.speculation.head import Head, HeadDrafter, Wish
from kilnlm_runtime.generation.job import Job

_LEAST_GAIN = 1.05  # for a draft to be tried, as its odds and its cost are only estimates
_LOOK_SECONDS = 0.05  # the longest run of plain steps between two looks for a draft
_TIMED_STEPS = 8  # in a plain run that is only there to be timed
_LOOP_SECONDS = 0.1  # the longest call of `speculate`


class Rounds(NamedTuple):
    """A call of `speculate`."""

    drafts: int
    steps: int
    vocabulary: int


class _Offer(NamedTuple):
    chance: float  # that this token and all before it are right
    cost: float  # of drafting it, in plain steps
    job: int
    drafter: Drafter


class _Best(NamedTuple):
    gain: float  # the speed, over that of plain decoding
    length: int


class Speculator:
    def __init__(
        self,
        engine: Engine,
        costs: StepCosts,
        control_tokens: Collection[int] = (),
        draft_engine: Engine | None = None,
    ) -> None:
        self._engine, self._costs, self._draft_engine = engine, costs, draft_engine
        self._head = Head(engine, control_tokens) if "draft" in engine.plan.entry_points else None
        self._drafters: WeakKeyDictionary[Job, list[Drafter]] = WeakKeyDictionary()  # a head's is the last
        self._draft_caches: dict[int, list[int]] = defaultdict(list)
        self._steps = 1

    def applies(self, job: Job) -> bool:
        return job.options.speculate and self._engine.longest_draft > 0

    def loops(self, job: Job) -> bool:
        """Whether it may have `rounds`."""
        return self._head is not None and self.applies(job)

    def patience(self, jobs: int) -> int:
        """How many plain steps to take before the next look. A call's cost is spread as drafts stay away."""
        self._steps = min(2 * self._steps, 1 << 10)
        return max(1, min(self._steps // 2, int(_LOOK_SECONDS / (self._costs.plain(jobs) or _LOOK_SECONDS))))

    def rounds(self, running: Running, seconds: float, most: int) -> Rounds | None:
        """For a lone job, if those promise the most. They take about so long, and `most` positions."""
        job, plain, seconds = running.job, self._plain(1), min(seconds, _LOOP_SECONDS)
        if not (self._head and plain):
            return None
        # It saves two calls in each round, and loses about a plain step by cutting its last round short.
        if 2 * self._engine.module.device.call_seconds * seconds / plain < plain:
            return None
        history = job.prompt + job.tokens
        *others, own = self._offers(0, job, history, 1, plain)
        own = [offer._replace(cost=0) for offer in own]  # the round's time has that
        gain, drafts = _best(own, 1, partial(self._costs.ratio, 1, looped=True))
        rivals = [_best(offers, 1, partial(self._costs.ratio, 1)).gain for offers in others]
        room = min(most, self._engine.context + 1 - len(history)) - drafts
        steps = min(int(gain * seconds / plain), job.remaining, room)
        if gain < max(_LEAST_GAIN, *rivals) or steps <= drafts:
            return None
        self._steps = 1
        return Rounds(drafts, steps, self._head.vocabulary(history))

    def learn(self, job: Job, drafts: int, rounds: int, tokens: int, seconds: float) -> None:
        """From a call of `speculate`."""
        drafter = self._drafters[job][-1]
        assert isinstance(drafter, HeadDrafter)
        drafter.learn(drafts, rounds, tokens)
        self._costs.record(1, drafts, seconds / rounds, looped=True)

    def drafts(self, ready: Sequence[Running]) -> list[list[int]]:
        """One for each job, which may be empty."""
        jobs, drafts = len(ready), [list[int]() for _ in ready]
        if not (plain := self._plain(jobs)):
            return drafts
        histories = {
            at: each.job.prompt + each.job.tokens for at, each in enumerate(ready) if self.applies(each.job)
        }
        ratio, room = cache(partial(self._costs.ratio, jobs)), self._engine.plan.batch - jobs
        ranked: list[_Offer] = []
        for index, history in histories.items():
            options = self._offers(index, ready[index].job, history, jobs, plain)
            # The job's most promising drafter is the best if all jobs did the same.
            ranked += max(options, key=lambda own: _best(own[: max(room // jobs, 1)], jobs, ratio, jobs).gain)
        ranked.sort(key=lambda offer: -offer.chance)
        gain, count = _best(ranked[:room], jobs, ratio)
        taken, wishes = ranked[:count] if gain >= _LEAST_GAIN else [], {}
        for index, drafter in {offer.job: offer.drafter for offer in taken}.items():
            self._steps, slot, count = 1, ready[index].slot, sum(offer.job == index for offer in taken)
            if isinstance(drafter, HeadDrafter):
                wishes[index] = Wish(drafter, histories[index], slot, count)
            else:
                assert isinstance(drafter, SuffixDrafter | ModelDrafter)
                drafts[index] = drafter.draft(histories[index], count, slot)
        for index, draft in zip(
            wishes, self._head.draft([*wishes.values()], plain) if self._head else (), strict=True
        ):
            drafts[index] = draft
        return drafts

    def _plain(self, jobs: int) -> float | None:
        """Its time, or None for a plain run that measures it. A head's drafts would leave room for none."""
        if self._head and self._costs.is_in_doubt(jobs):
            self._steps = max(self._steps, _TIMED_STEPS)
            return None
        return self._costs.plain(jobs)

    def _offers(
        self, index: int, job: Job, history: list[int], jobs: int, plain: float
    ) -> list[list[_Offer]]:
        """Those of each of the job's drafters."""
        if job not in self._drafters:
            small, head = self._draft_engine, self._head
            self._drafters[job] = [
                SuffixDrafter(),
                *([ModelDrafter(small, self._draft_caches)] if small else []),
                *([HeadDrafter(head)] if head else []),
            ]
        longest, options = min(job.remaining - 1, self._engine.longest_draft), []
        for drafter in self._drafters[job]:
            chances, cost = accumulate(drafter.odds(history)[:longest], mul), drafter.cost(jobs, plain)
            options.append([_Offer(chance, cost, index, drafter) for chance in chances])
        return options


def _best(offers: list[_Offer], jobs: int, ratio: Callable[[int], float], copies: int = 1) -> _Best:
    """How many of the first to take, if each stood for so many. `ratio` is the cost of checking them."""
    best, tokens, drafting = _Best(1.0, 0), float(jobs), 0.0
    for count, offer in enumerate(offers, 1):
        tokens, drafting = tokens + copies * offer.chance, drafting + copies * offer.cost
        best = max(best, _Best(tokens / jobs / (ratio(copies * count) + drafting), count))
    return best
