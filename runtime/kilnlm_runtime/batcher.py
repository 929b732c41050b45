"""The one decode loop. Single prompts, streams, batches and the server all run their jobs through it."""

import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import numpy as np

from kilnlm_runtime import abi
from kilnlm_runtime.engine import Engine, Row, sequence_rows
from kilnlm_runtime.errors import KilnError
from kilnlm_runtime.job import Job
from kilnlm_runtime.options import Options
from kilnlm_runtime.sampling import Sampler

# A call has a fixed cost, so decoding takes several steps in each: about this many seconds' worth.
SHORT_RUN = 0.025  # when somebody reads the text as it comes
LONG_RUN = 0.25  # otherwise; still soon enough to notice Ctrl-C


@dataclass(eq=False)
class Slot:
    index: int
    cached: list[int] = field(default_factory=list)  # the tokens whose keys and values it holds
    job: Job | None = None
    last_used: float = 0.0

    def missing(self, job: Job) -> int:
        """How many of the job's tokens are not in the cache yet."""
        return len(job.prompt) + len(job.tokens) - len(self.cached)


class Batcher:
    """Jobs join and leave between steps. Any thread may add a job, cancel one or take a step."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._lock = threading.RLock()
        self._slots: list[Slot] = []
        self._waiting: deque[Job] = deque()
        self._step_seconds = LONG_RUN

    def reserve(self, count: int) -> None:
        """Let `count` jobs run at once. Growing empties the cache, so running jobs prefill again."""
        count = min(count, abi.MAX_BATCH)
        with self._lock:
            if count > len(self._slots):
                for slot in self._slots:
                    slot.cached.clear()
                self._engine.reserve(count)
                self._slots += [Slot(index) for index in range(len(self._slots), count)]

    def add(self, job: Job) -> None:
        self._waiting.append(job)

    def withdraw(self, job: Job) -> None:
        """Let go of a cancelled job now, if it is still waiting, and not when its turn comes."""
        with self._lock, suppress(ValueError):
            self._waiting.remove(job)

    def step(self, seconds: float = SHORT_RUN) -> None:
        """Advance the running jobs by a run of tokens, and prefill one chunk of the new ones."""
        with self._lock:
            self._admit()
            running = [(slot, slot.job) for slot in self._slots if slot.job]
            ready = [(slot, job) for slot, job in running if job.tokens and slot.missing(job) == 1]
            # Short prompts go first, and do not wait for the whole of a long one.
            behind = sorted((pair for pair in running if pair not in ready), key=lambda p: p[0].missing(p[1]))
            budget = self._engine.chunk
            for slot, job in behind:
                if budget:
                    with _failing([job]):
                        budget -= self._prefill(slot, job, budget)
            if ready:
                with _failing([job for _, job in ready]):
                    self._decode(ready, 0 if behind else seconds)

    def redecode(self, job: Job) -> None:
        """Advance a job by one token with the stateless graph, which needs no slot."""
        with self._lock, _failing([job]):
            started, first = time.perf_counter(), not job.tokens
            job.accept(int(self._engine.redecode(job.prompt + job.tokens)[-1]))
            if first:
                job.timings.prefill_seconds += time.perf_counter() - started
            else:
                job.timings.decode_tokens += 1
                job.timings.decode_seconds += time.perf_counter() - started

    def logits(self, tokens: Sequence[int]) -> np.ndarray:
        with self._lock:
            self.reserve(1)
            # If every slot is busy, the job whose slot this takes prefills again.
            slot = min(self._slots, key=lambda slot: (bool(slot.job and not slot.job.done), slot.last_used))
            slot.cached.clear()
            return self._engine.logits(sequence_rows(tokens, slot.index))

    def _admit(self) -> None:
        self.reserve(1)
        for slot in self._slots:
            if slot.job and slot.job.done:
                slot.job, slot.last_used = None, time.monotonic()
        while self._waiting and (free := [slot for slot in self._slots if not slot.job]):
            job = self._waiting.popleft()
            if not job.done:
                slot, shared = _best_slot(free, job)
                del slot.cached[shared:]
                slot.job, job.timings.cached_tokens = job, shared

    def _prefill(self, slot: Slot, job: Job, budget: int) -> int:
        started, known, last = time.perf_counter(), len(slot.cached), slot.missing(job) <= budget
        tokens = (job.prompt + job.tokens)[known : known + budget]
        rows = sequence_rows(tokens, slot.index, known)
        # A job takes its token before the slot records the input, so an interrupt in between loses nothing.
        if last and job.sampler:
            job.choose(self._engine.logits(rows, last=1)[0])
        elif last:
            job.accept(self._engine.prefill(rows))
        else:
            self._engine.prefill(rows)
        slot.cached += tokens
        job.timings.prefill_seconds += time.perf_counter() - started
        return len(tokens)

    def _decode(self, ready: list[tuple[Slot, Job]], seconds: float) -> None:
        started = time.perf_counter()
        jobs = [job for _, job in ready]
        rows = [Row(job.tokens[-1], slot.index, len(slot.cached)) for slot, job in ready]
        sampled = any(job.sampler for job in jobs)
        in_module = "sample" in self._engine.plan.entry_points
        if sampled and not (in_module and all(job.options.logprobs is None for job in jobs)):
            steps = 1
            for (slot, job), row, logits in zip(ready, rows, self._engine.logits(rows), strict=True):
                job.choose(logits)
                slot.cached.append(row.token)
                job.timings.decode_tokens += 1
        else:
            stop = next((job.end_tokens for job in jobs if job.end_tokens), ())
            length = self._run_length(jobs, seconds)
            records = [(job.sampler or Sampler(Options(), ())).record(length) for job in jobs if sampled]
            run = self._engine.decode(rows, length, stop, records)
            steps = len(run)
            for (slot, job), tokens in zip(ready, run.T.tolist(), strict=True):
                for token in tokens:
                    if job.done:
                        break
                    given = job.tokens[-1]
                    job.accept(token)
                    slot.cached.append(given)
                    job.timings.decode_tokens += 1
        elapsed = time.perf_counter() - started
        self._step_seconds = elapsed / steps
        for job in jobs:
            job.timings.decode_seconds += elapsed

    def _run_length(self, jobs: list[Job], seconds: float) -> int:
        if any(job.options.stop for job in jobs):  # the steps after a stop string are wasted
            seconds = min(seconds, SHORT_RUN)
        return max(1, min(int(seconds / self._step_seconds), *(job.remaining for job in jobs)))


@contextmanager
def _failing(jobs: list[Job]) -> Iterator[None]:
    """A failed call ends the jobs that were in it, and no others."""
    try:
        yield
    except KilnError as error:
        for job in jobs:
            job.error = error


def _best_slot(free: list[Slot], job: Job) -> tuple[Slot, int]:
    """A slot for the job, and how many of the prompt's tokens it already holds."""
    if not job.options.reuse_prefix:
        return min(free, key=lambda slot: len(slot.cached)), 0
    # The prompt's last token always runs, since its logits are not kept.
    shared = {slot: _common_length(slot.cached, job.prompt[:-1]) for slot in free}
    # Sharing a system prompt is no reason to evict another conversation while an older slot is free.
    cheap = [slot for slot in free if 2 * shared[slot] >= len(slot.cached)]
    slot = max(cheap, key=shared.__getitem__) if cheap else min(free, key=lambda slot: slot.last_used)
    return slot, shared[slot]


def _common_length(first: list[int], second: list[int]) -> int:
    differences = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
