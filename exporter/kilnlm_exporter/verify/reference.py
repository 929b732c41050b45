"""The float reference: the plain torch model over dequantised weights, held one op's worth at a time."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch

from kilnlm_exporter.models import ops
from kilnlm_exporter.models.config import ModelConfig
from kilnlm_exporter.models.model import Transformer, new_caches
from kilnlm_toolchain.step import CacheType
from kilnlm_toolchain.tensors import Weight, WeightSource, dequantize, row_blocks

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
        # A matrix stays a description until one of the three ops below needs its values.
        weights: dict[str, Any] = {
            name: self._rows(tensor, 0, 1)[0] if tensor.rows == 1 else tensor
            for name, tensor in source.tensors.items()
        }
        loading = {"embed": self._embed, "project": self._project, "head": self._head}
        self._model = Transformer(config, weights, SimpleNamespace(**vars(ops) | loading))

    def logits(self, tokens: Sequence[int]) -> np.ndarray:
        return self.trace(tokens).logits

    def residuals(self, tokens: Sequence[int]) -> list[np.ndarray]:
        return self.trace(tokens).residuals

    def trace(self, tokens: Sequence[int], rows: Sequence[int] | None = None) -> Trace:
        """Of the positions `rows` alone, if they are given."""
        kept = slice(None) if rows is None else [int(row) for row in rows]
        ids, positions = torch.tensor([int(token) for token in tokens]), torch.arange(len(tokens))
        caches = new_caches(
            self._config, 1, len(tokens), torch.float16 if self._rounding == "f16" else self._dtype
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
        x = self._rounded(ops.rms_norm(x, norm, epsilon), matrices)
        values = [
            torch.cat([self._rows(matrix, *rows) for rows in row_blocks(matrix)]) for matrix in matrices
        ]
        return ops.project(x, None, epsilon, values, *rest)

    def _head(
        self, x: torch.Tensor, norm: torch.Tensor, epsilon: float, matrix: Weight, bias: torch.Tensor | None
    ) -> torch.Tensor:
        """In blocks of rows, since this matrix alone can take gigabytes as floats."""
        x = self._rounded(ops.rms_norm(x, norm, epsilon), [matrix])
        logits = torch.cat([x @ self._rows(matrix, *rows).T for rows in row_blocks(matrix)], 1)
        return logits if bias is None else logits + bias

    def _rows(self, tensor: Weight, start: int, stop: int) -> torch.Tensor:
        values = dequantize(self._source.read(tensor.name, start, stop), tensor.type)
        return torch.tensor(values, dtype=self._dtype)

    def _rounded(self, x: torch.Tensor, matrices: list[Weight]) -> torch.Tensor:
        for type in sorted({matrix.type for matrix in matrices}):
            x = self._round_input(x, type)
        return x


def _round_for(x: torch.Tensor, type: str) -> torch.Tensor:
    if type in _FLOATS:
        return x.to(_FLOATS[type]).to(x.dtype).where(x.abs() < torch.finfo(_FLOATS[type]).max, x)
    blocks = x.unflatten(1, (-1, gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type]][0]))
    steps = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return ((blocks / steps).round() * steps).flatten(1)
