"""MLIR values with Python's operators. Using one appends an operation to the function being written.

A Python number, or a scalar beside a vector, takes the type of the other operand.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass

from kilnlm_toolchain.module.mlir_text import Body


@dataclass(frozen=True)
class Type:
    element: str
    lanes: int = 0  # 0 for a scalar

    def __str__(self) -> str:
        return f"vector<{self.lanes}x{self.element}>" if self.lanes else self.element

    def __getitem__(self, lanes: int) -> Type:
        return Type(self.element, lanes)

    @property
    def is_float(self) -> bool:
        return self.element.startswith("f")

    @property
    def bits(self) -> int:
        """Of one element."""
        return 64 if self == POINTER else int(self.element[1:])

    @property
    def size(self) -> int:
        return self.bits * max(self.lanes, 1) // 8


I1, I8, I16, I32, I64, F16, F32 = map(
    Type, ("i1", "i8", "i16", "i32", "i64", "f16", "f32")
)  # IREE demotes f64
POINTER = Type("!llvm.ptr")


BODY: ContextVar[Body] = ContextVar("body")


def new_value(type: Type) -> Value:
    return Value(BODY.get().new_name(), type)


def statement(text: str) -> None:
    BODY.get().statement(text)


def operation(text: str, type: Type) -> Value:
    return Value(BODY.get().define(text), type)


def entry_operation(text: str, type: Type) -> Value:
    return Value(BODY.get().define_at_entry(text), type)


def generic(name: str, operands: Sequence[Value], result: Type | str, properties: str = "") -> str:
    """An operation in MLIR's generic form, which is stable from one IREE release to the next."""
    types = ", ".join(str(operand.type) for operand in operands)
    attributes = f" <{{{properties}}}>" if properties else ""
    return f'"{name}"({", ".join(map(str, operands))}){attributes} : ({types}) -> {result}'


def constant(number: float | Sequence[float], type: Type = I64) -> Value:
    def literal(x: float) -> str:
        if type.is_float:  # as bits, so that infinities need no special case
            return "0x" + struct.pack({16: ">e", 32: ">f"}[type.bits], x).hex().upper()
        return str(int(x))

    text = f"[{', '.join(map(literal, number))}]" if isinstance(number, Sequence) else literal(number)
    return Value(BODY.get().constant(f"dense<{text}>" if type.lanes else text, type), type)


def as_value(x: Value | float, type: Type = I64) -> Value:
    if not isinstance(x, Value):
        return constant(x, type)
    return x.splat(type.lanes) if type.lanes and not x.type.lanes else x


def unify(*operands: Value | float) -> list[Value]:
    types = [x.type for x in operands if isinstance(x, Value)]
    widest = max(types, key=lambda type: type.lanes, default=I64)
    return [as_value(x, widest) for x in operands]


def _arithmetic(integer: str, floating: str = "", swapped: bool = False):  # type: ignore[no-untyped-def]
    def apply(self: Value, other: Value | float) -> Value:
        a, b = unify(other, self) if swapped else unify(self, other)
        return operation(f"arith.{floating if a.type.is_float else integer} {a}, {b} : {a.type}", a.type)

    return apply


@dataclass(frozen=True, eq=False)
class Value:
    """Integers compare as signed. `//`, `%` and `>>` are unsigned. A pointer moves by bytes."""

    name: str
    type: Type

    def __str__(self) -> str:
        return self.name

    def __bool__(self) -> bool:
        raise TypeError("A value is known only at run time: use `when` or `select`.")

    def __add__(self, other: Value | float) -> Value:
        if self.type != POINTER:
            return self.__radd__(other)
        offset = as_value(other)
        return operation(f"llvm.getelementptr {self}[{offset}] : ({POINTER}, i64) -> {POINTER}, i8", POINTER)

    __radd__ = _arithmetic("addi", "addf")
    __sub__, __rsub__ = _arithmetic("subi", "subf"), _arithmetic("subi", "subf", swapped=True)
    __mul__ = __rmul__ = _arithmetic("muli", "mulf")
    __truediv__, __rtruediv__ = _arithmetic("", "divf"), _arithmetic("", "divf", swapped=True)
    __floordiv__, __mod__ = _arithmetic("divui"), _arithmetic("remui")
    __and__, __or__, __xor__ = _arithmetic("andi"), _arithmetic("ori"), _arithmetic("xori")
    __lshift__, __rshift__ = _arithmetic("shli"), _arithmetic("shrui")
    signed_shift = _arithmetic("shrsi")

    def _compare(self, other: Value | float, integer: str, floating: str) -> Value:
        a, b = unify(self, other)
        test = f"cmpf {floating}" if a.type.is_float else f"cmpi {integer}"
        return operation(f"arith.{test}, {a}, {b} : {a.type}", I1[a.type.lanes])

    def __lt__(self, other: Value | float) -> Value:
        return self._compare(other, "slt", "olt")

    def __le__(self, other: Value | float) -> Value:
        return self._compare(other, "sle", "ole")

    def __gt__(self, other: Value | float) -> Value:
        return self._compare(other, "sgt", "ogt")

    def __ge__(self, other: Value | float) -> Value:
        return self._compare(other, "sge", "oge")

    def equals(self, other: Value | float) -> Value:
        return self._compare(other, "eq", "oeq")

    def __invert__(self) -> Value:
        return self ^ -1

    def to(self, element: Type, signed: bool = True) -> Value:
        """Convert each element's value."""
        source, target = self.type, element[self.type.lanes]
        if source == target:
            return self
        sign, wider = "s" if signed else "u", target.bits > source.bits
        if source.is_float:
            name = ("extf" if wider else "truncf") if target.is_float else f"fpto{sign}i"
        else:
            name = f"{sign}itofp" if target.is_float else f"ext{sign}i" if wider else "trunci"
        return operation(f"arith.{name} {self} : {source} to {target}", target)

    def bits_as(self, element: Type) -> Value:
        """The same bits, as elements of another type."""
        target = element[self.type.lanes * self.type.bits // element.bits]
        # Not vector.bitcast, which IREE's rewrites can miscompile.
        return operation(f"llvm.bitcast {self} : {self.type} to {target}", target)

    def splat(self, lanes: int) -> Value:
        return operation(f"vector.broadcast {self} : {self.type} to {self.type[lanes]}", self.type[lanes])

    def lane(self, index: int) -> Value:
        return operation(
            f"vector.extract {self}[{index}] : {self.type.element} from {self.type}", self.type[0]
        )

    def shuffle(self, lanes: Sequence[int], other: Value | None = None) -> Value:
        """Pick lanes from this vector, followed by `other`."""
        second = self if other is None else other
        text = f"vector.shuffle {self}, {second} {list(lanes)} : {self.type}, {second.type}"
        return operation(text, self.type[len(lanes)])

    def load(self, type: Type) -> Value:
        return operation(generic("llvm.load", [self], type, "alignment = 1 : i64"), type)

    def store(self, value: Value) -> None:
        statement(generic("llvm.store", [value, self], "()", "alignment = 1 : i64"))


def vector_of(scalars: Sequence[Value]) -> Value:
    type = scalars[0].type[len(scalars)]
    vector = constant(0, type)
    for lane, scalar in enumerate(scalars):
        vector = operation(f"llvm.insertelement {scalar}, {vector}[{constant(lane)} : i64] : {type}", type)
    return vector


def pointer_to(address: Value) -> Value:
    return operation(f"llvm.inttoptr {address} : i64 to {POINTER}", POINTER)


def address_of(pointer: Value) -> Value:
    return operation(f"llvm.ptrtoint {pointer} : {POINTER} to i64", I64)


def select(condition: Value, if_true: Value | float, if_false: Value | float) -> Value:
    a, b = (as_value(x, x.type[max(x.type.lanes, condition.type.lanes)]) for x in unify(if_true, if_false))
    types = f"{condition.type}, {a.type}" if condition.type.lanes else str(a.type)
    return operation(f"arith.select {condition}, {a}, {b} : {types}", a.type)


def minimum(a: Value | float, b: Value | float) -> Value:
    """`a`, if either is NaN."""
    a, b = unify(a, b)
    return select(b < a, b, a)


def maximum(a: Value | float, b: Value | float) -> Value:
    """`a`, if either is NaN."""
    a, b = unify(a, b)
    return select(b > a, b, a)


def ceil_div(a: Value, b: Value | int) -> Value:
    return (a + b - 1) // b


def multiply_add(a: Value | float, b: Value | float, c: Value | float) -> Value:
    """Fused where the target can."""
    operands = unify(a, b, c)
    return operation(generic("llvm.intr.fmuladd", operands, operands[0].type), operands[0].type)


def intrinsic(name: str, result: Type, *operands: Value) -> Value:
    names, types = ", ".join(map(str, operands)), ", ".join(str(x.type) for x in operands)
    return operation(f'llvm.call_intrinsic "llvm.{name}"({names}) : ({types}) -> {result}', result)
