"""A loaded bundle: what `kilnlm.load` returns. `docs/python.md` lists the options that its methods take."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from kilnlm_runtime.batcher import LONG_RUN, SHORT_RUN, Batcher
from kilnlm_runtime.bundle import Bundle
from kilnlm_runtime.errors import UsageError
from kilnlm_runtime.job import Job
from kilnlm_runtime.manifest import Graph
from kilnlm_runtime.options import Options, checked_options
from kilnlm_runtime.prompts import JobMaker, Prompt, token_ids
from kilnlm_runtime.results import Result
from kilnlm_runtime.tokenizer import SCORES_FILE, TEMPLATE_FILE, TOKENIZER_FILE, Message, Tokenizer


class Stream(Iterator[str]):
    """Pieces of text, as they come. Closing it, or dropping it, ends the generation."""

    def __init__(self, job: Job, advance: Callable[[], None]) -> None:
        self._job, self._advance = job, advance

    def __next__(self) -> str:
        while True:
            done = self._job.done  # read first, since another thread's step may end the job at any time
            if text := self._job.take_text():
                return text
            if done:
                if self._job.error:
                    raise self._job.error
                raise StopIteration
            self._advance()

    @property
    def result(self) -> Result | None:
        """The whole result, once the generation has finished."""
        return self._job.result() if self._job.finish_reason else None

    def close(self) -> None:
        self._job.cancelled = True

    __del__ = close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Model:
    """Threads may share one. Their calls take turns."""

    def __init__(
        self, bundle: Bundle | str | os.PathLike[str], target: str | None = None, threads: int | None = None
    ) -> None:
        self.bundle = bundle if isinstance(bundle, Bundle) else Bundle(bundle)
        manifest = self.bundle.manifest
        self.engine = self.bundle.engine(target, threads)
        self.bundle.check_hashes(TOKENIZER_FILE, *manifest.files.keys() & {SCORES_FILE, TEMPLATE_FILE})
        self.tokenizer = Tokenizer.load(self.bundle.path, manifest.tokenizer)
        self._jobs = JobMaker(manifest, self.tokenizer)
        self._batcher = Batcher(self.engine)

    def generate(
        self,
        prompt: Prompt,
        max_tokens: int | None = 64,
        mode: Graph | None = None,
        ignore_eos: bool = False,
        **options: Any,
    ) -> Result:
        """Continue a text, or a list of token ids."""
        return self.generate_batch([prompt], max_tokens, mode, ignore_eos, **options)[0]

    def stream(
        self,
        prompt: Prompt,
        max_tokens: int | None = 64,
        mode: Graph | None = None,
        ignore_eos: bool = False,
        **options: Any,
    ) -> Stream:
        """As `generate`, but the text comes in pieces."""
        options |= {"max_tokens": max_tokens, "mode": mode, "ignore_eos": ignore_eos}
        return self._stream(self._jobs.for_prompt(prompt, checked_options(options)))

    def generate_batch(
        self,
        prompts: Iterable[Prompt],
        max_tokens: int | None = 64,
        mode: Graph | None = None,
        ignore_eos: bool = False,
        **options: Any,
    ) -> list[Result]:
        """As `generate` for each prompt, with up to eight of them in every step."""
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise UsageError("`generate_batch` takes a list of prompts. For one prompt, call `generate`.")
        options |= {"max_tokens": max_tokens, "mode": mode, "ignore_eos": ignore_eos}
        checked = checked_options(options)
        return self._run([self._jobs.for_prompt(prompt, checked) for prompt in prompts])

    def chat(self, messages: Sequence[Message], max_tokens: int | None = None, **options: Any) -> Result:
        """The assistant's next turn. Only the part of the conversation that is new gets prefilled."""
        return self._run([self._turn(messages, max_tokens, options)])[0]

    def stream_chat(
        self, messages: Sequence[Message], max_tokens: int | None = None, **options: Any
    ) -> Stream:
        """As `chat`, but the text comes in pieces."""
        return self._stream(self._turn(messages, max_tokens, options))

    def logits(self, tokens: Iterable[int]) -> np.ndarray:
        """Float32 [len(tokens), vocab], from the compiled module."""
        self._jobs.mode(Options(mode="kv"))
        return self._batcher.logits(token_ids(tokens))

    def _turn(self, messages: Sequence[Message], max_tokens: int | None, options: dict[str, Any]) -> Job:
        variables = options.pop("template_variables", None) or {}
        checked = checked_options({"reuse_prefix": True, **options, "max_tokens": max_tokens})
        return self._jobs.for_chat(messages, checked, variables)

    def _run(self, jobs: list[Job]) -> list[Result]:
        try:
            self._start(jobs)
            for job in jobs:
                while not job.done:
                    self._advance(job, LONG_RUN)
                if job.error:
                    raise job.error
        finally:
            for job in jobs:
                job.cancelled = True
        return [job.result() for job in jobs]

    def _stream(self, job: Job) -> Stream:
        self._start([job])
        return Stream(job, lambda: self._advance(job, SHORT_RUN))

    def _start(self, jobs: list[Job]) -> None:
        cached = [job for job in jobs if self._jobs.mode(job.options) == "kv"]
        self._batcher.reserve(len(cached))
        for job in cached:
            self._batcher.add(job)

    def _advance(self, job: Job, seconds: float) -> None:
        if self._jobs.mode(job.options) == "kv":
            self._batcher.step(seconds)
        else:
            self._batcher.redecode(job)
