"""Run one op of a traced step through its plain torch definition, in float64."""

import torch

from kilnlm_exporter.models import ops
from kilnlm_toolchain.ir.step import (
    AddNorm,
    Attend,
    Convolve,
    DeltaRule,
    Embed,
    Experts,
    Head,
    Multiply,
    Project,
    Rotation,
    Route,
    inputs,
    stateful,
)
from kilnlm_toolchain.ir.tensors import read_floats


def source_weights(source):
    return lambda tensor: torch.tensor(read_floats(source, tensor.name), dtype=torch.float64).squeeze(0)


class PlainSteps:
    """Keeps the state from call to call."""

    def __init__(self, step, slots):
        dtype = torch.float16 if step.cache_type == "f16" else torch.float32
        self._caches = {
            op.layer: torch.zeros(slots, step.context, 2, op.kv_heads, op.head_size, dtype=dtype)
            if isinstance(op, Attend)
            else torch.zeros(slots, *op.state_shape, dtype=torch.float64)
            for op in stateful(step.ops)
        }

    def run(self, op, rows, activation, weight):
        """The op's outputs. `activation` and `weight` give the value of each operand."""
        tokens, slots, positions = torch.tensor(rows).T
        x = {value: torch.as_tensor(activation(value)).double() for value in inputs(op)}

        def norm(each):
            return (weight(each.weight), each.epsilon) if each else (None, 0.0)

        def maybe(each):
            return each and weight(each)

        def matrices_and_biases():
            return [weight(each.matrix) for each in op.linears], [maybe(each.bias) for each in op.linears]

        match op:
            case Embed():
                return [ops.embed(tokens, weight(op.table), op.scale)]
            case Rotation():  # every target multiplies the angle in f32
                return [ops.rotation(positions, weight(op.frequencies).float(), op.magnitude).double()]
            case Project():
                return ops.project(
                    x[op.x], *norm(op.norm), *matrices_and_biases(), op.gate, x.get(op.residual)
                )
            case AddNorm():
                return [ops.add_norm(x[op.x], *norm(op.norm), x.get(op.residual), maybe(op.scale))]
            case Multiply():
                return [ops.multiply(x[op.x], op.start, op.out.width, x[op.by], op.gate)]
            case Route():
                return [ops.route(x[op.scores], op.used, op.normalise, maybe(op.scales))]
            case Experts():
                rest = *matrices_and_biases(), op.gate, x.get(op.residual)
                return [ops.experts(x[op.x], *norm(op.norm), x[op.routes], *rest)]
            case Head():
                return [
                    ops.head(x[op.x], *norm(op.norm), weight(op.linear.matrix), maybe(op.linear.bias), op.cap)
                ]
        kept = slots, positions, self._caches[op.layer]
        match op:
            case Attend():
                (q_norm, _), (k_norm, epsilon) = norm(op.q_norm), norm(op.k_norm)
                heads = op.head_size, x.get(op.rotation), op.pairing, q_norm, k_norm, op.v_epsilon or epsilon
                scores = op.scale, op.window, op.cap, maybe(op.sinks), op.v_epsilon is not None
                out, after = ops.attend(x[op.q], x[op.k], x[op.v], *kept, *heads, *scores)
            case Convolve():
                out, after = ops.convolve(x[op.x], weight(op.weights), op.gate, *kept)
            case DeltaRule():
                given = (
                    x[op.qkv],
                    x[op.decays],
                    x[op.strengths],
                    x[op.gates],
                    weight(op.rates),
                    weight(op.biases),
                )
                out, after = ops.delta_rule(*given, *norm(op.norm), *kept)
        self._caches[op.layer] = after
        return [out]
