"""One generation in progress: takes tokens, and decides what they give and when they end it."""

import time
from collections.abc import Callable
from functools import cached_property
from itertools import groupby

import numpy as np

from kilnlm_runtime.answers.reader import Reader
from kilnlm_runtime.errors import PromptError
from kilnlm_runtime.generation.options import Options
from kilnlm_runtime.generation.prompt_rows import Embedding, Scores
from kilnlm_runtime.generation.results import FinishReason, Part, PartKind, Result, Timings, TokenLogprob
from kilnlm_runtime.generation.sampling import Sampler
from kilnlm_runtime.images.spans import Span


class Job:
    """Its sampler and its reader exist only while it runs, as thousands of jobs may wait."""

    def __init__(
        self,
        prompt: list[int],
        options: Options,
        new_reader: Callable[[list[Part]], Reader],
        end_tokens: tuple[int, ...],
        room: int,
        started: float,
        rows: Scores | Embedding | None = None,
    ) -> None:
        """`room` is how many new tokens the context can take, and `started` is a `perf_counter` reading."""
        self.prompt, self.options, self.rows = prompt, options, rows
        self.end_tokens = (*options.stop_token_ids, *(() if options.ignore_eos else end_tokens))
        self.reads = rows.reads if rows else None
        self.tokens: list[int] = []
        self.logprobs: list[TokenLogprob] = []
        self.end_logprob: TokenLogprob | None = None  # of the end token
        self.reasoning_tokens = 0
        self.timings = Timings(len(prompt))
        self.finish_reason: FinishReason | None = None
        self.stop_string: str | None = None  # the one that ended the text
        self.error: Exception | None = None
        self.cancelled = False
        self.images: tuple[Span, ...] = ()  # in the prompt's order
        # Jobs share cached text only within a scope, and there only in whole messages or pages.
        self.scope: bytes | None = None
        self._new_reader, self._room, self._started = new_reader, room, started
        self._limit = room if options.max_tokens is None else min(room, options.max_tokens)
        self._parts: list[Part] = []
        self._calls: list[dict[str, object]] = []
        self._parts_taken = self._rows_read = 0
        if self._limit == 0 and not rows:
            self.finish_reason = "length"

    @property
    def done(self) -> bool:
        return self.finish_reason is not None or self.error is not None or self.cancelled

    @property
    def remaining(self) -> int:
        return self._limit - len(self.tokens)

    @cached_property
    def sampler(self) -> Sampler | None:
        return Sampler(self.options, self.prompt) if self.options.needs_sampler else None

    @cached_property
    def _reader(self) -> Reader:
        return self._new_reader(self._parts)

    def mask(self) -> np.ndarray | None:
        """The tokens that may come next, as one bit each in int32 words. None allows them all."""
        try:
            return None if self.done else self._reader.mask()
        except PromptError as error:
            self.error = error
            return None

    def masks_after(self, draft: list[int]) -> list[np.ndarray]:
        """While there is a mask: what it would be after each of these tokens, as far as that is plain."""
        return self._reader.masks_after(draft)

    def read(self, start: int, values: np.ndarray) -> None:
        """Takes what `reads` names, for the prompt's rows from `start` on. Rows may come a second time."""
        assert self.rows and start <= self._rows_read
        new = values[self._rows_read - start : len(self.prompt) - start]
        self.rows.add(self._rows_read, new)
        self._rows_read += len(new)
        if self._rows_read == len(self.prompt) and self._limit == 0:
            self.finish_reason = "length"

    def accept(self, token: int, logprob: TokenLogprob | None = None) -> None:
        """Also appends the tokens that a grammar then forces, unless each needs its log-probability."""
        if self.done:
            return
        if not self.tokens:
            self.timings.first_token_seconds = time.perf_counter() - self._started
        try:
            self._append(token, logprob)
            if self.options.logprobs is None and not self.done:
                for forced in self._reader.forced():
                    if not self.done:
                        self._append(forced, None)
        except PromptError as error:
            self.error = error

    def take_parts(self) -> list[Part]:
        """What has become final since the last call."""
        start, self._parts_taken = self._parts_taken, len(self._parts)
        runs = groupby(self._parts[start : self._parts_taken], lambda part: (part.kind, part.id))
        return [Part(kind, "".join(part.text for part in run), id) for (kind, id), run in runs]

    def result(self) -> Result:
        if self.error:
            raise self.error
        assert self.finish_reason, "the job has not finished"
        wanted = self.options.max_tokens
        return Result(
            text=self._joined("text"),
            tokens=self.tokens,
            finish_reason=self.finish_reason,
            timings=self.timings,
            prompt_tokens=self.prompt,
            logprobs=None if self.options.logprobs is None else self.logprobs,
            context_full=self.finish_reason == "length" and (wanted is None or wanted > self._room),
            reasoning=self._joined("reasoning") or None,
            tool_calls=self._calls,
            prompt_logprobs=self.rows.logprobs if isinstance(self.rows, Scores) else None,
        )

    def _joined(self, kind: PartKind) -> str:
        return "".join(part.text for part in self._parts if part.kind == kind)

    def _append(self, token: int, logprob: TokenLogprob | None) -> None:
        if token in self.end_tokens:
            self.end_logprob = logprob
            return self._finish("stop")
        self.tokens.append(token)
        if logprob and self.options.logprobs is not None:
            self.logprobs.append(logprob)
        if self.sampler:
            self.sampler.observe(token)
        self._reader.add(token)
        self.reasoning_tokens += self._reader.is_reasoning
        if self._reader.stopped or self._reader.complete:
            self._finish("stop")
        elif self.remaining == 0:
            self._finish("length")

    def _finish(self, reason: FinishReason) -> None:
        reader = self._reader
        reader.finish(reason == "stop")
        self._calls, self.stop_string, self.sampler = reader.calls, reader.stop_string, None
        del self._reader
        reason = "stop" if reader.stopped else reason
        self.finish_reason = "tool_calls" if reason == "stop" and reader.calls else reason
