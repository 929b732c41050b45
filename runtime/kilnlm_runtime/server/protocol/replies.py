"""What replies have in common."""

import time
import uuid
from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import msgspec

from kilnlm_runtime.generation.job import Job
from kilnlm_runtime.model import Model
from kilnlm_runtime.server.protocol.fields import Json
from kilnlm_runtime.server.protocol.requests import ChoicesBody
from kilnlm_runtime.server.worker import Progress


class Tally(NamedTuple):
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    first_token_seconds: float = 0.0


class Reply(ABC):
    """`copies` jobs in a row have the same prompt, which counts once."""

    stored = False  # whether the client may name it later

    def __init__(self, model: Model, jobs: list[Job], copies: int = 1) -> None:
        self.jobs, self._copies = jobs, copies
        self._name, self._tokenizer = model.bundle.manifest.model.name, model.tokenizer

    @abstractmethod
    def whole(self) -> Json: ...

    def tally(self) -> Tally:
        firsts = [job.timings for job in self.jobs[:: self._copies]]
        return Tally(
            sum(timings.prompt_tokens for timings in firsts),
            sum(timings.cached_tokens for timings in firsts),
            sum(len(job.tokens) for job in self.jobs),
            sum(job.timings.drafted_tokens for job in self.jobs),
            sum(job.timings.accepted_tokens for job in self.jobs),
            firsts[0].first_token_seconds if firsts else 0.0,
        )


class StreamedReply(Reply):
    """It comes as server-sent events, if the request asked for that."""

    streaming: bool

    @abstractmethod
    def opening(self) -> bytes: ...

    @abstractmethod
    def events(self, news: Progress) -> bytes: ...

    @abstractmethod
    def closing(self) -> bytes: ...


class ChoicesReply(StreamedReply):
    """A completion or a chat completion."""

    ID_PREFIX: ClassVar[str]
    WHOLE: ClassVar[str]
    CHUNK: ClassVar[str]

    def __init__(self, model: Model, jobs: list[Job], body: ChoicesBody) -> None:
        super().__init__(model, jobs, body.n)
        self.streaming, self._include_usage = body.stream, body.stream_options.include_usage
        self._head = {
            "id": self.ID_PREFIX + uuid.uuid4().hex,
            "created": int(time.time()),
            "model": self._name,
        }

    def whole(self) -> Json:
        choices = [
            {"index": index, **self._content(index), "finish_reason": job.finish_reason}
            for index, job in enumerate(self.jobs)
        ]
        return self._head | {"object": self.WHOLE, "choices": choices, "usage": self._usage()}

    def opening(self) -> bytes:
        return b""

    def events(self, news: Progress) -> bytes:
        reason = self.jobs[news.choice].finish_reason if news.done else None
        events = [self._chunk(news.choice, delta) for delta in self._deltas(news)]
        if reason:
            events.append(self._chunk(news.choice, self._no_delta(), reason))
        return b"".join(events)

    def closing(self) -> bytes:
        usage = self._head | {"object": self.CHUNK, "choices": [], "usage": self._usage()}
        return (event(usage) if self._include_usage else b"") + b"data: [DONE]\n\n"

    @abstractmethod
    def _content(self, choice: int) -> Json: ...

    @abstractmethod
    def _deltas(self, news: Progress) -> list[Json]: ...

    @abstractmethod
    def _no_delta(self) -> Json: ...

    def _chunk(self, index: int, delta: Json, reason: str | None = None) -> bytes:
        choice = {"index": index, "logprobs": None, **delta, "finish_reason": reason}
        no_usage = {"usage": None} if self._include_usage else {}
        return event(self._head | {"object": self.CHUNK, "choices": [choice]} | no_usage)

    def _usage(self) -> Json:
        tally = self.tally()
        return {
            "prompt_tokens": tally.prompt_tokens,
            "completion_tokens": tally.completion_tokens,
            "total_tokens": tally.prompt_tokens + tally.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": tally.cached_tokens},
            "completion_tokens_details": {
                "reasoning_tokens": sum(job.reasoning_tokens for job in self.jobs),
                "accepted_prediction_tokens": tally.accepted_tokens,
                "rejected_prediction_tokens": tally.drafted_tokens - tally.accepted_tokens,
            },
        }

    def _token_name(self, token: int) -> str:
        return self._tokenizer.token_bytes(token, special=True).decode(errors="backslashreplace")


def event(content: Json) -> bytes:
    return b"data: " + msgspec.json.encode(content) + b"\n\n"
