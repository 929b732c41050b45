"""The one decode loop. Single prompts, streams, batches and the server all run their jobs through it."""

import threading
import time
import weakref
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from kilnlm_runtime.bundle import abi
from kilnlm_runtime.bundle.abi import Arithmetic
from kilnlm_runtime.bundle.manifest import Plan
from kilnlm_runtime.engine.choosing import Choice, Chosen, choose, choose_on_host
from kilnlm_runtime.engine.engine import Engine, Row, not_finite, sequence_rows
from kilnlm_runtime.engine.scheduler import Running, Scheduler
from kilnlm_runtime.engine.speculation.costs import StepCosts
from kilnlm_runtime.engine.speculation.speculator import Speculator
from kilnlm_runtime.errors import DeviceMemoryError, KilnError
from kilnlm_runtime.generation.job import Job
from kilnlm_runtime.generation.results import TokenLogprob

# A call has a fixed cost, so decoding takes several steps in each: about this many seconds' worth.
SHORT_RUN = 0.025  # when somebody reads the text as it comes
LONG_RUN = 0.25  # otherwise; still soon enough to notice Ctrl-C
IDLE_SECONDS = 5.0  # after which memory is given back
_LEAST_PROMPT_ROWS = 8  # fewer would take no less time
_PAUSE_STEPS = 5.5  # how long a step with prompts in it may take, in plain steps, while others are read


class _Part(NamedTuple):
    """One job's rows in a call."""

    running: Running
    rows: list[Row]
    completes: bool  # whether the last of them gives the job's next token
    draft: list[int]

    @property
    def job(self) -> Job:
        return self.running.job

    @property
    def is_answer(self) -> bool:
        return self.rows[0].position >= len(self.job.prompt)

    def asking_rows(self) -> list[Row]:
        """Those whose tokens are chosen: the last, if it completes the job's text, and the draft's."""
        _, slot, position = last = self.rows[-1]
        return [last, *sequence_rows(self.draft, slot, position + 1)] if self.completes else []


class Batcher:
    """Jobs join and leave between steps. Any thread may add a job, cancel one or take a step."""

    def __init__(
        self, engine: Engine, control_tokens: Collection[int], draft_engine: Engine | None = None
    ) -> None:
        self._engine, self._scheduler = engine, Scheduler(engine, control_tokens)
        self._engines = [engine, draft_engine] if draft_engine else [engine]
        self._lock = threading.RLock()
        self._costs = StepCosts()
        self._speculator = Speculator(engine, self._costs, draft_engine)
        self._prompt_rows = _LEAST_PROMPT_ROWS  # that fit a pause
        self._last_step: float | None = None

    def reserve(self, count: int) -> None:
        """Let `count` jobs run at once, or as many as the module takes."""
        with self._lock:
            self._engine.reserve(min(count, abi.MAX_SLOTS))

    def add(self, job: Job, request: Hashable = None) -> None:
        """Requests get even shares of the slots. By default a job is a request of its own."""
        self._scheduler.arriving.append((job, request or job))

    def withdraw(self, job: Job, request: Hashable) -> None:
        """Let go of a cancelled job now, if it is still waiting, and not when its turn comes."""
        with self._lock:
            self._scheduler.withdraw(job, request)

    def step(self, seconds: float = SHORT_RUN) -> None:
        """Advance the running jobs: by a run of tokens, or by one beside some of the new prompts' rows."""
        with self._lock:
            self._begin()
            try:
                self._step(self._scheduler.admit(), seconds)
            except DeviceMemoryError as error:
                if not self._scheduler.make_room():
                    for alone in self._scheduler.running:
                        alone.job.error = error.with_traceback(None)

    def redecode(self, job: Job) -> None:
        """Advance a job by one token with the stateless graph, which needs no slot."""
        with self._lock, _failing([job]), _timed([job]):
            _take(job, int(self._engine.redecode(job.prompt + job.tokens)[-1]))

    def logits(self, tokens: Sequence[int]) -> np.ndarray:
        with self._lock:
            self._begin()
            slot, slots = self._scheduler.free_slot(), self._engine.slots
            try:
                return self._engine.logits(sequence_rows(tokens, slot))
            finally:
                slots.keep(slot, 0)

    def rest(self) -> None:
        """If there has been no step for a while, give memory back."""
        if not self._lock.acquire(blocking=False):
            return
        try:
            if time.monotonic() - (self._last_step or 0) >= IDLE_SECONDS and self._engine.slots.count:
                self._scheduler.retire()
                self._scheduler.give_back()
        finally:
            self._lock.release()

    def close(self) -> None:
        with self._lock:
            for engine in self._engines:
                engine.close()
            self._scheduler = Scheduler(self._engine, ())

    def _begin(self) -> None:
        self.reserve(1)
        if self._last_step is None:
            self._engine.slots.evict = self._scheduler.prefixes.evict
            threading.Thread(target=_watch, args=[weakref.ref(self)], name="kilnlm-idle", daemon=True).start()
        self._last_step = time.monotonic()

    def _step(self, running: list[Running], seconds: float) -> None:
        ready = [each for each in running if each.job.tokens and each.missing == 1]
        # Short prompts go first, and do not wait for the whole of a long one.
        behind = sorted((each for each in running if each not in ready), key=lambda each: each.missing)
        batch = self._engine.plan.batch
        paced = bool(ready) and seconds <= SHORT_RUN
        plain_seconds = self._costs.plain(min(len(ready), batch))
        if paced and plain_seconds is None:
            behind = []  # a pause is measured in plain steps, so one is timed first
        if not behind and len(ready) <= batch:
            return self._decode(ready, seconds)
        while len(ready) >= (batch if behind else 1):  # the rest share a call with the prompts
            self._call(self._parts(ready[:batch], batch))
            del ready[:batch]
        if behind:
            self._step_with_prompts(
                ready, behind, _PAUSE_STEPS * plain_seconds if paced and plain_seconds else None
            )

    def _decode(self, ready: list[Running], seconds: float) -> None:
        jobs = [each.job for each in ready]
        most = min(map(self._scheduler.steps_allowed, ready), default=1)
        drafts: list[list[int]] = [[] for _ in ready]
        # The fastest sums for a larger batch follow its count of rows, which drafts would change.
        if len(ready) <= (self._engine.plan.answer_rows or len(ready)):
            with _failing(jobs), _timed(jobs):
                drafts = [draft[: most - 1] for draft in self._speculator.drafts(ready)]
        if ready := [each for each in ready if not each.job.done]:
            steps = 1 if any(drafts) else min(self._run_length(jobs, seconds), most)
            self._call(self._parts(ready, len(ready), steps, dict(zip(jobs, drafts, strict=True))), steps)

    def _step_with_prompts(self, ready: list[Running], behind: list[Running], pause: float | None) -> None:
        """`pause` is how many seconds it should take."""
        started, room = time.perf_counter(), self._engine.plan.chunk - len(ready)
        allowed = min(room, self._prompt_rows) if pause else room
        if behind[0].job.reads and not behind[0].job.tokens:
            self._call(self._parts(ready, len(ready)))
            taken = self._read(behind[0], allowed)
        else:
            plain = [each for each in behind if each.job.tokens or not each.job.reads]
            parts = self._parts([*ready, *plain][: self._engine.plan.batch], len(ready) + allowed)
            self._call(parts)
            taken = sum(len(part.rows) for part in parts) - len(ready)
        if pause:
            # Erring short at first, as the call's fixed cost is counted against the rows.
            fitting = int(taken * pause / (time.perf_counter() - started))
            if fitting > 2 * _LEAST_PROMPT_ROWS:  # kernels work in tiles, and one more row may cost a tile
                fitting -= fitting % _LEAST_PROMPT_ROWS
            if taken >= allowed or fitting < taken:
                self._prompt_rows = max(fitting, _LEAST_PROMPT_ROWS)

    def _parts(
        self, jobs: list[Running], room: int, steps: int = 1, drafts: Mapping[Job, list[int]] = {}
    ) -> list[_Part]:
        """The next rows of each job in turn, up to `room` in all."""
        parts = []
        for running in jobs:
            job, slot, known = running.job, running.slot, len(running.cached)
            if count := self._scheduler.rows_allowed(running, room):
                draft = drafts.get(job, [])
                if steps > 1 or draft:  # the call may go further than the job does
                    self._engine.slots.mark(slot)
                self._engine.slots.prepare(slot, known, known + count + len(draft) + steps - 1)
                rows = sequence_rows(_tokens_from(job, known, count), slot, known)
                parts.append(_Part(running, rows, count == running.missing, draft))
                room -= count
        return parts

    def _call(self, parts: list[_Part], steps: int = 1) -> None:
        decoding = all(part.job.tokens and part.completes and len(part.rows) == 1 for part in parts)
        seconds = []
        for arithmetic, own in _by_arithmetic(parts, self._engine.plan):
            with self._engine.using(arithmetic):
                seconds.append(self._call_together(own, steps))
        if decoding and seconds and all(seconds):
            self._costs.record(len(parts), sum(len(part.draft) for part in parts), sum(seconds))

    def _call_together(self, parts: list[_Part], steps: int) -> float:
        """Returns the seconds for each step, or 0 if none gave tokens."""
        jobs, started, seconds = [part.job for part in parts], time.perf_counter(), 0.0
        with _failing(jobs), _timed(jobs):
            choices = [_choices(part) for part in parts]
            rows = [row for part in parts for row in part.rows[: len(part.rows) - part.completes]]
            rows += [row for part in parts for row in part.asking_rows()]
            runs = []
            if any(choices):
                stop = next((job.end_tokens for job in jobs if job.end_tokens), ())
                runs = choose(self._engine, rows, [choice for own in choices for choice in own], steps, stop)
                seconds = (time.perf_counter() - started) / len(runs[0])
            elif rows:
                self._engine.prefill(rows)
            for part, own in zip(parts, choices, strict=True):
                with _failing([part.job]):
                    _accept(part, [chosen for run in runs[: len(own)] for chosen in run], own)
                del runs[: len(own)]
        return seconds

    def _read(self, running: Running, room: int) -> int:
        """Hand the job some rows of its prompt, and return their count."""
        job, parts = running.job, self._parts([running], room)
        compute = self._engine.logits if job.reads == "logits" else self._engine.hidden
        for part in parts:
            with _failing([job]), _timed([job]):
                with self._engine.using(Arithmetic.AS_PROMPT if running.seeded else Arithmetic.FASTEST):
                    values = compute(part.rows)
                job.read(part.rows[0].position, values)
                choices = [] if job.done else _choices(part)
                _accept(part, [choose_on_host(values[-1], choice) for choice in choices], choices)
        return sum(len(part.rows) for part in parts)

    def _run_length(self, jobs: list[Job], seconds: float) -> int:
        if any(job.mask() is not None or (job.sampler and job.sampler.forgets) for job in jobs):
            return 1
        if any(job.options.stop for job in jobs):  # the steps after a stop string are wasted
            seconds = min(seconds, SHORT_RUN)
        most = [int(seconds / (self._costs.plain(len(jobs)) or LONG_RUN)), *(job.remaining for job in jobs)]
        if any(map(self._speculator.applies, jobs)):
            most.append(self._speculator.patience(len(jobs)))
        return max(1, min(most))


def _watch(batcher: "weakref.ref[Batcher]") -> None:
    """It holds the batcher only for moments, as one that it held at exit would never be freed."""
    while True:
        time.sleep(IDLE_SECONDS)
        if not (alive := batcher()):
            return
        alive.rest()
        del alive


def _by_arithmetic(parts: list[_Part], plan: Plan) -> list[tuple[Arithmetic, list[_Part]]]:
    """The calls for a step. A job without a seed takes whichever arithmetic spares a call."""
    if len(parts) <= plan.answer_rows and all(p.is_answer and len(p.rows) <= plan.batch for p in parts):
        return [(Arithmetic.AS_ANSWER, parts)]  # so that drafts, and rows that go in again, change nothing
    answers, rest = list[_Part](), list[_Part]()
    for part in parts:
        (answers if part.running.seeded and part.is_answer else rest).append(part)
    other = Arithmetic.AS_PROMPT if any(part.running.seeded for part in rest) else Arithmetic.FASTEST
    return [call for call in ((Arithmetic.AS_ANSWER, answers), (other, rest)) if call[1]]


def _choices(part: _Part) -> list[Choice]:
    """One for each of its asking rows. The draft is cut to what the job's grammar allows."""
    job, draft = part.job, part.draft
    if not part.completes:
        return []
    masks = [job.mask(), *[None] * len(draft)]
    if draft and masks[0] is not None:
        masks[1:] = job.masks_after(draft)
        del draft[len(masks) - 1 :]
    job.timings.drafted_tokens += len(draft)
    return [Choice(job.sampler, mask, job.options.logprobs, draft[:at]) for at, mask in enumerate(masks)]


def _tokens_from(job: Job, start: int, count: int) -> list[int]:
    """Of its prompt and its answer, joined."""
    first = max(start - len(job.prompt), 0)
    return (job.prompt[start : start + count] + job.tokens[first : first + count])[:count]


def _accept(part: _Part, run: list[Chosen], choices: list[Choice]) -> None:
    """`run` is of several steps, or of a draft's rows. A token counts if its row had the one before it."""
    running, job, given = part.running, part.job, [row.token for row in part.rows]
    if not run:
        running.cached += given
    for index, (token, logprob) in enumerate(run):
        if job.done:
            return
        if index:
            unmasked = not part.draft or choices[index].mask is None
            guessed = not part.draft or given == part.draft[index - 1 : index]
            if not guessed or running.missing > 1 or (unmasked and job.mask() is not None):
                return
            job.timings.accepted_tokens += bool(part.draft)
        if token == abi.NOT_FINITE:
            raise not_finite()
        # A job takes its token before the slot records the input, so an interrupt in between loses nothing.
        _take(job, token, logprob)
        running.cached += given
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
    """A failed call ends the jobs that were in it, and no others. A lack of memory is the scheduler's."""
    try:
        yield
    except DeviceMemoryError:
        raise
    except KilnError as error:
        for job in jobs:
            job.error = error
