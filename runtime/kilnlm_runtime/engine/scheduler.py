"""Decides which jobs have a slot, and gives each as much of its text as has been computed already."""

from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Collection, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from kilnlm_runtime.bundle import abi
from kilnlm_runtime.engine.details import Images, uncut
from kilnlm_runtime.engine.engine import Engine
from kilnlm_runtime.engine.prefixes import PrefixCache, common_length, cut_to
from kilnlm_runtime.generation.job import Job

_WORTH_WAITING = 16  # tokens in common with a prompt that is still being prefilled
_TURN_ENDING = 12  # a prompt's last tokens, which the template may write differently in the next turn


@dataclass(eq=False)
class Running:
    """A job that has a slot."""

    job: Job
    request: Hashable
    slot: int
    long: bool  # whether its text was past the engine's short context when it got the slot
    seeded: bool  # whether its prompt and its answer must each have their own `abi.Arithmetic`
    cached: list[int] = field(default_factory=list)  # as much of its `prompt` and answer as the slot holds
    awaited: "tuple[Running, int] | None" = None  # who is prefilling so many of its tokens
    stops: set[int] = field(default_factory=set)  # lengths at which its text is to go into the prefix cache
    image_rows: dict[bytes, np.ndarray] = field(default_factory=dict)  # see `Images`

    @cached_property
    def prompt(self) -> list[int]:
        """As the prefix cache knows it: an image's rows have a number of its content, below any token."""
        prompt = self.job.prompt.copy() if self.job.images else self.job.prompt
        for span in self.job.images:
            prompt[span.start : span.end] = [~(int.from_bytes(span.digest) << 32 | span.columns)] * span.rows
        return prompt

    @property
    def least_rows(self) -> int:
        """In its next call."""
        whole = (span.rows for span in self.job.images if span.sees_ahead and span.start == len(self.cached))
        return next(whole, 1)

    def advance(self, count: int) -> None:
        """The slot holds so many more of its tokens."""
        self.cached += joined(self.prompt, self.job.tokens, len(self.cached), count)

    @property
    def length(self) -> int:
        return len(self.job.prompt) + len(self.job.tokens)

    @property
    def scope(self) -> Hashable:
        """Short and long texts have different keys for the same tokens, and so have two arithmetics."""
        return self.job.scope, self.long, self.seeded

    @property
    def shareable(self) -> list[int]:
        """A seeded job's answer is summed in another way than the same tokens in a prompt would be."""
        return self.prompt if self.seeded else self.prompt + self.job.tokens

    @property
    def missing(self) -> int:
        """How many of the job's tokens are not in the cache yet."""
        return self.length - len(self.cached)

    @property
    def shares(self) -> bool:
        return self.job.options.reuse_prefix and not self.job.reads


def joined(prompt: list[int], answer: list[int], start: int, count: int) -> list[int]:
    """So many tokens of the one after the other."""
    first = max(start - len(prompt), 0)
    return (prompt[start : start + count] + answer[first : first + count])[:count]


class Scheduler:
    """A slot owns nothing: a job that ends, or is set aside, leaves its pages to the prefix cache."""

    def __init__(self, engine: Engine, control_tokens: Collection[int]) -> None:
        self._engine, self._slots, self._layout = engine, engine.slots, engine.plan.state
        self._control_tokens = control_tokens
        self.arriving: deque[tuple[Job, Hashable]] = deque()  # with their requests; it needs no lock
        self._waiting: dict[Hashable, deque[Job]] = {}  # by request
        self.running: list[Running] = []  # the oldest first
        self._fitting = abi.MAX_SLOTS  # how many memory is thought to have room for

    @cached_property
    def prefixes(self) -> PrefixCache:
        return PrefixCache(self._slots.pool, self._layout)

    def withdraw(self, job: Job, request: Hashable) -> None:
        self._queue_arrivals()
        with suppress(KeyError, ValueError):
            self._waiting[request].remove(job)
            if not self._waiting[request]:
                del self._waiting[request]

    def admit(self) -> list[Running]:
        """Before a step. Returns those that can go on."""
        self.retire()
        for outgrown in [each for each in self.running if self.steps_allowed(each) < 1]:
            self.set_aside(outgrown)
        self._queue_arrivals()
        while self._waiting:
            counts = Counter(each.request for each in self.running)
            request = min(self._waiting, key=counts.__getitem__)
            if len(self.running) >= min(self._slots.count, self._fitting):
                # Requests share the slots evenly, however many answers one of them wants.
                greediest = max(reversed(self.running), key=lambda each: counts[each.request])
                if counts[greediest.request] < counts[request] + 2:
                    break
                self.set_aside(greediest)
            job = self._waiting[request][0]
            self.withdraw(job, request)
            if not job.done:
                self._seat(job, request)
        return [each for each in self.running if not self._is_waiting(each)]

    def retire(self) -> None:
        """Bring the slots in line with their jobs, as the last call may have gone further than a job did."""
        for each in list(self.running):
            del each.cached[self._slots.keep(each.slot, len(each.cached)) :]
            if each.job.done:
                self._leave(each)
                self._fitting = self._fitting + 1 if self.running else abi.MAX_SLOTS
            elif reached := {stop for stop in each.stops if stop <= len(each.cached)}:
                each.stops -= reached
                self._store(each)

    def rows_allowed(self, running: Running, room: int) -> int:
        """In its next call. A recurrent state can be stored only where a call ends."""
        stops = [*running.stops] if self._layout.recurrent else []
        if running.seeded and len(running.cached) < len(running.job.prompt):
            stops.append(len(running.job.prompt))
        end = min([len(running.cached) + room, running.length, *stops])
        return uncut(running.job.images, end) - len(running.cached)

    def steps_allowed(self, running: Running) -> int:
        """At most, before the context ends, or a short text becomes long and must be prefilled again."""
        engine = self._engine
        return (engine.context if running.long else engine.short_context) + 1 - running.length

    def make_room(self) -> bool:
        """Memory has run out. The youngest waits until another has ended, unless it is alone."""
        self.retire()
        if len(self.running) < 2:
            return False
        self.set_aside(self.running[-1])
        self._fitting = len(self.running)
        return True

    def set_aside(self, running: Running) -> None:
        """It goes on later, from as much of its text as is still cached."""
        self._leave(running)
        jobs = self._waiting.pop(running.request, deque())
        jobs.appendleft(running.job)
        self._waiting = {running.request: jobs} | self._waiting

    def free_slot(self) -> int:
        self.retire()
        if len(self.running) == self._slots.count:
            self.set_aside(self.running[-1])
        return self._unused_slot()

    def give_back(self, everything: bool = False) -> None:
        """The memory that holds nothing, and as many prefixes as it takes to leave the device its share."""
        pool = self._slots.pool
        pool.give_back()
        while (everything or pool.is_large()) and self.prefixes.evict():
            pool.give_back()

    def _queue_arrivals(self) -> None:
        while self.arriving:
            job, request = self.arriving.popleft()
            self._waiting.setdefault(request, deque()).append(job)

    def _unused_slot(self) -> int:
        return min(set(range(len(self.running) + 1)) - {each.slot for each in self.running})

    def _seat(self, job: Job, request: Hashable) -> None:
        long = len(job.prompt) + len(job.tokens) > self._engine.short_context
        seeded = job.options.seed is not None and self._engine.plan.answer_rows > 0
        new = Running(job, request, self._unused_slot(), long, seeded)
        if long:
            self._engine.long_slots.add(new.slot)
        if job.images:
            self._engine.details.images[new.slot] = Images(job.images, new.image_rows)
        self._slots.keep(new.slot, 0)
        self.running.append(new)
        if not new.shares:
            return
        wanted, cuts = self._wanted(new)
        coming = [
            (other, cut_to(cuts, common_length(other.shareable, wanted)))
            for other in self.running[:-1]
            if other.shares and other.scope == new.scope
        ]
        other, length = max(coming, key=lambda pair: pair[1], default=(new, 0))
        if length and length <= len(other.cached):
            self._store(other)
        common = self._take_prefix(new)
        if length > len(other.cached) and length >= len(new.cached) + _WORTH_WAITING and other is not new:
            new.awaited = other, length
            other.stops.add(length)
        # A window or a recurrent state must be stored where later texts will part from this one.
        if any(cache.window or cache.recurrent for cache in self._layout.caches):
            likely = [len(job.prompt) - _TURN_ENDING, *(span.end for span in job.images[-1:])]
            stops = [cuts[min(bisect_left(cuts, place), len(cuts) - 1)] for place in likely]
            new.stops = {
                stop for stop in (*stops, cut_to(cuts, max(common, length))) if stop > len(new.cached)
            }
        if seeded and len(job.prompt) > len(new.cached):
            new.stops.add(len(job.prompt))

    def _wanted(self, running: Running) -> tuple[list[int], Sequence[int]]:
        """The tokens that a cache could spare the job, and the lengths at which it may take them."""
        job = running.job
        tokens = running.shareable[: running.length - 1]  # the last always runs, as no logits are kept
        inside = {at for span in job.images if span.sees_ahead for at in range(span.start + 1, span.end)}
        if job.scope is None:
            anywhere = range(len(tokens) + 1)
            return tokens, [at for at in anywhere if at not in inside] if inside else anywhere
        # Any finer, and the count of cached tokens would let a client guess a prompt token by token.
        cuts = {at + 1 for at, token in enumerate(tokens) if token in self._control_tokens}
        cuts |= {*range(0, len(tokens) + 1, self._layout.page_positions), len(tokens) if job.tokens else 0}
        return tokens, sorted(cuts - inside)

    def _take_prefix(self, running: Running) -> int:
        """Returns how many tokens it has in common with a cached text."""
        job = running.job
        wanted, cuts = self._wanted(running)
        length, lines, common = self.prefixes.find(running.scope, wanted, cuts)
        if length > len(running.cached):
            self._slots.share(running.slot, lines, length)
            running.cached = wanted[:length]
            running.stops = {stop for stop in running.stops if stop > length}
            self._store(running)  # which counts as a use
            if not job.timings.prefill_seconds:
                job.timings.cached_tokens = length
        return common

    def _is_waiting(self, running: Running) -> bool:
        """Whether another job has yet to prefill this one's prefix. If it just has, that is taken."""
        if running.awaited:
            other, length = running.awaited
            if len(other.cached) < length and other in self.running:
                return True
            running.awaited = None
            self._take_prefix(running)
        return False

    def _leave(self, running: Running) -> None:
        if not running.job.error:
            self._store(running, ended=bool(running.job.finish_reason and running.job.tokens))
        self._slots.keep(running.slot, 0)
        self._engine.long_slots.discard(running.slot)
        self._engine.details.images.pop(running.slot, None)
        self.running.remove(running)

    def _store(self, running: Running, ended: bool = False) -> None:
        if running.shares and len(running.cached) <= len(running.shareable):
            lines = self._slots.sequences[running.slot].lines
            self.prefixes.store(running.scope, running.cached, lines, ended)
