"""The one forward pass, for every architecture and every graph."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from kilnlm_exporter.models import ops as plain_ops
from kilnlm_exporter.models.config import ModelConfig


class Transformer(torch.nn.Module):
    """`weights` has GGUF's names and may load lazily. `ops` is the module of that name, or a stand-in."""

    def __init__(self, config: ModelConfig, weights: Mapping[str, Tensor], ops: Any = plain_ops) -> None:
        super().__init__()
        self.config, self.weights, self.ops = config, weights, ops

    def new_caches(self, slots: int, context: int, dtype: torch.dtype) -> list[Tensor]:
        shape = (slots, context, 2, self.config.kv_heads, self.config.head_size)
        return [torch.zeros(shape, dtype=dtype) for _ in self.config.layers]

    def forward(self, tokens: Tensor, slots: Tensor, positions: Tensor, caches: list[Tensor]) -> Tensor:
        """Logits for each row. The entries of `caches` are replaced by their updates."""
        *_, x = self.residuals(tokens, slots, positions, caches)
        return self.head(x)

    def residuals(
        self, tokens: Tensor, slots: Tensor, positions: Tensor, caches: list[Tensor]
    ) -> Iterator[Tensor]:
        """The residual stream: after the embedding, then after each layer's attention and feed-forward."""
        config, weights = self.config, self.weights
        x = self.ops.embed(tokens, weights["token_embd.weight"], config.embedding_scale)
        yield x
        rotations = {
            rope: self.ops.rotation(positions, weights[rope.frequencies], rope.magnitude)
            for rope in dict.fromkeys(layer.rope for layer in config.layers if layer.rope)
        }
        for index, layer in enumerate(config.layers):
            block = f"blk.{index}."
            q, k, v = self._project(x, block, ["attn_q", "attn_k", "attn_v"], norm="attn_norm")
            mixed, caches[index] = self.ops.attend(
                q,
                k,
                v,
                slots,
                positions,
                caches[index],
                rotations[layer.rope] if layer.rope else None,
                config.pairing,
                weights.get(block + "attn_q_norm.weight"),
                weights.get(block + "attn_k_norm.weight"),
                config.norm_epsilon,
                config.attention_scale,
                layer.window,
            )
            x = self._add_branch(x, mixed, block, "attn_output", post_norm="post_attention_norm")
            yield x
            (gated,) = self._project(x, block, ["ffn_gate", "ffn_up"], norm="ffn_norm", gate=config.gate)
            x = self._add_branch(x, gated, block, "ffn_down", post_norm="post_ffw_norm")
            yield x

    def head(self, x: Tensor) -> Tensor:
        weights = self.weights
        matrix = weights["output.weight" if "output.weight" in weights else "token_embd.weight"]
        norm = weights["output_norm.weight"]
        return self.ops.head(x, norm, self.config.norm_epsilon, matrix, weights.get("output.bias"))

    def _project(
        self,
        x: Tensor,
        block: str,
        names: list[str],
        norm: str | None = None,
        gate: str | None = None,
        residual: Tensor | None = None,
    ) -> list[Tensor]:
        return self.ops.project(
            x,
            self.weights[f"{block}{norm}.weight"] if norm else None,
            self.config.norm_epsilon,
            [self.weights[f"{block}{name}.weight"] for name in names],
            [self.weights.get(f"{block}{name}.bias") for name in names],
            gate,
            residual,
        )

    def _add_branch(self, x: Tensor, branch: Tensor, block: str, name: str, post_norm: str) -> Tensor:
        norm = self.weights.get(f"{block}{post_norm}.weight")
        if norm is None:
            return self._project(branch, block, [name], residual=x)[0]
        return self.ops.add_norm(self._project(branch, block, [name])[0], norm, self.config.norm_epsilon, x)
