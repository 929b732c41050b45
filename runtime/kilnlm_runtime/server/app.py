"""The HTTP routes."""

import asyncio
import string
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from pathlib import Path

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
from kilnlm_runtime.server.protocol import ROUTES, llama
from kilnlm_runtime.server.protocol.fields import Json, decoded
from kilnlm_runtime.server.protocol.ollama import models as ollama
from kilnlm_runtime.server.protocol.openai import models as openai
from kilnlm_runtime.server.protocol.replies import Tally
from kilnlm_runtime.server.protocol.wires import wire_of
from kilnlm_runtime.server.refusals import Refusal, as_refusal, too_large
from kilnlm_runtime.server.service import LastEvents, Output, Query, Service, Whole
from kilnlm_runtime.server.stored import STORING_ROUTES, Store

BODY_SECONDS = 60  # a client that stalls while sending is dropped after this long
_TEXT_BYTES, _IMAGE_BYTES = 1 << 21, 1 << 25  # the default limits of a body
_BASE64 = (string.ascii_letters + string.digits + "+/").encode()
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_PAGE = {
    "/": ("index.html", "text/html"),
    "/chat.css": ("chat.css", "text/css"),
    **{f"/{name}": (name, "text/javascript") for name in ("chat.js", "images.js", "markdown.js")},
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-cache",
}


class Api:
    def __init__(self, service: Service, access: Access, max_body: int | None) -> None:
        self._service, self._access, self._catalog = service, access, service.catalog
        sees = any(card.manifest.vision for card in self._catalog.cards)
        self._max_body = max_body or (_IMAGE_BYTES if sees else _TEXT_BYTES)
        self._max_text = max_body or _TEXT_BYTES
        self._store = Store(service, self._max_body)
        self.monitor = Monitor()

    def app(self) -> ASGIApp:
        app = FastAPI(openapi_url=None)
        for prefix in ("/v1", ""):  # llama.cpp's clients use both
            app.get(f"{prefix}/health")(self._health)
            guarded = APIRouter(prefix=prefix, dependencies=[Depends(self._authorise)])
            guarded.get("/metrics")(self._metrics)
            guarded.get("/models")(self._models)
            guarded.get("/models/{name:path}")(self._model)
            guarded.get("/props")(self._props)
            guarded.get("/api/version")(self._version)
            guarded.get("/api/tags")(self._tags)
            guarded.get("/api/ps")(self._running)
            guarded.post("/api/show")(self._show)
            guarded.post("/api/pull")(self._pull)
            for route in ROUTES:
                guarded.post(route)(self._answerer(route))
            for route in STORING_ROUTES:
                guarded.api_route(f"{route}/{{id}}", methods=["GET", "DELETE"])(self._recaller(route))
            app.include_router(guarded)
        for route, (name, media_type) in _PAGE.items():
            app.api_route(route, methods=["GET", "HEAD"])(_page_file(name, media_type))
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
                return await _refused(scope, refusal)(scope, receive, send)
            await app(scope, receive, send)

        return screened

    async def _authorise(self, request: Request) -> None:
        self._access.check_key(request.headers)

    async def _health(self) -> Response:
        return _json({"status": "ok", **(await self._service.load())._asdict()})

    async def _metrics(self) -> Response:
        return Response(self.monitor.metrics(await self._service.load()), media_type=CONTENT_TYPE_LATEST)

    async def _models(self) -> Response:
        return _json(openai.listing(self._catalog.cards))

    async def _model(self, name: str) -> Response:
        return _json(openai.described(self._catalog.named(name)))

    async def _props(self, model: str | None = None) -> Response:
        card = self._catalog.answering(model)
        return _json(await asyncio.to_thread(llama.props, card, self._service.settings.slots))

    async def _version(self) -> Response:
        return _json({"version": ollama.VERSION})

    async def _tags(self) -> Response:
        return _json({"models": list(map(ollama.listed, self._catalog.cards))})

    async def _running(self) -> Response:
        loaded = (await self._service.residences()).items()
        return _json({"models": [ollama.running(self._catalog.named(name), each) for name, each in loaded]})

    async def _show(self, request: Request) -> Response:
        fields = decoded(await self._body(request))
        card = self._catalog.answering(fields.get("model") or fields.get("name"))
        return _json(await asyncio.to_thread(ollama.shown, card))

    async def _pull(self) -> Response:
        raise Refusal(
            403, None, "This server downloads nothing. Run `kilnlm pull MODEL`, and start it again."
        )

    def _answerer(self, route: str) -> Callable[[Request], Awaitable[Response]]:
        async def answer(request: Request) -> Response:
            query = Query(route, await self._body(request), credential(request.headers))
            return _Relay(self._store.answer(query), route)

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
        # The room for images is not for millions of small values, whose parsing would stall every stream.
        if len(body) > self._max_text and len(body.translate(None, _BASE64)) > self._max_text:
            raise too_large(self._max_text, "The body, without its images,")
        return bytes(body)


class _Relay(Response):
    """Sends an answer, and cancels it at whatever stage if the client hangs up."""

    def __init__(self, answer: AsyncGenerator[Output], route: str) -> None:
        super().__init__()
        self._answer, self._wire, self._streaming = answer, wire_of(route), False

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
            whole, ending = _refused(scope, refusal), self._wire.frame(self._wire.error(refusal))
        await (self._stream(send, ending, more=False) if self._streaming else whole(scope, receive, send))

    async def _stream(self, send: Send, events: bytes, more: bool) -> None:
        if not self._streaming:
            self._streaming = True
            headers = Headers(
                {"content-type": f"{self._wire.stream_type}; charset=utf-8", "cache-control": "no-cache"}
            )
            await send({"type": "http.response.start", "status": 200, "headers": headers.raw})
        await send({"type": "http.response.body", "body": events, "more_body": more})


def _page_file(name: str, kind: str) -> Callable[[], Awaitable[Response]]:
    async def send() -> Response:
        return Response(content, headers=_PAGE_HEADERS, media_type=kind)

    content = (Path(__file__).with_name("page") / name).read_bytes()
    return send


def _json(content: Json, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, _HEADERS.get(status), "application/json")


def _refused(scope: Scope, refusal: Refusal) -> Response:
    return _json(wire_of(scope["path"]).error(refusal), refusal.status)


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=CLIENT_GONE)
    if isinstance(error, HTTPException):
        error = Refusal(
            error.status_code, None, f"{error.detail}: {request.method} {request.scope['path']!r}."
        )
    return _refused(request.scope, as_refusal(error))
