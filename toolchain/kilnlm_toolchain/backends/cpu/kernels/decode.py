"""What each worker runs for a decoder: its step or its draft, for one token or more, or both in rounds."""

from dataclasses import dataclass

from kilnlm_runtime.bundle.abi import BAD_ROW, NO_TOKEN, STOP_TOKENS
from kilnlm_toolchain.backends.cpu.formats import panel_count
from kilnlm_toolchain.backends.cpu.kernels.argmax import best_token
from kilnlm_toolchain.backends.cpu.kernels.details import details_are_valid
from kilnlm_toolchain.backends.cpu.kernels.forward import Forward
from kilnlm_toolchain.backends.cpu.kernels.frame import FRAME_BYTES, Frame
from kilnlm_toolchain.backends.cpu.kernels.numerics import inverse_rms, reduce
from kilnlm_toolchain.backends.cpu.kernels.pages import note_whether_apart, rows_are_valid
from kilnlm_toolchain.backends.cpu.kernels.sample import Request, records_are_valid, sample
from kilnlm_toolchain.backends.cpu.kernels.tasks import join_call, prefetch_when_idle, tasks
from kilnlm_toolchain.backends.cpu.language import Variable, kernel, loop, stack_memory, when, while_
from kilnlm_toolchain.backends.cpu.machine import machine, row_bytes
from kilnlm_toolchain.backends.cpu.values import (
    F32,
    I1,
    I8,
    I32,
    Value,
    constant,
    maximum,
    minimum,
    pointer_to,
    select,
)
from kilnlm_toolchain.ir.step import Activation, Head, Norm, Op, Project, linears, matrices_read, stateful
from kilnlm_toolchain.module.entry_points import Output

# The parameters of `Decode.run`: the dispatch's bindings, its constants, then the worker and their count.
# A model with a table of n-grams has that as its first binding.
BINDINGS: tuple[str, ...] = (
    "weights",
    "rows",
    "stop",
    "records",
    "masks",
    "counters",
    "state",
    "out",
    "taken",
)
CONSTANTS = ("output", "count", "first", "steps", "ops", "record_words", "mask_words", "words", "out_words")


@dataclass(frozen=True)
class _Run:
    """The arguments that say how tokens are chosen, and when that ends."""

    request: Request
    stop: Value
    taken: Value


class Decode(Forward):
    def run(self, *parameters: Value) -> None:
        bindings, numbers = parameters[: -len(CONSTANTS) - 2], parameters[-len(CONSTANTS) - 2 :]
        *ngrams, weights, rows, stop, records, masks, counters, state, out, taken = map(pointer_to, bindings)
        output, count, first, steps, ops, record_words, mask_words, words, out_words, worker, workers = (
            numbers
        )
        frame, m = Frame(stack_memory(FRAME_BYTES)), machine()
        frame.weights, frame.out, frame.output, frame.words = weights, out, output, words
        frame.state, frame.shared, frame.vocabulary = state, state + m.scratch_start, m.vocab
        frame.logits = select(output.equals(Output.SAMPLES), frame.shared + m.logits, out)
        frame.private = frame.shared + m.shared_bytes + worker * m.private_bytes
        frame.rows, frame.first, frame.step, frame.token_bytes = count, first, 0, 4
        frame.tokens, frame.slots, frame.positions = rows, rows + 4 * count, rows + 8 * count
        if ngrams:
            frame.given = ngrams[0]
        join_call(frame, counters, worker, workers)
        note_whether_apart(frame)

        run = _Run(Request(records, record_words, masks, mask_words, steps), stop, taken)
        in_rounds = output.equals(Output.ROUNDS)
        valid = Variable(rows_are_valid(frame.place, steps) & details_are_valid(frame))
        valid.value &= records_are_valid(run.request, select(in_rounds, 1, count - first))
        for row in loop(1, select(in_rounds, count, 0)):
            valid.value &= frame.follows(row)
        with when(~valid.value & worker.equals(0)):
            taken.store(constant(1, I32))
            for word in loop(0, out_words):
                (out + 4 * word).store(constant(BAD_ROW, I32))
        with when(valid.value & ~in_rounds):
            self._steps(frame, run, ops)
        if self._step.draft:
            with when(valid.value & in_rounds):
                self._rounds(frame, run, ops)

    def _steps(self, frame: Frame, run: _Run, ops: Value) -> None:
        output, going = frame.output, Variable(constant(1, I1))
        drafting = output.equals(Output.DRAFTS) | output.equals(Output.DRAFT_LOGITS)
        with when(drafting):
            frame.output = select(output.equals(Output.DRAFTS), Output.TOKENS, Output.LOGITS)
            frame.vocabulary = ops
        with while_(lambda: going.value):
            with when(~drafting):
                self._pass(frame.place, self._step.ops, ops)
            if self._step.draft:
                with when(drafting):
                    frame.drafted = frame.step
                    self._pass(frame.place, self._step.draft, None)
            going.value = constant(0, I1)
            with when(frame.output.equals(Output.SAMPLES) | frame.output.equals(Output.TOKENS)):
                going.value = _choose_tokens(frame, run)
        with when(output.equals(Output.RESIDUAL)):
            self._emit_stream(frame, self._step.residual, None)
        with when(output.equals(Output.HIDDEN)):
            self._emit_stream(frame, self._step.head.x, self._step.head.norm)

    def _rounds(self, frame: Frame, run: _Run, vocabulary: Value) -> None:
        """Draft some tokens, check them in one step, and take that step's choices while the drafts match.

        A worker that lags must go as the others did, so each step's verdict has a byte of its own.
        """
        m, request, most = machine(), run.request, frame.rows - 1
        guesses, logits = frame.shared + m.guesses, frame.shared + m.logits
        output = select((request.record_words > 0) | (frame.words > 1), Output.SAMPLES, Output.TOKENS)
        going, rounds = Variable(constant(1, I1)), Variable(0)
        with while_(lambda: going.value):
            done, drafts = frame.step, minimum(most, request.steps - frame.step - 1)
            for _ in tasks(frame, 1):
                guesses.store(frame.tokens.load(I32))
            frame.first, frame.rows, frame.all_apart, frame.token_bytes = 0, 1, 1, 4
            frame.output, frame.vocabulary = Output.TOKENS, vocabulary
            for index in loop(0, drafts):
                frame.tokens, frame.step, frame.drafted = guesses + 4 * index, done + index, index
                self._pass(frame.place, self._step.draft, None)
                for _ in tasks(frame, 1):  # a draft that is not finite is merely a bad one
                    (guesses + 4 * (index + 1)).store(maximum(best_token(frame, constant(0)), 0))
            frame.tokens, frame.step, frame.rows, frame.all_apart = guesses, done, drafts + 1, 0
            frame.output, frame.vocabulary, frame.logits = output, m.vocab, logits
            self._pass(frame.place, self._step.ops, constant(len(self._step.ops)))
            matching = Variable(constant(1, I1))
            with while_(lambda: matching.value):
                row, verdict = frame.step - done, frame.shared + m.verdicts + frame.step
                frame.first, frame.rows, frame.logits = row, row + 1, logits + row * (4 * m.vocab)
                going.value = _choose_tokens(frame, run)
                for _ in tasks(frame, 1):
                    same = frame.tokens.load(I32).equals((guesses + 4 * minimum(row + 1, drafts)).load(I32))
                    verdict.store(same.to(I8, signed=False))
                going.value &= frame.gone.equals(0)
                matching.value = going.value & (row < drafts) & (verdict.load(I8) > 0)
            rounds.value += 1
        for _ in tasks(frame, 1):
            for word in loop(0, frame.words):
                count = select(word.equals(0), rounds.value, 0).to(I32)
                (frame.out + 4 * (request.steps * frame.words + word)).store(count)

    def _emit_stream(self, frame: Frame, x: Activation, norm: Norm | None) -> None:
        for line in tasks(frame, frame.rows - frame.first):
            stream = frame.shared + self._offset(x) + (frame.first + line) * row_bytes(x.width)
            factor = None if norm is None else inverse_rms(stream, x.width, norm.epsilon)
            for at in loop(0, 4 * x.width, 4):
                value = (stream + at).load(F32)
                if factor is not None:
                    value = value * factor * (frame.weights + self._offset(norm) + at).load(F32)
                (frame.out + line * (4 * x.width) + at).store(value)

    @kernel
    def _pass(self, place: Value, ops: tuple[Op, ...], limit: Value | None) -> None:
        frame, clock = Frame(place), Variable(machine().isa.clock())
        last_to_keep = max(map(ops.index, stateful(ops)), default=0)
        for index, op in enumerate(ops):
            with when(constant(1, I1) if limit is None else limit > index):
                if matrices_read(op) or index == 0:
                    self._look_ahead(frame, ops[index + 1 :] + ops)
                # Once the state is complete, only the rows whose output is wanted go on.
                self._op(frame, op, frame.first if index > last_to_keep else constant(0))
                clock.value = _note_ticks(frame.place, constant(index), clock.value)

    def _look_ahead(self, frame: Frame, later: tuple[Op, ...]) -> None:
        coming = next(op for op in later if isinstance(op, Project | Head))
        projection, first = self._projection(coming), linears(coming)[0].matrix
        sizes = projection.panels, panel_count(first), projection.stride(projection.matrices[0])
        prefetch_when_idle(frame.place, self._offset(first), *map(constant, sizes))


@kernel
def _note_ticks(place: Value, op: Value, since: Value) -> Value:
    frame, now = Frame(place), Variable(since)
    with when(frame.output.equals(Output.TICKS) & frame.worker.equals(0)):
        now.value = machine().isa.clock()
        (frame.out + 8 * op).store(now.value - since)
    return now.value


def _choose_tokens(frame: Frame, run: _Run) -> Value:
    """Write this step's tokens, make them the next step's input, and return whether this worker takes one."""
    with when(frame.output.equals(Output.SAMPLES)):
        sample(frame.place, *vars(run.request).values())
    count, stride, steps = frame.rows - frame.first, 4 * frame.words, run.request.steps
    tokens = frame.chosen(frame.step, frame.first)
    frame.step += 1

    def continues() -> Value:
        # Tokens are written once, so a worker that lags decides as the others did.
        going = Variable(frame.step < steps)
        for row in loop(0, count):
            token = (tokens + stride * row).load(I32)
            stops = select(run.stop.load(I32[STOP_TOKENS]).equals(token), constant(1, I32), 0)
            going.value &= (token >= 0) & reduce(stops, lambda a, b: a | b).equals(0)
        return going.value

    for _ in tasks(frame, 1):
        for row in loop(0, count):
            (tokens + stride * row).store(best_token(frame, frame.first + row))
        with when(~continues()):
            run.taken.store(frame.step.to(I32))
            for index in loop(frame.step * count * frame.words, steps * count * frame.words):
                (frame.out + 4 * index).store(constant(NO_TOKEN, I32))
    frame.tokens, frame.token_bytes = tokens, stride
    return continues() & frame.gone.equals(0)
