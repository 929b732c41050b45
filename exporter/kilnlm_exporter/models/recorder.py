"""A stand-in for `ops` that records each call as an op of a step. It needs no torch."""

from typing import Any

from kilnlm_toolchain.ir import step
from kilnlm_toolchain.ir.step import Activation
from kilnlm_toolchain.ir.tensors import Weight


class Recorder:
    """Its methods have the signatures of the fused ops, with descriptions in place of tensors."""

    def __init__(self) -> None:
        self.ops: list[step.Op] = []
        self._activations = self._states = 0

    def embed(self, _tokens: None, table: Weight, scale: float) -> Activation:
        return self._record(step.Embed(self._new(table.columns), table, scale))

    def rotation(self, _positions: None, frequencies: Weight, magnitude: float) -> Activation:
        return self._record(step.Rotation(self._new(2 * frequencies.columns), frequencies, magnitude))

    def project(self, *arguments: Any) -> list[Activation]:
        x, norm, epsilon, matrices, biases, gate, residual = arguments
        outs = tuple(self._new(matrix.rows) for matrix in (matrices[:1] if gate else matrices))
        linears = tuple(map(step.Linear, matrices, biases))
        self._record(step.Project(outs, x, _norm(norm, epsilon), linears, gate, residual))
        return list(outs)

    def attend(self, *arguments: Any) -> tuple[Activation, int]:
        """A cache that has been used stands as its number."""
        q, k, v, _, _, used, size, rotation, pairing, q_norm, k_norm, epsilon = arguments[:12]
        scale, window, cap, sinks, v_norm = arguments[12:]
        layer = self._new_state() if used is None else used
        heads = rotation, pairing, _norm(q_norm, epsilon), _norm(k_norm, epsilon), layer, size, scale, window
        extras = cap, sinks, epsilon if v_norm else None, used is not None
        return self._record(step.Attend(self._new(q.width), q, k, v, *heads, *extras)), layer

    def add_norm(self, x: Activation, norm: Weight, epsilon: float, residual: Any, scale: Any) -> Activation:
        return self._record(step.AddNorm(self._new(x.width), x, step.Norm(norm, epsilon), residual, scale))

    def multiply(self, x: Activation, start: int, width: int, by: Activation, gate: step.Gate) -> Activation:
        return self._record(step.Multiply(self._new(width), x, start, by, gate))

    def route(self, scores: Activation, used: int, normalise: bool, scales: Weight | None) -> Activation:
        return self._record(step.Route(self._new(2 * used), scores, normalise, scales))

    def experts(self, *arguments: Any) -> Activation:
        x, norm, epsilon, routes, matrices, biases, gate, residual = arguments
        linears: Any = tuple(map(step.Linear, matrices, biases))
        return self._record(
            step.Experts(self._new(x.width), x, step.Norm(norm, epsilon), routes, linears, gate, residual)
        )

    def convolve(self, x: Activation, weights: Weight, gate: step.Gate, *_: None) -> tuple[Activation, None]:
        return self._record(step.Convolve(self._new(x.width), x, weights, gate, self._new_state())), None

    def delta_rule(self, *arguments: Any) -> tuple[Activation, None]:
        qkv, decays, strengths, gates, rates, biases, norm, epsilon, *_ = arguments
        rest = rates, biases, step.Norm(norm, epsilon), self._new_state()
        return self._record(
            step.DeltaRule(self._new(gates.width), qkv, decays, strengths, gates, *rest)
        ), None

    def head(
        self, x: Activation, norm: Weight, epsilon: float, matrix: Weight, bias: Any, cap: float
    ) -> None:
        self._record(step.Head(x, step.Norm(norm, epsilon), step.Linear(matrix, bias), cap))

    def _new_state(self) -> int:
        self._states += 1
        return self._states - 1

    def _new(self, width: int) -> Activation:
        self._activations += 1
        return Activation(self._activations - 1, width)

    def _record(self, op: step.Op) -> Any:
        self.ops.append(op)
        return next(iter(step.outputs(op)), None)


def _norm(weight: Weight | None, epsilon: float) -> step.Norm | None:
    return None if weight is None else step.Norm(weight, epsilon)
