"""The float reference: the plain torch model over dequantised weights, held a block of rows at a time."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import gguf
import numpy as np
import torch
from torch import Tensor

from kilnlm_exporter.models import ops
from kilnlm_exporter.models.config import ModelConfig
from kilnlm_exporter.models.model import Transformer
from kilnlm_runtime.bundle.ngrams import NGrams
from kilnlm_runtime.engine.encoder import Text, encoder_arguments
from kilnlm_toolchain.ir.step import Attend, CacheType, Convolve, Embed, Experts, Index, Linear, Op, Route
from kilnlm_toolchain.ir.tensors import Weight, WeightSource, dequantize, row_blocks

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class Trace(NamedTuple):
    residuals: list[np.ndarray]  # each value of the residual stream
    logits: np.ndarray  # [tokens, vocab]
    parts: list[str]  # what made each residual, such as "layer 3 (attention)"
    drafts: np.ndarray  # the head's logits, for one draft's rows after another's


class Reference:
    """Each call runs one sequence from position 0.

    By default nothing is rounded. Given `rounding`, the cache has that type, and a matrix's input is rounded
    as fast kernels may round it: to its float type, or to 8 bits in each of its blocks. That shows how much
    error a correct module can have on this model. `round_input` gives a backend's own way, by type.
    """

    def __init__(
        self,
        config: ModelConfig,
        source: WeightSource,
        dtype: torch.dtype = torch.float32,
        rounding: CacheType | None = None,
        round_input: Callable[[Tensor, str], Tensor] | None = None,
    ) -> None:
        self.round_input = round_input or (_round_for if rounding else lambda x, _: x)
        self.source, self.dtype, self.rounding = source, dtype, rounding
        self._config, self._model = config, Transformer(config, source.tensors)
        self._graph = self._model.traced()

    def logits(self, tokens: Sequence[int]) -> np.ndarray:
        return self.trace(tokens).logits

    def residuals(self, tokens: Sequence[int]) -> list[np.ndarray]:
        return self.trace(tokens).residuals

    def encode(self, texts: Sequence[Text]) -> np.ndarray:
        """An encoder's result for each text."""
        (tokens, segments), lengths = encoder_arguments(texts)
        slots, positions = (
            np.repeat(range(len(texts)), lengths),
            np.concatenate(list(map(np.arange, lengths))),
        )
        fused = [layer.op for layer in self._model.layers]
        states = ops.new_states(fused, len(texts), int(lengths.max()), self.dtype, self.dtype)
        call = _Call(self, torch.tensor(np.stack([tokens, slots, positions, segments])), states)
        return self._graph(call, [])[1].numpy()

    def trace(
        self,
        tokens: Sequence[int],
        rows: Sequence[int] | None = None,
        details: np.ndarray | None = None,
        given: np.ndarray | None = None,
        drafts: Sequence[range] = (),
    ) -> Trace:
        """Of the positions `rows` alone, if they are given.

        For a text with images, `details` is [position][`Detail`], and `given` has the rows that they name.
        `drafts` are runs of positions, all equally long. The model's head takes the tokens of each in turn.
        """
        fused, count = [layer.op for layer in self._model.layers], len(tokens)
        cache_dtype = torch.float16 if self.rounding == "f16" else self.dtype
        states = ops.new_states(fused, 1, count, self.dtype, cache_dtype)
        mark = self._config.vocab if 0 < self._config.short_context < count else 0
        ids = [int(token) + mark for token in tokens]
        call = _Call(self, torch.tensor([ids, [0] * count, range(count)]), states)
        if details is not None:
            call.details = torch.tensor(details, dtype=torch.int64)
        if given is not None:
            call.given = torch.tensor(given, dtype=self.dtype)
        head = Transformer(self._config, self.source.tensors, draft=True) if drafts else None
        drafting = [layer.op for layer in head.layers] if head else []
        call.histories = {op.layer: torch.empty(0) for op in drafting if isinstance(op, Convolve)}
        stream, logits = self._graph(call, slice(None) if rows is None else [int(row) for row in rows])
        drafted = self._drafted(head, call, drafts) if head else logits[:0]
        parts = list(self._model.stream.values())
        return Trace([x.numpy() for x in stream], logits.numpy(), parts, drafted.numpy())

    def draft_logits(self, tokens: Sequence[int], drafted: Sequence[int]) -> np.ndarray:
        """The model takes `tokens`. Then its head takes each of `drafted` in turn, and gives logits."""
        whole = [*tokens, *drafted]
        return self.trace(whole, [0], drafts=[range(len(tokens), len(whole))]).drafts

    def _drafted(self, head: Transformer, text: "_Call", drafts: Sequence[range]) -> Tensor:
        """Each draft has a slot, with the state that the text had at its start."""
        read = {layer.op.layer for layer in head.layers if isinstance(layer.op, Attend | Index)}
        states = {layer: torch.cat([text.states[layer]] * len(drafts)) for layer in read}
        for layer, history in text.histories.items():
            reach = text.states[layer].shape[1]
            padded = torch.nn.functional.pad(history, (0, 0, reach, 0))
            states[layer] = torch.stack([padded[each.start : each.start + reach] for each in drafts])
        logits = []
        for count, positions in enumerate(torch.tensor([list(each) for each in drafts]).T):
            call = _Call(
                self, torch.stack([text.rows[0, positions], torch.arange(len(drafts)), positions]), states
            )
            call.drafted = count
            logits.append(head(call, slice(None))[1])
        return torch.stack(logits, 1).flatten(0, 1)


class _Call(ops.Call):
    """Reads only the rows of a matrix that it needs at the moment, as one alone can take gigabytes."""

    def __init__(self, reference: Reference, rows: Tensor, states: dict[int, Tensor]) -> None:
        super().__init__(rows, lambda vector: _read(reference, vector, 0, 1)[0], states)
        self._reference = reference
        self.histories: dict[int, Tensor] = {}  # the inputs of the convolutions of these layers

    def compute(self, op: Op) -> list[Tensor]:
        match op:
            case Embed():
                ids = self.rows[ops.INDEX_LINES[op.by]] % op.table.rows
                return [ops.embedded(op, self, self._rows_of(op.table, ids) * op.scale)]
            case Route():  # a few rows at a time, as it compares every two experts of each
                plain = ops.Call(self.rows, self.weight, {})
                return [
                    torch.cat([plain.run(op, {op.scores: rows})[0] for rows in self[op.scores].split(64)])
                ]
            case Convolve() if op.layer in self.histories:
                self.histories[op.layer] = self[op.x]
            case Experts():
                return [self._experts(op)]
            case Attend() if self._reference.rounding == "q8_0":
                rounded = map(_heads_in_8_bits, ops.queries_and_entries(op, self))
                return [ops.store_and_mix(op, self, *rounded)][: len(op.widths)]
        return super().compute(op)

    def looked_up(self, table: NGrams, indices: Tensor) -> Tensor:
        return self._rows_of(self._reference.source.tensors[table.name], indices)

    def _rows_of(self, table: Weight, indices: Tensor) -> Tensor:
        used, places = indices.unique(return_inverse=True)
        return torch.cat([_read(self._reference, table, row, row + 1) for row in used.tolist()])[places]

    def products(self, x: Tensor, linears: Sequence[Linear]) -> list[Tensor]:
        x = self._rounded(x, linears)
        return [
            torch.cat([self._product(x, each, *rows) for rows in row_blocks(each.matrix)], 1)
            for each in linears
        ]

    def _experts(self, op: Experts) -> Tensor:
        """One expert at a time, on the rows that chose it."""

        def product(x: Tensor, linear: Linear, expert: int) -> Tensor:
            height = linear.matrix.rows // op.count
            return self._product(x, linear, expert * height, (expert + 1) * height)

        numbers, shares = self[op.routes].chunk(2, 1)
        x = self._rounded(self.normed(self[op.x], op.norm), op.linears[:-1])
        mixed = torch.zeros_like(x)
        for expert in numbers.unique().int().tolist():
            rows, ranks = (numbers == expert).nonzero(as_tuple=True)
            hidden = ops.gated(op.gate, *(product(x[rows], each, expert) for each in op.linears[:-1]))
            out = product(self._rounded(hidden, op.linears[-1:]), op.linears[-1], expert)
            mixed.index_add_(0, rows, out * shares[rows, ranks, None])
        return self[op.residual] + mixed if op.residual else mixed

    def _product(self, x: Tensor, linear: Linear, start: int, stop: int) -> Tensor:
        bias = self[linear.bias][start:stop] if linear.bias else None
        return torch.nn.functional.linear(x, _read(self._reference, linear.matrix, start, stop), bias)

    def _rounded(self, x: Tensor, linears: Sequence[Linear]) -> Tensor:
        for type in sorted({each.matrix.type for each in linears if each.matrix.rows > 1}):
            x = self._reference.round_input(x, type)
        return x


def _read(reference: Reference, tensor: Weight, start: int, stop: int) -> Tensor:
    values = dequantize(reference.source.read(tensor.name, start, stop), tensor.type)
    return torch.tensor(values, dtype=reference.dtype)


def _heads_in_8_bits(heads: Tensor) -> Tensor:
    size = heads.shape[-1]
    padded = torch.nn.functional.pad(heads, (0, -size % 32))
    return _round_for(padded.flatten(1), "Q8_0").view_as(padded)[..., :size]


def _round_for(x: Tensor, type: str) -> Tensor:
    if type in _FLOATS:
        return x.to(_FLOATS[type]).to(x.dtype).where(x.abs() < torch.finfo(_FLOATS[type]).max, x)
    blocks = x.unflatten(1, (-1, gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type]][0]))
    steps = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return ((blocks / steps).round() * steps).flatten(1)
