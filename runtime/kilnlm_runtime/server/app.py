"""The HTTP routes."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing

import msgspec
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from kilnlm_runtime.errors import KilnError
from kilnlm_runtime.server.callers import Access, credential
from kilnlm_runtime.server.monitor import CLIENT_GONE, Monitor
from kilnlm_runtime.server.protocol import ROUTES
from kilnlm_runtime.server.protocol.fields import Json
from kilnlm_runtime.server.protocol.replies import Tally, event
from kilnlm_runtime.server.refusals import Refusal, as_refusal, too_large
from kilnlm_runtime.server.service import LastEvents, Output, Query, Service, Whole
from kilnlm_runtime.server.stored import STORING_ROUTES, Store

BODY_SECONDS = 60  # a client that stalls while sending is dropped after this long
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class Api:
    def __init__(self, service: Service, access: Access, max_body: int) -> None:
        self._service, self._access, self._max_body = service, access, max_body
        self._store = Store(service, max_body)
        self._card = {
            "id": service.name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "kilnlm",
        }
        self.monitor = Monitor()

    def app(self) -> ASGIApp:
        app = FastAPI(openapi_url=None)
        for prefix in ("/v1", ""):  # llama.cpp's clients use both
            app.get(f"{prefix}/health")(self._health)
            guarded = APIRouter(prefix=prefix, dependencies=[Depends(self._authorise)])
            guarded.get("/metrics")(self._metrics)
            guarded.get("/models")(self._models)
            guarded.get("/models/{name:path}")(self._model)
            for route in ROUTES:
                guarded.post(route)(self._answerer(route))
            for route in STORING_ROUTES:
                guarded.api_route(f"{route}/{{id}}", methods=["GET", "DELETE"])(self._recaller(route))
            app.include_router(guarded)
        for kind in (KilnError, HTTPException, ClientDisconnect):
            app.add_exception_handler(kind, _error_response)
        origins = self._access.origins
        shared = CORSMiddleware(
            app, origins, ["GET", "POST", "DELETE"], ["*"], expose_headers=["Retry-After"]
        )
        return self.monitor.watch(self._screened(shared if origins else app))

    def _screened(self, app: ASGIApp) -> ASGIApp:
        async def screened(scope: Scope, receive: Receive, send: Send) -> None:
            try:
                self._access.check_source(Headers(scope=scope))
            except Refusal as refusal:
                return await _json(refusal.content(), refusal.status)(scope, receive, send)
            await app(scope, receive, send)

        return screened

    async def _authorise(self, request: Request) -> None:
        self._access.check_key(request.headers)

    async def _health(self) -> Response:
        return _json({"status": "ok", **(await self._service.load())._asdict()})

    async def _metrics(self) -> Response:
        return Response(self.monitor.metrics(await self._service.load()), media_type=CONTENT_TYPE_LATEST)

    async def _models(self) -> Response:
        return _json({"object": "list", "data": [self._card]})

    async def _model(self, name: str) -> Response:
        if name != (own := self._service.name):
            raise Refusal(404, "model_not_found", f"There is no such model. This server has {own!r}.")
        return _json(self._card)

    def _answerer(self, route: str) -> Callable[[Request], Awaitable[Response]]:
        async def answer(request: Request) -> Response:
            query = Query(route, await self._body(request), credential(request.headers))
            return _Relay(self._store.answer(query))

        return answer

    def _recaller(self, route: str) -> Callable[[Request, str], Awaitable[Response]]:
        async def recall(request: Request, id: str) -> Response:
            key = credential(request.headers), route, id
            if request.method == "DELETE":
                return _json(self._store.delete(*key))
            return Response(self._store.get(*key), media_type="application/json")

        return recall

    async def _body(self, request: Request) -> bytes:
        limit = self._max_body
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large(limit)
        body = bytearray()
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for piece in request.stream():
                    body += piece
                    if len(body) > limit:
                        raise too_large(limit)
        except TimeoutError:
            raise Refusal(408, "request_timeout", "The body did not arrive in time. Send it again.") from None
        return bytes(body)


class _Relay(Response):
    """Sends an answer, and cancels it at whatever stage if the client hangs up."""

    def __init__(self, answer: AsyncGenerator[Output]) -> None:
        super().__init__()
        self._answer, self._streaming = answer, False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with asyncio.TaskGroup() as tasks:
            relay = tasks.create_task(self._relay(scope, receive, send))
            while (await receive())["type"] != "http.disconnect":  # it also comes once the reply is complete
                pass
            relay.cancel()

    async def _relay(self, scope: Scope, receive: Receive, send: Send) -> None:
        ending = b""
        try:
            async with aclosing(self._answer) as outputs:
                async for output in outputs:
                    if isinstance(output, Tally):
                        scope["state"]["tally"] = output
                    elif isinstance(output, Whole):
                        whole = Response(output.json, media_type="application/json")
                    elif isinstance(output, LastEvents):
                        ending = output.events
                    elif isinstance(output, bytes):
                        await self._stream(send, output, more=True)
        except Exception as error:
            refusal = scope["state"]["refusal"] = as_refusal(error)
            whole, ending = _json(refusal.content(), refusal.status), event(refusal.content())
        await (self._stream(send, ending, more=False) if self._streaming else whole(scope, receive, send))

    async def _stream(self, send: Send, events: bytes, more: bool) -> None:
        if not self._streaming:
            self._streaming = True
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await send({"type": "http.response.body", "body": events, "more_body": more})


def _json(content: Json, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, _HEADERS.get(status), "application/json")


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=CLIENT_GONE)
    if isinstance(error, HTTPException):
        error = Refusal(
            error.status_code, None, f"{error.detail}: {request.method} {request.scope['path']!r}."
        )
    refusal = as_refusal(error)
    return _json(refusal.content(), refusal.status)
