"""What differs between instruction sets: vector width, integer dot products, and a few single instructions.

In a dot product, each 32-bit lane is one row of a matrix, and holds four of its weights as bytes.
They meet the same four activations in every lane, so no sum ever crosses lanes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from kilnlm_toolchain.cpu.values import (
    F16,
    F32,
    I8,
    I16,
    I32,
    I64,
    Value,
    constant,
    intrinsic,
    operation,
    select,
    statement,
)
from kilnlm_toolchain.targets import Target

_SIGN_BITS = 0x80808080
_LOW_NIBBLES = 0x0F0F0F0F


@dataclass(frozen=True)
class Quants:
    """Words of unsigned `bits`-bit weights, a byte each. They stand for `byte - zero`."""

    words: Sequence[Value]
    bits: int
    zero: int = 0


@dataclass(frozen=True)
class Bytes:
    """The signed 8-bit activations that `Quants` meet, and minus their sum as an i32."""

    place: Value
    negated_sum: Value


@dataclass(frozen=True)
class Isa:
    features: frozenset[str]
    lanes: int  # 32-bit elements in a register
    registers: int

    @property
    def quant_registers(self) -> int:
        """How many can hold unpacked quantised weights, while rows stream past them."""
        return self.registers // 2

    def dots(self, quants: Quants, rows: Sequence[Bytes]) -> list[Value]:
        """For each row of activations, its exact dot product with every lane's weights."""
        raise NotImplementedError

    def look_up(self, table: Sequence[int], indices: Value) -> Value:
        """Replace each byte of `indices` by its entry in a table of 16."""
        raise NotImplementedError

    def pause(self) -> None:
        raise NotImplementedError

    def clock(self) -> Value:
        raise NotImplementedError

    def widen_halves(self, bits: Value) -> Value:
        return bits.bits_as(F16).to(F32)

    def _start(self, quants: Quants, row: Bytes) -> Value:
        """The zero point's share of a dot product."""
        return row.negated_sum.splat(self.lanes) * quants.zero

    def _activations(self, row: Bytes, word: int) -> Value:
        return (row.place + 4 * word).load(I32).splat(self.lanes).bits_as(I8)


class X86(Isa):
    def dots(self, quants: Quants, rows: Sequence[Bytes]) -> list[Value]:
        sums = [self._start(quants, row) for row in rows]
        if self.features & {"avx512vnni", "avxvnni"}:
            name = f"x86.avx512.vpdpbusd.{32 * self.lanes}"
            for index, word in enumerate(quants.words):
                for r, row in enumerate(rows):
                    sums[r] = intrinsic(
                        name, I32[self.lanes], sums[r], word.bits_as(I8), self._activations(row, index)
                    )
            return sums
        planes, bits = [(1, quants.words)], quants.bits
        if bits == 8:  # a pair of full products would saturate 16 bits, so take a nibble at a time
            planes = [(1 << shift, [w >> shift & _LOW_NIBBLES for w in quants.words]) for shift in (0, 4)]
            bits = 4
        run = 32767 // (2 * 127 * (2**bits - 1))  # pairs of products that 16 bits can hold
        for r, row in enumerate(rows):
            for weight, words in planes:
                pairs = [self._pair_products(w, self._activations(row, i)) for i, w in enumerate(words)]
                for start in range(0, len(pairs), run):
                    sums[r] += self._add_pairs(sum(pairs[start + 1 : start + run], pairs[start]), weight)
        return sums

    def _pair_products(self, word: Value, activations: Value) -> Value:
        name = {16: "avx512.pmaddubs.w.512", 8: "avx2.pmadd.ub.sw", 4: "ssse3.pmadd.ub.sw.128"}[self.lanes]
        return intrinsic(f"x86.{name}", I16[2 * self.lanes], word.bits_as(I8), activations)

    def _add_pairs(self, halves: Value, weight: int) -> Value:
        name = {16: "avx512.pmaddw.d.512", 8: "avx2.pmadd.wd", 4: "sse2.pmadd.wd"}[self.lanes]
        return intrinsic(f"x86.{name}", I32[self.lanes], halves, constant(weight, halves.type))

    def look_up(self, table: Sequence[int], indices: Value) -> Value:
        name = {16: "avx512.pshuf.b.512", 8: "avx2.pshuf.b", 4: "ssse3.pshuf.b.128"}[self.lanes]
        type = I8[4 * self.lanes]
        entries = constant([*table] * (self.lanes // 4), type)
        return intrinsic(f"x86.{name}", type, entries, indices.bits_as(I8)).bits_as(I32)

    def pause(self) -> None:
        statement('llvm.inline_asm has_side_effects "pause", "" : () -> ()')

    def clock(self) -> Value:
        return intrinsic("readcyclecounter", I64)

    def widen_halves(self, bits: Value) -> Value:
        if "f16c" in self.features:
            return super().widen_halves(bits)
        wide = bits.to(I32, signed=False)
        magnitude = wide & 0x7FFF
        rebased = (magnitude << 13) + select(magnitude >= 0x7C00, constant(224 << 23, I32), 112 << 23)
        subnormal = (magnitude.to(F32) * 2.0**-24).bits_as(I32)
        return (select(magnitude < 0x400, subnormal, rebased) | (wide & 0x8000) << 16).bits_as(F32)


class Arm(Isa):
    @property
    def quant_registers(self) -> int:
        # Without sdot, each word of activations needs a register of its own.
        return self.registers // (2 if "dotprod" in self.features else 4)

    def dots(self, quants: Quants, rows: Sequence[Bytes]) -> list[Value]:
        if quants.bits == 8:  # Arm multiplies signed bytes
            quants = Quants([word ^ _SIGN_BITS for word in quants.words], 8, quants.zero - 128)
        words = [word.bits_as(I8) for word in quants.words]
        if "i8mm" in self.features and len(rows) == 2:
            products = self._matrix_products(words, rows)
            return [product + self._start(quants, row) for product, row in zip(products, rows, strict=True)]
        if "dotprod" not in self.features:
            return [self._long_products(words, quants.bits, row) + self._start(quants, row) for row in rows]
        sums = [self._start(quants, row) for row in rows]
        for index, word in enumerate(words):
            for r, row in enumerate(rows):
                sums[r] = intrinsic("aarch64.neon.sdot", I32[4], sums[r], word, self._activations(row, index))
        return sums

    def _activations(self, row: Bytes, word: int) -> Value:
        # One load serves four words, as sdot can take a lane of a register.
        return (row.place + word // 4 * 16).load(I32[4]).shuffle([word % 4] * 4).bits_as(I8)

    def _matrix_products(self, words: Sequence[Value], rows: Sequence[Bytes]) -> list[Value]:
        """smmla multiplies 2x8 by 8x2, so two words are zipped into 8 bytes for each of two lanes."""
        tiles = [constant(0, I32[4])] * 2
        for index in range(0, len(words), 2):
            first, second = ((row.place + index // 4 * 16).load(I64[2]) for row in rows)
            half = index // 2 % 2
            activations = first.shuffle([half, 2 + half], second).bits_as(I8)
            for t, lanes in enumerate(([0, 4, 1, 5], [2, 6, 3, 7])):
                weights = words[index].bits_as(I32).shuffle(lanes, words[index + 1].bits_as(I32)).bits_as(I8)
                tiles[t] = intrinsic("aarch64.neon.smmla", I32[4], tiles[t], activations, weights)
        return [tiles[0].shuffle(lanes, tiles[1]) for lanes in ([0, 1, 4, 5], [2, 3, 6, 7])]

    def _long_products(self, words: Sequence[Value], bits: int, row: Bytes) -> Value:
        """With no dot product: sum as many products as 16 bits hold, then add neighbours twice."""
        run = 32767 // (127 * min(2**bits - 1, 128))
        activations = [self._activations(row, index) for index in range(len(words))]
        halves = []
        for half in (range(8), range(8, 16)):
            products = [
                intrinsic("aarch64.neon.smull", I16[8], word.shuffle(half), values.shuffle(half))
                for word, values in zip(words, activations, strict=True)
            ]
            runs = (sum(products[at + 1 : at + run], products[at]) for at in range(0, len(words), run))
            first, *rest = (intrinsic("aarch64.neon.saddlp", I32[4], each) for each in runs)
            halves.append(sum(rest, first))
        return intrinsic("aarch64.neon.addp", I32[4], *halves)

    def look_up(self, table: Sequence[int], indices: Value) -> Value:
        return intrinsic("aarch64.neon.tbl1", I8[16], constant(table, I8[16]), indices.bits_as(I8)).bits_as(
            I32
        )

    def pause(self) -> None:
        statement('llvm.inline_asm has_side_effects "yield", "" : () -> ()')

    def clock(self) -> Value:
        return operation('llvm.inline_asm has_side_effects "mrs $0, cntvct_el0", "=r" : () -> i64', I64)


def isa_of(target: Target) -> Isa:
    features = frozenset(target.features)
    if target.architecture == "aarch64":
        return Arm(features, lanes=4, registers=32)
    if "avx512bw" in features:
        return X86(features, lanes=16, registers=32)
    return X86(features, lanes=8 if "avx2" in features else 4, registers=16)
