"""What differs between instruction sets: vector width, integer dot products, and a few single instructions.

In a dot product, each 32-bit lane is one row of a matrix, and holds four of its weights as bytes.
They meet the same four activations in every lane, so no sum ever crosses lanes.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from kilnlm_toolchain.backends.cpu.values import (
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
from kilnlm_toolchain.backends.target import Target

SHORT_ZEROS = 128  # the most that 16 bits hold, as a zero point times a count of words
_SIGN_BITS = 0x80808080
_PAIR_SUMS = {16: "x86.avx512.pmaddubs.w.512", 8: "x86.avx2.pmadd.ub.sw", 4: "x86.ssse3.pmadd.ub.sw.128"}


@dataclass(frozen=True)
class Quants:
    """Words of unsigned `bits`-bit weights, a byte each. They stand for `byte - zero`."""

    words: Sequence[Value]
    bits: int
    zero: int = 0


@dataclass(frozen=True)
class Bytes:
    """The signed 8-bit activations that `Quants` meet, and minus 128 times their sum in each lane."""

    place: Value
    correction: Value
    high: Value  # the place of their high nibbles, if they are split; `place` then has the low ones
    short_correction: Value  # the place of what a 16-bit sum starts from; see `_RunningDot`
    words: int  # how many there are


@dataclass(frozen=True)
class Isa:
    features: frozenset[str]
    lanes: int  # 32-bit elements in a register
    registers: int

    @property
    def quant_registers(self) -> int:
        """How many can hold unpacked quantised weights, while rows stream past them."""
        return self.registers // 2

    @property
    def for_zen_4(self) -> bool:
        """Only AMD's cores gain from AVX512-BF16, so that tier is tuned for them."""
        return "avx512bf16" in self.features

    @property
    def prefetch_bytes(self) -> int:
        """Plain AVX2 is tuned on Zen 3, where a short distance gains 5%. On a recent Xeon it loses."""
        if self.for_zen_4:
            return 6144
        return 1024 if self.lanes == 8 and "avxvnni" not in self.features else 3072

    @property
    def vnni(self) -> bool:
        return bool(self.features & {"avx512vnni", "avxvnni"})

    @property
    def starts_pages(self) -> bool:
        """See kernels/streams.py. A Xeon gains a fifth, Zen 3 nothing, and Zen 4 loses an eighth."""
        return self.lanes == 16 and not self.for_zen_4

    @property
    def sums_short(self) -> bool:
        """Whether bytes are multiplied in pairs, and summed in 16 bits: x86 without VNNI."""
        return False

    def takes_nibbles(self, bits: int) -> bool:
        """Whether weights of so many bits need each activation as `16 * high + low`."""
        return self.sums_short and bits == 8  # a pair of full products would saturate 16 bits

    def dots(self, quants: Quants, rows: Sequence[Bytes]) -> list[Value]:
        """For each row of activations, its exact dot product with every lane's weights."""
        raise NotImplementedError

    def byte_products(self, words: Value, others: Value) -> tuple[Value, int]:
        """The instruction that `dots` rests on, once and for timing it; and its count of products."""
        raise NotImplementedError

    def spread(self, word: Value) -> Value:
        return word.splat(self.lanes)

    def settled(self, value: Value) -> Value:
        """`value`, computed by this point. On x86, LLVM would reorder the work, and spill what it needs."""
        return value

    def look_up(self, table: Sequence[int], indices: Value) -> Value:
        """Replace each byte of `indices` by its entry in a table of 16."""
        raise NotImplementedError

    def pause(self) -> None:
        raise NotImplementedError

    def clock(self) -> Value:
        raise NotImplementedError

    def ticks_per_millisecond(self) -> Value:
        """Roughly."""
        raise NotImplementedError

    @property
    def multiplies_bf16(self) -> bool:
        return bool(self.features & {"avx512bf16", "bf16"})

    def dot_pairs(self, weights: Value, activations: Value, sum: Value) -> Value:
        """`sum` plus each lane's dot product. Both operands are words of two BF16."""
        raise NotImplementedError

    def dot_halves(self, words: Value, others: Value, sum: Value) -> Value:
        """The same for words of two signed 16-bit integers. Only x86 has that."""
        raise NotImplementedError

    def widen_halves(self, bits: Value) -> Value:
        return bits.bits_as(F16).to(F32)

    def start(self, zero: int, row: Bytes) -> Value:
        """The zero point's share of a dot product."""
        if zero and 128 % zero == 0:
            return row.correction.signed_shift(8 - zero.bit_length())
        return row.correction.signed_shift(7) * zero

    def _activations(self, row: Bytes, word: int) -> Value:
        return (row.place + 4 * word).load(I32).splat(self.lanes).bits_as(I8)


class X86(Isa):
    def spread(self, word: Value) -> Value:
        """LLVM would do later arithmetic on the scalar, and then need two more instructions to spread it."""
        lanes = super().spread(word)
        return _assembly("", "=v,0", lanes) if self.lanes == 16 else lanes

    @property
    def sums_short(self) -> bool:
        return not self.vnni

    def dots(self, quants: Quants, rows: Sequence[Bytes]) -> list[Value]:
        sums = [_RunningDot(self, quants.bits, quants.zero, row) for row in rows]
        for index, word in enumerate(quants.words):
            for sum, row in zip(sums, rows, strict=True):
                sum.add(word, self._planes(quants.bits, row, index))
        return [sum.total() for sum in sums]

    def stream_dots(
        self, words: Iterable[Sequence[Value]], bits: int, zero: int, rows: Sequence[Bytes]
    ) -> list[list[Value]]:
        """Each row's dot product with several vectors. It uses up a word of each before it takes the next."""
        sums: list[list[_RunningDot]] = []
        for index, vectors in enumerate(words):
            sums = sums or [
                [_RunningDot(self, bits, zero, row, self.settled) for _ in vectors] for row in rows
            ]
            planes = [self._planes(bits, row, index) for row in rows]
            for word, *of_rows in zip(vectors, *sums, strict=True):
                for sum, own in zip(of_rows, planes, strict=True):
                    sum.add(word, own)
        return [[sum.total() for sum in own] for own in sums]

    def byte_products(self, words: Value, others: Value) -> tuple[Value, int]:
        lanes, bytes_ = self.lanes, others.bits_as(I8)
        if self.vnni:
            return intrinsic(
                f"x86.avx512.vpdpbusd.{32 * lanes}", I32[lanes], words, bytes_, bytes_
            ), 4 * lanes
        return intrinsic(_PAIR_SUMS[lanes], I16[2 * lanes], words.bits_as(I8), bytes_).bits_as(I32), 4 * lanes

    def settled(self, value: Value) -> Value:
        kind = "v" if self.lanes == 16 else "x"
        text = f'llvm.inline_asm has_side_effects "", "={kind},0" {value} : ({value.type}) -> {value.type}'
        return operation(text, value.type)

    def _planes(self, bits: int, row: Bytes, word: int) -> dict[int, Value]:
        """Four activations, as terms under their weights."""
        places = {1: row, 16: replace(row, place=row.high)} if self.takes_nibbles(bits) else {1: row}
        return {weight: self._activations(place, word) for weight, place in places.items()}

    def look_up(self, table: Sequence[int], indices: Value) -> Value:
        name = {16: "avx512.pshuf.b.512", 8: "avx2.pshuf.b", 4: "ssse3.pshuf.b.128"}[self.lanes]
        type = I8[4 * self.lanes]
        entries = constant([*table] * (self.lanes // 4), type)
        return intrinsic(f"x86.{name}", type, entries, indices.bits_as(I8)).bits_as(I32)

    def pause(self) -> None:
        statement('llvm.inline_asm has_side_effects "pause", "" : () -> ()')

    def clock(self) -> Value:
        return intrinsic("readcyclecounter", I64)

    def ticks_per_millisecond(self) -> Value:
        return constant(2_500_000)

    def dot_pairs(self, weights: Value, activations: Value, sum: Value) -> Value:
        return _assembly("vdpbf16ps $3, $2, $0", "=v,0,v,v", sum, weights, activations)

    def dot_halves(self, words: Value, others: Value, sum: Value) -> Value:
        if not self.vnni:
            return self.settled(sum + self.pair_sums(words.bits_as(I16), others.bits_as(I16)))
        prefix, kind = ("", "v") if self.lanes == 16 else ("{vex} ", "x")  # LLVM would split its intrinsic
        return _assembly(f"{prefix}vpdpwssd $3, $2, $0", f"={kind},0,{kind},{kind}", sum, words, others)

    def dot_bytes(self, unsigned: Value, signed: Value, sum: Value | None) -> Value:
        """`sum` plus the products of each word's bytes. Without VNNI, a word has two 16-bit sums."""
        operands = unsigned.bits_as(I8), signed.bits_as(I8)
        if self.vnni:
            start = constant(0, I32[self.lanes]) if sum is None else sum
            return self.settled(
                intrinsic(f"x86.avx512.vpdpbusd.{32 * self.lanes}", start.type, start, *operands)
            )
        pairs = intrinsic(_PAIR_SUMS[self.lanes], I16[2 * self.lanes], *operands)
        return self.settled(pairs if sum is None else sum.bits_as(I16) + pairs)

    def pair_sums(self, halves: Value, others: Value) -> Value:
        name = {16: "avx512.pmaddw.d.512", 8: "avx2.pmadd.wd", 4: "sse2.pmadd.wd"}[self.lanes]
        return intrinsic(f"x86.{name}", I32[self.lanes], halves, others)

    def widen_halves(self, bits: Value) -> Value:
        if "f16c" in self.features:
            return super().widen_halves(bits)
        wide = bits.to(I32, signed=False)
        magnitude = wide & 0x7FFF
        rebased = (magnitude << 13) + select(magnitude >= 0x7C00, constant(224 << 23, I32), 112 << 23)
        subnormal = (magnitude.to(F32) * 2.0**-24).bits_as(I32)
        return (select(magnitude < 0x400, subnormal, rebased) | (wide & 0x8000) << 16).bits_as(F32)


class _RunningDot:
    """An x86 dot product under way. Without VNNI, it sums in 16 bits for as long as nothing can overflow.

    Those sums wrap, so only the last must fit. One that starts from its zero point's share goes twice as far.
    """

    def __init__(
        self,
        isa: X86,
        bits: int,
        zero: int,
        row: Bytes,
        settle: Callable[[Value], Value] = lambda value: value,
    ) -> None:
        self._isa, self._settle = isa, settle
        self._run = 32767 // (2 * (8 if isa.takes_nibbles(bits) else 127) * (2**bits - 1))  # in words
        self._halves: dict[int, Value] = {}
        self._count = 0
        if isa.sums_short and zero * row.words == SHORT_ZEROS:
            self._halves[1] = row.short_correction.load(I32).splat(isa.lanes).bits_as(I16)
            self._run, self._sum = row.words, constant(0, I32[isa.lanes])
        else:
            self._sum = isa.start(zero, row)

    def add(self, word: Value, planes: dict[int, Value]) -> None:
        lanes, weights = self._isa.lanes, word.bits_as(I8)
        if self._isa.vnni:
            name = f"x86.avx512.vpdpbusd.{32 * lanes}"
            self._sum = self._settle(intrinsic(name, I32[lanes], self._sum, weights, planes[1]))
            return
        for weight, activations in planes.items():
            pairs = intrinsic(_PAIR_SUMS[lanes], I16[2 * lanes], weights, activations)
            half = self._halves.get(weight)
            self._halves[weight] = self._settle(pairs if half is None else half + pairs)
        self._count += 1
        if self._count % self._run == 0:
            self.total()

    def total(self) -> Value:
        for weight, half in self._halves.items():
            self._sum += self._isa.pair_sums(half, constant(weight, half.type))
        self._halves.clear()
        return self._sum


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
            return [
                product + self.start(quants.zero, row) for product, row in zip(products, rows, strict=True)
            ]
        if "dotprod" not in self.features:
            return [
                self._long_products(words, quants.bits, row) + self.start(quants.zero, row) for row in rows
            ]
        sums = [self.start(quants.zero, row) for row in rows]
        for index, word in enumerate(words):
            for r, row in enumerate(rows):
                sums[r] = intrinsic("aarch64.neon.sdot", I32[4], sums[r], word, self._activations(row, index))
        return sums

    def byte_products(self, words: Value, others: Value) -> tuple[Value, int]:
        if "dotprod" not in self.features:
            return _assembly("smlal $0.8h, $2.8b, $2.8b", "=w,0,w", words, others), 8
        name, count = ("smmla", 32) if "i8mm" in self.features else ("sdot", 16)
        return _assembly(f"{name} $0.4s, $2.16b, $2.16b", "=w,0,w", words, others), count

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

    def ticks_per_millisecond(self) -> Value:
        return operation('llvm.inline_asm "mrs $0, cntfrq_el0", "=r" : () -> i64', I64) // 1000

    def dot_pairs(self, weights: Value, activations: Value, sum: Value) -> Value:
        return _assembly("bfdot $0.4s, $2.8h, $3.8h", "=w,0,w,w", sum, weights, activations)


def _assembly(instruction: str, constraints: str, *operands: Value) -> Value:
    """For an instruction with no intrinsic, or with one on BF16 vectors, which IREE would rewrite."""
    types, result = ", ".join(str(each.type) for each in operands), operands[0].type
    given = ", ".join(map(str, operands))
    return operation(
        f'llvm.inline_asm "{instruction}", "{constraints}" {given} : ({types}) -> {result}', result
    )


def isa_of(target: Target) -> Isa:
    features = frozenset(target.features)
    if target.architecture == "aarch64":
        return Arm(features, lanes=4, registers=32)
    if "avx512bw" in features:
        return X86(features, lanes=16, registers=32)
    return X86(features, lanes=8 if "avx2" in features else 4, registers=16)
