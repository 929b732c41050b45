"""The float reference: the plain torch model over dequantised weights, held one op's worth at a time."""

from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from kilnlm_exporter import ops
from kilnlm_exporter.config import ModelConfig
from kilnlm_exporter.model import Transformer
from kilnlm_toolchain.tensors import Tensor, TensorSource, dequantize, row_blocks

# These can take gigabytes as floats, so the ops that use them read only some rows at a time.
_VOCABULARY_MATRICES = ("token_embd.weight", "output.weight")


class Reference:
    """Each call runs one sequence from position 0, with no rounding of activations or of the cache."""

    def __init__(self, config: ModelConfig, source: TensorSource, dtype: torch.dtype = torch.float32) -> None:
        self._weights = _Weights(source, dtype)
        blockwise = SimpleNamespace(**vars(ops) | {"embed": self._embed, "head": self._head})
        self._model = Transformer(config, self._weights, blockwise)

    def logits(self, tokens: Sequence[int]) -> np.ndarray:
        """[len(tokens), vocab]."""
        return self._model(*self._inputs(tokens)).numpy()

    def residuals(self, tokens: Sequence[int]) -> list[np.ndarray]:
        """The residual stream: after the embedding, then after each layer's attention and feed-forward."""
        return [x.numpy() for x in self._model.residuals(*self._inputs(tokens))]

    def _inputs(self, tokens: Sequence[int]) -> tuple[Any, ...]:
        positions = torch.arange(len(tokens))
        caches = self._model.new_caches(1, len(tokens), self._weights.dtype)
        return torch.tensor([int(token) for token in tokens]), torch.zeros_like(positions), positions, caches

    def _embed(self, tokens: torch.Tensor, table: Tensor, scale: float) -> torch.Tensor:
        used, indices = tokens.unique(return_inverse=True)
        rows = [self._weights.rows(table, token, token + 1) for token in used.tolist()]
        return ops.embed(indices, torch.cat(rows), scale)

    def _head(
        self, x: torch.Tensor, norm: torch.Tensor, epsilon: float, matrix: Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        logits = x.new_empty(len(x), matrix.rows)
        for start, stop in row_blocks(matrix):
            rows = self._weights.rows(matrix, start, stop)
            logits[:, start:stop] = ops.head(
                x, norm, epsilon, rows, None if bias is None else bias[start:stop]
            )
        return logits


class _Weights(Mapping[str, Any]):
    def __init__(self, source: TensorSource, dtype: torch.dtype) -> None:
        self.source, self.dtype = source, dtype

    def rows(self, tensor: Tensor, start: int, stop: int) -> torch.Tensor:
        return torch.tensor(
            dequantize(self.source.read(tensor.name, start, stop), tensor.type), dtype=self.dtype
        )

    def __getitem__(self, name: str) -> torch.Tensor | Tensor:
        tensor = self.source.tensors[name]
        if name in _VOCABULARY_MATRICES:
            return tensor
        values = torch.empty(tensor.rows, tensor.columns, dtype=self.dtype)
        for start, stop in row_blocks(tensor):
            values[start:stop] = self.rows(tensor, start, stop)
        return values.squeeze(0)

    def __iter__(self) -> Iterator[str]:
        return iter(self.source.tensors)

    def __len__(self) -> int:
        return len(self.source.tensors)
