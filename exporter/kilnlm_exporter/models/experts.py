"""A mixture of experts, as a layer."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from kilnlm_exporter.models.family import Stream
from kilnlm_exporter.models.hyperparameters import Hyperparameters
from kilnlm_exporter.models.layers import Block, width_of
from kilnlm_exporter.models.weights import Derived
from kilnlm_toolchain.ir.step import Gate

if TYPE_CHECKING:
    from torch import Tensor

MAX_EXPERTS = 4096


@dataclass(frozen=True)
class Mixture:
    count: int
    used: int
    width: int  # of an expert's hidden values
    normalise: bool  # whether the chosen experts' weights sum to 1
    shared_width: int  # of an expert that every row passes through; 0 for none

    def layer(
        self, x: "Tensor", block: Block, norm: str, gate: Gate = "silu", switch: str | None = None
    ) -> Stream:
        """`switch` is a matrix of one row, which says how much of the shared expert to take."""
        scores, *switches = block.project(
            x, {"ffn_gate_inp": self.count} | ({switch: 1} if switch else {}), norm
        )
        if self.shared_width:  # first, as the stream is updated in place
            (shared,) = block.project(
                x, dict.fromkeys(["ffn_gate_shexp", "ffn_up_shexp"], self.shared_width), norm, gate
            )
        x = self.mixed(x, block, norm, scores, gate, residual=x)
        yield "experts", x
        if self.shared_width:
            shared = block.multiply(shared, switches[0], "sigmoid") if switch else shared
            yield "shared expert", block.add(x, shared, "ffn_down_shexp")

    def mixed(
        self,
        x: "Tensor",
        block: Block,
        norm: str,
        scores: "Tensor",
        gate: Gate,
        scales: "Tensor | None" = None,
        residual: "Tensor | None" = None,
    ) -> "Tensor":
        ops, weights, up = block.run.ops, block.run.weights, (self.count, self.width, width_of(x))
        shapes = {
            "ffn_gate_exps": up,
            "ffn_up_exps": up,
            "ffn_down_exps": (self.count, width_of(x), self.width),
        }
        first_two = {block.name(name): up for name in list(shapes)[:2]}
        weights.allow_fused(block.name("ffn_gate_up_exps"), {**first_two}, self.count)

        def bias(name: str, shape: tuple[int, ...]) -> "Tensor | None":
            origin = block.name(name, "bias")
            return weights.derive(Derived(f"{origin}.flat", shape, origin, optional=True))

        return ops.experts(
            x,
            block.weight(norm, width_of(x)),
            block.epsilon,
            ops.route(scores, self.used, self.normalise, scales),
            [block.weight(name, *shape) for name, shape in shapes.items()],
            [bias(name, shape[:2]) for name, shape in shapes.items()],
            gate,
            residual,
        )


def read_mixture(keys: Hyperparameters) -> Mixture | None:
    count = keys.integer("expert_count", 0, least=0, most=MAX_EXPERTS)
    if not count:
        return None
    for key in ("expert_gating_func", "expert_group_count", "expert_weights_scale"):
        keys.expect(key, 0, 1)
    own_width = keys.get("expert_feed_forward_length")
    return Mixture(
        count,
        keys.integer("expert_used_count", most=count),
        keys.integer("expert_feed_forward_length" if own_width else "feed_forward_length"),
        bool(keys.get("expert_weights_norm", True)),
        keys.integer("expert_shared_feed_forward_length", 0, least=0),
    )
