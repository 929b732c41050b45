"""Runs an encoder's module. Waiting texts share calls, and a long call is taken a few ops at a time."""

import threading
from collections import deque
from collections.abc import Hashable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from kilnlm_runtime.bundle.manifest import EncoderPlan, Plan
from kilnlm_runtime.devices.module import LoadedModule
from kilnlm_runtime.engine.batcher import SHORT_RUN
from kilnlm_runtime.engine.op_runner import OpRunner
from kilnlm_runtime.errors import KilnError, NumericalError
from kilnlm_runtime.generation.job import Job
from kilnlm_runtime.generation.prompt_rows import Encoded


class Text(NamedTuple):
    tokens: Sequence[int]
    second: int = 0  # how many of the last tokens are of the second segment


def encoder_arguments(texts: Sequence[Text]) -> tuple[np.ndarray, np.ndarray]:
    """The `tokens` and `lengths` of the module's entry points."""
    lengths = np.array([len(text.tokens) for text in texts], np.int32)
    tokens = np.zeros((2, lengths.sum()), np.int32)
    tokens[0] = np.fromiter(chain.from_iterable(text.tokens for text in texts), np.int32)
    for text, end in zip(texts, lengths.cumsum().tolist(), strict=True):
        tokens[1, end - text.second : end] = 1
    return tokens, lengths


class _Lane:
    """Texts that wait, and the call that is under way."""

    def __init__(self, module: LoadedModule, plan: EncoderPlan) -> None:
        self.waiting: deque[Job] = deque()
        self.jobs: list[Job] = []
        self.runner, self._most, self._begun = OpRunner(module, plan), plan.rows, False

    def advance(self, seconds: float) -> None:
        if not self.jobs:
            self._take_jobs()
        if not self.jobs:
            return
        if not self._begun:
            self.runner.begin(
                encoder_arguments([Text(job.prompt, _encoded(job).second) for job in self.jobs])
            )
            self._begun = True
        if (result := self.runner.advance(seconds)) is not None:
            for job, values, finite in zip(self.jobs, result, np.isfinite(result).all(1), strict=True):
                _finish(job, values, finite)

    def _take_jobs(self) -> None:
        self._begun, rows = False, 0
        while self.waiting and (not self.jobs or rows + len(self.waiting[0].prompt) <= self._most):
            if not (job := self.waiting.popleft()).done:
                self.jobs.append(job)
                rows += len(job.prompt)


class Encoder:
    """It is to an encoder what `Batcher` is to a decoder. Long texts and short ones take turns."""

    def __init__(self, module: LoadedModule, plan: Plan, context: int) -> None:
        assert plan.encoder
        self.module, self.plan, self.context = module, plan.encoder, context
        self._short, self._long = _Lane(module, self.plan), _Lane(module, self.plan)
        self._lanes = deque([self._short, self._long])
        self._lock = threading.Lock()

    @property
    def backed_bytes(self) -> int:
        """Of the scratch that has grown."""
        return self._short.runner.scratch_bytes + self._long.runner.scratch_bytes

    def encode(self, texts: Sequence[Text]) -> np.ndarray:
        """In one call of the entry point that other programs use. Nothing is checked."""
        with self._lock:
            arguments = map(self.module.upload, encoder_arguments(texts))
            return self.module.download(self.module.call("encode", *arguments))

    def reserve(self, count: int) -> None:
        """It has no slots."""

    def add(self, job: Job, request: Hashable = None) -> None:
        (self._short if len(job.prompt) <= self.plan.rows else self._long).waiting.append(job)

    def withdraw(self, job: Job, request: Hashable) -> None:
        """A cancelled job is passed over when its turn comes, but a call under way may hold much memory."""
        with self._lock:
            self._retire(self._long)

    def step(self, seconds: float = SHORT_RUN) -> None:
        with self._lock:
            self._lanes.rotate()
            for lane in self._lanes:
                self._retire(lane)
                if lane.jobs or lane.waiting:
                    try:
                        lane.advance(seconds)
                    except KilnError as error:
                        for job in lane.jobs:
                            job.error = error.with_traceback(None)
                    return self._retire(lane)

    def close(self) -> None:
        with self._lock:
            for lane in self._lanes:
                lane.runner.release()
            self.module.close()

    def _retire(self, lane: _Lane) -> None:
        if all(job.done for job in lane.jobs):
            lane.jobs = []
            if lane is self._long:
                lane.runner.release()


def _encoded(job: Job) -> Encoded:
    assert isinstance(job.rows, Encoded)
    return job.rows


def _finish(job: Job, values: np.ndarray, finite: bool) -> None:
    if finite:
        _encoded(job).add(0, values[None])
        job.finish_reason = "length"
    else:
        job.error = NumericalError(
            "The model's result is not finite: a weight is NaN or infinite. Run `kilnlm verify` on it."
        )
