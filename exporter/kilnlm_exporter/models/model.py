"""A family's forward pass as a torch module, for every graph and for the reference."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from kilnlm_exporter.models import ops as plain_ops
from kilnlm_exporter.models.architectures import family_of
from kilnlm_exporter.models.config import ModelConfig
from kilnlm_exporter.models.layers import Run
from kilnlm_exporter.models.weights import Weights


class Transformer(torch.nn.Module):
    """`weights` has the names of the model's source. `ops` is the module of that name, or a stand-in."""

    def __init__(self, config: ModelConfig, weights: Mapping[str, Any], ops: Any = plain_ops) -> None:
        super().__init__()
        self.family, self.vocab, self.weights, self.ops = (
            family_of(config),
            config.vocab,
            Weights(weights),
            ops,
        )

    def start(self, tokens: Tensor, slots: Tensor, positions: Tensor, caches: dict[int, Tensor]) -> Run:
        return Run(self.ops, self.weights, self.vocab, tokens, slots, positions, caches)

    def forward(self, tokens: Tensor, slots: Tensor, positions: Tensor, caches: dict[int, Tensor]) -> Tensor:
        """Logits for each row. The entries of `caches` are replaced by their updates."""
        return self.family.forward(self.start(tokens, slots, positions, caches))


def new_caches(config: ModelConfig, slots: int, context: int, dtype: torch.dtype) -> dict[int, Tensor]:
    return {
        index: torch.zeros(slots, context, 2, layer.kv_heads, layer.head_size, dtype=dtype)
        for index, layer in enumerate(config.layers)
    }
