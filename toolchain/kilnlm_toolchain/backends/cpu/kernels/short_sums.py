"""The quantised GEMM for x86 without VNNI, which multiplies bytes in pairs and sums them in 16 bits.

That takes two instructions for VNNI's one, so the count of instructions limits it. A slice is unpacked once:
into registers with AVX-512, and otherwise onto the stack, so that four vectors share each broadcast of
activations. Pointers are opaque, as Intel's cores split an instruction whose address has an index.
"""

from collections.abc import Callable, Sequence

from kilnlm_toolchain.backends.cpu.formats import PANEL, WORDS, Block, Factors, QuantFormat, Strips
from kilnlm_toolchain.backends.cpu.isa import X86
from kilnlm_toolchain.backends.cpu.kernels.operands import QuantizedSlice
from kilnlm_toolchain.backends.cpu.kernels.panels import (
    SUM_BYTES,
    add_scaled,
    factors_of,
    in_pairs,
    prefetch_share,
    store_all,
)
from kilnlm_toolchain.backends.cpu.language import Variable, in_groups, loop, opaque, stack_memory
from kilnlm_toolchain.backends.cpu.machine import OPERAND_BYTES, machine
from kilnlm_toolchain.backends.cpu.values import F32, I32, Value, constant

_Words = Callable[[int], Sequence[Value]]  # a word of each vector, by its index in the slice


def multiply_short(
    format: QuantFormat, panel: Strips, blocks: Value, x: Value, rows: Value, sums: Value, ahead: Value
) -> None:
    isa = machine().isa
    size, vectors = OPERAND_BYTES[machine().form(format.name, by_slice=True)], min(PANEL // isa.lanes, 4)
    most = 1 if isa.takes_nibbles(format.bits) and isa.registers == 16 else 2  # rows whose sums fit
    for row in loop(0, rows):
        (sums + row * SUM_BYTES).store(constant(0, F32[PANEL]))
    for index in loop(0, blocks):
        place = panel + index * format.block_bytes
        factors = factors_of(format, place)
        for part in in_pairs(format.slices) if format.bits == 4 else loop(0, format.slices):
            prefetch_share(place, ahead, format.block_bytes, part, format.slices)
            for start in loop(0, PANEL, vectors * isa.lanes):
                views = [Block(format, isa, place, start + at * isa.lanes) for at in range(vectors)]
                words = _unpacked(format, views, part)
                own_factors = [factors(view, part) for view in views]
                operand = Variable(x + (index * format.slices + part) * rows * size)
                target = Variable(sums + 4 * start)
                for together in in_groups(rows, 1, most):
                    first, sum = opaque(operand.value), opaque(target.value)
                    operands = [QuantizedSlice(first + at * size) for at in range(len(together))]
                    _add_products(format, words, own_factors, operands, sum)
                    operand.value, target.value = (
                        first + len(together) * size,
                        sum + len(together) * SUM_BYTES,
                    )


def _unpacked(format: QuantFormat, views: Sequence[Block], part: Value) -> _Words:
    isa = machine().isa
    assert isinstance(isa, X86)
    if isa.quant_registers >= WORDS * len(views):
        held = [[isa.settled(format.word(view, part, word)) for view in views] for word in range(WORDS)]
        return held.__getitem__
    type = I32[isa.lanes]
    stack = opaque(stack_memory(WORDS * len(views) * type.size))
    places = [
        [stack + (word * len(views) + at) * type.size for at in range(len(views))] for word in range(WORDS)
    ]
    for at, view in enumerate(views):
        for word, value in enumerate(format.words(view, part)):
            places[word][at].store(value)
    return lambda word: [place.load(type) for place in places[word]]


def _add_products(
    format: QuantFormat,
    words: _Words,
    factors: Sequence[Factors],
    rows: Sequence[QuantizedSlice],
    sums: Value,
) -> None:
    isa, each = machine().isa, WORDS // format.scales
    assert isinstance(isa, X86)
    parts = [
        isa.stream_dots(map(words, range(part * each, (part + 1) * each)), format.bits, format.zero, of_rows)
        for part, of_rows in enumerate(zip(*(row.parts(format.scales) for row in rows), strict=True))
    ]
    for index, (row, *dots) in enumerate(zip(rows, *parts, strict=True)):
        places = [sums + (index * SUM_BYTES + 4 * at * isa.lanes) for at in range(len(factors))]
        results = [
            add_scaled(own, factor, row, place.load(F32[isa.lanes]))
            for factor, place, *own in zip(factors, places, *dots, strict=True)
        ]
        store_all([places], [results])
