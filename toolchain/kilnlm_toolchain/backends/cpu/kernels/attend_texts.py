"""Attention within each of an encoder's texts. Keys and values are read where their projection left them.

A task is one head of a block of 32 queries. Blocks of queries and of keys count from their text's start, so
its bits do not depend on its neighbours.
"""

from kilnlm_toolchain.backends.cpu.formats import SLICE
from kilnlm_toolchain.backends.cpu.kernels.frame import Frame
from kilnlm_toolchain.backends.cpu.kernels.kv_cache import Heads, position_head
from kilnlm_toolchain.backends.cpu.kernels.numerics import (
    inverse_rms,
    transposed,
)
from kilnlm_toolchain.backends.cpu.kernels.tasks import each_row, tasks
from kilnlm_toolchain.backends.cpu.kernels.text_softmax import QUERY_LINE, PairSoftmax, Reach, Softmax
from kilnlm_toolchain.backends.cpu.kernels.texts import span_of
from kilnlm_toolchain.backends.cpu.language import Variable, kernel, loop, when
from kilnlm_toolchain.backends.cpu.machine import KEY_BLOCK, machine, row_bytes
from kilnlm_toolchain.backends.cpu.values import (
    F32,
    Value,
    ceil_div,
    minimum,
)


@kernel
def attend_texts(place: Value, heads: Heads, reach: Reach, blocks: Value, *offsets: Value) -> None:
    q, k, v, out, q_norm, k_norm, rotation = offsets
    frame, size = Frame(place), 4 * heads.size
    q_stride, kv_stride = row_bytes(heads.width), row_bytes(heads.kv_count * heads.size)
    positioned = heads.pairs or {heads.q_epsilon, heads.k_epsilon, heads.v_epsilon} != {None}
    if positioned:  # in place, as nothing else reads them
        for row in each_row(frame):
            for head in loop(0, heads.count):
                query = frame.shared + q + row * q_stride + head * size
                position_head(place, heads, query, query, q_norm, rotation, row, True)
            for head in loop(0, heads.kv_count):
                key = frame.shared + k + row * kv_stride + head * size
                position_head(place, heads, key, key, k_norm, rotation, row, False)
                if heads.v_epsilon is not None:
                    value = frame.shared + v + row * kv_stride + head * size
                    value.store(value.load(F32[heads.size]) * inverse_rms(value, heads.size, heads.v_epsilon))

    in_pairs = machine().in_halves and reach == Reach(None, None) and heads.size % 2 == 0
    rounded = Variable(-1)  # the head whose keys and values this worker holds
    for task in tasks(frame, blocks * heads.count):
        start, end, first_block = span_of(frame, task // heads.count)
        own, count = task - first_block * heads.count, ceil_div(end - start, SLICE)
        head, first = own // count, start + own % count * SLICE
        queries, target = (frame.shared + at + first * q_stride + head * size for at in (q, out))
        keys, values = (frame.shared + at + head // heads.group * size for at in (k, v))
        rows = minimum(end - first, SLICE)
        _take_queries(frame, queries, q_stride, rows, heads.size, 1.0 if positioned else heads.scale)
        softmax = (PairSoftmax if in_pairs else Softmax)(frame, heads.size, reach)
        if isinstance(softmax, PairSoftmax):
            with when(~rounded.value.equals(wanted := start * heads.kv_count + head // heads.group)):
                rounded.value = wanted
                softmax.round(keys + start * kv_stride, values + start * kv_stride, kv_stride, end - start)
            for key in loop(0, end - start, KEY_BLOCK):
                softmax.add_rounded(key, minimum(end - start - key, KEY_BLOCK))
            softmax.scale_values()
        else:
            lowest, highest = reach.keys(first, start, end)
            for key in loop(lowest, highest, KEY_BLOCK):
                seen = minimum(highest - key, KEY_BLOCK)
                softmax.add(keys + key * kv_stride, values + key * kv_stride, kv_stride, seen, first - key)
        softmax.write(target, q_stride, rows)


def _take_queries(frame: Frame, source: Value, stride: int, rows: Value, size: int, scale: float) -> None:
    """The last is repeated to fill the block."""
    lanes = machine().isa.lanes
    for first in loop(0, SLICE, lanes):
        places = [source + minimum(first + at, rows - 1) * stride for at in range(lanes)]
        for element in loop(0, size, lanes):
            lines = transposed([(place + 4 * element).load(F32[lanes]) for place in places])
            for at, line in enumerate(lines):
                (frame.private + machine().queries + (element + at) * QUERY_LINE + 4 * first).store(
                    line * scale
                )
