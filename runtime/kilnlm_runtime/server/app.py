"""The HTTP routes."""

import asyncio
import hmac
import time
from collections.abc import AsyncIterator, Callable

import msgspec
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from kilnlm_runtime.errors import KilnError
from kilnlm_runtime.job import Job
from kilnlm_runtime.prompts import JobMaker
from kilnlm_runtime.server.replies import ChatReply, CompletionReply, Json, Refusal, Reply, error_reply
from kilnlm_runtime.server.requests import Order, read_chat, read_completion
from kilnlm_runtime.server.worker import Ticket, Worker
from kilnlm_runtime.tokenizer import Tokenizer

BODY_SECONDS = 60  # a client that stalls while sending is dropped after this long
_CLIENT_GONE = 499  # nobody reads it; it is what proxies log
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class Api:
    def __init__(
        self,
        name: str,
        tokenizer: Tokenizer,
        jobs: JobMaker,
        worker: Worker,
        api_key: str | None,
        max_body: int,
    ) -> None:
        self._name, self._tokenizer, self._jobs, self._worker = name, tokenizer, jobs, worker
        self._api_key, self._max_body = api_key, max_body
        self._card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "kilnlm"}
        self._watchers: set[asyncio.Task[None]] = set()  # the event loop holds its tasks only weakly

    def app(self) -> FastAPI:
        guarded = APIRouter(prefix="/v1", dependencies=[Depends(self._authorise)])
        guarded.get("/models")(self._models)
        guarded.get("/models/{name:path}")(self._model)
        guarded.post("/completions")(self._completions)
        guarded.post("/chat/completions")(self._chat)
        app = FastAPI(openapi_url=None)
        app.get("/health")(self._health)
        app.include_router(guarded)
        for kind in (KilnError, HTTPException, ClientDisconnect, Exception):
            app.add_exception_handler(kind, _error_response)
        return app

    async def _authorise(self, request: Request) -> None:
        if self._api_key is None:
            return
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(
            key.encode("latin-1"), self._api_key.encode()
        ):
            raise Refusal(
                401, "invalid_api_key", "The API key is missing or wrong. Send it as a Bearer token."
            )

    async def _health(self) -> Response:
        load, slots = self._worker.load, self._worker.slots
        return _json({"status": "ok", "running": min(load, slots), "waiting": max(load - slots, 0)})

    async def _models(self) -> Response:
        return _json({"object": "list", "data": [self._card]})

    async def _model(self, name: str) -> Response:
        if name != self._name:
            raise Refusal(404, "model_not_found", f"There is no such model. This server has {self._name!r}.")
        return _json(self._card)

    async def _completions(self, request: Request) -> Response:
        return await self._answer(request, read_completion, CompletionReply(self._name, self._tokenizer))

    async def _chat(self, request: Request) -> Response:
        return await self._answer(request, read_chat, ChatReply(self._name, self._tokenizer))

    async def _answer(
        self, request: Request, read: Callable[[bytes, JobMaker], Order], reply: Reply
    ) -> Response:
        body = await self._body(request)
        self._worker.check_room()  # before the work of tokenizing
        order = await asyncio.to_thread(read, body, self._jobs)
        ticket = self._worker.submit(order.job, order.stream)
        watcher = asyncio.create_task(_cancel_on_disconnect(request, order.job))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        if order.stream:
            events = _events(ticket, reply, order.include_usage)
            return StreamingResponse(
                events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"}
            )
        await ticket.progress.get()
        if order.job.cancelled:
            raise ClientDisconnect
        return _json(reply.whole(order.job.result()))

    async def _body(self, request: Request) -> bytes:
        limit = self._max_body
        too_large = f"The body is larger than the server's limit of {limit} bytes. Send less."
        if int(request.headers.get("content-length", 0)) > limit:
            raise Refusal(413, "request_too_large", too_large)
        body = bytearray()
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for piece in request.stream():
                    body += piece
                    if len(body) > limit:
                        raise Refusal(413, "request_too_large", too_large)
        except TimeoutError:
            raise Refusal(408, "request_timeout", "The body did not arrive in time. Send it again.") from None
        return bytes(body)


async def _cancel_on_disconnect(request: Request, job: Job) -> None:
    """ASGI also reports a disconnect once the response is complete, so this always ends."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
    job.cancelled = True


async def _events(ticket: Ticket, reply: Reply, include_usage: bool) -> AsyncIterator[bytes]:
    job, done = ticket.job, False
    no_usage = {"usage": None} if include_usage else {}
    for chunk in reply.opening_chunks():
        yield _event(chunk | no_usage)
    while not done:
        text, logprobs, done = await ticket.progress.get()
        if text or logprobs:
            yield _event(reply.chunk(text, logprobs, None) | no_usage)
    if job.error:
        yield _event(error_reply(job.error)[1])
    elif job.finish_reason:
        usage = _event(reply.usage_chunk(job.result())) if include_usage else b""
        yield _event(reply.chunk("", [], job.finish_reason) | no_usage) + usage + b"data: [DONE]\n\n"


def _event(content: Json) -> bytes:
    return b"data: " + msgspec.json.encode(content) + b"\n\n"


def _json(content: Json, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, _HEADERS.get(status), "application/json")


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=_CLIENT_GONE)
    if isinstance(error, HTTPException):
        error = Refusal(
            error.status_code, None, f"{error.detail}: {request.method} {request.scope['path']!r}."
        )
    status, content = error_reply(error)
    return _json(content, status)
