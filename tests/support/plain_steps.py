"""Run one op of a traced step through its plain torch definition, in float64."""

import torch

from kilnlm_exporter.models import ops
from kilnlm_toolchain.step import AddNorm, Attend, Embed, Project, Rotation, inputs
from kilnlm_toolchain.tensors import read_floats


def source_weights(source):
    return lambda tensor: torch.tensor(read_floats(source, tensor.name), dtype=torch.float64).squeeze(0)


class PlainSteps:
    """Keeps the KV cache from call to call."""

    def __init__(self, step, slots):
        dtype = torch.float16 if step.cache_type == "f16" else torch.float32
        self._caches = {
            op.layer: torch.zeros(slots, step.context, 2, op.kv_heads, op.head_size, dtype=dtype)
            for op in step.attentions
        }

    def run(self, op, rows, activation, weight):
        """The op's outputs. `activation` and `weight` give the value of each operand."""
        tokens, slots, positions = torch.tensor(rows).T
        x = {value: torch.as_tensor(activation(value)).double() for value in inputs(op)}

        def norm(each):
            return (weight(each.weight), each.epsilon) if each else (None, 0.0)

        def bias(linear):
            return weight(linear.bias) if linear.bias else None

        match op:
            case Embed():
                return [ops.embed(tokens, weight(op.table), op.scale)]
            case Rotation():  # every target multiplies the angle in f32
                return [ops.rotation(positions, weight(op.frequencies).float(), op.magnitude).double()]
            case Project():
                matrices, biases = [weight(each.matrix) for each in op.linears], [*map(bias, op.linears)]
                return ops.project(x[op.x], *norm(op.norm), matrices, biases, op.gate, x.get(op.residual))
            case Attend():
                (q_norm, _), (k_norm, epsilon) = norm(op.q_norm), norm(op.k_norm)
                before = x[op.q], x[op.k], x[op.v], slots, positions, self._caches[op.layer]
                heads = op.head_size, x.get(op.rotation), op.pairing, q_norm, k_norm, epsilon
                mixed, self._caches[op.layer] = ops.attend(*before, *heads, op.scale, op.window)
                return [mixed]
            case AddNorm():
                return [ops.add_norm(x[op.x], *norm(op.norm), x[op.residual])]
        return [ops.head(x[op.x], *norm(op.norm), weight(op.linear.matrix), bias(op.linear))]
