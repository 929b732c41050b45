"""Writes results and errors in OpenAI's shapes."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from kilnlm_runtime.errors import ContextFullError, KilnError, PromptError, UsageError
from kilnlm_runtime.options import OptionError
from kilnlm_runtime.results import FinishReason, Result, TokenLogprob
from kilnlm_runtime.tokenizer import Tokenizer

Json = dict[str, Any]


class Refusal(KilnError):
    """A failure that has an HTTP status of its own."""

    def __init__(self, status: int, code: str | None, message: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code


def error_reply(error: Exception) -> tuple[int, Json]:
    status, code, message = 500, None, str(error)
    if isinstance(error, Refusal):
        status, code = error.status, error.code
    elif isinstance(error, ContextFullError):
        status, code = 400, "context_length_exceeded"
    elif isinstance(error, UsageError | PromptError):
        status = 400
    elif not isinstance(error, KilnError):
        message = "The server failed on this request. Its log has the cause."
    kind = (
        "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    )
    parameter = error.option if isinstance(error, OptionError) else None
    return status, {"error": {"message": message, "type": kind, "param": parameter, "code": code}}


class Reply(ABC):
    """The reply to one request, whole or in chunks."""

    ID_PREFIX: ClassVar[str]
    WHOLE: ClassVar[str]
    CHUNK: ClassVar[str]

    def __init__(self, model: str, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._head = {"id": self.ID_PREFIX + uuid.uuid4().hex, "created": int(time.time()), "model": model}

    def whole(self, result: Result) -> Json:
        choice = self._choice(self._content(result.text), result.logprobs, result.finish_reason)
        return self._head | {"object": self.WHOLE, "choices": [choice], "usage": _usage(result)}

    def chunk(self, text: str, logprobs: Sequence[TokenLogprob], reason: FinishReason | None) -> Json:
        choice = self._choice(self._delta(text), logprobs or None, reason)
        return self._head | {"object": self.CHUNK, "choices": [choice]}

    def usage_chunk(self, result: Result) -> Json:
        return self._head | {"object": self.CHUNK, "choices": [], "usage": _usage(result)}

    def opening_chunks(self) -> list[Json]:
        return []

    @abstractmethod
    def _content(self, text: str) -> Json: ...

    def _delta(self, text: str) -> Json:
        return self._content(text)

    @abstractmethod
    def _logprobs(self, entries: Sequence[TokenLogprob]) -> Json: ...

    def _choice(self, content: Json, logprobs: Sequence[TokenLogprob] | None, reason: str | None) -> Json:
        listed = None if logprobs is None else self._logprobs(logprobs)
        return {"index": 0, **content, "logprobs": listed, "finish_reason": reason}

    def _name(self, token: int) -> str:
        return self._tokenizer.token_bytes(token, special=True).decode(errors="backslashreplace")


class CompletionReply(Reply):
    ID_PREFIX, WHOLE, CHUNK = "cmpl-", "text_completion", "text_completion"

    def __init__(self, model: str, tokenizer: Tokenizer) -> None:
        super().__init__(model, tokenizer)
        self._decoder, self._offset = tokenizer.decoder(), 0

    def _content(self, text: str) -> Json:
        return {"text": text}

    def _logprobs(self, entries: Sequence[TokenLogprob]) -> Json:
        offsets = []
        for entry in entries:
            offsets.append(self._offset)
            self._offset += len(self._decoder.add(entry.token))
        return {
            "tokens": [self._name(entry.token) for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [{self._name(token): value for token, value in entry.top} for entry in entries],
            "text_offset": offsets,
        }


class ChatReply(Reply):
    ID_PREFIX, WHOLE, CHUNK = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def opening_chunks(self) -> list[Json]:
        choice = self._choice({"delta": {"role": "assistant", "content": ""}}, None, None)
        return [self._head | {"object": self.CHUNK, "choices": [choice]}]

    def _content(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _delta(self, text: str) -> Json:
        return {"delta": {"content": text} if text else {}}

    def _logprobs(self, entries: Sequence[TokenLogprob]) -> Json:
        content = [
            self._entry(entry.token, entry.logprob)
            | {"top_logprobs": [self._entry(*top) for top in entry.top]}
            for entry in entries
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float) -> Json:
        spelling = self._tokenizer.token_bytes(token, special=True)
        return {"token": self._name(token), "logprob": logprob, "bytes": list(spelling)}


def _usage(result: Result) -> Json:
    prompt, completion = len(result.prompt_tokens), len(result.tokens)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": result.timings.cached_tokens},
    }
