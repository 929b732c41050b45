"""What each slot has cached, and how a new job gets as much of its prompt as is there."""

import time
from bisect import bisect_left
from dataclasses import dataclass, field

from kilnlm_runtime.engine.engine import Engine
from kilnlm_runtime.engine.slots import PagedSlots
from kilnlm_runtime.generation.job import Job

_WORTH_WAITING = 16  # tokens in common with a prompt that is still being prefilled
_TURN_ENDING = 12  # a prompt's last tokens, which the template may write differently in the next turn


@dataclass(eq=False)
class Slot:
    index: int
    cached: list[int] = field(default_factory=list)  # the tokens whose keys and values it holds
    job: Job | None = None
    last_used: float = 0.0
    awaited: "tuple[Slot, Job, int] | None" = None  # who is prefilling so many of its job's tokens
    marks: dict[str, int] = field(default_factory=dict)  # lengths at which a recurrent state is to be kept

    def missing(self, job: Job) -> int:
        """How many of the job's tokens are not in the cache yet."""
        return len(job.prompt) + len(job.tokens) - len(self.cached)


class Prefixes:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.slots: list[Slot] = []

    def reserve(self, count: int) -> None:
        count = min(count, self._engine.max_slots)
        if count > len(self.slots):
            try:
                self._engine.reserve(count)
            finally:
                for slot in self.slots:
                    self.cut(slot, len(slot.cached))
            self.slots += [Slot(index) for index in range(len(self.slots), count)]

    def cut(self, slot: Slot, length: int) -> None:
        del slot.cached[self._engine.slots.keep(slot.index, length) :]

    def free_slots(self) -> list[Slot]:
        for slot in self.slots:
            if slot.job and slot.job.done:
                slot.job, slot.awaited, slot.last_used = None, None, time.monotonic()
        return [slot for slot in self.slots if not slot.job]

    def forget_one(self) -> bool:
        """Give up the idle prefix that was used the longest ago, if there is one."""
        for slot in sorted(self.free_slots(), key=lambda slot: slot.last_used):
            if slot.cached:
                self.cut(slot, 0)
                return True
        return False

    def seat(self, job: Job) -> None:
        """Give the job a free slot."""
        free = self.free_slots()
        if not job.options.reuse_prefix or job.reads:
            slot = min(free, key=lambda slot: (bool(slot.cached), len(slot.cached)))
            self.cut(slot, 0)
            slot.job, slot.marks = job, {}
            return
        wanted = job.prompt[:-1]  # the last token always runs, since its logits are not kept
        common = {slot: common_length(slot.cached, wanted) for slot in self.slots}
        # Sharing a system prompt is no reason to evict another conversation while an older slot is free.
        cheap = [slot for slot in free if 2 * common[slot] >= len(slot.cached)]
        slot = max(cheap, key=common.__getitem__) if cheap else min(free, key=lambda slot: slot.last_used)
        self.cut(slot, common[slot])
        for source in sorted(self.slots, key=common.__getitem__, reverse=True):
            self._take(source, slot, common[source])
        coming = [
            (other, other.job, common_length(other.job.prompt, wanted))
            for other in self.slots
            if other.job and not other.job.tokens and isinstance(self._engine.slots, PagedSlots)
        ]
        best = max(coming, key=lambda each: each[2], default=None)
        slot.awaited = best if best and best[2] >= len(slot.cached) + _WORTH_WAITING else None
        slot.job, job.timings.cached_tokens = job, len(slot.cached)
        if self._engine.plan.state.recurrent:
            slot.marks = {"prompt": len(job.prompt) - _TURN_ENDING, "prefix": max(common.values())}
            if slot.awaited:
                slot.awaited[0].marks["prefix"] = slot.awaited[2]

    def room_before_mark(self, slot: Slot, room: int) -> int:
        """How many rows the slot may take in its next call. A mark that is due now is made."""
        for name, length in list(slot.marks.items()):
            if length == len(slot.cached):
                self._engine.slots.mark(slot.index, name)
            if length <= len(slot.cached):
                del slot.marks[name]
        return min([room, *(length - len(slot.cached) for length in slot.marks.values())])

    def is_waiting(self, slot: Slot, job: Job) -> bool:
        """Whether another job has yet to prefill this one's prefix. If it just has, that is taken."""
        if slot.awaited:
            source, other, length = slot.awaited
            if len(source.cached) < length and source.job is other and not other.done:
                return True
            self._take(source, slot, common_length(source.cached, job.prompt[:length]))
            slot.awaited, job.timings.cached_tokens = None, len(slot.cached)
        return False

    def _take(self, source: Slot, slot: Slot, length: int) -> None:
        slots = self._engine.slots
        length = slots.reachable(source.index, min(length, len(source.cached)))
        if length > len(slot.cached) and isinstance(slots, PagedSlots):
            slots.share(source.index, slot.index, length)
            slot.cached = source.cached[:length]


def common_length(first: list[int], second: list[int]) -> int:
    # Slices compare far faster than a loop over tokens runs.
    lengths = range(1, min(len(first), len(second)) + 1)
    return bisect_left(lengths, True, key=lambda length: first[:length] != second[:length])
