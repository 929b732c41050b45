"""Any op as a function of tensors, to be traced. Only those that keep state differ from their definitions."""

from typing import Any

import msgspec
import torch
import torch.nn.functional as F
from torch import Tensor

from kilnlm_exporter.bundling.stock import recurrent
from kilnlm_exporter.bundling.stock.definitions import stored
from kilnlm_exporter.models import ops
from kilnlm_toolchain.ir.step import Activation, Attend, Convolve, DeltaRule, Experts, Op, inputs, parts
from kilnlm_toolchain.ir.tensors import Weight


def operands(op: Op) -> list[Activation | Weight]:
    return list(dict.fromkeys([*inputs(op), *parts(op, Weight)]))


def anonymous(op: Op) -> Op:
    """The op without what tells one layer from another, so that layers share a trace."""
    numbers = {value: number for number, value in enumerate(parts(op, (Activation, Weight)))}
    supplied = {"layer": 0, "window": 0, "shared": False}  # the arguments that locate the state cover these

    def renamed(value: Any) -> Any:
        if isinstance(value, Activation):
            return Activation(numbers[value], value.width)
        if isinstance(value, Weight):
            return msgspec.structs.replace(value, name=str(numbers[value]))
        if isinstance(value, msgspec.Struct):
            fields = msgspec.structs.asdict(value).items()
            return type(value)(**{name: supplied.get(name, renamed(each)) for name, each in fields})
        return tuple(map(renamed, value)) if isinstance(value, tuple) else value

    return renamed(op)


def fused(rows: Tensor, *tensors: Tensor, op: Op, most_rows: int) -> list[Tensor]:
    """`tensors` are the op's operands, and then what locates its state. The new cache is a last result."""
    values: dict[Any, Tensor] = dict(zip(operands(op), tensors, strict=False))
    call, kept = ops.Call(rows, values.__getitem__, {}), tensors[len(values) :]
    call.activations = values
    match op:
        case Attend():
            return _attend(op, call, *kept)
        case Convolve():
            return recurrent.convolve(op, call, *kept)
        case DeltaRule():
            return recurrent.delta_rule(op, call, most_rows, *kept)
        case Experts() if most_rows == 1:  # a row alone reads only its own experts
            numbers, shares = values[op.routes][0].chunk(2)
            for each in parts(op.linears, Weight):
                own = F.embedding(numbers.int(), values[each].view(op.count, -1))
                values[each] = own.view(-1, *values[each].shape[1:])
            ranks = torch.arange(op.used, dtype=shares.dtype, device=shares.device)
            values[op.routes] = torch.cat([ranks, shares])[None]
    return call.compute(op)


def _attend(op: Attend, call: ops.Call, *kept: Tensor) -> list[Tensor]:
    own, sources, seen, layer, cache = kept
    q, entries = ops.queries_and_entries(op, call)
    within = layer + torch.arange(
        2 * op.kv_heads * op.head_size // cache.shape[1], dtype=torch.int32, device=q.device
    )
    cache = stored(cache, own[:, None] + within, entries)
    held = F.embedding(sources[:, None] + within, cache).flatten(1).unflatten(1, op.state_shape)
    return [ops.mix(op, call, q, held, seen > 0), cache]
