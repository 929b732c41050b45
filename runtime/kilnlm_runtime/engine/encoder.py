"""Runs an encoder's module. Waiting texts share calls, and a long call is taken a few ops at a time."""

import threading
import time
from collections import deque
from collections.abc import Hashable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from kilnlm_runtime.bundle import abi
from kilnlm_runtime.bundle.manifest import Plan
from kilnlm_runtime.devices.lifetime import Held
from kilnlm_runtime.devices.module import LoadedModule
from kilnlm_runtime.engine.batcher import SHORT_RUN
from kilnlm_runtime.errors import DeviceMemoryError, KilnError, NumericalError
from kilnlm_runtime.generation.job import Job
from kilnlm_runtime.generation.prompt_rows import Encoded


class Text(NamedTuple):
    tokens: Sequence[int]
    second: int = 0  # how many of the last tokens are of the second segment


def encoder_arguments(texts: Sequence[Text]) -> tuple[np.ndarray, np.ndarray]:
    """The `tokens` and `lengths` of the module's entry points."""
    lengths = np.array([len(text.tokens) for text in texts], np.int32)
    tokens = np.zeros((2, lengths.sum()), np.int32)
    tokens[0] = list(chain.from_iterable(text.tokens for text in texts))
    for text, end in zip(texts, lengths.cumsum().tolist(), strict=True):
        tokens[1, end - text.second : end] = 1
    return tokens, lengths


class _Lane:
    """Texts that wait, and the call that is under way."""

    def __init__(self) -> None:
        self.waiting: deque[Job] = deque()
        self.jobs: list[Job] = []
        self.arguments: list[Held] = []
        self.scratch: Held | None = None
        self.rows = self.next_op = 0
        self.op_seconds = 1e-4  # for one row, as last measured

    def take_texts(self) -> list[Text]:
        self.jobs, self.rows, self.next_op = [], 0, 0
        while self.waiting and (not self.jobs or self.rows + len(self.waiting[0].prompt) <= abi.ENCODER_ROWS):
            if not (job := self.waiting.popleft()).done:
                self.jobs.append(job)
                self.rows += len(job.prompt)
        return [Text(job.prompt, _encoded(job).second) for job in self.jobs]


class Encoder:
    """It is to an encoder what `Batcher` is to a decoder. Long texts and short ones take turns."""

    def __init__(self, module: LoadedModule, plan: Plan, context: int) -> None:
        assert plan.encoder
        self.module, self.plan, self.context = module, plan.encoder, context
        self._short, self._long = _Lane(), _Lane()
        self._lanes = deque([self._short, self._long])
        self._lock = threading.Lock()

    @property
    def backed_bytes(self) -> int:
        """Of a long text's scratch, which is its own."""
        return self._long.rows * self.plan.row_bytes if self._long.scratch else 0

    def encode(self, texts: Sequence[Text]) -> np.ndarray:
        """In one call of the entry point that other programs use. Nothing is checked."""
        with self._lock:
            arguments = map(self.module.upload, encoder_arguments(texts))
            return self.module.download(self.module.call("encode", *arguments))

    def reserve(self, count: int) -> None:
        """It has no slots."""

    def add(self, job: Job, request: Hashable = None) -> None:
        (self._short if len(job.prompt) <= abi.ENCODER_ROWS else self._long).waiting.append(job)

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
                        self._advance(lane, seconds)
                    except KilnError as error:
                        for job in lane.jobs:
                            job.error = error.with_traceback(None)
                    return self._retire(lane)

    def close(self) -> None:
        with self._lock:
            for lane in self._lanes:
                lane.arguments, lane.scratch = [], None
            self.module.close()

    def _retire(self, lane: _Lane) -> None:
        if all(job.done for job in lane.jobs):
            lane.jobs, lane.arguments = [], []
            if lane is self._long:
                lane.scratch = None

    def _advance(self, lane: _Lane, seconds: float) -> None:
        if not lane.jobs:
            if not (texts := lane.take_texts()):
                return
            lane.arguments = list(map(self.module.upload, encoder_arguments(texts)))
        lane.scratch = lane.scratch or self._new_scratch(max(lane.rows, abi.ENCODER_ROWS))
        first, started = lane.next_op, time.perf_counter()
        end = min(first + max(int(seconds / (lane.op_seconds * lane.rows)), 1), self.plan.ops)
        lane.next_op = 0  # ops work in place, so after Ctrl-C the call must start again
        result, lane.scratch = self.module.call("encode_ops", *lane.arguments, first, end, lane.scratch)
        measured = (time.perf_counter() - started) / ((end - first) * lane.rows)
        # Ops differ, so a quick one must not let many slow ones follow it.
        lane.op_seconds = max(measured, lane.op_seconds / 2)
        if end < self.plan.ops:
            lane.next_op = end
        else:
            for job, values in zip(lane.jobs, self.module.download(result), strict=True):
                _finish(job, values)

    def _new_scratch(self, rows: int) -> Held:
        if rows > abi.ENCODER_ROWS and (size := rows * self.plan.row_bytes) > self.module.free_memory():
            raise DeviceMemoryError(
                f"A text of {rows} tokens needs {size >> 20}MiB more. Shorten it, or free some memory."
            )
        return self.module.call("new_scratch", rows)


def _encoded(job: Job) -> Encoded:
    assert isinstance(job.rows, Encoded)
    return job.rows


def _finish(job: Job, values: np.ndarray) -> None:
    if np.isfinite(values).all():
        _encoded(job).add(0, values[None])
        job.finish_reason = "length"
    else:
        job.error = NumericalError(
            "The model's result is not finite: a weight is NaN or infinite. Run `kilnlm verify` on it."
        )
