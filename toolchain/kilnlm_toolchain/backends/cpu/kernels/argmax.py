"""The greedy token, found as the logits are made, so that they are never stored.

    best: [row] i64, whose high half orders as the logit does, and whose low half is -1 - token

So the largest wins, and the lowest token wins a tie. A logit that is not finite beats all.
"""

from kilnlm_runtime.bundle.abi import NOT_FINITE
from kilnlm_toolchain.backends.cpu.kernels.frame import Frame
from kilnlm_toolchain.backends.cpu.kernels.numerics import lane_indices, reduce
from kilnlm_toolchain.backends.cpu.language import atomic_load, atomic_update, when
from kilnlm_toolchain.backends.cpu.machine import machine
from kilnlm_toolchain.backends.cpu.values import I32, I64, Value, constant, maximum, minimum, select

_LOWEST, _HIGHEST = -(1 << 31), (1 << 31) - 1


def _best(frame: Frame, row: Value) -> Value:
    return frame.shared + machine().best + 8 * row


def forget_best(frame: Frame, row: Value) -> None:
    _best(frame, row).store(constant(_LOWEST << 32))


def offer_logits(frame: Frame, row: Value, logits: Value, first_token: Value) -> None:
    bits, tokens = logits.bits_as(I32), lane_indices(first_token)
    magnitude = bits & _HIGHEST
    order = select(magnitude >= 0x7F800000, _HIGHEST, select(bits < 0, 0 - magnitude, magnitude))
    order = select(tokens < frame.vocabulary.to(I32), order, _LOWEST)  # the rest of the last panel never wins
    top = reduce(order, maximum)
    with when(top.to(I64) >= atomic_load(_best(frame, row)).signed_shift(32)):
        token = reduce(select(order.equals(top), tokens, _HIGHEST), minimum)
        atomic_update("max", _best(frame, row), top.to(I64) << 32 | (~token).to(I64, signed=False))


def set_best(frame: Frame, row: Value, token: Value) -> None:
    _best(frame, row).store(~token & 0xFFFFFFFF)


def best_token(frame: Frame, row: Value) -> Value:
    best = _best(frame, row).load(I64)
    return select(best.signed_shift(32).equals(_HIGHEST), NOT_FINITE, ~best.to(I32))
