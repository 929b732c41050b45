"""The one decode loop. Single prompts, streams, batches and the server all run their jobs through it."""

import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np

from kilnlm_runtime import abi
from kilnlm_runtime.choosing import Choice, Chosen, choose, choose_on_host
from kilnlm_runtime.engine import Engine, Row, not_finite, sequence_rows
from kilnlm_runtime.errors import DeviceMemoryError, KilnError
from kilnlm_runtime.job import Job
from kilnlm_runtime.prefixes import Prefixes, Slot
from kilnlm_runtime.results import TokenLogprob

# A call has a fixed cost, so decoding takes several steps in each: about this many seconds' worth.
SHORT_RUN = 0.025  # when somebody reads the text as it comes
LONG_RUN = 0.25  # otherwise; still soon enough to notice Ctrl-C
_LEAST_PROMPT_ROWS = 8  # fewer would take no less time
_PAUSE_STEPS = 5  # how long a step with prompts in it may take, in plain steps, while others are read


class _Part(NamedTuple):
    """One job's rows in a call."""

    slot: Slot
    job: Job
    rows: list[Row]
    completes: bool  # whether the last of them gives the job's next token


class Batcher:
    """Jobs join and leave between steps. Any thread may add a job, cancel one or take a step."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._prefixes = engine, Prefixes(engine)
        self._lock = threading.RLock()
        self._waiting: deque[Job] = deque()
        self._step_seconds: float | None = None  # of plain decoding
        self._prompt_rows = _LEAST_PROMPT_ROWS  # that fit a pause

    def reserve(self, count: int) -> None:
        """Let `count` jobs run at once, or as many as the module takes."""
        with self._lock:
            self._prefixes.reserve(count)

    def add(self, job: Job) -> None:
        self._waiting.append(job)

    def withdraw(self, job: Job) -> None:
        """Let go of a cancelled job now, if it is still waiting, and not when its turn comes."""
        with self._lock, suppress(ValueError):
            self._waiting.remove(job)

    def step(self, seconds: float = SHORT_RUN) -> None:
        """Advance the running jobs: by a run of tokens, or by one beside some of the new prompts' rows."""
        with self._lock:
            running = self._admit()
            ready = [(slot, job) for slot, job in running if job.tokens and slot.missing(job) == 1]
            # Short prompts go first, and do not wait for the whole of a long one.
            behind = sorted((pair for pair in running if pair not in ready), key=lambda p: p[0].missing(p[1]))
            paced = bool(ready) and seconds <= SHORT_RUN
            if paced and self._step_seconds is None:
                behind = []  # a pause is measured in plain steps, so one is timed first
            batch = self._engine.plan.batch
            steps = (
                1 if behind or len(ready) > batch else self._run_length([job for _, job in ready], seconds)
            )
            # The last of the ready jobs share a call with the prompts, if that leaves room for one.
            while len(ready) >= (batch if behind else 1):
                self._call(self._parts(ready[:batch], batch, steps), steps)
                del ready[:batch]
            if behind:
                self._step_with_prompts(ready, behind, paced)

    def redecode(self, job: Job) -> None:
        """Advance a job by one token with the stateless graph, which needs no slot."""
        with self._lock, _failing([job]), _timed([job]):
            _take(job, int(self._engine.redecode(job.prompt + job.tokens)[-1]))

    def logits(self, tokens: Sequence[int]) -> np.ndarray:
        with self._lock:
            self.reserve(1)
            # If every slot is busy, the job whose slot this takes prefills again.
            slot = min(self._prefixes.slots, key=lambda s: (bool(s.job and not s.job.done), s.last_used))
            self._prefixes.cut(slot, 0)
            return self._engine.logits(sequence_rows(tokens, slot.index))

    def _admit(self) -> list[tuple[Slot, Job]]:
        """Returns the jobs that can go on."""
        self.reserve(1)
        while self._prefixes.free_slots() and self._waiting:
            if not (job := self._waiting.popleft()).done:
                self._prefixes.seat(job)
        seated = [(slot, slot.job) for slot in self._prefixes.slots if slot.job]
        for slot, _ in seated:  # the last call may have gone further than the job did
            self._prefixes.cut(slot, len(slot.cached))
        return [pair for pair in seated if not self._prefixes.is_waiting(*pair)]

    def _step_with_prompts(
        self, ready: list[tuple[Slot, Job]], behind: list[tuple[Slot, Job]], paced: bool
    ) -> None:
        started, room = time.perf_counter(), self._engine.chunk - len(ready)
        allowed = min(room, self._prompt_rows) if paced else room
        slot, job = behind[0]
        if job.reads and not job.tokens:
            self._call(self._parts(ready, len(ready)), 1)
            taken = self._read(slot, job, allowed)
        else:
            plain = [pair for pair in behind if pair[1].tokens or not pair[1].reads]
            parts = self._parts([*ready, *plain][: self._engine.plan.batch], len(ready) + allowed)
            self._call(parts, 1)
            taken = sum(len(part.rows) for part in parts) - len(ready)
        if paced and self._step_seconds:
            # Erring short at first, as the call's fixed cost is counted against the rows.
            fitting = int(taken * _PAUSE_STEPS * self._step_seconds / (time.perf_counter() - started))
            if taken >= allowed or fitting < taken:
                self._prompt_rows = max(fitting, _LEAST_PROMPT_ROWS)

    def _parts(self, jobs: list[tuple[Slot, Job]], room: int, steps: int = 1) -> list[_Part]:
        """The next rows of each job in turn, up to `room` in all. A job with no memory for them fails."""
        parts = []
        for slot, job in jobs:
            known, count = (
                len(slot.cached),
                self._prefixes.room_before_mark(slot, min(slot.missing(job), room)),
            )
            if count:
                with _failing([job]):
                    if steps > 1:
                        self._engine.slots.mark(slot.index, "call")
                    self._make_room(slot, known, known + count + steps - 1)
                    rows = sequence_rows(_tokens_from(job, known, count), slot.index, known)
                    parts.append(_Part(slot, job, rows, count == slot.missing(job)))
                    room -= count
        return parts

    def _make_room(self, slot: Slot, start: int, end: int) -> None:
        while True:
            try:
                return self._engine.slots.prepare(slot.index, start, end)
            except DeviceMemoryError:
                if not self._prefixes.forget_one():
                    raise

    def _call(self, parts: list[_Part], steps: int) -> None:
        jobs, choosing = [part.job for part in parts], [part for part in parts if part.completes]
        rows = [row for part in parts for row in part.rows[: len(part.rows) - part.completes]]
        rows += [part.rows[-1] for part in choosing]
        plain, started = all(job.tokens for job in jobs) and len(rows) == len(choosing), time.perf_counter()
        with _failing(jobs), _timed(jobs):
            runs = []
            if choosing:
                choices = [_choice(part.job) for part in choosing]
                stop = next((job.end_tokens for job in jobs if job.end_tokens), ())
                runs = choose(self._engine, rows, choices, steps, stop)
            elif rows:
                self._engine.prefill(rows)
            for part in parts:
                if not part.completes:
                    part.slot.cached += [row.token for row in part.rows]
            for part, run in zip(choosing, runs, strict=True):
                with _failing([part.job]):
                    _accept(part, run)
            if plain and runs:
                self._step_seconds = (time.perf_counter() - started) / len(runs[0])

    def _read(self, slot: Slot, job: Job, room: int) -> int:
        """Hand the job some rows of its prompt, and return their count."""
        parts = self._parts([(slot, job)], room)
        for part in parts:
            with _failing([job]), _timed([job]):
                values = (self._engine.logits if job.reads == "logits" else self._engine.hidden)(part.rows)
                job.read(part.rows[0].position, values)
                if part.completes and not job.done:
                    _accept(part, [choose_on_host(values[-1], _choice(job))])
                else:
                    slot.cached += [row.token for row in part.rows]
        return sum(len(part.rows) for part in parts)

    def _run_length(self, jobs: list[Job], seconds: float) -> int:
        if any(job.mask() is not None for job in jobs):
            return 1
        if any(job.options.stop for job in jobs):  # the steps after a stop string are wasted
            seconds = min(seconds, SHORT_RUN)
        return max(
            1, min([int(seconds / (self._step_seconds or LONG_RUN)), *(job.remaining for job in jobs)])
        )


def _choice(job: Job) -> Choice:
    return Choice(job.sampler, job.mask(), job.options.logprobs)


def _tokens_from(job: Job, start: int, count: int) -> list[int]:
    """Of its prompt and its answer, joined."""
    first = max(start - len(job.prompt), 0)
    return (job.prompt[start : start + count] + job.tokens[first : first + count])[:count]


def _accept(part: _Part, run: list[Chosen]) -> None:
    slot, job, given = part.slot, part.job, [row.token for row in part.rows]
    for index, (token, logprob) in enumerate(run):
        # The module went on from its own token, knowing of no mask and of no forced tokens.
        if job.done or (index and (slot.missing(job) > 1 or job.mask() is not None)):
            return
        if token == abi.NOT_FINITE:
            raise not_finite()
        # A job takes its token before the slot records the input, so an interrupt in between loses nothing.
        _take(job, token, logprob)
        slot.cached += given
        given = [token]


def _take(job: Job, token: int, logprob: TokenLogprob | None = None) -> None:
    before = len(job.tokens)
    job.accept(token, logprob)
    if before:  # forced tokens count, and so does an end token, which the job does not keep
        job.timings.decode_tokens += max(len(job.tokens) - before, 1)


@contextmanager
def _timed(jobs: list[Job]) -> Iterator[None]:
    """Prefill gives a job's first token."""
    started, counts = time.perf_counter(), [len(job.tokens) for job in jobs]
    yield
    elapsed = time.perf_counter() - started
    for job, before in zip(jobs, counts, strict=True):
        if before:
            job.timings.decode_seconds += elapsed
        else:
            job.timings.prefill_seconds += elapsed


@contextmanager
def _failing(jobs: list[Job]) -> Iterator[None]:
    """A failed call ends the jobs that were in it, and no others."""
    try:
        yield
    except KilnError as error:
        for job in jobs:
            job.error = error
