"""A stand-in for `ops` that records each call as an op of a step. It needs no torch."""

from typing import Any

from kilnlm_toolchain import step
from kilnlm_toolchain.step import Activation
from kilnlm_toolchain.tensors import Weight


class Recorder:
    """Its methods have the signatures of the fused ops, with descriptions in place of tensors."""

    def __init__(self) -> None:
        self.ops: list[step.Op] = []
        self._activations = self._caches = 0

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

    def attend(self, *arguments: Any) -> tuple[Activation, None]:
        q, k, v, _, _, _, size, rotation, pairing, q_norm, k_norm, epsilon, scale, window = arguments
        norms = _norm(q_norm, epsilon), _norm(k_norm, epsilon)
        op = step.Attend(
            self._new(q.width), q, k, v, rotation, pairing, *norms, self._caches, size, scale, window
        )
        self._caches += 1
        return self._record(op), None

    def add_norm(self, x: Activation, norm: Weight, epsilon: float, residual: Activation) -> Activation:
        return self._record(step.AddNorm(self._new(x.width), x, step.Norm(norm, epsilon), residual))

    def head(self, x: Activation, norm: Weight, epsilon: float, matrix: Weight, bias: Weight | None) -> None:
        self._record(step.Head(x, step.Norm(norm, epsilon), step.Linear(matrix, bias)))

    def _new(self, width: int) -> Activation:
        self._activations += 1
        return Activation(self._activations - 1, width)

    def _record(self, op: step.Op) -> Any:
        self.ops.append(op)
        return next(iter(step.outputs(op)), None)


def _norm(weight: Weight | None, epsilon: float) -> step.Norm | None:
    return None if weight is None else step.Norm(weight, epsilon)
