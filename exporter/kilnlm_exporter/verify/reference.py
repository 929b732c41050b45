"""The float reference: the plain torch model over dequantised weights, held one op's worth at a time."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch

from kilnlm_exporter.models import ops
from kilnlm_exporter.models.config import ModelConfig
from kilnlm_exporter.models.model import Transformer, new_states
from kilnlm_toolchain.ir.step import CacheType
from kilnlm_toolchain.ir.tensors import Weight, WeightSource, dequantize, row_blocks

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class Trace(NamedTuple):
    residuals: list[np.ndarray]  # each value of the residual stream
    logits: np.ndarray  # [tokens, vocab]
    parts: list[str]  # what made each residual, such as "layer 3 (attention)"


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
        round_input: Callable[[torch.Tensor, str], torch.Tensor] | None = None,
    ) -> None:
        self._round_input = round_input or (_round_for if rounding else lambda x, _: x)
        self._config, self._source, self._dtype, self._rounding = config, source, dtype, rounding
        # A matrix stays a description until one of the ops below needs its values.
        weights: dict[str, Any] = {
            name: self._rows(tensor, 0, 1)[0] if tensor.rows == 1 else tensor
            for name, tensor in source.tensors.items()
        }
        loading = {
            "embed": self._embed,
            "project": self._project,
            "head": self._head,
            "route": self._route,
            "experts": self._experts,
        }
        if rounding == "q8_0":
            loading["attend"] = _attend_in_8_bits
        self._model = Transformer(config, weights, SimpleNamespace(**vars(ops) | loading))

    def logits(self, tokens: Sequence[int]) -> np.ndarray:
        return self.trace(tokens).logits

    def residuals(self, tokens: Sequence[int]) -> list[np.ndarray]:
        return self.trace(tokens).residuals

    def trace(self, tokens: Sequence[int], rows: Sequence[int] | None = None) -> Trace:
        """Of the positions `rows` alone, if they are given."""
        kept = slice(None) if rows is None else [int(row) for row in rows]
        ids, positions = torch.tensor([int(token) for token in tokens]), torch.arange(len(tokens))
        caches = new_states(
            self._config, len(tokens), self._dtype, torch.float16 if self._rounding == "f16" else self._dtype
        )
        family, run = (
            self._model.family,
            self._model.start(ids, torch.zeros_like(positions), positions, caches),
        )
        parts, stream = zip(*((part, x[kept]) for part, x in family.stream(run)), strict=True)
        return Trace([x.numpy() for x in stream], family.head(stream[-1], run).numpy(), list(parts))

    def _embed(self, tokens: torch.Tensor, table: Weight, scale: float) -> torch.Tensor:
        used, indices = tokens.unique(return_inverse=True)
        rows = [self._rows(table, token, token + 1) for token in used.tolist()]
        return ops.embed(indices, torch.cat(rows), scale)

    def _project(
        self, x: torch.Tensor, norm: torch.Tensor | None, epsilon: float, matrices: list[Weight], *rest: Any
    ) -> list[torch.Tensor]:
        x = self._rounded(
            ops.rms_norm(x, norm, epsilon), [each for each in matrices if isinstance(each, Weight)]
        )
        values = [
            torch.cat([self._rows(each, *rows) for rows in row_blocks(each)])
            if isinstance(each, Weight)
            else each
            for each in matrices
        ]
        return ops.project(x, None, epsilon, values, *rest)

    def _route(self, scores: torch.Tensor, used: int, *rest: Any) -> torch.Tensor:
        """A few rows at a time, as it compares every two experts of each."""
        return torch.cat([ops.route(rows, used, *rest) for rows in scores.split(64)])

    def _experts(
        self, x: torch.Tensor, norm: torch.Tensor, epsilon: float, routes: torch.Tensor, *rest: Any
    ) -> torch.Tensor:
        """One expert at a time, on the rows that chose it."""
        matrices, biases, gate, residual = rest
        count, (numbers, shares) = matrices[2].rows // x.shape[1], routes.chunk(2, 1)
        x, mixed = self._rounded(ops.rms_norm(x, norm, epsilon), matrices[:2]), torch.zeros_like(x)
        for expert in numbers.unique().int().tolist():
            rows, ranks = (numbers == expert).nonzero(as_tuple=True)
            own = [
                self._rows(each, expert * each.rows // count, (expert + 1) * each.rows // count)
                for each in matrices
            ]
            added = [None if bias is None else bias.view(count, -1)[expert] for bias in biases]
            (hidden,) = ops.project(x[rows], None, epsilon, own[:2], added[:2], gate, None)
            (out,) = ops.project(
                self._rounded(hidden, matrices[2:]), None, epsilon, own[2:], added[2:], None, None
            )
            mixed.index_add_(0, rows, out * shares[rows, ranks, None])
        return mixed if residual is None else residual + mixed

    def _head(
        self,
        x: torch.Tensor,
        norm: torch.Tensor,
        epsilon: float,
        matrix: Weight,
        bias: torch.Tensor | None,
        cap: float,
    ) -> torch.Tensor:
        """In blocks of rows, since this matrix alone can take gigabytes as floats."""
        x = self._rounded(ops.rms_norm(x, norm, epsilon), [matrix])
        logits = torch.cat([x @ self._rows(matrix, *rows).T for rows in row_blocks(matrix)], 1)
        return ops.capped(logits if bias is None else logits + bias, cap)

    def _rows(self, tensor: Weight, start: int, stop: int) -> torch.Tensor:
        values = dequantize(self._source.read(tensor.name, start, stop), tensor.type)
        return torch.tensor(values, dtype=self._dtype)

    def _rounded(self, x: torch.Tensor, matrices: list[Weight]) -> torch.Tensor:
        for type in sorted({matrix.type for matrix in matrices}):
            x = self._round_input(x, type)
        return x


def _attend_in_8_bits(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *arguments: Any) -> Any:
    *rows, size, rotation, pairing, q_norm, k_norm, epsilon, scale, window, cap, sinks, v_norm = arguments
    q, entries = ops.queries_and_entries(q, k, v, size, rotation, pairing, q_norm, k_norm, epsilon, v_norm)
    heads = (torch.nn.functional.pad(x, (0, -size % 32)) for x in (q, *entries.unbind(1)))
    q, k, v = (_round_for(x.flatten(1), "Q8_0").view_as(x)[..., :size].flatten(1) for x in heads)
    without_norms: tuple[Any, ...] = (
        *rows,
        size,
        None,
        pairing,
        None,
        None,
        epsilon,
        scale,
        window,
        cap,
        sinks,
        False,
    )
    return ops.attend(q, k, v, *without_norms)


def _round_for(x: torch.Tensor, type: str) -> torch.Tensor:
    if type in _FLOATS:
        return x.to(_FLOATS[type]).to(x.dtype).where(x.abs() < torch.finfo(_FLOATS[type]).max, x)
    blocks = x.unflatten(1, (-1, gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type]][0]))
    steps = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return ((blocks / steps).round() * steps).flatten(1)
