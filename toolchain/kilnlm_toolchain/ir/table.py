"""Lower a step to the table that a GPU runs: where each op's values lie, and where it must wait."""

from dataclasses import dataclass, replace
from typing import Protocol

from kilnlm_runtime.errors import ExportError
from kilnlm_toolchain.ir.activations import place_activations
from kilnlm_toolchain.ir.step import (
    Activation,
    AddNorm,
    Attend,
    Convolve,
    DeltaRule,
    Embed,
    Experts,
    Index,
    Inject,
    Op,
    Project,
    Rotation,
    Route,
    Scan,
    Step,
    inputs,
    linears,
    outputs,
    parts,
    residual_of,
)
from kilnlm_toolchain.ir.tensors import Weight

_PADDING = 64  # an activation's rows have a multiple of so many floats


class WeightLayout(Protocol):
    offsets: dict[Weight, int]


@dataclass(frozen=True)
class PlacedOp:
    """One op. Offsets are in bytes: into the activations, or into the weights."""

    op: Op
    waits: bool  # for all earlier ops to be complete; without it, it runs beside those since the last wait
    reads: tuple[int | None, ...]
    writes: tuple[int, ...]  # an op with a residual adds to what is there
    matrices: tuple[int | None, ...]
    biases: tuple[int | None, ...]  # or any other vectors
    vectors: tuple[int | None, ...]  # the weights of norms, or a rotation's frequencies


@dataclass(frozen=True)
class Table:
    ops: tuple[PlacedOp, ...]
    chunk: int  # rows in each activation
    activation_bytes: int


def activation_bytes(value: Activation, chunk: int) -> int:
    return chunk * (value.width + -value.width % _PADDING) * 4


def matrices_of(op: Op) -> list[Weight]:
    if isinstance(op, Embed):
        return [op.table]
    return [each.matrix for each in (op.linears if isinstance(op, Experts) else linears(op))]


def lower(step: Step, weights: WeightLayout, chunk: int) -> Table:
    def offsets(tensors: list[Weight | None]) -> tuple[int | None, ...]:
        return tuple(weights.offsets[tensor] if tensor else None for tensor in tensors)

    places, size = place_activations(step, lambda value: activation_bytes(value, chunk))
    ops: list[PlacedOp] = []
    running: list[PlacedOp] = []
    for op in step.all_ops:
        placed = PlacedOp(
            op,
            waits=False,
            reads=tuple(places[value] if value else None for value in operands(op)),
            writes=tuple(places[value] for value in outputs(op)),
            matrices=offsets(_by_half(op, [*matrices_of(op)])),
            biases=offsets(_biases(op)),
            vectors=offsets(_vectors(op)),
        )
        if any(_conflict(other, placed, chunk) for other in running):
            placed, running = replace(placed, waits=True), []
        running.append(placed)
        ops.append(placed)
    return Table(tuple(ops), chunk, size)


def validate(table: Table) -> None:
    """Check that every op finds its inputs intact, and that no two race. Waits only look back: no cycles."""
    holds: dict[range, Activation] = {}
    running: list[PlacedOp] = []
    for index, placed in enumerate(table.ops):
        if placed.waits:
            running = []
        read, written = _regions(placed, table.chunk)
        expected = (
            read | dict.fromkeys([*written][:1], residual) if (residual := residual_of(placed.op)) else read
        )
        if any(region.start < 0 or region.stop > table.activation_bytes for region in read | written):
            raise _invalid(index, "reaches outside the scratch memory")
        if any(holds.get(region) != value for region, value in expected.items()):
            raise _invalid(index, "reads a value that is not there")
        if any(_conflict(other, placed, table.chunk) for other in running):
            raise _invalid(index, "does not wait for an op that it depends on")
        if isinstance(placed.op, Experts):  # it has read x before the barrier between its halves
            read = {region: value for region, value in read.items() if value != residual}
        if len(written) < len(placed.writes) or any(
            _overlap(region, other) for region in written for other in [*read, *written.keys() - {region}]
        ):
            raise _invalid(index, "overwrites its own operand")
        holds = {r: value for r, value in holds.items() if not any(_overlap(r, w) for w in written)} | written
        running.append(placed)


def _invalid(index: int, problem: str) -> ExportError:
    return ExportError(
        f"The task table is invalid: op {index} {problem}. "
        "Report this with the output of `kilnlm inspect`, and export with --kernels stock meanwhile."
    )


def operands(op: Op) -> list[Activation | None]:
    """In the order in which the kernels take them."""
    if isinstance(op, Attend):
        return [op.q, op.k, op.v, op.rotation, op.chosen]
    if isinstance(op, Index):
        return [op.q, op.k, op.k_rotation, op.rotation]
    if isinstance(op, Scan):
        return [op.qkv, op.decays, None, op.gates]
    if isinstance(op, Inject):
        return [op.x, op.by]
    if isinstance(op, Embed):
        return []
    if isinstance(op, Experts):
        return [op.x, op.routes]
    return [op.x] if isinstance(op, Project | AddNorm) else [*inputs(op)]


def _biases(op: Op) -> list[Weight | None]:
    match op:
        case Attend():
            return [op.sinks]
        case AddNorm():
            return [op.scale, op.bias]
        case Rotation():
            return [op.axes]
        case Convolve():
            return [op.bias]
        case Scan():
            return [op.rates, op.biases, op.skips]
        case Route():
            return [op.scales, op.biases]
        case DeltaRule():
            return [op.rates, op.biases]
    return _by_half(op, [each.bias for each in (op.linears if isinstance(op, Experts) else linears(op))])


def _by_half(op: Op, weights: list[Weight | None]) -> list[Weight | None]:
    """The closing half of a mixture has the third place, whatever the opening one has."""
    return [weights[0], None, weights[1]] if isinstance(op, Experts) and len(weights) == 2 else weights


def _vectors(op: Op) -> list[Weight | None]:
    if isinstance(op, Attend | Index):
        return [norm.weight if norm else None for norm in (op.q_norm, op.k_norm)]
    return [each for each in parts(op, Weight) if each not in (*matrices_of(op), *_biases(op))]


def _regions(placed: PlacedOp, chunk: int) -> tuple[dict[range, Activation], dict[range, Activation]]:
    """The bytes that an op reads and writes, with the values that they stand for."""
    read, written = (
        {
            range(offset, offset + activation_bytes(value, chunk)): value
            for offset, value in zip(offsets, values, strict=True)
            if value and offset is not None
        }
        for offsets, values in ((placed.reads, operands(placed.op)), (placed.writes, outputs(placed.op)))
    )
    return read, written


def _overlap(first: range, second: range) -> bool:
    return first.start < second.stop and second.start < first.stop


def _conflict(first: PlacedOp, second: PlacedOp, chunk: int) -> bool:
    """Whether one writes what the other reads or writes."""
    (read, written), (other_read, other_written) = _regions(first, chunk), _regions(second, chunk)
    return any(_overlap(a, b) for a in written for b in other_read | other_written) or any(
        _overlap(a, b) for a in read for b in other_written
    )
