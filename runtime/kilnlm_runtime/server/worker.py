"""The thread that runs the models, and hands each request's progress to the event loop."""

import asyncio
import logging
import threading
from collections import Counter, deque
from collections.abc import Callable
from typing import NamedTuple

from kilnlm_runtime.errors import DeviceMemoryError
from kilnlm_runtime.generation.job import Job
from kilnlm_runtime.generation.results import Part, TokenLogprob
from kilnlm_runtime.model import Model
from kilnlm_runtime.server.refusals import Refusal, shutting_down

_log = logging.getLogger(__name__)


class Progress(NamedTuple):
    choice: int  # which of the request's jobs
    parts: list[Part]
    logprobs: list[TokenLogprob]
    done: bool


class Ticket:
    """One request's jobs. Made in the event loop, which then reads `progress`."""

    def __init__(self, model: Model, jobs: list[Job], streaming: bool) -> None:
        self.model, self.jobs, self._streaming = model, jobs, streaming
        self.progress: asyncio.Queue[Progress] = asyncio.Queue()
        self.was_put_off = False  # for want of memory
        self._loop = asyncio.get_running_loop()
        self._unstarted = deque(range(len(jobs)))
        self._reported: dict[int, int] = {}  # for each job in the batcher, how many log-probabilities

    def cancel(self) -> None:
        for job in self.jobs:
            job.cancelled = True

    def out_of_memory(self) -> list[Job]:
        return [self.jobs[at] for at in self._reported if isinstance(self.jobs[at].error, DeviceMemoryError)]

    def advance(self, most: int) -> bool:
        """Keeps up to `most` jobs in the batcher. Returns whether any is left."""
        batcher = self.model.runner
        for index, reported in list(self._reported.items()):
            job = self.jobs[index]
            if done := job.done:
                del self._reported[index]
                batcher.withdraw(job, self)
            if self._streaming:
                news = Progress(index, job.take_parts(), job.logprobs[reported:], done)
                if not done:
                    self._reported[index] += len(news.logprobs)
                if done or news.parts or news.logprobs:
                    self._send(news)
            elif done:
                self._send(Progress(index, [], [], done))
        while self._unstarted and len(self._reported) < most:
            index = self._unstarted.popleft()
            if self.jobs[index].done:
                self._send(Progress(index, [], [], True))
            else:
                self._reported[index] = 0
                batcher.add(self.jobs[index], self)
        return bool(self._reported)

    def _send(self, news: Progress) -> None:
        if not self.jobs[news.choice].cancelled:
            self._loop.call_soon_threadsafe(self.progress.put_nowait, news)


class Worker:
    """Models take a step each in turn, so no more cores are busy than with one. Each has `slots`."""

    def __init__(self, slots: int, before_step: Callable[[Model], None]) -> None:
        self.slots, self._before_step = slots, before_step
        self._tickets: list[Ticket] = []
        self._paused: set[Model] = set()  # until the others have no work, and their memory can be had
        self._changed = threading.Condition()
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="kilnlm-model", daemon=True)
        self._thread.start()

    @property
    def load(self) -> int:
        """The requests that are running or waiting for a slot."""
        return len(self._tickets)

    @property
    def running(self) -> int:
        return sum(min(count, self.slots) for count in Counter(t.model for t in self._tickets).values())

    def runs(self, model: Model) -> bool:
        return any(ticket.model is model for ticket in self._tickets)

    def is_owed_room(self, model: Model) -> bool:
        return any(ticket.was_put_off and ticket.model is model for ticket in self._tickets)

    def stop(self) -> None:
        """Ends the requests that are left with an error, after the step in progress."""
        with self._changed:
            self._stopping = True
            self._changed.notify()
        self._thread.join()

    def submit(self, ticket: Ticket) -> None:
        with self._changed:
            if self._stopping:
                raise shutting_down()
            if ticket.advance(self.slots):
                self._tickets.append(ticket)
                self._changed.notify()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._tickets or self._stopping)
                if self._stopping:
                    return self._report(self._tickets, shutting_down())
                if not self._unpaused():
                    self._paused.clear()
                model = self._unpaused()[0]
            self._step(model)

    def _unpaused(self) -> list[Model]:
        return [ticket.model for ticket in self._tickets if ticket.model not in self._paused]

    def _make_way(self, model: Model) -> None:
        """A model that has run out of memory beside another waits for that one. Alone, its answer fails."""
        gpu = model.module.device.is_gpu
        if not any(other is not model and other.module.device.is_gpu == gpu for other in self._unpaused()):
            return
        short = [(t, job) for t in self._tickets if t.model is model for job in t.out_of_memory()]
        if short and not model.encoder:
            model.batcher.vacate()
        for ticket, job in short:
            job.error, ticket.was_put_off = None, True
            model.runner.add(job, ticket)
            self._paused.add(model)

    def _step(self, model: Model) -> None:
        failure = None
        try:
            self._before_step(model)
            model.runner.step()
            self._make_way(model)
        except Exception:  # a defect: it must not leave every later request hanging
            _log.exception("A step failed.")
            failure = Refusal(500, None, "The model failed. The server's log has the cause.")
        with self._changed:
            self._report([ticket for ticket in self._tickets if ticket.model is model], failure)

    def _report(self, tickets: list[Ticket], failure: Exception | None) -> None:
        """Those that are left go to the back."""
        if failure:
            for job in (job for ticket in tickets for job in ticket.jobs if not job.done):
                job.error = failure
        left = [ticket for ticket in tickets if ticket.advance(self.slots)]
        self._tickets = [ticket for ticket in self._tickets if ticket not in tickets] + left
