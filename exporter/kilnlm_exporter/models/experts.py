"""A mixture of experts, as a layer."""

from dataclasses import dataclass
from typing import Any

from kilnlm_exporter.models.family import Stream
from kilnlm_exporter.models.hyperparameters import Hyperparameters
from kilnlm_exporter.models.layers import Block
from kilnlm_exporter.models.weights import Derived
from kilnlm_toolchain.ir.step import Activation, Experts, Gate, Linear, Route, unnumbered
from kilnlm_toolchain.ir.tensors import Weight

MAX_EXPERTS = 4096


@dataclass(frozen=True)
class Mixture:
    count: int
    used: int
    width: int  # of an expert's hidden values
    normalise: bool  # whether the chosen experts' weights sum to 1
    shared_width: int  # of an expert that every row passes through; 0 for none

    def layer(
        self, x: Activation, block: Block, norm: str, gate: Gate = "silu", switch: str | None = None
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
        x: Activation,
        block: Block,
        norm: str,
        scores: Activation,
        gate: Gate,
        scales: Weight | None = None,
        residual: Activation | None = None,
    ) -> Activation:
        run, weights, up = block.run, block.run.weights, (self.count, self.width, x.width)
        shapes = {
            "ffn_gate_exps": up,
            "ffn_up_exps": up,
            "ffn_down_exps": (self.count, x.width, self.width),
        }
        first_two = {block.name(name): up for name in list(shapes)[:2]}
        weights.allow_fused(block.name("ffn_gate_up_exps"), {**first_two}, self.count)

        def linear(name: str, shape: tuple[int, ...]) -> Linear:
            origin = block.name(name, "bias")
            bias = Derived(f"{origin}.flat", shape[:2], origin, optional=True)
            return Linear(block.weight(name, *shape), weights.derive(bias))

        route = Route(out=unnumbered(2 * self.used), scores=scores, normalise=self.normalise, scales=scales)
        routes, own_norm = run.apply(route), block.norm(norm, x.width)
        linears: Any = tuple(map(linear, shapes, shapes.values()))
        return run.apply(
            Experts(x=x, norm=own_norm, routes=routes, linears=linears, gate=gate, residual=residual)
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
