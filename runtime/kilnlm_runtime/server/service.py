"""Answers requests with a catalog's models. It knows nothing of HTTP, so that a replica can run it too."""

import asyncio
import threading
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from typing import NamedTuple, Protocol

import msgspec

from kilnlm_runtime.model import Model
from kilnlm_runtime.server.catalog import Catalog
from kilnlm_runtime.server.protocol import ROUTES
from kilnlm_runtime.server.protocol.envelope import Envelope
from kilnlm_runtime.server.protocol.fields import decoded
from kilnlm_runtime.server.protocol.ollama import answers as ollama
from kilnlm_runtime.server.protocol.replies import Reply, StreamedReply, Tally
from kilnlm_runtime.server.protocol.requests import Served, take_scope
from kilnlm_runtime.server.refusals import queue_full, shutting_down
from kilnlm_runtime.server.shelf import Residence, Shelf
from kilnlm_runtime.server.worker import Ticket

_LARGE_BODY = 1 << 14  # bytes. Larger requests are read one at a time, beside the small ones
_IMAGE_SIGNS = (b"base64", b'"images"')  # a small file may have many pixels


class Settings(NamedTuple):
    slots: int
    queue: int
    speculate: bool
    memory: int | None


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


# What an answer consists of: a whole reply, or events; and before its end, what it took.
Output = Whole | bytes | LastEvents | Tally | Kept


class Service(Protocol):
    catalog: Catalog
    settings: Settings

    def answer(self, query: Query) -> AsyncGenerator[Output]:
        """Closing it cancels the request."""

    async def load(self) -> Load: ...

    async def residences(self) -> dict[str, Residence]:
        """Of the models that are loaded, by name."""

    async def stop(self) -> None:
        """Ends the requests that are left with an error."""


class LocalService:
    def __init__(self, catalog: Catalog, settings: Settings) -> None:
        self.catalog, self.settings = catalog, settings
        self._shelf = Shelf(catalog, settings.slots, settings.memory)
        self._worker = self._shelf.worker
        self._small, self._large = ThreadPoolExecutor(4, "kilnlm-read"), ThreadPoolExecutor(1, "kilnlm-read")
        self._reading, self._stopping = 0, False

    async def answer(self, query: Query) -> AsyncGenerator[Output]:
        envelope = Envelope.of(query.body)
        name, stay = self.catalog.answering(envelope.model).name, envelope.seconds_to_stay()
        try:
            if stay == 0 and envelope.is_empty and query.route in ollama.SHAPES:
                yield Whole(msgspec.json.encode(ollama.nothing(query.route, name, "unload")))
                return
            async with aclosing(self._answer(query, name)) as outputs:
                async for output in outputs:
                    yield output
        finally:
            self._shelf.keep(name, stay)

    async def _answer(self, query: Query, name: str) -> AsyncGenerator[Output]:
        reply, ticket = await self._start(query, name)
        stream, unfinished = _streamed(reply), len(reply.jobs)
        try:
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
        running = self._worker.running
        return Load(running, max(self._worker.load + self._reading - running, 0))

    async def residences(self) -> dict[str, Residence]:
        return self._shelf.residences()

    async def stop(self) -> None:
        self._stopping = True
        await asyncio.to_thread(self._worker.stop)

    async def _start(self, query: Query, name: str) -> tuple[Reply, Ticket]:
        """Loading, tokenizing and compiling a grammar can be slow, so they take a place in the queue."""
        if self._worker.load + self._reading >= self.settings.slots + self.settings.queue:
            raise queue_full()
        self._reading += 1
        try:
            async with self._shelf.using(name) as model:
                reply = await self._read(query, name, model)
                self._worker.submit(ticket := Ticket(model, reply.jobs, _streamed(reply) is not None))
                return reply, ticket
        finally:
            self._reading -= 1

    async def _read(self, query: Query, name: str, model: Model) -> Reply:
        abandoned = threading.Event()

        def check() -> None:
            if self._stopping or abandoned.is_set():
                raise shutting_down()

        def read() -> Reply:
            check()
            fields = decoded(query.body)
            scope = take_scope(fields, query.credential)
            reply = ROUTES[query.route](fields, Served(name, model, check))
            for job in reply.jobs:
                job.scope = scope
                if not self.settings.speculate:
                    job.options = msgspec.structs.replace(job.options, speculate=False)
            return reply

        try:
            is_large = len(query.body) > _LARGE_BODY or any(sign in query.body for sign in _IMAGE_SIGNS)
            return await asyncio.wrap_future((self._large if is_large else self._small).submit(read))
        finally:
            abandoned.set()


def _streamed(reply: Reply) -> StreamedReply | None:
    return reply if isinstance(reply, StreamedReply) and reply.streaming else None
