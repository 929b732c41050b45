"""What each worker runs: the step's ops in order, once or for several tokens."""

from collections.abc import Mapping

from kilnlm_runtime.bundle.abi import BAD_ROW, NO_TOKEN, STOP_TOKENS
from kilnlm_toolchain.backends.cpu.formats import panel_count
from kilnlm_toolchain.backends.cpu.kernels.argmax import best_token
from kilnlm_toolchain.backends.cpu.kernels.attend import attend
from kilnlm_toolchain.backends.cpu.kernels.experts import Mixture, experts
from kilnlm_toolchain.backends.cpu.kernels.frame import FRAME_BYTES, Frame
from kilnlm_toolchain.backends.cpu.kernels.kv_cache import Heads
from kilnlm_toolchain.backends.cpu.kernels.numerics import inverse_rms, reduce
from kilnlm_toolchain.backends.cpu.kernels.pages import note_whether_apart, rows_are_valid
from kilnlm_toolchain.backends.cpu.kernels.project import Matrix, Projection, head, project
from kilnlm_toolchain.backends.cpu.kernels.recurrent import DeltaHeads, convolve, delta_rule
from kilnlm_toolchain.backends.cpu.kernels.routing import route
from kilnlm_toolchain.backends.cpu.kernels.rowwise import add_norm, embed, multiply, rotation
from kilnlm_toolchain.backends.cpu.kernels.sample import Request, records_are_valid, sample
from kilnlm_toolchain.backends.cpu.kernels.tasks import join_call, prefetch_when_idle, tasks
from kilnlm_toolchain.backends.cpu.language import Variable, kernel, loop, stack_memory, when, while_
from kilnlm_toolchain.backends.cpu.machine import PAGE, Machine, machine, row_bytes
from kilnlm_toolchain.backends.cpu.settings import knobs_for
from kilnlm_toolchain.backends.cpu.values import F32, I32, Value, constant, pointer_to, select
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
    Linear,
    Multiply,
    Norm,
    Op,
    Project,
    Rotation,
    Route,
    Step,
    linears,
    matrices_read,
    stateful,
)
from kilnlm_toolchain.ir.tensors import Weight
from kilnlm_toolchain.module.entry_points import Output

# The parameters of `Forward.run`: the dispatch's bindings, its constants, then the worker and their count.
BINDINGS = ("weights", "rows", "stop", "records", "masks", "counters", "state", "out", "taken")
CONSTANTS = ("output", "count", "first", "steps", "ops", "record_words", "mask_words", "words", "out_words")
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
    extras = *epsilons, op.cap, op.sinks is not None, op.shared, op.growth
    return Heads(op.heads, op.kv_heads, op.head_size, op.scale, pairs, op.pairing, *extras)


def _matrix(weight: Weight, linear: Linear, m: Machine, by_slice: bool = False) -> Matrix:
    return Matrix(weight.type, weight.rows, linear.bias is not None, m.form(weight.type, by_slice))


def _epsilon(norm: Norm | None) -> float | None:
    return None if norm is None else norm.epsilon


class Forward:
    def __init__(self, step: Step, weights: Mapping[Weight, int], rules: tuple[Rule, ...]) -> None:
        self._step, self._weights, self._rules = step, weights, rules

    def run(self, *parameters: Value) -> None:
        bindings, numbers = parameters[: len(BINDINGS)], parameters[len(BINDINGS) :]
        weights, rows, stop, records, masks, counters, state, out, taken = map(pointer_to, bindings)
        output, count, first, steps, ops, record_words, mask_words, words, out_words, worker, workers = (
            numbers
        )
        frame, m = Frame(stack_memory(FRAME_BYTES)), machine()
        frame.weights, frame.out, frame.output, frame.words = weights, out, output, words
        frame.state, frame.shared = state, state + m.scratch_start
        frame.logits = select(output.equals(Output.SAMPLES), frame.shared + m.logits, out)
        frame.private = frame.shared + m.shared_bytes + worker * m.private_bytes
        frame.rows, frame.first, frame.step, frame.token_bytes = count, first, 0, 4
        frame.tokens, frame.slots, frame.positions = rows, rows + 4 * count, rows + 8 * count
        join_call(frame, counters, worker, workers)
        note_whether_apart(frame)

        request = Request(records, record_words, masks, mask_words, steps)
        valid = rows_are_valid(frame.place, steps) & records_are_valid(frame, request)
        with when(~valid & worker.equals(0)):
            taken.store(constant(1, I32))
            for word in loop(0, out_words):
                (out + 4 * word).store(constant(BAD_ROW, I32))
        with when(valid):
            going = Variable(valid)
            with while_(lambda: going.value):
                self._ops(frame, ops)
                going.value = ~valid
                with when(output.equals(Output.SAMPLES)):
                    sample(frame.place, *vars(request).values())
                with when(output.equals(Output.SAMPLES) | output.equals(Output.TOKENS)):
                    going.value = _emit_tokens(frame, steps, stop, taken) & frame.gone.equals(0)
            with when(output.equals(Output.RESIDUAL) | output.equals(Output.HIDDEN)):
                self._emit_stream(frame)

    def _emit_stream(self, frame: Frame) -> None:
        head, normed = self._step.head, frame.output.equals(Output.HIDDEN)
        width = head.x.width
        for line in tasks(frame, frame.rows - frame.first):
            stream = frame.shared + self._offset(head.x) + (frame.first + line) * row_bytes(width)
            factor = inverse_rms(stream, width, head.norm.epsilon)
            for at in loop(0, 4 * width, 4):
                value, weight = (
                    (stream + at).load(F32),
                    (frame.weights + self._offset(head.norm) + at).load(F32),
                )
                (frame.out + line * (4 * width) + at).store(select(normed, value * factor * weight, value))

    def _ops(self, frame: Frame, limit: Value) -> None:
        last_to_keep = self._step.ops.index(stateful(self._step.ops)[-1])
        clock = Variable(machine().isa.clock())
        for index, op in enumerate(self._step.ops):
            with when(limit > index):
                if matrices_read(op) or index == 0:
                    self._look_ahead(frame, index)
                # Once the state is complete, only the rows whose output is wanted go on.
                self._op(frame, op, frame.first if index > last_to_keep else constant(0))
                clock.value = _note_ticks(frame.place, constant(index), clock.value)

    def _look_ahead(self, frame: Frame, index: int) -> None:
        ops = self._step.ops
        coming = next(op for op in ops[index + 1 :] + ops if isinstance(op, Project | Head))
        projection, first = self._projection(coming), linears(coming)[0].matrix
        sizes = projection.panels, panel_count(first), projection.stride(projection.matrices[0])
        prefetch_when_idle(frame.place, self._offset(first), *map(constant, sizes))

    def _projection(self, op: Project | Head) -> Projection:
        return projection_of(op, machine(), self._rules)

    def _offset(self, value: Activation | Weight | Norm | None) -> Value:
        if isinstance(value, Activation):
            return constant(machine().activations[value])
        tensor = value.weight if isinstance(value, Norm) else value
        return constant(0 if tensor is None else self._weights[tensor])

    def _op(self, frame: Frame, op: Op, first: Value) -> None:
        place, at = frame.place, self._offset
        match op:
            case Embed(table=table):
                embed(place, at(table), at(op.out), table.type, table.columns, op.scale)
            case Rotation(frequencies=short, long=long):
                given = at(short), at(long.frequencies) if long else None, at(op.out)
                rotation(place, *given, short.columns, op.magnitude, self._step.short_context)
            case AddNorm(x=x, norm=norm):
                placed = at(x), at(norm), at(op.scale) if op.scale else None, at(op.out)
                sizes = x.width, norm.weight.columns
                add_norm(place, first, *placed, *sizes, norm.epsilon, bool(op.residual))
            case Multiply(x=x, by=by, out=out):
                widths = x.width, by.width, out.width
                multiply(place, first, at(x) + 4 * op.start, at(by), at(out), widths, op.gate)
            case Route(scores=scores):
                scales = at(op.scales) if op.scales else None
                route(place, first, at(scores), scales, at(op.out), scores.width, op.used, op.normalise)
            case Experts(norm=norm):
                each = zip(op.matrices(), op.linears, (False, False, True), strict=True)
                matrices = tuple(_matrix(one, linear, machine(), last) for one, linear, last in each)
                mixture = Mixture(op.count, op.used, norm.epsilon, matrices, op.gate, op.residual is not None)
                offsets = [at(part) for linear in op.linears for part in (linear.matrix, linear.bias)]
                experts(place, mixture, first, at(op.x), at(norm), at(op.routes), at(op.out), *offsets)
            case Convolve():
                kept = map(constant, machine().state.locate(op.layer))
                convolve(place, op.x.width, op.taps, op.gate, at(op.x), at(op.weights), at(op.out), *kept)
            case DeltaRule():
                shape = DeltaHeads(op.decays.width, op.key_heads, op.norm.weight.columns, op.norm.epsilon)
                parts: tuple = op.qkv, op.decays, op.strengths, op.gates, op.rates, op.biases, op.norm, op.out
                delta_rule(place, shape, *map(at, parts), *map(constant, machine().state.locate(op.layer)))
            case Head(x=x, norm=norm, linear=linear):
                head(place, self._projection(op), at(x), at(norm), at(linear.matrix), at(linear.bias))
            case Project(outs=outs, x=x, norm=norm):
                targets = outs * len(op.linears) if op.gate else outs
                triples = zip(op.linears, targets, strict=True)
                offsets = [at(part) for linear, out in triples for part in (linear.matrix, linear.bias, out)]
                project(place, self._projection(op), first, at(x), at(norm), *offsets)
            case Attend():
                self._attend(place, op, first)

    def _attend(self, place: Value, op: Attend, first: Value) -> None:
        heads = heads_of(op)
        offsets = map(self._offset, (op.q, op.k, op.v, op.out, op.q_norm, op.k_norm, op.sinks, op.rotation))
        cache, before = machine().state.locate(op.layer)
        attend(place, heads, *offsets, *map(constant, (cache, before * PAGE, op.window or _NO_WINDOW)), first)


@kernel
def _note_ticks(place: Value, op: Value, since: Value) -> Value:
    frame, now = Frame(place), Variable(since)
    with when(frame.output.equals(Output.TICKS) & frame.worker.equals(0)):
        now.value = machine().isa.clock()
        (frame.out + 8 * op).store(now.value - since)
    return now.value


def _emit_tokens(frame: Frame, steps: Value, stop: Value, taken: Value) -> Value:
    """Write this step's tokens, make them the next step's input, and return whether there is one."""
    count, stride = frame.rows - frame.first, 4 * frame.words
    tokens = frame.chosen(frame.step, frame.first)
    frame.step += 1

    def continues() -> Value:
        # Tokens are written once, so a worker that lags decides as the others did.
        going = Variable(frame.step < steps)
        for row in loop(0, count):
            token = (tokens + stride * row).load(I32)
            stops = select(stop.load(I32[STOP_TOKENS]).equals(token), constant(1, I32), 0)
            going.value &= (token >= 0) & reduce(stops, lambda a, b: a | b).equals(0)
        return going.value

    for _ in tasks(frame, 1):
        for row in loop(0, count):
            (tokens + stride * row).store(best_token(frame, frame.first + row))
        with when(~continues()):
            taken.store(frame.step.to(I32))
            for index in loop(frame.step * count * frame.words, steps * count * frame.words):
                (frame.out + 4 * index).store(constant(NO_TOKEN, I32))
    frame.tokens, frame.token_bytes = tokens, stride
    return continues()
