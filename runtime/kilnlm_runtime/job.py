"""One generation in progress: takes tokens, and decides what text they give and when they end it."""

import time
from collections.abc import Sequence
from typing import Literal

import numpy as np

from kilnlm_runtime.options import Options
from kilnlm_runtime.results import FinishReason, Result, Timings, TokenLogprob
from kilnlm_runtime.sampling import Sampler, log_probabilities
from kilnlm_runtime.tokenizer import Decoder


class Job:
    reads: Literal["logits", "hidden"] | None = None  # what it wants of each of the prompt's rows

    def __init__(
        self,
        prompt: list[int],
        options: Options,
        decoder: Decoder,
        end_tokens: tuple[int, ...],
        room: int,
        started: float,
    ) -> None:
        """`room` is how many new tokens the context can take, and `started` is a `perf_counter` reading."""
        self.prompt, self.options = prompt, options
        self.end_tokens = () if options.ignore_eos else end_tokens
        self.tokens: list[int] = []
        self.logprobs: list[TokenLogprob] = []
        self.timings = Timings(len(prompt))
        self.finish_reason: FinishReason | None = None
        self.error: Exception | None = None
        self.cancelled = False
        self.sampler = Sampler(options, prompt) if options.needs_logits else None
        self._room, self._started = room, started
        self._limit = room if options.max_tokens is None else min(room, options.max_tokens)
        self._decoder, self._stops = decoder, StopStrings(options.stop_strings)
        self._pieces: list[str] = []
        self._taken = 0
        if self._limit == 0:
            self.finish_reason = "length"

    @property
    def done(self) -> bool:
        return self.finish_reason is not None or self.error is not None or self.cancelled

    @property
    def remaining(self) -> int:
        return self._limit - len(self.tokens)

    def mask(self) -> np.ndarray | None:
        """The tokens that may come next, as one bit each in int32 words. None allows them all."""
        return None

    def read(self, start: int, values: np.ndarray) -> None:
        """Takes what `reads` names, for the prompt's rows from `start` on."""
        raise NotImplementedError

    def choose(self, logits: np.ndarray) -> None:
        token = self.sampler(logits) if self.sampler else int(logits.argmax())
        alternatives = self.options.logprobs
        self.accept(token, None if alternatives is None else log_probabilities(logits, token, alternatives))

    def accept(self, token: int, logprob: TokenLogprob | None = None) -> None:
        if not self.tokens:
            self.timings.first_token_seconds = time.perf_counter() - self._started
        if token in self.end_tokens:
            return self._finish("stop")
        self.tokens.append(token)
        if logprob and self.options.logprobs is not None:
            self.logprobs.append(logprob)
        if self.sampler:
            self.sampler.observe(token)
        self._pieces.append(self._stops.add(self._decoder.add(token)))
        if self._stops.found:
            self.finish_reason = "stop"
        elif self.remaining == 0:
            self._finish("length")

    def take_text(self) -> str:
        """The text that has become final since the last call."""
        start, self._taken = self._taken, len(self._pieces)
        return "".join(self._pieces[start : self._taken])

    def result(self) -> Result:
        if self.error:
            raise self.error
        assert self.finish_reason, "the job has not finished"
        wanted = self.options.max_tokens
        return Result(
            text="".join(self._pieces),
            tokens=self.tokens,
            finish_reason=self.finish_reason,
            timings=self.timings,
            prompt_tokens=self.prompt,
            logprobs=None if self.options.logprobs is None else self.logprobs,
            context_full=self.finish_reason == "length" and (wanted is None or wanted > self._room),
        )

    def _finish(self, reason: FinishReason) -> None:
        self._pieces.append(self._stops.add(self._decoder.finish()) + self._stops.held)
        self.finish_reason = "stop" if self._stops.found else reason


class StopStrings:
    """Passes text through up to the first stop string, holding back whatever may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._beginnings = {stop[:size] for stop in stops for size in range(1, len(stop))}
        self.held, self.found = "", False

    def add(self, text: str) -> str:
        if not self._stops:
            return text
        text = self.held + text
        # The one that ends first wins, so that the answer does not depend on how tokens cut the text.
        if matches := [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.held, self.found = "", True
            return text[: min(matches)[1]]
        free = next((at for at in range(len(text)) if text[at:] in self._beginnings), len(text))
        self.held = text[free:]
        return text[:free]
