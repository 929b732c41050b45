"""What completions and chat completions have in common."""

import time
import uuid
from abc import abstractmethod
from typing import Annotated, Any, ClassVar

import msgspec
from msgspec import Meta

from kilnlm_runtime.generation.job import Job
from kilnlm_runtime.generation.options import Alternatives
from kilnlm_runtime.server.protocol.fields import Json
from kilnlm_runtime.server.protocol.replies import StreamedReply
from kilnlm_runtime.server.protocol.requests import GenerationBody, ResponseFormat, Served
from kilnlm_runtime.server.protocol.wires import event
from kilnlm_runtime.server.worker import Progress


class ChoicesBody(GenerationBody):
    n: Annotated[int, Meta(ge=1, le=128)] = 1
    n_probs: Alternatives = 0
    response_format: ResponseFormat | None = None
    tools: list[Any] = msgspec.field(default_factory=list)
    tool_choice: Any = None
    parallel_tool_calls: bool = True


class ChoicesReply(StreamedReply):
    ID_PREFIX: ClassVar[str]
    WHOLE: ClassVar[str]
    CHUNK: ClassVar[str]

    def __init__(self, served: Served, jobs: list[Job], body: ChoicesBody) -> None:
        super().__init__(served, jobs, body.n)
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
