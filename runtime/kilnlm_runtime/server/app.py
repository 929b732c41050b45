"""The HTTP routes."""

import asyncio
import hmac
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing

import msgspec
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from kilnlm_runtime.errors import KilnError
from kilnlm_runtime.server.monitor import CLIENT_GONE, Monitor
from kilnlm_runtime.server.protocol import ROUTES
from kilnlm_runtime.server.protocol.replies import Tally, event
from kilnlm_runtime.server.protocol.requests import Json
from kilnlm_runtime.server.refusals import Refusal, as_refusal
from kilnlm_runtime.server.service import LastEvents, Output, Service, Whole

BODY_SECONDS = 60  # a client that stalls while sending is dropped after this long
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class Api:
    def __init__(self, service: Service, api_key: str | None, max_body: int, origins: Sequence[str]) -> None:
        self._service, self._api_key, self._max_body, self._origins = service, api_key, max_body, origins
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
            app.include_router(guarded)
        for kind in (KilnError, HTTPException, ClientDisconnect):
            app.add_exception_handler(kind, _error_response)
        shared = CORSMiddleware(app, self._origins, ["GET", "POST"], ["*"], expose_headers=["Retry-After"])
        return self.monitor.watch(shared if self._origins else app)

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
            return _Relay(self._service.answer(route, await self._body(request)))

        return answer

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
                    else:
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
