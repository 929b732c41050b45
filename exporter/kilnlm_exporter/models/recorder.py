"""Collects the ops of a forward pass, and numbers their outputs. It needs no torch."""

import itertools

from msgspec.structs import replace

from kilnlm_toolchain.ir.step import Activation, Inject, Op, Project


class Recorder:
    def __init__(self) -> None:
        self.ops: list[Op] = []
        self._ids = itertools.count()

    def add(self, op: Op) -> list[Activation]:
        outs = [Activation(next(self._ids), width) for width in op.widths]
        if outs:
            op = (
                replace(op, outs=tuple(outs))
                if isinstance(op, Project | Inject)
                else replace(op, out=outs[0])
            )
        self.ops.append(op)
        return outs
