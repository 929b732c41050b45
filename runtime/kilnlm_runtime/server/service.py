"""Answers requests with one model. It knows nothing of HTTP, so that a replica can run it too."""

import asyncio
import threading
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Protocol

import msgspec

from kilnlm_runtime.generation.options import Options
from kilnlm_runtime.model import Model
from kilnlm_runtime.server.protocol import ROUTES
from kilnlm_runtime.server.protocol.fields import given_fields
from kilnlm_runtime.server.protocol.replies import Reply, StreamedReply, Tally
from kilnlm_runtime.server.protocol.requests import take_scope
from kilnlm_runtime.server.refusals import queue_full, shutting_down
from kilnlm_runtime.server.worker import Ticket, Worker

_LARGE_BODY = 1 << 14  # bytes. Larger requests are read one at a time, beside the small ones


class Query(NamedTuple):
    route: str
    body: bytes
    credential: bytes  # a digest


class Kept(NamedTuple):
    """The whole reply, if the client may name it later."""

    json: bytes


class Whole(NamedTuple):
    json: bytes


class LastEvents(NamedTuple):
    """Clients hang up once they have these, so they go out together with the stream's end."""

    events: bytes


class Load(NamedTuple):
    running: int
    waiting: int


# What an answer consists of: a whole reply, or server-sent events; and before its end, what it took.
Output = Whole | bytes | LastEvents | Tally | Kept


class Service(Protocol):
    name: str

    def answer(self, query: Query) -> AsyncGenerator[Output]:
        """Closing it cancels the request."""

    async def load(self) -> Load: ...

    async def stop(self) -> None:
        """Ends the requests that are left with an error."""


class LocalService:
    """Takes over the model's cache: nothing else may generate with that model."""

    def __init__(self, model: Model, slots: int, queue: int, speculate: bool) -> None:
        model.jobs.mode(Options(mode="kv"))  # refuses a bundle that has no cache
        self.name = model.bundle.manifest.model.name
        self._model, self._capacity = model, slots + queue
        self._worker = Worker(model.batcher, slots)
        self._small, self._large = ThreadPoolExecutor(4, "kilnlm-read"), ThreadPoolExecutor(1, "kilnlm-read")
        self._speculate, self._reading, self._stopping = speculate, 0, False

    async def answer(self, query: Query) -> AsyncGenerator[Output]:
        reply = await self._read(query)
        stream = reply if isinstance(reply, StreamedReply) and reply.streaming else None
        ticket, unfinished = Ticket(reply.jobs, stream is not None), len(reply.jobs)
        try:
            self._worker.submit(ticket)
            if stream:
                yield stream.opening()
            while unfinished:
                news = await ticket.progress.get()
                unfinished -= news.done
                if stream and (events := stream.events(news)):
                    yield events
                if news.done and (error := reply.jobs[news.choice].error):
                    raise error
        finally:
            ticket.cancel()
        yield reply.tally()
        if reply.stored or not stream:
            whole = await asyncio.to_thread(lambda: msgspec.json.encode(reply.whole()))
        if reply.stored:
            yield Kept(whole)
        yield LastEvents(stream.closing()) if stream else Whole(whole)

    async def load(self) -> Load:
        running = min(self._worker.load, self._worker.slots)
        return Load(running, max(self._worker.load + self._reading - running, 0))

    async def stop(self) -> None:
        self._stopping = True
        await asyncio.to_thread(self._worker.stop)

    async def _read(self, query: Query) -> Reply:
        """Parsing, tokenizing and compiling a grammar can be slow, so they take a place in the queue."""
        if self._worker.load + self._reading >= self._capacity:
            raise queue_full()
        abandoned = threading.Event()

        def check() -> None:
            if self._stopping or abandoned.is_set():
                raise shutting_down()

        def read() -> Reply:
            check()
            fields = given_fields(query.body)
            scope = take_scope(fields, query.credential)
            reply = ROUTES[query.route](fields, self._model, check)
            for job in reply.jobs:
                job.scope = scope
                if not self._speculate:
                    job.options = msgspec.structs.replace(job.options, speculate=False)
            return reply

        self._reading += 1
        try:
            return await asyncio.wrap_future(
                (self._large if len(query.body) > _LARGE_BODY else self._small).submit(read)
            )
        finally:
            abandoned.set()
            self._reading -= 1
