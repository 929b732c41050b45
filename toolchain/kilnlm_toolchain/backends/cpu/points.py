"""IQ1, IQ2 and IQ3, whose weights are points of a grid (see `weights.grids`). A kernel looks each point up.

    block of 256: [scale f16][the low byte of each index][their high bits][signs][steps]

A table gives a point as codes: byte j has column j in its low nibble, and any column j + 4 in its high.
Bit 3 of a code is the flag. IQ1 has it as a twelfth bit of the index, and the others among the signs.

- High bits: byte k of a word serves byte k of several words of low bytes, from its lowest bits up.
- Signs: a word for each slice. Bit g of a nibble is for that nibble of the slice's g-th 8 columns. Where the
  file has parities, the lowest nibble holds the slice's first step instead.
- Steps: a word for each other step of a slice, with a nibble for each slice.
"""

from collections.abc import Callable, Sequence
from functools import cache, reduce
from operator import or_

import numpy as np

from kilnlm_toolchain.backends.cpu.isa import Isa
from kilnlm_toolchain.backends.cpu.language import constant_words, opaque, stack_memory
from kilnlm_toolchain.backends.cpu.values import (
    I1,
    I8,
    I16,
    I32,
    I64,
    Value,
    constant,
    intrinsic,
    select,
    vector_of,
)
from kilnlm_toolchain.weights import grids
from kilnlm_toolchain.weights.blocks import EACH_BYTE

Read = Callable[[str, Value | int], Value]  # a word of a field
_NIBBLE_SHIFTS = np.array([0, 8, 16, 24, 4, 12, 20, 28], np.uint32)  # of 8 columns
_AS_NIBBLES = ((np.arange(256)[:, None] >> np.arange(8) & 1) << _NIBBLE_SHIFTS).sum(1, np.uint32)  # 8 bits
_EVEN_BYTES, _FLAGS = 0x00FF00FF, 0x88888888


class Points:
    def __init__(self, type: str) -> None:
        self._type, self._grid = type, (grid := grids.GRIDS[type])
        self._words = 8 // grid.point_size  # of low bytes, in a slice
        self._high_bits = grid.index_bits - 8 + (not grid.signed)
        self._parities = int(grid.flags == 28)
        sizes = {
            "scale": 2,
            "low": 32 * self._words,
            "high": 4 * self._words * self._high_bits,
            "signs": 32 * grid.signed,
            "steps": 4 * (grid.steps - self._parities),
        }
        self.fields = {name: size for name, size in sizes.items() if size}

    def pack(self, parts: grids.Parts) -> np.ndarray:
        """As [block, its bytes]."""
        scale, indices, flags, steps = parts
        if not self._grid.signed:
            indices = indices | (flags & 1).astype(np.uint16) << self._grid.index_bits
        steps, signs = steps.astype(np.uint32), _joined(_AS_NIBBLES[flags], 1, 4).reshape(-1, 8)
        high = (indices >> 8).astype(np.uint8).reshape(len(steps), -1).view(np.uint32)
        stored = {
            "scale": scale,
            "low": indices.astype(np.uint8),
            "high": _joined(high, self._high_bits, 8) if self._high_bits else high,
            "signs": signs & 0xFFFFFFF0 | steps[..., 0] if self._parities else signs,
            "steps": _joined(steps[..., self._parities :].swapaxes(1, 2), 4, 32),
        }
        blocks = [np.ascontiguousarray(stored[name]).view(np.uint8) for name in self.fields]
        return np.concatenate([each.reshape(len(steps), -1) for each in blocks], 1)

    def steps(self, read: Read, index: Value) -> list[Value]:
        others = range(self._grid.steps - self._parities)
        first = [read("signs", index)] if self._parities else []
        return [each & 15 for each in first + [read("steps", at) >> (index * 4).to(I32) for at in others]]

    def codes(self, isa: Isa, read: Read, index: Value) -> list[Value]:
        """Of a slice, a byte for each column."""
        words = (index * self._words + at for at in range(self._words))
        points = [point for word in words for point in self._look_up(isa, read, word)]
        if self._grid.signed:
            signs = self._signs(read, index)
            if self._grid.point_size == 4:
                shifted = (each << 3 - group for group in range(4) for each in (signs, signs >> 4))
                return [point | each & 8 * EACH_BYTE for point, each in zip(points, shifted, strict=True)]
            points = [point | signs << 3 - group & _FLAGS for group, point in enumerate(points)]
        return [point >> shift & 15 * EACH_BYTE for point in points for shift in (0, 4)]

    def _signs(self, read: Read, index: Value) -> Value:
        signs = folded = read("signs", index)
        if not self._parities:
            return signs
        for shift in (16, 8, 4):
            folded ^= folded >> shift
        return signs ^ folded & 15

    def _look_up(self, isa: Isa, read: Read, word: Value) -> list[Value]:
        """The four points of a word of low bytes."""
        low = read("low", word)
        even, odd = low & _EVEN_BYTES, low >> 8 & _EVEN_BYTES
        if bits := self._high_bits:
            high = read("high", word * bits // 8) >> (word * bits % 8).to(I32)
            mask = (2**bits - 1) * EACH_BYTE & _EVEN_BYTES << 8
            even, odd = even | high << 8 & mask, odd | high & mask
        (first, third), (second, fourth) = (_entries(isa, self._type, pairs) for pairs in (even, odd))
        return [first, second, third, fourth]


def _joined(items: np.ndarray, bits: int, room: int) -> np.ndarray:
    """Neighbours of so many bits, side by side in `room` bits."""
    columns = items.reshape(-1, room // bits).T
    return reduce(or_, (column << bits * at for at, column in enumerate(columns)))


@cache
def _table(type: str) -> tuple[int, ...]:
    points = grids.points(type)
    codes = (points << _NIBBLE_SHIFTS[: points.shape[1]]).sum(1)
    return tuple((codes if grids.GRIDS[type].signed else np.append(codes, codes | _FLAGS)).tolist())


def _entries(isa: Isa, type: str, pairs: Value) -> list[Value]:
    """The points for the low and for the high half of each lane.

    A gather is the fastest on recent Intel cores. It is slower on Zen 3, and reported to be slow on those of
    Intel's that have the microcode against Downfall, which share their tiers with recent ones.
    """
    table = _table(type)
    if isa.lanes == 16 and len(table) <= (1024 if isa.for_zen_4 else 512):
        return _permuted(table, grids.GRIDS[type].coordinate_bits, pairs)
    place = constant_words(table)
    if isa.lanes == 16 or isa.vnni:
        return [_gathered(place, indices) for indices in (pairs & 0xFFFF, pairs >> 16)]
    (stack := stack_memory(pairs.type.size)).store(pairs)
    stack = opaque(stack)  # or LLVM would extract the lanes, which takes twice the instructions
    fours = [(stack + at).load(I64) for at in range(0, pairs.type.size, 8)]  # as loads bound this

    def loaded(half: int) -> list[Value]:
        return [(place + 4 * (four >> lane + half & 0xFFFF)).load(I32) for four in fours for lane in (0, 32)]

    return [isa.settled(vector_of(loaded(half))) for half in (0, 16)]


def _gathered(table: Value, indices: Value) -> Value:
    type, wide = indices.type, indices.type.lanes == 16
    name = "x86.avx512.mask.gather.dpi.512" if wide else "x86.avx2.gather.d.d.256"
    every = constant(1, I1[16]) if wide else constant(-1, type)
    return intrinsic(name, type, constant(0, type), table, indices, every, constant(4, I32 if wide else I8))


def _permuted(table: Sequence[int], bits: int, pairs: Value) -> list[Value]:
    """AVX-512 picks among 64 entries of 16 bits at once. A point's high half fits in the gaps of its low."""
    folded = np.array([entry & 0xFFFF | entry >> 16 << bits for entry in table], np.uint16)
    place, indices, type = constant_words(tuple(folded.view(np.uint32).tolist())), pairs.bits_as(I16), I16[32]
    found = [
        intrinsic(
            "x86.avx512.vpermi2var.hi.512",
            type,
            (place + at).load(type),
            indices,
            (place + at + 64).load(type),
        )
        for at in range(0, folded.nbytes, 128)
    ]
    for bit in range(6, len(table).bit_length() - 1):
        is_set = indices << 15 - bit < 0
        found = [select(is_set, high, low) for low, high in zip(found[::2], found[1::2], strict=True)]
    both, kept = found[0].bits_as(I32), 0x3333 if bits == 2 else 0x0F0F
    return [both & kept | both << 16 - bits & kept << 16, both >> 16 & kept | both >> bits & kept << 16]
