"""Calls into one compiled module, in terms of token ids and cache slots. Not thread-safe."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from kilnlm_runtime import abi
from kilnlm_runtime.device import LoadedModule
from kilnlm_runtime.errors import (
    ContextFullError,
    DeviceError,
    DeviceMemoryError,
    NumericalError,
    PromptError,
    UsageError,
)
from kilnlm_runtime.manifest import Plan


class Row(NamedTuple):
    token: int
    slot: int
    position: int


def sequence_rows(tokens: Sequence[int], slot: int = 0, start: int = 0) -> list[Row]:
    return [Row(token, slot, start + offset) for offset, token in enumerate(tokens)]


class Engine:
    """Checks every id, slot and position, and splits long calls into chunks."""

    def __init__(self, module: LoadedModule, plan: Plan, vocab: int, context: int, seq: int) -> None:
        self.module, self.plan = module, plan
        self.vocab, self.context, self.seq = vocab, context, seq
        self.slots = 0
        self.chunk = plan.chunk  # the most rows in one call
        self._lean = False
        self._state: Any = None
        self._stop_lists: dict[tuple[int, ...], Any] = {}

    def reserve(self, slots: int) -> bool:
        """Make room for `slots` sequences. Returns True if that took a new cache, which is empty."""
        if slots <= self.slots:
            return False
        self._state, self.slots = None, 0  # let go of the old one first
        self._state = self._new_state(slots)
        self.slots = slots
        return True

    def prefill(self, rows: Sequence[Row]) -> int:
        """Add rows to the cache, and return the last one's greedy successor."""
        for chunk in self._chunks(rows):
            (token,) = self._step("prefill", chunk)
        return int(self._checked(self.module.download(token))[0])

    def logits(self, rows: Sequence[Row], last: int | None = None) -> np.ndarray:
        """Add rows to the cache, and return float32 logits for the `last` of them (by default, all)."""
        skip = 0 if last is None else len(rows) - last
        chunks = self._chunks(rows)
        logits = np.empty((len(rows) - skip, self.vocab), np.float32)  # a whole context's can take gigabytes
        for chunk in chunks:
            if skip >= chunk.shape[1]:
                self._step("prefill", chunk)
            else:
                piece = self.module.download(self._step("logits", chunk, max(skip, 0))[0])
                if not np.isfinite(piece).all():
                    raise _failure(piece.view(np.int32))  # TIMED_OUT, read as a float, is a NaN
                if len(piece) == len(logits):
                    return piece
                logits[max(-skip, 0) :][: len(piece)] = piece
            skip -= chunk.shape[1]
        return logits

    def decode(
        self,
        rows: Sequence[Row],
        steps: int = 1,
        stop: Sequence[int] = (),
        records: Sequence[np.ndarray] = (),
    ) -> np.ndarray:
        """Tokens as [steps taken, rows]. It ends early once any row gives a token in `stop`.

        They are greedy, unless each row has a sampling record, which needs the `sample` entry point.
        """
        if len({row.slot for row in rows}) != len(rows) or len(rows) > abi.MAX_BATCH or steps < 1:
            raise UsageError(
                f"Decode at least one step of at most {abi.MAX_BATCH} rows, each in its own slot."
            )
        (chunk,) = self._chunks(rows, steps)
        stop = tuple(stop)
        if stop not in self._stop_lists:
            self._stop_lists[stop] = self.module.upload(np.array(abi.stop_list(stop)))
        arguments = [steps, self._stop_lists[stop]]
        if records:
            table = np.zeros((len(rows), max(map(len, records))), np.int32)
            for line, record in zip(table, records, strict=True):
                line[: len(record)] = record
            arguments.append(self.module.upload(table))
        tokens = self.module.download(self._step("sample" if records else "decode", chunk, *arguments)[0])
        return self._checked(tokens[tokens[:, 0] != abi.NO_TOKEN])

    def redecode(self, tokens: Sequence[int]) -> np.ndarray:
        """The greedy successor of each prefix of `tokens`, with no cache."""
        self._check_tokens(tokens)
        if len(tokens) > self.seq:
            raise ContextFullError(
                f"{len(tokens)} tokens do not fit the redecode graph's {self.seq} positions. "
                "Use the kv mode, or export with a larger --seq."
            )
        padded = np.zeros((1, self.seq), np.int32)
        padded[0, : len(tokens)] = tokens
        successors = self._call("redecode", self.module.upload(padded))
        return self._checked(self.module.download(successors)[: len(tokens)])

    def residual(self, rows: Sequence[Row], ops: int) -> np.ndarray:
        """The residual stream after the step's first `ops` ops."""
        chunks = self._chunks(rows)
        return np.concatenate([self.module.download(self._step("residual", c, ops)[0]) for c in chunks])

    def profile(self, rows: Sequence[Row]) -> np.ndarray:
        """Clock ticks spent in each op of the step."""
        return np.sum([self.module.download(self._step("profile", c)[0]) for c in self._chunks(rows)], 0)

    def _new_state(self, slots: int) -> Any:
        if not self._lean:
            try:
                return self._call("new_state", slots)
            except DeviceMemoryError:
                if "new_lean_state" not in self.plan.entry_points:
                    raise
        state = self._call("new_lean_state", slots)
        if not self._lean:
            self._lean, self.chunk = True, abi.MAX_BATCH
            warnings.warn(
                "The GPU has no room for the GEMMs' scratch memory, so prompts take the slower direct "
                "kernels. Free some memory, and load the bundle again.",
                stacklevel=2,
            )
        return state

    def _step(self, name: str, chunk: np.ndarray, *arguments: Any) -> list[Any]:
        *results, self._state = self._call(name, self.module.upload(chunk), *arguments, self._state)
        return results

    def _call(self, name: str, *arguments: Any) -> Any:
        if name not in self.plan.entry_points:
            graph = "redecode" if name == "redecode" else "kv"
            raise UsageError(
                f"This bundle has no `{name}` entry point. Export it with --graph {graph} and custom kernels."
            )
        return self.module.call(name, *arguments)

    def _chunks(self, rows: Sequence[Row], steps: int = 1) -> list[np.ndarray]:
        self._check_tokens([row.token for row in rows])
        self.reserve(1)
        for _, slot, position in rows:
            if not 0 <= slot < self.slots or position < 0:
                raise UsageError(f"Slot {slot}, position {position} is outside the cache. Reserve the slot.")
            if position + steps > self.context:
                raise ContextFullError(
                    f"The tokens do not fit the bundle's context of {self.context}. "
                    "Use fewer, or export with a larger --context."
                )
        columns, size = np.array(rows, np.int32).T, self.chunk
        return [np.ascontiguousarray(columns[:, start : start + size]) for start in range(0, len(rows), size)]

    def _check_tokens(self, tokens: Sequence[int]) -> None:
        if len(tokens) == 0:
            raise PromptError("The prompt is empty. Give at least one token.")
        for token in tokens:
            if not 0 <= token < self.vocab:
                raise PromptError(f"Token id {token} is out of range. Use ids from 0 to {self.vocab - 1}.")

    @staticmethod
    def _checked(tokens: np.ndarray) -> np.ndarray:
        if tokens.min() < 0:
            raise _failure(tokens)
        return tokens


def _failure(codes: np.ndarray) -> DeviceError | NumericalError:
    if (codes == abi.TIMED_OUT).any():
        return DeviceError(
            "The GPU kernel gave up waiting for its other blocks, which happens when another program "
            "holds part of the GPU. Try again, or export with one dispatch for each op (docs/cuda.md)."
        )
    return NumericalError(
        "The model's logits are not finite: a weight is NaN or infinite, or a value overflowed. "
        "Run `kilnlm verify` on the bundle, or export it with --cache-type f32."
    )
