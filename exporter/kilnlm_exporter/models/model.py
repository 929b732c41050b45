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

    def start(self, tokens: Tensor, slots: Tensor, positions: Tensor, states: dict[int, Tensor]) -> Run:
        return Run(self.ops, self.weights, self.vocab, tokens, slots, positions, states)

    def forward(self, tokens: Tensor, slots: Tensor, positions: Tensor, states: dict[int, Tensor]) -> Tensor:
        """Logits for each row. The entries of `states` are replaced by their updates."""
        return self.family.forward(self.start(tokens, slots, positions, states))


def new_states(
    config: ModelConfig, context: int, dtype: torch.dtype, cache_dtype: torch.dtype
) -> dict[int, Tensor]:
    """For one slot."""
    return {
        index: torch.zeros(1, *state.shape, dtype=dtype)
        if state.recurrent
        else torch.zeros(1, context, *state.shape, dtype=cache_dtype)
        for index, state in enumerate(config.states)
    }
