"""Sampling inside the module, so that a run of sampled tokens takes one call, as a greedy run does.

It turns a draw into the same token as the runtime's `Sampler`. Nothing is sorted: top-k, top-p and the
draw each bisect for a threshold on the weights. `abi.SamplingField` gives the layout of a row's record.
"""

from dataclasses import dataclass

from kilnlm_runtime.bundle.abi import COLDEST, SamplingField, mask_words
from kilnlm_toolchain.backends.cpu.formats import SLICE
from kilnlm_toolchain.backends.cpu.kernels.argmax import best_token, offer_logits, set_best
from kilnlm_toolchain.backends.cpu.kernels.frame import Frame
from kilnlm_toolchain.backends.cpu.kernels.logprobs import log_total, write_alternatives
from kilnlm_toolchain.backends.cpu.kernels.numerics import exp, lane_indices, load_slice, total
from kilnlm_toolchain.backends.cpu.kernels.pages import within
from kilnlm_toolchain.backends.cpu.kernels.tasks import tasks
from kilnlm_toolchain.backends.cpu.language import Variable, kernel, loop, when
from kilnlm_toolchain.backends.cpu.machine import machine
from kilnlm_toolchain.backends.cpu.values import (
    F32,
    I1,
    I8,
    I32,
    I64,
    Value,
    constant,
    maximum,
    minimum,
    select,
)

_LIGHTEST = 1e-30  # a weight below this counts as none. The heaviest is 1.
_MASKED = -3e38  # finite, as a logit that is not fails its row
_UNSEEN, _SEEN, _ANSWERED = range(3)


class _Record:
    def __init__(self, place: Value, steps: Value) -> None:
        self._place = place
        self.draws = place + 4 * len(SamplingField)
        self.history = self.draws + 4 * steps
        self.biases = self.history + 4 * self.count(SamplingField.HISTORY)

    def count(self, field: SamplingField) -> Value:
        return (self._place + 4 * field).load(I32).to(I64)

    def amount(self, field: SamplingField) -> Value:
        return (self._place + 4 * field).load(F32)


@dataclass(frozen=True)
class Request:
    """The arguments of `choose` that shape a choice. A width of 0 stands for no records, or no masks."""

    records: Value
    record_words: Value
    masks: Value
    mask_words: Value
    steps: Value

    def record(self, line: Value) -> _Record:
        return _Record(self.records + 4 * line * self.record_words, self.steps)


def records_are_valid(request: Request, lines: Value) -> Value:
    """Whether each lies within its line, and names only tokens."""
    valid, vocab = Variable(constant(1, I1)), machine().vocab
    for line in loop(0, select(request.record_words > 0, lines, 0)):
        record = request.record(line)
        known, biases = record.count(SamplingField.HISTORY), record.count(SamplingField.BIASES)
        valid.value &= (known >= 0) & (biases >= 0) & (record.count(SamplingField.PROMPT) >= 0)
        valid.value &= len(SamplingField) + request.steps + known + 2 * biases <= request.record_words
        for tokens, count, stride in ((record.history, known, 4), (record.biases, biases, 8)):
            for index in loop(0, select(valid.value, count, 0)):
                valid.value &= within((tokens + stride * index).load(I32), vocab)
    return valid.value


@kernel
def sample(place: Value, *arguments: Value) -> None:
    """A phase that leaves each row's choice where the argmax would be, and writes its log-probabilities."""
    frame, request, m = Frame(place), Request(*arguments), machine()
    for line in tasks(frame, frame.rows - frame.first):
        row, record = frame.first + line, request.record(line)
        logits, raw = frame.logits + line * (4 * m.vocab), frame.private + m.raw_logits
        with when(frame.words > 1):
            for token in loop(0, m.vocab, SLICE):
                (raw + 4 * token).store(load_slice(logits, token, m.vocab, _MASKED))
        with when(request.record_words > 0):
            _penalise(frame, row, record, logits)
        with when(request.mask_words > 0):
            _mask(logits, request.masks + line * (4 * mask_words(m.vocab)))
        for token in loop(0, m.vocab, SLICE):
            offer_logits(frame, row, load_slice(logits, token, m.vocab), token)
        with when(request.record_words > 0):
            _replace_best(frame, row, record, logits)
        with when(frame.words > 1):
            out, total = frame.chosen(frame.step, row), log_total(raw)
            (out + 4).store((raw + 4 * maximum(best_token(frame, row).to(I64), 0)).load(F32) - total)
            write_alternatives(raw, total, out + 8, frame.words // 2 - 1)


def _replace_best(frame: Frame, row: Value, record: _Record, logits: Value) -> None:
    vocab, weights = machine().vocab, frame.private + machine().sampling
    best, temperature = best_token(frame, row).to(I64), record.amount(SamplingField.TEMPERATURE)
    with when((best >= 0) & (temperature >= COLDEST)):
        largest = (logits + 4 * best).load(F32)
        for token in loop(0, vocab, SLICE):
            values = exp((load_slice(logits, token, vocab) - largest) * (1 / temperature))
            (weights + 4 * token).store(select(lane_indices(token) < vocab, values, 0))
        set_best(frame, row, _draw(record, weights, (record.draws + 4 * frame.step).load(F32)))


def _mask(logits: Value, mask: Value) -> None:
    def apply(token: Value, lanes: int) -> None:
        bits = (mask + token // 32 * 4).load(I32) >> (token % 32).to(I32)
        allowed = ((bits >> constant(range(lanes), I32[lanes]) if lanes else bits) & 1) > 0
        values = (logits + 4 * token).load(F32[lanes])
        (logits + 4 * token).store(select(allowed, values, values * 0 + _MASKED))  # a NaN stays

    vocab = machine().vocab
    for token in loop(0, vocab - vocab % SLICE, SLICE):
        apply(token, SLICE)
    for token in loop(vocab - vocab % SLICE, vocab):  # the next row's logits follow at once
        apply(token, 0)


def _penalise(frame: Frame, row: Value, record: _Record, logits: Value) -> None:
    known, marks = record.count(SamplingField.HISTORY), frame.private + machine().sampling
    repetition, presence, frequency = (
        record.amount(SamplingField[name]) for name in ("REPETITION", "PRESENCE", "FREQUENCY")
    )

    def places(index: Value) -> tuple[Value, Value]:
        """Of the logit and the mark of a token of the history, which goes on into this call's output."""
        new = frame.chosen(index - known, row)
        token = select(index < known, record.history + 4 * index, new).load(I32).to(I64)
        return logits + 4 * token, marks + token

    with when(known > 0):
        for token in loop(0, machine().vocab, 4 * SLICE):
            (marks + token).store(constant(_UNSEEN, I32[SLICE]))
        for index in loop(0, known + frame.step):
            logit, mark = places(index)
            with when(mark.load(I8).equals(_UNSEEN)):
                value = logit.load(F32)
                logit.store(select(value > 0, value / repetition, value * repetition))
                mark.store(constant(_SEEN, I8))
        for index in loop(record.count(SamplingField.PROMPT), known + frame.step):
            logit, mark = places(index)
            logit.store(logit.load(F32) - frequency - select(mark.load(I8).equals(_SEEN), presence, 0))
            mark.store(constant(_ANSWERED, I8))
    for index in loop(0, record.count(SamplingField.BIASES)):
        logit = logits + 4 * (record.biases + 8 * index).load(I32).to(I64)
        logit.store(logit.load(F32) + (record.biases + 8 * index + 4).load(F32))


def _draw(record: _Record, weights: Value, draw: Value) -> Value:
    top_k, top_p = record.count(SamplingField.TOP_K), record.amount(SamplingField.TOP_P)
    min_p, floor = record.amount(SamplingField.MIN_P), Variable(constant(_LIGHTEST, F32))
    with when(top_k > 0):
        floor.value = maximum(floor.value, _threshold(weights, top_k.to(F32), True))
    before_min_p = floor.value
    floor.value = maximum(floor.value, min_p)
    ceiling, target = Variable(constant(1, F32)), Variable(draw * _sum_from(weights, floor.value, False))

    with when((top_p < 1) | ((min_p > 0) & (top_k > 0))):  # the draw goes by rank, and not by token
        needed = maximum(top_p * _sum_from(weights, before_min_p, False), 1)
        last = _threshold(weights, needed, False)
        with when(last >= floor.value):  # top-p cuts before min-p does, perhaps among equal weights
            above = _sum_above(weights, last)
            equals = ((needed - above) / last * (1 - 2**-22)).to(I32) + 1
            kept = minimum(above + equals.to(F32) * last, _sum_from(weights, last, False))
            floor.value, target.value = last, draw * kept
        chosen = maximum(_threshold(weights, maximum(target.value, 1), False), floor.value)
        floor.value, ceiling.value, target.value = chosen, chosen, target.value - _sum_above(weights, chosen)
    return _locate(weights, floor.value, ceiling.value, target.value)


@kernel
def _sum_from(weights: Value, floor: Value, counting: bool) -> Value:
    """The sum, or the count, of the weights that reach `floor`."""
    sums = Variable(constant(0, F32[SLICE]))
    for token in loop(0, machine().vocab, SLICE):
        values = (weights + 4 * token).load(F32[SLICE])
        sums.value += select(values >= floor, constant(1, values.type) if counting else values, 0)
    return total(sums.value)


def _sum_above(weights: Value, floor: Value) -> Value:
    return _sum_from(weights, (floor.bits_as(I32) + 1).bits_as(F32), False)


@kernel
def _threshold(weights: Value, needed: Value, counting: bool) -> Value:
    """The highest floor whose `_sum_from` reaches `needed`, bit by bit: floats order as their bits do."""
    bits = Variable(constant(0, I32))
    for index in loop(0, 30):
        higher = bits.value | constant(1 << 29, I32) >> index.to(I32)
        bits.value = select(_sum_from(weights, higher.bits_as(F32), counting) >= needed, higher, bits.value)
    return bits.value.bits_as(F32)


def _locate(weights: Value, floor: Value, ceiling: Value, target: Value) -> Value:
    """Among the weights from `floor` to `ceiling`, the token at which their running sum passes `target`."""
    start, left = Variable(0), Variable(maximum(target, 0))
    for type, span in ((F32[SLICE], machine().vocab), (F32, SLICE)):  # find the slice, then the token in it
        rest = Variable(left.value)
        for token in loop(start.value, start.value + span, max(type.lanes, 1)):
            values = (weights + 4 * token).load(type)
            values = select((values >= floor) & (values <= ceiling), values, 0)
            share = total(values) if type.lanes else values
            with when((share > 0) & (rest.value >= 0)):  # so the last takes what rounding leaves over
                start.value, left.value = token, rest.value
            rest.value -= share
    return start.value
