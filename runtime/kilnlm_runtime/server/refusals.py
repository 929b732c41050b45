"""Failures, with their HTTP status."""

import logging

from kilnlm_runtime.errors import ContextFullError, KilnError, PromptError, UsageError
from kilnlm_runtime.generation.options import OptionError

_log = logging.getLogger(__name__)


class Refusal(KilnError):
    def __init__(self, status: int, code: str | None, message: str, param: str | None = None) -> None:
        super().__init__(status, code, message, param)  # all of them, so that it can be pickled
        self.status, self.code, self.message, self.param = status, code, message, param

    def __str__(self) -> str:
        return self.message


def as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, ContextFullError):
        return Refusal(400, "context_length_exceeded", str(error))
    if isinstance(error, UsageError | PromptError):
        return Refusal(400, None, str(error), error.option if isinstance(error, OptionError) else None)
    if isinstance(error, RecursionError):
        return Refusal(400, None, "The body is nested too deeply. Flatten it.")
    if isinstance(error, KilnError):
        return Refusal(500, None, str(error))
    _log.error("A request failed.", exc_info=error)
    return Refusal(500, None, "The server failed on this request. Its log has the cause.")


def shutting_down() -> Refusal:
    return Refusal(503, "shutting_down", "The server is shutting down. Try again when it is back.")


def too_large(limit: int, what: str = "The body") -> Refusal:
    return Refusal(
        413, "request_too_large", f"{what} is over the server's limit of {limit} bytes. Send less."
    )


def queue_full() -> Refusal:
    return Refusal(429, "queue_full", "The server's queue is full. Try again shortly.")
