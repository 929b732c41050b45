"""The kernel for each op, and its arguments."""

from collections.abc import Mapping

from kilnlm_toolchain.backends.cpu.kernels.attend import attend, store_rows
from kilnlm_toolchain.backends.cpu.kernels.attend_sparse import Budget, attend_sparse, store_whole
from kilnlm_toolchain.backends.cpu.kernels.convolve import Taps, convolve, recent
from kilnlm_toolchain.backends.cpu.kernels.experts import Mixture, experts
from kilnlm_toolchain.backends.cpu.kernels.frame import Frame
from kilnlm_toolchain.backends.cpu.kernels.indexer import choose_blocks, store_blocks
from kilnlm_toolchain.backends.cpu.kernels.kv_cache import Heads
from kilnlm_toolchain.backends.cpu.kernels.ngrams import look_up
from kilnlm_toolchain.backends.cpu.kernels.project import Matrix, Projection, head, project
from kilnlm_toolchain.backends.cpu.kernels.recurrent import DeltaHeads, delta_rule
from kilnlm_toolchain.backends.cpu.kernels.residuals import Injection, inject, match
from kilnlm_toolchain.backends.cpu.kernels.routing import Router, route
from kilnlm_toolchain.backends.cpu.kernels.rowwise import add_norm, embed, join, multiply, rotation
from kilnlm_toolchain.backends.cpu.machine import PAGE, Machine, machine
from kilnlm_toolchain.backends.cpu.settings import knobs_for
from kilnlm_toolchain.backends.cpu.values import Value, constant
from kilnlm_toolchain.ir.schedule import ROWS, Rule, shape_of
from kilnlm_toolchain.ir.step import (
    Activation,
    AddNorm,
    Attend,
    Convolve,
    DeltaRule,
    Embed,
    Experts,
    Head,
    Index,
    Inject,
    Join,
    Linear,
    LookUp,
    Match,
    Multiply,
    Norm,
    Op,
    Project,
    Recent,
    Rotation,
    Route,
    Scan,
    Step,
    linears,
)
from kilnlm_toolchain.ir.tensors import Weight

_NO_WINDOW = 1 << 40


def projection_of(op: Project | Head, m: Machine, rules: tuple[Rule, ...]) -> Projection:
    return Projection(
        op.x.width,
        _epsilon(op.norm),
        tuple(_matrix(linear.matrix, linear, m) for linear in linears(op)),
        tuple(knobs_for(shape_of(op, rows), m.isa, rules) for rows in ROWS),
        op.gate if isinstance(op, Project) else None,
        isinstance(op, Project) and op.residual is not None,
        op.cap if isinstance(op, Head) else 0.0,
    )


def heads_of(op: Attend) -> Heads:
    pairs = op.rotation.width // 2 if op.rotation else 0
    epsilons = _epsilon(op.q_norm), _epsilon(op.k_norm), op.v_epsilon
    extras = *epsilons, op.cap, op.sinks is not None, op.shared or not op.k, op.growth, op.ahead, not op.k
    return Heads(op.heads, op.kv_heads, op.head_size, op.scale, pairs, op.pairing, *extras)


def _matrix(weight: Weight, linear: Linear, m: Machine, by_slice: bool = False) -> Matrix:
    return Matrix(weight.type, weight.rows, linear.bias is not None, m.form(weight.type, by_slice))


def _epsilon(norm: Norm | None) -> float | None:
    return None if norm is None else norm.epsilon


class Forward:
    def __init__(self, step: Step, weights: Mapping[Weight, int], rules: tuple[Rule, ...]) -> None:
        self._step, self._weights, self._rules = step, weights, rules

    def _projection(self, op: Project | Head) -> Projection:
        return projection_of(op, machine(), self._rules)

    def _offset(self, value: Activation | Weight | Norm | None) -> Value:
        if isinstance(value, Activation):
            return constant(machine().activations[value])
        tensor = value.weight if isinstance(value, Norm) else value
        return constant(0 if tensor is None else self._weights[tensor])

    def _optional(self, value: Activation | Weight | None) -> Value | None:
        return None if value is None else self._offset(value)

    def _op(self, frame: Frame, op: Op, first: Value) -> None:
        place, at, optional = frame.place, self._offset, self._optional
        match op:
            case Embed(table=table):
                embed(place, at(table), at(op.out), table.type, table.columns, op.scale, op.given)
            case Recent(out=out):
                recent(place, out.width, op.end, at(out), *_kept(op.layer))
            case LookUp():
                look_up(place, op.table, first, at(op.x), at(op.out))
            case Rotation(frequencies=short, long=long):
                given = at(short), at(long.frequencies) if long else None, optional(op.axes), at(op.out)
                rotation(place, *given, short.columns, op.magnitude, self._step.short_context, op.anchored)
            case AddNorm(x=x, norm=norm):
                placed = at(x), at(norm), optional(op.scale), at(op.out)
                sizes = x.width, norm.weight.columns
                add_norm(place, first, *placed, *sizes, norm.epsilon, bool(op.residual))
            case Inject(x=x, norm=norm, outs=outs):
                injection = Injection(
                    op.count, op.width, x.width, op.scale, bool(op.residual), _epsilon(norm)
                )
                inject(place, injection, first, optional(op.by), at(x), at(norm), at(outs[0]), at(outs[-1]))
            case Match(x=x, out=out):
                match(place, first, at(x), at(op.by), at(out), x.width, out.width)
            case Join(slices=slices):
                starts = [at(each.x) + 4 * each.start for each in slices]
                join(place, first, tuple((each.width, each.x.width) for each in slices), at(op.out), *starts)
            case Multiply(x=x, by=by, out=out):
                widths = x.width, by.width, out.width
                multiply(place, first, widths, op.gate, op.folds, at(x) + 4 * op.start, at(by), at(out))
            case Route(scores=scores):
                router = Router(scores.width, op.used, op.normalise, op.sigmoid)
                route(place, router, first, at(scores), optional(op.biases), optional(op.scales), at(op.out))
            case Experts(norm=norm):
                each = zip(op.matrices(), op.linears, strict=True)
                matrices = tuple(_matrix(one, own, machine(), own is op.linears[-1]) for one, own in each)
                mixture = Mixture(op.count, op.used, _epsilon(norm), matrices, op.gate, bool(op.residual))
                offsets = [at(part) for linear in op.linears for part in (linear.matrix, linear.bias)]
                experts(place, mixture, first, at(op.x), at(norm), at(op.routes), at(op.out), *offsets)
            case Convolve(x=x):
                taps = Taps(x.width, op.taps, op.dilation, op.gate)
                convolve(place, taps, optional(op.bias), at(x), at(op.weights), at(op.out), *_kept(op.layer))
            case DeltaRule() | Scan():
                self._delta_rule(place, op)
            case Head(x=x, norm=norm, linear=linear):
                head(place, self._projection(op), at(x), at(norm), at(linear.matrix), at(linear.bias))
            case Project(outs=outs, x=x, norm=norm):
                targets = outs * len(op.linears) if op.gate else outs
                triples = zip(op.linears, targets, strict=True)
                offsets = [at(part) for linear, out in triples for part in (linear.matrix, linear.bias, out)]
                project(place, self._projection(op), first, at(x), at(norm), *offsets)
            case Index():
                self._index(place, op)
            case Attend():
                (self._attend_sparse if op.block else self._attend)(place, op, first)
            case _:
                raise NotImplementedError(type(op).__name__)

    def _delta_rule(self, place: Value, op: DeltaRule | Scan) -> None:
        (count, keys, values), scans = op.state_shape, isinstance(op, Scan)
        own: Activation | Weight = op.skips if isinstance(op, Scan) else op.strengths
        gate = "silu" if isinstance(op, Scan) else op.gate
        heads = DeltaHeads(count, keys, values, op.key_heads, op.norm.epsilon, gate, scans)
        parts: tuple = op.qkv, op.decays, own, op.gates, op.rates, op.biases, op.norm, op.out
        delta_rule(place, heads, *map(self._offset, parts), *_kept(op.layer))

    def _index(self, place: Value, op: Index) -> None:
        at, kept, epsilons = self._offset, _kept(op.layer, PAGE), (_epsilon(op.q_norm), op.k_norm.epsilon)
        heads = Heads(op.heads, 1, op.k.width, 1.0, op.rotation.width // 2, "halves", *epsilons)
        store_blocks(place, heads, op.block, at(op.k), at(op.k_norm), at(op.k_rotation), *kept)
        if op.q:
            budget = Budget(op.block, op.count, op.dense_positions)
            choose_blocks(place, heads, budget, at(op.q), at(op.out), at(op.q_norm), at(op.rotation), *kept)

    def _attend(self, place: Value, op: Attend, first: Value) -> None:
        at, heads, kept = self._offset, heads_of(op), _kept(op.layer, PAGE)
        if op.q:
            offsets = map(at, (op.q, op.k, op.v, op.out, op.q_norm, op.k_norm, op.sinks, op.rotation))
            attend(place, heads, *offsets, *kept, constant(op.window or _NO_WINDOW), first)
        else:
            store_rows(place, heads, at(op.k), at(op.v), at(op.k_norm), at(op.rotation), *kept)

    def _attend_sparse(self, place: Value, op: Attend, first: Value) -> None:
        assert op.k and not (op.window or op.cap or op.sinks or op.ahead)
        at, heads, kept = self._offset, heads_of(op), _kept(op.layer, PAGE)
        if not op.shared:
            store_whole(place, heads, at(op.k), at(op.v), at(op.k_norm), at(op.rotation), *kept)
        if op.q:
            budget = Budget(op.block, op.chosen.width if op.chosen else 1, op.dense_positions)
            offsets = map(at, (op.q, op.out, op.q_norm, op.rotation, op.chosen))
            attend_sparse(place, heads, budget, first, *offsets, *kept)


def _kept(layer: int, positions: int = 1) -> tuple[Value, Value]:
    """A layer's cache, and its offset in a page of so many positions."""
    cache, before = machine().state.locate(layer)
    return constant(cache), constant(before * positions)
