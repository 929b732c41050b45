"""What replies have in common. Each is written from one stream: the `Progress` of its jobs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
import numpy as np

from kilnlm_runtime.generation.job import Job
from kilnlm_runtime.generation.options import OptionError
from kilnlm_runtime.generation.prompt_rows import Embedding
from kilnlm_runtime.generation.prompts import Prompt
from kilnlm_runtime.generation.results import PartKind, TokenLogprob
from kilnlm_runtime.server.protocol.fields import Json
from kilnlm_runtime.server.protocol.requests import Served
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

    def __init__(self, served: Served, jobs: list[Job], copies: int = 1) -> None:
        self.jobs, self._copies = jobs, copies
        self._name, self._tokenizer = served.name, served.model.tokenizer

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


class Ready(Reply):
    """One that needs no job."""

    def __init__(self, served: Served, content: Json) -> None:
        super().__init__(served, [])
        self._content = content

    def whole(self) -> Json:
        return self._content


class Embeddings(Reply):
    def __init__(
        self,
        served: Served,
        texts: Sequence[Prompt],
        dimensions: int | None,
        written: Callable[[list[np.ndarray], int], Json],
        truncate: bool = False,
        prompt_name: str | None = None,
    ) -> None:
        """`written` gets the vectors, and how many tokens the texts have."""
        width = served.model.width
        if dimensions is not None and not 1 <= dimensions <= width:
            raise OptionError(f"`dimensions` can be from 1 to {width} with this model.", "dimensions")
        super().__init__(served, served.model.jobs.for_embeddings(texts, served.check, truncate, prompt_name))
        self._dimensions, self._written = dimensions, written

    def whole(self) -> Json:
        vectors = [job.rows.vector(self._dimensions) for job in self.jobs if isinstance(job.rows, Embedding)]
        return self._written(vectors, self.tally().prompt_tokens)


class StreamedReply(Reply):
    """It comes as events, if the request asked for that."""

    streaming: bool

    def opening(self) -> bytes:
        return b""

    @abstractmethod
    def events(self, news: Progress) -> bytes: ...

    @abstractmethod
    def closing(self) -> bytes: ...

    def _logprobs(self, entries: Sequence[TokenLogprob]) -> list[Json]:
        def scored(token: int, logprob: float) -> Json:
            spelling = self._tokenizer.token_bytes(token, special=True)
            return {"token": self._token_name(token), "logprob": logprob, "bytes": list(spelling)}

        return [
            scored(entry.token, entry.logprob) | {"top_logprobs": [scored(*top) for top in entry.top]}
            for entry in entries
        ]

    def _token_name(self, token: int) -> str:
        return self._tokenizer.token_bytes(token, special=True).decode(errors="backslashreplace")


@dataclass(eq=False)
class Block:
    """A run of reasoning or of text, or one call, whose text is its arguments."""

    kind: PartKind
    name: str  # of a call's tool
    call_id: str
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def arguments(self) -> msgspec.Raw | None:
        """On one line, or None if they were cut short."""
        with suppress(msgspec.DecodeError, RecursionError):
            return msgspec.Raw(msgspec.json.format(self.text, indent=-1))
        return None


class BlockReply(StreamedReply):
    """One answer, in blocks that begin, grow and end."""

    def __init__(self, served: Served, jobs: list[Job], streaming: bool) -> None:
        super().__init__(served, jobs)
        (self._job,), self.streaming = jobs, streaming
        self._blocks: list[Block] = []

    def whole(self) -> Json:
        if not self.streaming:
            self.events(Progress(0, self._job.take_parts(), [], True))
        return self._whole()

    def events(self, news: Progress) -> bytes:
        events, blocks = b"", self._blocks
        for kind, text, id in news.parts:
            if kind != "arguments" and not (blocks and blocks[-1].kind == kind != "call"):
                events += self._end(blocks[-1]) if blocks else b""
                blocks.append(Block(kind, text if kind == "call" else "", id))
                events += self._begin(blocks[-1])
            if kind != "call":
                blocks[-1].pieces.append(text)
                events += self._grow(blocks[-1], text)
        if news.done and self._job.finish_reason and blocks:
            events += self._end_last(blocks[-1])
        return events

    @abstractmethod
    def _whole(self) -> Json: ...

    def _begin(self, block: Block) -> bytes:
        return b""

    @abstractmethod
    def _grow(self, block: Block, text: str) -> bytes: ...

    def _end(self, block: Block) -> bytes:
        return b""

    def _end_last(self, block: Block) -> bytes:
        return self._end(block)
