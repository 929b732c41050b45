"""Calls into one compiled module, in terms of token ids and cache slots. Not thread-safe."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from kilnlm_runtime.bundle import abi
from kilnlm_runtime.bundle.manifest import Plan
from kilnlm_runtime.devices.module import LoadedModule
from kilnlm_runtime.engine.slots import Slots
from kilnlm_runtime.errors import (
    ContextFullError,
    DeviceError,
    KilnError,
    NumericalError,
    PromptError,
    UsageError,
)

_NO_LINES = ((-1,),)  # as records, too narrow to be any; as masks, either that or a mask of all


class Row(NamedTuple):
    token: int
    slot: int
    position: int


def sequence_rows(tokens: Sequence[int], slot: int = 0, start: int = 0) -> list[Row]:
    return [Row(token, slot, start + offset) for offset, token in enumerate(tokens)]


class Engine:
    """Checks every id, slot and position, gives them their memory, and splits long calls into chunks."""

    def __init__(
        self, module: LoadedModule, plan: Plan, vocab: int, context: int, seq: int, short_context: int = 0
    ) -> None:
        self.module, self.plan = module, plan
        self.vocab, self.context, self.seq = vocab, context, seq
        self.slots = Slots(module, plan)
        self._constants: dict[tuple, Any] = {}
        # A longer text has other RoPE factors from its start. Its call shows that, or `long_slots` does.
        self.short_context = short_context or 1 << 31
        self.long_slots: set[int] = set()
        self._arithmetic = abi.Arithmetic.FASTEST

    @contextmanager
    def using(self, arithmetic: abi.Arithmetic) -> Iterator[None]:
        """For the calls inside, if the module has a choice."""
        before, self._arithmetic = self._arithmetic, arithmetic if self.plan.answer_rows else self._arithmetic
        try:
            yield
        finally:
            self._arithmetic = before

    def reserve(self, slots: int) -> None:
        """Make room for so many sequences."""
        self._require("new_state")
        self.slots.reserve(slots)

    def close(self) -> None:
        self.slots, self._constants = Slots(self.module, self.plan), {}
        self.module.close()

    def prefill(self, rows: Sequence[Row]) -> int:
        """Add rows to the cache, and return the last one's greedy successor."""
        for chunk in self._chunks(rows):
            token = self._step("prefill", chunk)
        return int(_checked(self.module.download(token))[0])

    def logits(self, rows: Sequence[Row], last: int | None = None, checked: bool = True) -> np.ndarray:
        """Add rows to the cache, and return float32 logits for the `last` of them (by default, all)."""
        return self._floats("logits", rows, last or len(rows), checked)

    def hidden(self, rows: Sequence[Row], last: int | None = None) -> np.ndarray:
        """As `logits`, but what the output matrix would multiply."""
        return self._floats("hidden", rows, last or len(rows), checked=True)

    def decode(
        self,
        rows: Sequence[Row],
        steps: int = 1,
        stop: Sequence[int] = (),
        records: Sequence[np.ndarray] = (),
        checked: bool = True,
    ) -> np.ndarray:
        """Tokens as [steps taken, rows]. It ends early once any row gives a token in `stop`.

        Without a sampling record for each row, they are greedy. Unless `checked`, some may be NOT_FINITE.
        """
        chunk = self._run_of(rows, len(rows), steps, apart=True)
        name, lines = ("sample", [self._lines(records)]) if records else ("decode", [])
        tokens = self.module.download(self._step(name, chunk, steps, self._stop_list(stop), *lines))
        tokens = self._taken(rows, tokens, tokens)
        return _checked(tokens) if checked else _whole(tokens)

    def choose(
        self,
        rows: Sequence[Row],
        last: int,
        steps: int = 1,
        stop: Sequence[int] = (),
        records: Sequence[np.ndarray] = (),
        masks: Sequence[np.ndarray] = (),
        alternatives: int = -1,
    ) -> np.ndarray:
        """The module's `choose` for the `last` rows, as [steps taken, last, words]."""
        chunk = self._run_of(rows, last, steps, apart=steps > 1)
        lines = self._lines(records), self._lines(masks)
        arguments = len(rows) - last, steps, self._stop_list(stop), *lines, alternatives
        words = self.module.download(self._step("choose", chunk, *arguments))
        _whole(words[..., 0])
        return self._taken(rows, words[..., 0], words)

    def redecode(self, tokens: Sequence[int]) -> np.ndarray:
        """The greedy successor of each prefix of `tokens`, with no cache."""
        self._require("redecode")
        self._check_tokens(tokens)
        if len(tokens) > self.seq:
            raise ContextFullError(
                f"{len(tokens)} tokens do not fit the redecode graph's {self.seq} positions. "
                "Use the kv mode, or export with a larger --seq."
            )
        padded = np.zeros((1, self.seq), np.int32)
        padded[0, : len(tokens)] = tokens
        successors = self.slots.call_stateless("redecode", self.module.upload(padded))
        return _checked(self.module.download(successors)[: len(tokens)])

    def residual(self, rows: Sequence[Row], ops: int) -> np.ndarray:
        """The residual stream after the step's first `ops` ops."""
        chunks = self._chunks(rows)
        return np.concatenate([self.module.download(self._step("residual", c, ops)) for c in chunks])

    def profile(self, rows: Sequence[Row]) -> np.ndarray:
        """Clock ticks spent in each op of the step."""
        return np.sum([self.module.download(self._step("profile", c)) for c in self._chunks(rows)], 0)

    def _taken(self, rows: Sequence[Row], tokens: np.ndarray, run: np.ndarray) -> np.ndarray:
        """The part of a run that is of the steps that were taken."""
        taken = int(np.count_nonzero(tokens[:, 0] != abi.NO_TOKEN))
        for row in rows if taken < len(run) else ():
            self.slots.ended(row.slot, row.position + taken)
        return run[:taken]

    def _floats(self, name: str, rows: Sequence[Row], last: int, checked: bool) -> np.ndarray:
        skip, whole = len(rows) - last, np.empty(0, np.float32)
        for chunk in self._chunks(rows):
            if skip >= chunk.shape[1]:
                self._step("prefill", chunk)
            else:
                piece = self.module.download(self._step(name, chunk, max(skip, 0)))
                if not np.isfinite(piece).all():
                    _whole(piece[:, 0].view(np.int32))  # read as a float, an error's token is a NaN
                    if checked:
                        raise not_finite()
                if len(piece) == last:
                    return piece
                if not whole.size:  # filled in place, as a whole context's logits can take gigabytes
                    whole = np.empty((last, piece.shape[1]), np.float32)
                whole[max(-skip, 0) :][: len(piece)] = piece
            skip -= chunk.shape[1]
        return whole

    def _step(self, name: str, chunk: np.ndarray, *arguments: Any) -> Any:
        """Returns the call's first result."""
        self._require(name)
        return self.slots.call(name, self.module.upload(chunk), *arguments)

    def _require(self, name: str) -> None:
        if name not in self.plan.entry_points:
            remedy = f"Export it with --graph {'redecode' if name == 'redecode' else 'kv'} and custom kernels"
            raise UsageError(f"This bundle has no `{name}` entry point. {remedy}.")

    def _stop_list(self, stop: Sequence[int]) -> Any:
        return self._constant(tuple(abi.stop_list(stop)))

    def _lines(self, lines: Sequence[np.ndarray]) -> Any:
        if not lines:
            return self._constant(_NO_LINES)
        table = np.zeros((len(lines), max(map(len, lines))), np.int32)
        for place, line in zip(table, lines, strict=True):
            place[: len(line)] = line
        return self.module.upload(table)

    def _constant(self, values: tuple) -> Any:
        """Uploaded once, while it is in use."""
        if values not in self._constants:
            if len(self._constants) >= 64:  # each request may bring a stop list of its own
                self._constants.clear()
            self._constants[values] = self.module.upload(np.array(values))
        return self._constants[values]

    def _run_of(self, rows: Sequence[Row], last: int, steps: int, apart: bool) -> np.ndarray:
        self.reserve(1)
        if apart and not last == len(rows) == len({row.slot for row in rows}):
            raise UsageError("Rows that decode together need a slot each.")
        if len(rows) > self.plan.chunk or last > self.plan.batch or steps < 1:
            raise UsageError(
                f"Take at least one step of at most {self.plan.chunk} rows, with {self.plan.batch} tokens."
            )
        (chunk,) = self._chunks(rows, steps)
        return chunk

    def _chunks(self, rows: Sequence[Row], steps: int = 1) -> Iterator[np.ndarray]:
        """Each has its memory when it comes."""
        self._check_tokens([row.token for row in rows])
        self.reserve(1)
        columns = np.array([*zip(*rows, strict=True)])  # numpy is slow to read named tuples
        tokens, slots, positions = columns
        if slots.min() < 0 or slots.max() >= self.slots.count or positions.min() < 0:
            raise UsageError("A row's slot or position is outside the cache. Reserve the slot.")
        if positions.max() + steps > self.context:
            raise ContextFullError(
                f"The tokens do not fit the context of {self.context}. Use fewer, or a larger --context."
            )
        if self.short_context < self.context:
            tokens += self.vocab * np.isin(slots, [*self.long_slots, *slots[positions >= self.short_context]])
        for start in range(0, len(rows), self.plan.chunk):
            chunk = np.ascontiguousarray(columns[:, start : start + self.plan.chunk], np.int32)
            _, slots, positions = chunk.tolist()
            first = dict(zip(slots[::-1], positions[::-1], strict=True))
            for slot, position in dict(zip(slots, positions, strict=True)).items():
                self.slots.prepare(slot, first[slot], position + steps)
                self.slots.ended(slot, position + steps)
            if self.module.ngrams and len(slots) > max(len(first), abi.DRAFT_ROWS):
                self.module.ngrams.fetch(chunk[0])
            chunk[1] += self._arithmetic << abi.ARITHMETIC_SHIFT
            yield chunk

    def _check_tokens(self, tokens: Sequence[int]) -> None:
        if len(tokens) == 0:
            raise PromptError("The prompt is empty. Give at least one token.")
        for token in (min(tokens), max(tokens)):
            if not 0 <= token < self.vocab:
                raise PromptError(f"Token id {token} is out of range. Use ids from 0 to {self.vocab - 1}.")


def not_finite() -> KilnError:
    return NumericalError(
        "The model's logits are not finite: a weight is NaN or infinite, or a value overflowed. "
        "Run `kilnlm verify` on the bundle, or export it with --cache-type f32."
    )


def _whole(tokens: np.ndarray) -> np.ndarray:
    """Raises if the call failed as a whole."""
    if (tokens == abi.TIMED_OUT).any():
        raise DeviceError(
            "The GPU kernel gave up waiting for its other blocks, which happens when another program "
            'holds part of the GPU. Try again, or export with a --schedule that uses {"launch": "per_op"}.'
        )
    if (tokens == abi.BAD_ROW).any():
        raise UsageError(
            "The module refused a row's token, slot or position. Give each slot's rows in order."
        )
    return tokens


def _checked(tokens: np.ndarray) -> np.ndarray:
    if tokens.min() < 0:
        _whole(tokens)
        raise not_finite()
    return tokens
