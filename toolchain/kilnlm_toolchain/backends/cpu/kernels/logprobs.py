"""Log-probabilities of one row of logits, which is padded to whole slices with a value that never wins."""

from kilnlm_toolchain.backends.cpu.formats import SLICE
from kilnlm_toolchain.backends.cpu.kernels.numerics import exp, log, reduce, total
from kilnlm_toolchain.backends.cpu.language import Variable, kernel, loop, when, while_
from kilnlm_toolchain.backends.cpu.machine import machine
from kilnlm_toolchain.backends.cpu.values import F32, I32, I64, Value, constant, maximum

_NONE = -3e38


@kernel
def log_total(logits: Value) -> Value:
    """The logarithm of the sum of their exponentials."""
    largest, sums = Variable(constant(_NONE, F32[SLICE])), Variable(constant(0, F32[SLICE]))
    for token in loop(0, machine().vocab, SLICE):
        largest.value = maximum(largest.value, (logits + 4 * token).load(F32[SLICE]))
    top = reduce(largest.value, maximum)
    for token in loop(0, machine().vocab, SLICE):
        sums.value += exp((logits + 4 * token).load(F32[SLICE]) - top)
    return top + log(total(sums.value))


@kernel
def write_alternatives(logits: Value, log_total: Value, out: Value, count: Value) -> None:
    """The likeliest (token, log-probability), best first, and the lowest token first among equals."""

    def value(rank: Value) -> Value:
        return (out + 8 * rank + 4).load(F32)

    def put(rank: Value, token: Value, amount: Value) -> None:
        (out + 8 * rank).store(token)
        (out + 8 * rank + 4).store(amount)

    for rank in loop(0, count):
        put(rank, constant(-1, I32), constant(_NONE, F32))
    with when(count > 0):
        for start in loop(0, machine().vocab, SLICE):
            # Few slices hold a logit that enters the list.
            with when(reduce((logits + 4 * start).load(F32[SLICE]), maximum) > value(count - 1)):
                for token in loop(start, start + SLICE):
                    logit, place = (logits + 4 * token).load(F32), Variable(count - 1)
                    with when(logit > value(count - 1)):
                        with while_(lambda: (place.value > 0) & (logit > value(place.value - 1))):  # noqa: B023
                            (out + 8 * place.value).store((out + 8 * (place.value - 1)).load(I64))
                            place.value -= 1
                        put(place.value, token.to(I32), logit)
    for rank in loop(0, count):
        (out + 8 * rank + 4).store(value(rank) - log_total)
