"""The rows of `NGrams`, which stay in GGML's encoding, in a parameter of their own."""

import itertools
import math
import operator

from kilnlm_runtime.bundle.ngrams import NGrams
from kilnlm_toolchain.backends.cpu.formats import SLICE
from kilnlm_toolchain.backends.cpu.kernels.frame import Frame
from kilnlm_toolchain.backends.cpu.kernels.tasks import each_row
from kilnlm_toolchain.backends.cpu.language import kernel, loop, prefetch_range, stack_memory
from kilnlm_toolchain.backends.cpu.machine import machine, row_bytes
from kilnlm_toolchain.backends.cpu.values import F32, I8, I16, I32, I64, POINTER, Value, constant, select
from kilnlm_toolchain.weights.blocks import IQ4_LEVELS


@kernel
def look_up(place: Value, table: NGrams, first: Value, x: Value, out: Value) -> None:
    frame, heads = Frame(place), len(table.sizes)
    places, lanes = stack_memory(8 * heads), math.gcd(table.columns, SLICE)
    for row in each_row(frame, first):
        tokens = frame.shared + x + row * row_bytes(len(table.multipliers))
        terms = [(tokens + 4 * age).load(F32).to(I64) * each for age, each in enumerate(table.multipliers)]
        hashes = list(itertools.accumulate(terms, operator.xor))
        for head, (start, size) in enumerate(zip(table.starts, table.sizes, strict=True)):
            source = frame.given + (hashes[table.length(head) - 1] % size + start) * table.row_bytes
            prefetch_range(source, table.row_bytes)
            (places + 8 * head).store(source)
        target = frame.shared + out + row * row_bytes(heads * table.columns)
        for index in loop(0, heads):
            source = (places + 8 * index).load(POINTER)
            for column in loop(0, table.columns, lanes):
                values = _floats(table, source + column * table.row_bytes // table.columns, lanes)
                (target + 4 * (index * table.columns + column)).store(values)


def _floats(table: NGrams, block: Value, lanes: int) -> Value:
    widen = machine().isa.widen_halves
    if table.type == "F32":
        return block.load(F32[lanes])
    if table.type == "F16":
        return widen(block.load(I16[lanes]))
    if table.type == "BF16":
        return (block.load(I16[lanes]).to(I32, signed=False) << 16).bits_as(F32)
    scale = widen(block.load(I16).splat(SLICE))
    if table.type == "Q8_0":
        return (block + 2).load(I8[SLICE]).to(F32) * scale
    both = (block + 2).load(I8[SLICE // 2]).to(I32, signed=False)
    codes = (both & 15).shuffle(range(SLICE), both >> 4)
    levels = codes - 8
    for code, level in enumerate(IQ4_LEVELS if table.type == "IQ4_NL" else ()):
        levels = select(codes.equals(code), constant(level, I32), levels)
    return levels.to(F32) * scale
