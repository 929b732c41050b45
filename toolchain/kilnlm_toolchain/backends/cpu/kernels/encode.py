"""What each worker runs for an encoder: a range of the step's ops, over whole texts."""

from kilnlm_runtime.bundle.abi import BAD_ROW
from kilnlm_toolchain.backends.cpu.kernels.attend_texts import attend_texts
from kilnlm_toolchain.backends.cpu.kernels.forward import Forward, heads_of
from kilnlm_toolchain.backends.cpu.kernels.frame import FRAME_BYTES, Frame
from kilnlm_toolchain.backends.cpu.kernels.rowwise import clamp, embed_rows, layer_norm, take_given
from kilnlm_toolchain.backends.cpu.kernels.tasks import each_row, join_call
from kilnlm_toolchain.backends.cpu.kernels.text_softmax import Reach
from kilnlm_toolchain.backends.cpu.kernels.texts import note_texts, pool, pool_groups, texts_are_valid
from kilnlm_toolchain.backends.cpu.language import loop, stack_memory, when
from kilnlm_toolchain.backends.cpu.machine import SPARE_ROWS, machine, row_bytes
from kilnlm_toolchain.backends.cpu.values import F32, I32, Value, constant, pointer_to
from kilnlm_toolchain.ir.step import Activation, AddNorm, Attend, Clamp, Embed, Given, Norm, Op, Pool, outputs
from kilnlm_toolchain.ir.tensors import Weight
from kilnlm_toolchain.module.entry_points import Output

# The parameters of `Encode.run`, as for `Decode.run`.
BINDINGS = ("weights", "tokens", "lengths", "floats", "counters", "state", "out")
CONSTANTS = ("count", "texts", "results", "first_op", "end_op")


class Encode(Forward):
    def run(self, *parameters: Value) -> None:
        *bindings, count, texts, results, first_op, end_op, worker, workers = parameters
        weights, tokens, lengths, floats, counters, scratch, out = map(pointer_to, bindings)
        frame, m, step = Frame(stack_memory(FRAME_BYTES)), machine(), self._step
        frame.weights, frame.output, frame.idle_at, frame.idle_end = weights, Output.HIDDEN, 0, 0
        frame.private, frame.shared = (scratch + each * m.private_bytes for each in (worker, workers))
        frame.rows, frame.step, frame.tokens, frame.token_bytes = count, 0, tokens, 4
        frame.given, self._room = floats, count + SPARE_ROWS
        join_call(frame, counters, worker, workers)

        valid = texts_are_valid(frame, lengths, texts, step.table_rows("segment"), step.group)
        with when(~valid & worker.equals(0)):
            for word in loop(0, results * step.width):
                (out + 4 * word).store(constant(BAD_ROW, I32))
        with when(valid):
            self._blocks = note_texts(frame, lengths, texts)
            for index, op in enumerate(step.ops):
                if isinstance(op, Pool):
                    frame.rows = results
                with when((first_op <= index) & (end_op > index)):
                    self._op(frame, op, constant(0))
            with when(end_op >= len(step.ops)):
                self._emit(frame, outputs(step.ops[-1])[0], out)

    def _emit(self, frame: Frame, result: Activation, out: Value) -> None:
        for row in each_row(frame):
            source = frame.shared + self._offset(result) + row * row_bytes(result.width)
            for at in loop(0, 4 * result.width, 4):
                (out + row * (4 * result.width) + at).store((source + at).load(F32))

    def _offset(self, value: Activation | Weight | Norm | None) -> Value:
        offset = super()._offset(value)
        return offset * self._room if isinstance(value, Activation) else offset

    def _op(self, frame: Frame, op: Op, first: Value) -> None:
        place, at = frame.place, self._offset
        match op:
            case Embed(table=table):
                segments = frame.tokens + 4 * frame.rows
                indices = {"token": frame.tokens, "segment": segments, "position": frame.positions}[op.by]
                spare = self._room * machine().spare if op.residual else None
                embed_rows(place, at(table), indices, at(op.out), spare, table, op.scale)
            case AddNorm(x=x, norm=norm, bias=Weight(), residual=None, scale=None):
                layer_norm(place, at(x), at(norm), at(op.bias), at(op.out), x.width, norm.epsilon)
            case Attend():
                side = op.window - 1 if op.window else None
                offsets = map(at, (op.q, op.k, op.v, op.out, op.q_norm, op.k_norm, op.rotation))
                attend_texts(
                    place, heads_of(op), Reach(side, 0 if op.causal else side), self._blocks, *offsets
                )
            case Given(out=out):
                take_given(place, constant(op.start), at(out), out.width)
            case Clamp(x=x):
                clamp(place, at(x), at(op.bounds), at(op.out), x.width)
            case Pool(x=x, group=0, pooling="mean" | "cls" | "last" as pooling):
                pool(place, self._blocks, at(x), at(op.out), x.width, pooling)
            case Pool(x=x):
                pool_groups(place, at(x), at(op.out), x.width, op.group, op.pooling == "join")
            case _:
                super()._op(frame, op, first)
