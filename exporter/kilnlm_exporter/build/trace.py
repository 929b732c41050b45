"""Trace the torch model on meta tensors, and read the graph of fused ops as a `Step`."""

from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from iree.turbine.aot import FxProgramsBuilder, extend_aot_decompositions
from torch import fx

from kilnlm_exporter.build.precision import is_vector
from kilnlm_exporter.models import ops
from kilnlm_exporter.models.config import ModelConfig
from kilnlm_exporter.models.model import Transformer
from kilnlm_toolchain import step
from kilnlm_toolchain.tensors import Weight

_EXAMPLE_ROWS = 2  # the ops are alike for every count
_LIBRARY = torch.library.Library("kilnlm", "DEF")


def _opaque(function: Callable, shapes: Callable | None = None) -> Callable:
    """A torch op that a trace keeps whole. Its plain definition gives its shapes, unless `shapes` does."""
    name = function.__name__
    _LIBRARY.define(name + torch.library.infer_schema(function, mutates_args=()))
    torch.library.register_fake(f"kilnlm::{name}", shapes or function, lib=_LIBRARY)
    return getattr(torch.ops.kilnlm, name)


def _project_shapes(
    x: Any, _norm: Any, _epsilon: Any, matrices: Any, _biases: Any, gate: Any, _add: Any
) -> Any:
    return [x.new_empty(x.shape[0], matrix.shape[0]) for matrix in (matrices[:1] if gate else matrices)]


# The per-layer ops state their shapes, as deriving those takes ten times as long as the rest of a trace.
_FUSED = SimpleNamespace(
    embed=_opaque(ops.embed),
    rotation=_opaque(ops.rotation),
    project=_opaque(ops.project, _project_shapes),
    attend=_opaque(
        ops.attend, lambda q, k, v, slots, at, cache, *_: (q.new_empty(q.shape), cache.new_empty(cache.shape))
    ),
    add_norm=_opaque(ops.add_norm, lambda x, *_: x.new_empty(x.shape)),
    head=_opaque(ops.head),
)


def trace_step(
    config: ModelConfig, tensors: Mapping[str, Weight], context: int, cache_type: step.CacheType
) -> step.Step:
    def forward(_: torch.nn.Module, weights: list, caches: list, rows: list) -> torch.Tensor:
        model = Transformer(config, dict(zip(tensors, weights, strict=True)), _FUSED)
        return model.forward(rows[0], rows[1], rows[2], list(caches))

    with torch.device("meta"):
        weights = [torch.empty(t.columns if is_vector(t) else (t.rows, t.columns)) for t in tensors.values()]
        caches = Transformer(config, {}).new_caches(1, context, torch.float32)
        rows = [torch.empty(_EXAMPLE_ROWS, dtype=torch.int32) for _ in range(3)]
    programs = FxProgramsBuilder(torch.nn.Module())
    with extend_aot_decompositions(from_current=False):  # there is nothing to decompose
        graph = programs.export_program(
            forward, name="step", args=(weights, caches, rows), strict=False
        ).graph
    arguments = [*tensors.values(), *range(len(caches)), *[None] * len(rows)]  # a cache stands for its layer
    return step.Step(_GraphReader(config.head_size).read(graph, arguments), context, cache_type)


class _GraphReader:
    """Has a method for each fused op, with the op's signature, that records it."""

    def __init__(self, head_size: int) -> None:
        self._head_size = head_size
        self._ops: list[step.Op] = []
        self._activations = 0

    def read(self, graph: fx.Graph, arguments: list) -> tuple[step.Op, ...]:
        values = dict(zip(graph.find_nodes(op="placeholder"), arguments, strict=True))
        for node in graph.nodes:
            if node.op == "call_function":
                target: Any = node.target
                fused = isinstance(target, torch._ops.OpOverload)  # else it picks one of an op's results
                record = getattr(self, target.name().removeprefix("kilnlm::")) if fused else target
                values[node] = record(*fx.node.map_arg(node.args, values.__getitem__))
        return tuple(self._ops)

    def _new(self, width: int) -> step.Activation:
        self._activations += 1
        return step.Activation(self._activations - 1, width)

    def _record(self, op: step.Op) -> Any:
        self._ops.append(op)
        return list(op.outs) if isinstance(op, step.Project) else next(iter(step.outputs(op)), None)

    def embed(self, _tokens: None, table: Weight, scale: float) -> step.Activation:
        return self._record(step.Embed(self._new(table.columns), table, scale))

    def rotation(self, _positions: None, frequencies: Weight, magnitude: float) -> step.Activation:
        return self._record(step.Rotation(self._new(2 * frequencies.columns), frequencies, magnitude))

    def project(self, *arguments: Any) -> list[step.Activation]:
        x, norm, epsilon, matrices, biases, gate, residual = arguments
        outs = tuple(self._new(matrix.rows) for matrix in (matrices[:1] if gate else matrices))
        linears = tuple(map(step.Linear, matrices, biases))
        return self._record(step.Project(outs, x, _norm(norm, epsilon), linears, gate, residual))

    def attend(self, *arguments: Any) -> tuple[step.Activation, int]:
        q, k, v, _, _, layer, rotation, pairing, q_norm, k_norm, epsilon, scale, window = arguments
        norms = _norm(q_norm, epsilon), _norm(k_norm, epsilon)
        out = self._new(q.width)
        op = step.Attend(out, q, k, v, rotation, pairing, *norms, layer, self._head_size, scale, window)
        return self._record(op), layer

    def add_norm(self, x: step.Activation, norm: Weight, epsilon: float, residual: Any) -> step.Activation:
        return self._record(step.AddNorm(self._new(x.width), x, step.Norm(norm, epsilon), residual))

    def head(self, x: step.Activation, norm: Weight, epsilon: float, matrix: Weight, bias: Any) -> None:
        self._record(step.Head(x, step.Norm(norm, epsilon), step.Linear(matrix, bias)))


def _norm(weight: Weight | None, epsilon: float) -> step.Norm | None:
    return None if weight is None else step.Norm(weight, epsilon)
