"""A mixture of experts, as a layer."""

from dataclasses import dataclass

import numpy as np

from kilnlm_exporter.models.family import Stream
from kilnlm_exporter.models.hyperparameters import Hyperparameters
from kilnlm_exporter.models.layers import Block
from kilnlm_exporter.models.weights import Derived, constant
from kilnlm_toolchain.ir.step import Activation, Experts, Gate, Linear, Route, unnumbered
from kilnlm_toolchain.ir.tensors import Weight

MAX_EXPERTS = 4096
SOFTMAX, SIGMOID = 1, 2  # GGUF's numbers for the functions that gate experts


@dataclass(frozen=True)
class Mixture:
    count: int
    used: int
    width: int  # of an expert's hidden values
    normalise: bool  # whether the chosen experts' weights sum to 1
    shared_width: int  # of an expert that every row passes through; 0 for none
    sigmoid: bool = False  # in place of a softmax over the scores
    scale: float = 1.0  # of every expert's share
    latent_width: int = 0  # unless 0, the experts work on a projection of this width

    def layer(
        self, x: Activation, block: Block, norm: str | None, gate: Gate = "silu", switch: str | None = None
    ) -> Stream:
        """`switch` is a matrix of one row, which says how much of the shared expert to take.

        Without `norm`, `x` is no value of the stream, and nothing is added to it.
        """
        scores, *switches = block.project(
            x, {"ffn_gate_inp": self.count} | ({switch: 1} if switch else {}), norm
        )
        if self.shared_width:  # first, as the stream is updated in place
            (shared,) = block.project(x, dict.fromkeys(_inputs(gate, "shexp"), self.shared_width), norm, gate)

        def add_shared(to: Activation | None) -> Activation:
            hidden = block.multiply(shared, switches[0], "sigmoid") if switch else shared
            return block.project(hidden, {"ffn_down_shexp": x.width}, residual=to)[0]

        routes = self.routes(block, scores)
        if self.latent_width:
            (latent,) = block.project(x, {"ffn_latent_down": self.latent_width}, norm)
            result = block.add(x, self.mixed(latent, block, None, routes, gate), "ffn_latent_up")
        elif norm:
            result = self.mixed(x, block, norm, routes, gate, residual=x)
        else:  # a GPU closes the shared expert while it waits for the others' weights
            result = self.mixed(x, block, None, routes, gate, add_shared(None) if self.shared_width else None)
        yield "experts", result
        if self.shared_width and norm:
            yield "shared expert", add_shared(result)

    def routes(self, block: Block, scores: Activation, scales: Weight | None = None) -> Activation:
        weights = block.run.weights
        if self.scale != 1:
            scales = weights.derive(constant("experts.scale", np.full(self.count, self.scale)))
        route = Route(
            out=unnumbered(2 * self.used),
            scores=scores,
            normalise=self.normalise,
            scales=scales,
            sigmoid=self.sigmoid,
            biases=weights.find(block.name("exp_probs_b", "bias"), self.count) if self.sigmoid else None,
        )
        return block.run.apply(route)

    def mixed(
        self,
        x: Activation,
        block: Block,
        norm: str | None,
        routes: Activation,
        gate: Gate,
        residual: Activation | None = None,
    ) -> Activation:
        run, weights, up = block.run, block.run.weights, (self.count, self.width, x.width)
        inputs = _inputs(gate, "exps")
        shapes = dict.fromkeys(inputs, up) | {"ffn_down_exps": (self.count, x.width, self.width)}
        weights.allow_fused(
            block.name("ffn_gate_up_exps"), {block.name(name): up for name in inputs}, self.count
        )

        def linear(name: str, shape: tuple[int, ...]) -> Linear:
            origin = block.name(name, "bias")
            bias = Derived(f"{origin}.flat", shape[:2], origin, optional=True)
            return Linear(block.weight(name, *shape), weights.derive(bias))

        own_norm = block.norm(norm, x.width) if norm else None
        linears = tuple(map(linear, shapes, shapes.values()))
        return run.apply(
            Experts(x=x, norm=own_norm, routes=routes, linears=linears, gate=gate, residual=residual)
        )


def _inputs(gate: Gate, kind: str) -> list[str]:
    """The matrices that lead to an expert's hidden values."""
    return [f"ffn_{name}_{kind}" for name in (["up"] if gate == "squared_relu" else ["gate", "up"])]


def read_mixture(keys: Hyperparameters, sigmoid: bool = False) -> Mixture | None:
    count = keys.integer("expert_count", 0, least=0, most=MAX_EXPERTS)
    if not count:
        return None
    keys.expect("expert_gating_func", 0, SIGMOID if sigmoid else SOFTMAX)
    for key in ["expert_group_count"] + ["expert_weights_scale"] * (not sigmoid):
        keys.expect(key, 0, 1)
    own_width = keys.get("expert_feed_forward_length")
    return Mixture(
        count,
        keys.integer("expert_used_count", most=count),
        keys.integer("expert_feed_forward_length" if own_width else "feed_forward_length"),
        bool(keys.get("expert_weights_norm", True)),
        keys.integer("expert_shared_feed_forward_length", 0, least=0),
        sigmoid,
        keys.scale("expert_weights_scale"),
        keys.integer("moe_latent_size", 0, least=0),
    )
