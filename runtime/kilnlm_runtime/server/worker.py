"""The thread that runs the model, and hands each request's progress to the event loop."""

import asyncio
import logging
import threading
from typing import NamedTuple

from kilnlm_runtime.batcher import Batcher
from kilnlm_runtime.job import Job
from kilnlm_runtime.results import TokenLogprob
from kilnlm_runtime.server.replies import Refusal

_log = logging.getLogger(__name__)


class Progress(NamedTuple):
    text: str
    logprobs: list[TokenLogprob]
    done: bool


class Ticket:
    """Made in the event loop, which then reads `progress`."""

    def __init__(self, job: Job, streaming: bool) -> None:
        self.job, self._streaming = job, streaming
        self.progress: asyncio.Queue[Progress] = asyncio.Queue()
        self._loop, self._reported = asyncio.get_running_loop(), 0

    def report(self, done: bool) -> None:
        if self._streaming or done:
            news = Progress(self.job.take_text(), self.job.logprobs[self._reported :], done)
            self._reported += len(news.logprobs)
            if any(news):
                self._loop.call_soon_threadsafe(self.progress.put_nowait, news)


class Worker:
    def __init__(self, batcher: Batcher, slots: int, queue: int) -> None:
        batcher.reserve(slots)
        self.slots, self._capacity = slots, slots + queue
        self._batcher = batcher
        self._tickets: list[Ticket] = []
        self._changed = threading.Condition()
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="kilnlm-model", daemon=True)

    @property
    def load(self) -> int:
        """The requests that are running or waiting."""
        return len(self._tickets)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Ends the requests that are left with an error, after the step in progress."""
        with self._changed:
            self._stopping = True
            self._changed.notify()
        self._thread.join()

    def check_room(self) -> None:
        if self._stopping:
            raise _shutting_down()
        if self.load >= self._capacity:
            raise Refusal(429, "queue_full", "The server's queue is full. Try again shortly.")

    def submit(self, job: Job, streaming: bool) -> Ticket:
        with self._changed:
            self.check_room()
            self._tickets.append(ticket := Ticket(job, streaming))
            self._batcher.add(job)
            self._changed.notify()
        return ticket

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._tickets or self._stopping)
                if self._stopping:
                    return self._report(failure=_shutting_down())
            try:
                self._batcher.step()
            except Exception as error:  # a defect: it must not leave every later request hanging
                _log.exception("A step failed.")
                self._report(failure=error)
            else:
                self._report()

    def _report(self, failure: Exception | None = None) -> None:
        with self._changed:
            for ticket in list(self._tickets):
                if failure and not ticket.job.done:
                    ticket.job.error = failure
                if done := ticket.job.done:
                    self._tickets.remove(ticket)
                    self._batcher.withdraw(ticket.job)
                ticket.report(done)


def _shutting_down() -> Refusal:
    return Refusal(503, "shutting_down", "The server is shutting down. Try again when it is back.")
