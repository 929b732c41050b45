"""Trace the torch model on meta tensors, and read the graph of fused ops as a `Step`."""

from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from iree.turbine.aot import FxProgramsBuilder, extend_aot_decompositions
from torch import fx

from kilnlm_exporter.bundling.precision import is_vector
from kilnlm_exporter.models import ops
from kilnlm_exporter.models.config import ModelConfig
from kilnlm_exporter.models.model import Transformer, new_states
from kilnlm_exporter.models.recorder import Recorder
from kilnlm_toolchain.ir import step
from kilnlm_toolchain.ir.tensors import Weight

_EXAMPLE_ROWS = 2  # the ops are alike for every count
_LIBRARY = torch.library.Library("kilnlm", "DEF")


def _opaque(function: Callable, shapes: Callable | None = None) -> Callable:
    """A torch op that a trace keeps whole. Its plain definition gives its shapes, unless `shapes` does."""
    name = function.__name__
    _LIBRARY.define(name + torch.library.infer_schema(function, mutates_args=()))
    torch.library.register_fake(f"kilnlm::{name}", shapes or function, lib=_LIBRARY)
    return getattr(torch.ops.kilnlm, name)


def _like(x: torch.Tensor) -> torch.Tensor:
    return x.new_empty(x.shape)


def _project_shapes(
    x: Any, _norm: Any, _epsilon: Any, matrices: Any, _biases: Any, gate: Any, _add: Any
) -> Any:
    return [
        x.new_empty(x.shape[0], matrix.numel() // x.shape[1]) for matrix in matrices[: 1 if gate else None]
    ]


# The per-layer ops state their shapes, as deriving those takes ten times as long as the rest of a trace.
_FUSED = SimpleNamespace(
    embed=_opaque(ops.embed),
    rotation=_opaque(ops.rotation),
    project=_opaque(ops.project, _project_shapes),
    attend=_opaque(ops.attend, lambda q, k, v, slots, at, cache, *_: (_like(q), _like(cache))),
    add_norm=_opaque(ops.add_norm, lambda x, *_: _like(x)),
    multiply=_opaque(ops.multiply, lambda x, start, width, *_: x.new_empty(x.shape[0], width)),
    route=_opaque(ops.route, lambda scores, used, *_: scores.new_empty(scores.shape[0], 2 * used)),
    experts=_opaque(ops.experts, lambda x, *_: _like(x)),
    convolve=_opaque(ops.convolve, lambda x, *rest: (_like(x), _like(rest[-1]))),
    delta_rule=_opaque(
        ops.delta_rule, lambda qkv, decays, strengths, gates, *rest: (_like(gates), _like(rest[-1]))
    ),
    head=_opaque(ops.head),
)


def trace_step(
    config: ModelConfig, tensors: Mapping[str, Weight], context: int, cache_type: step.CacheType
) -> step.Step:
    def forward(_: torch.nn.Module, weights: list, states: list, rows: list) -> torch.Tensor:
        model = Transformer(config, dict(zip(tensors, weights, strict=True)), _FUSED)
        return model.forward(rows[0], rows[1], rows[2], dict(enumerate(states)))

    with torch.device("meta"):
        weights = [torch.empty(t.columns if is_vector(t) else (t.rows, t.columns)) for t in tensors.values()]
        states = list(new_states(config, context, torch.float32, torch.float32).values())
        rows = [torch.empty(_EXAMPLE_ROWS, dtype=torch.int32) for _ in range(3)]
    programs = FxProgramsBuilder(torch.nn.Module())
    with extend_aot_decompositions(from_current=False):  # there is nothing to decompose
        program = programs.export_program(forward, name="step", args=(weights, states, rows), strict=False)
    arguments = [*tensors.values(), *[None] * (len(states) + len(rows))]
    return step.Step(_read(program.graph, arguments), context, cache_type)


def _read(graph: fx.Graph, arguments: list) -> tuple[step.Op, ...]:
    recorder, values = Recorder(), dict(zip(graph.find_nodes(op="placeholder"), arguments, strict=True))
    for node in graph.nodes:
        if node.op == "call_function":
            target: Any = node.target
            fused = isinstance(target, torch._ops.OpOverload)  # else it picks one of an op's results
            record = getattr(recorder, target.name().removeprefix("kilnlm::")) if fused else target
            values[node] = record(*fx.node.map_arg(node.args, values.__getitem__))
    return tuple(recorder.ops)
