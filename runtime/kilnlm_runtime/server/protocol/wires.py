"""How each protocol frames a stream's events, and words a failure."""

from collections.abc import Callable
from typing import NamedTuple

import msgspec

from kilnlm_runtime.server.protocol.fields import Json
from kilnlm_runtime.server.refusals import Refusal

_ANTHROPIC_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class Wire(NamedTuple):
    stream_type: str
    frame: Callable[[Json], bytes]
    error: Callable[[Refusal], Json]


def wire_of(path: str) -> Wire:
    path = path.removeprefix("/v1")
    if path.startswith("/api/"):
        return Wire("application/x-ndjson", line, lambda refusal: {"error": refusal.message})
    if path.startswith("/messages"):
        return Wire("text/event-stream", named_event, _anthropic_error)
    return Wire("text/event-stream", event, _openai_error)


def line(content: Json) -> bytes:
    return msgspec.json.encode(content) + b"\n"


def event(content: Json) -> bytes:
    return b"data: " + line(content) + b"\n"


def named_event(content: Json) -> bytes:
    return f"event: {content['type']}\n".encode() + event(content)


def _openai_error(refusal: Refusal) -> Json:
    kind = "rate_limit_error" if refusal.status == 429 else "invalid_request_error"
    kind = "server_error" if refusal.status >= 500 else kind
    return {"error": {"message": refusal.message, "type": kind, "param": refusal.param, "code": refusal.code}}


def _anthropic_error(refusal: Refusal) -> Json:
    kind = _ANTHROPIC_ERRORS.get(refusal.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": refusal.message}}
