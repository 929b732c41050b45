"""A step as MLIR: one call of a traced function for each op, in order."""

from collections.abc import Callable

from kilnlm_exporter.build.stock import definitions
from kilnlm_exporter.build.stock.tracing import Tracer, Type, Value
from kilnlm_runtime import abi
from kilnlm_toolchain.step import (
    Activation,
    AddNorm,
    Attend,
    Embed,
    Norm,
    Op,
    Project,
    Rotation,
    Step,
    outputs,
)
from kilnlm_toolchain.tensors import Weight

_NO_INLINING = "inlining_policy = #util.inline.never"
_SCALAR = Type("i32", (1,))
_COUNTS: dict[str, int | str] = {"one": 1, "many": "rows"}
_PLACES = Type("i32", ("places",))


class Forward:
    """Writes the functions that the templates beside this file call."""

    def __init__(self, step: Step) -> None:
        self._step, self._tracer = step, Tracer()
        entry = 2 * step.attentions[0].k.width
        self.cache_type = Type(step.cache_type, ("entries", entry))
        self.entry_bytes = entry * (2 if step.cache_type == "f16" else 4)
        self._weights = {tensor: f"@weight_{index}" for index, tensor in enumerate(step.tensors)}

    def mlir(self) -> str:
        # IREE makes a matrix-vector kernel only if it knows that there is one row.
        for name, count in _COUNTS.items():
            self._write_layers(name, count)
            self._write_head(name, count)
            self._write_call(f"extent_{name}", definitions.extent, [_rows(count)], [_SCALAR])
        tokens, stop = (
            Value("%tokens", Type("i32", ("rows",))),
            Value("%stop", Type("i32", (abi.STOP_TOKENS,))),
        )
        rows = _rows("rows")
        self._write_call("advance", definitions.advance, [rows, tokens, stop], [rows.type, _SCALAR])
        weights = [
            f'util.global private {symbol} = #flow.parameter.named<"{abi.PARAMETER_SCOPE}"::"{tensor.name}">'
            f" : {_type_of(tensor)}"
            for tensor, symbol in self._weights.items()
        ]
        # As constants, the layers' numbers would be compiled in, and no two layers could share a kernel.
        layers = [
            f'"util.global"() <{{sym_name = "layer_{op.layer}", sym_visibility = "private", {_NO_INLINING}, '
            f"type = {_SCALAR}, initial_value = dense<{op.layer}> : {_SCALAR}}}> : () -> ()"
            for op in self._step.attentions
        ]
        return "\n".join([*weights, *layers, *self._tracer.functions])

    def _write_layers(self, name: str, count: int | str) -> None:
        tracer, step = self._tracer, self._step
        rows, blank = _rows(count), Value("%blank", _PLACES)
        cache = given = Value("%cache", self.cache_type)
        located = tracer.call(
            definitions.locate, [rows, blank], [Type("i32", (count,)), _PLACES, _PLACES], context=step.context
        )
        values: dict[Activation | None, Value | None] = {None: None}
        for op in step.ops[:-1]:
            types = [Type("f32", (count, out.width)) for out in outputs(op)]
            if isinstance(op, Attend):
                *results, cache = self._attend(op, values, [rows, *located], cache, types)
            else:
                results = self._stateless(op, values, rows, types)
            values.update(zip(outputs(op), results, strict=True))
        self._tracer.finish(f"layers_{name}", [rows, blank, given], [results[0], cache])

    def _stateless(self, op: Op, values: dict, rows: Value, types: list[Type]) -> list[Value]:
        call, weight = self._tracer.call, self._weight
        if isinstance(op, Embed):
            return call(definitions.embed, [rows, weight(op.table)], types, scale=op.scale)
        if isinstance(op, Rotation):
            return call(definitions.rotation, [rows, weight(op.frequencies)], types, magnitude=op.magnitude)
        assert isinstance(op, Project | AddNorm)
        arguments = [values[op.x], weight(op.norm), values[op.residual]]
        if isinstance(op, AddNorm):
            return call(definitions.add_norm, arguments, types, epsilon=op.norm.epsilon)
        arguments += [weight(part) for linear in op.linears for part in (linear.matrix, linear.bias)]
        return call(definitions.project, arguments, types, epsilon=_epsilon(op.norm), gate=op.gate)

    def _attend(
        self, op: Attend, values: dict, located: list[Value], cache: Value, types: list[Type]
    ) -> list[Value]:
        layer = self._tracer.define(f"util.global.load @layer_{op.layer} : {_SCALAR}", _SCALAR)
        inputs = [values[activation] for activation in (op.q, op.k, op.v, op.rotation)]
        return self._tracer.call(
            definitions.attend,
            [*inputs, self._weight(op.q_norm), self._weight(op.k_norm), *located, layer, cache],
            [*types, cache.type],
            layers=len(self._step.attentions),
            size=op.head_size,
            pairing=op.pairing,
            epsilon=_epsilon(op.q_norm or op.k_norm),
            scale=op.scale,
            window=op.window,
        )

    def _write_head(self, name: str, count: int | str) -> None:
        op, call = self._step.head, self._tracer.call
        x = Value("%x", Type("f32", (count, op.x.width)))
        weights = map(self._weight, (op.norm, op.linear.matrix, op.linear.bias))
        type = Type("f32", (count, self._step.vocab))
        (logits,) = call(definitions.head, [x, *weights], [type], epsilon=op.norm.epsilon)
        (tokens,) = call(definitions.greedy, [logits], [Type("i32", (count,))])
        self._tracer.finish(f"head_{name}", [x], [logits, tokens])

    def _write_call(self, name: str, function: Callable, arguments: list[Value], results: list[Type]) -> None:
        self._tracer.finish(name, arguments, self._tracer.call(function, [*arguments], results))

    def _weight(self, part: Weight | Norm | None) -> Value | None:
        if part is None:
            return None
        tensor = part.weight if isinstance(part, Norm) else part
        type = _type_of(tensor)
        return self._tracer.define(f"util.global.load {self._weights[tensor]} : {type}", type)


def _rows(count: int | str) -> Value:
    return Value("%rows", Type("i32", (3, count)))


def _type_of(tensor: Weight) -> Type:
    return Type(tensor.type.lower(), (tensor.columns,) if tensor.rows == 1 else (tensor.rows, tensor.columns))


def _epsilon(norm: Norm | None) -> float:
    return norm.epsilon if norm else 0.0
