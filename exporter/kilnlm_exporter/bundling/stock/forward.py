"""A step as MLIR: one call of a traced function for each op, in order."""

import math
from collections.abc import Callable

from kilnlm_exporter.bundling.stock import definitions
from kilnlm_exporter.bundling.stock.fused import anonymous, fused, operands
from kilnlm_exporter.bundling.stock.tracing import Tracer, Type, Value
from kilnlm_runtime.bundle import abi
from kilnlm_runtime.bundle.state import UNIT, SequenceState
from kilnlm_toolchain.ir.paging import ELEMENT_BYTES, scratch_start
from kilnlm_toolchain.ir.step import Activation, Attend, Op, Recurrent, Step, outputs, stateful
from kilnlm_toolchain.ir.tensors import Weight

_NO_INLINING = "inlining_policy = #util.inline.never"
_SCALAR = Type("i32", (1,))
_COUNTS: dict[str, int | str] = {"one": 1, "many": "rows"}
_PLACES = Type("i32", ("places",))


class Forward:
    """Writes the functions that the templates beside this file call."""

    def __init__(self, step: Step, state: SequenceState, context: int, chunk: int) -> None:
        self._step, self._state, self._context, self._tracer = step, state, context, Tracer()
        self._chunk = chunk
        self.granule = math.gcd(UNIT, *(size for cache in state.caches for _, size in cache.layers))
        self.cache_type = Type(step.cache_type, ("granules", self.granule // ELEMENT_BYTES[step.cache_type]))
        self._paging = Value("%paging", Type("i32", (scratch_start(state, step.context) // 4,)))
        self._weights = {tensor: f"@weight_{index}" for index, tensor in enumerate(step.tensors)}

    def mlir(self) -> str:
        state = self._state
        units = tuple(map(state.page_units, state.caches))
        limits = {
            "token_ids": self._step.token_ids,
            "context": self._context,
            "page": state.page_positions,
            "units": units,
            "recurrent": len(units) - 1 if state.recurrent else -1,
        }
        # IREE makes a matrix-vector kernel only if it knows that there is one row.
        for name, count in _COUNTS.items():
            self._write_layers(name, count)
            self._write_head(name, count)
            self._write_call(
                f"extent_{name}", definitions.extent, [_rows(count), self._paging], [_SCALAR], **limits
            )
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
        # As constants, the layers' offsets would be compiled in, and no two layers could share a kernel.
        layers = [
            f'"util.global"() <{{sym_name = "layer_{op.layer}", sym_visibility = "private", {_NO_INLINING}, '
            f"type = {_SCALAR}, initial_value = dense<{state.locate(op.layer)[1] // self.granule}> "
            f": {_SCALAR}}}> : () -> ()"
            for op in stateful(self._step.ops)
        ]
        return "\n".join([*weights, *layers, *self._tracer.functions])

    def _write_layers(self, name: str, count: int | str) -> None:
        step = self._step
        rows, blank = _rows(count), Value("%blank", _PLACES)
        cache = given = Value("%cache", self.cache_type)
        located = [self._locate(index, rows, blank) for index in range(len(self._state.caches))]
        values: dict[Activation, Value] = {}
        for op in step.ops[:-1]:
            types = [Type("f32", (count, width)) for width in op.widths]
            if isinstance(op, Attend | Recurrent):
                layer = self._tracer.define(f"util.global.load @layer_{op.layer} : {_SCALAR}", _SCALAR)
                kept = [*located[self._state.locate(op.layer)[0]], layer, cache]
                *results, cache = self._op(op, values, rows, [*types, cache.type], *kept)
            else:
                results = self._op(op, values, rows, types)
            values.update(zip(outputs(op), results, strict=True))
        self._tracer.finish(f"layers_{name}", [rows, self._paging, blank, given], [results[0], cache])

    def _locate(self, index: int, rows: Value, blank: Value) -> list[Value]:
        state, cache, count = self._state, self._state.caches[index], rows.type.shape[1]
        if cache.recurrent:
            arguments, own = [rows, self._paging], [Type("i32", (count,))]
            return self._tracer.call(
                definitions.locate_state, arguments, own, cache=index, unit=UNIT // self.granule
            )
        return self._tracer.call(
            definitions.locate,
            [rows, self._paging, blank],
            [Type("i32", (count,)), _PLACES, Type("i32", (count, "places"))],
            cache=index,
            window=cache.window,
            page=state.page_positions,
            sizes=(UNIT // self.granule, cache.position_bytes // self.granule, state.page_units(cache)),
        )

    def _op(
        self, op: Op, values: dict[Activation, Value], rows: Value | None, types: list[Type], *kept: Value
    ) -> list[Value]:
        """`kept` locates the op's part of the state, and ends with the cache."""
        given = [self._weight(each) if isinstance(each, Weight) else values[each] for each in operands(op)]
        most, name = 1 if types[0].shape[0] == 1 else self._chunk, type(op).__name__.lower()
        return self._tracer.call(fused, [rows, *given, *kept], types, name, op=anonymous(op), most_rows=most)

    def _write_head(self, name: str, count: int | str) -> None:
        op, call = self._step.head, self._tracer.call
        x = Value("%x", Type("f32", (count, op.x.width)))
        (logits,) = self._op(op, {op.x: x}, None, [Type("f32", (count, self._step.vocab))])
        (tokens,) = call(definitions.greedy, [logits], [Type("i32", (count,))])
        self._tracer.finish(f"head_{name}", [x], [logits, tokens])
        if name == "many" and op.norm:
            hidden = call(
                definitions.hidden, [x, self._weight(op.norm.weight)], [x.type], epsilon=op.norm.epsilon
            )
            self._tracer.finish("normalise", [x], hidden)

    def _write_call(
        self, name: str, function: Callable, arguments: list[Value], results: list[Type], **constants: object
    ) -> None:
        self._tracer.finish(name, arguments, self._tracer.call(function, arguments, results, "", **constants))

    def _weight(self, tensor: Weight) -> Value:
        type = _type_of(tensor)
        return self._tracer.define(f"util.global.load {self._weights[tensor]} : {type}", type)


def _rows(count: int | str) -> Value:
    return Value("%rows", Type("i32", (3, count)))


def _type_of(tensor: Weight) -> Type:
    return Type(tensor.type.lower(), (tensor.columns,) if tensor.rows == 1 else (tensor.rows, tensor.columns))
