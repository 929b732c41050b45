"""Functions, loops, variables and atomics, for writing kernels over `values`."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar, cast

from kilnlm_toolchain.backends.cpu.values import (
    BODY,
    I1,
    I64,
    POINTER,
    Type,
    Value,
    as_value,
    constant,
    entry_operation,
    generic,
    new_value,
    operation,
    statement,
)
from kilnlm_toolchain.module.mlir_text import Body

Function = TypeVar("Function", bound=Callable[..., Any])
Machine = TypeVar("Machine")
LINE = 64  # bytes in a cache line
_PRIVATE = 'no_inline, sym_visibility = "private"'
_ACQUIRE = "4 : i64"  # LLVM's number for the memory ordering


@dataclass
class Library(Generic[Machine]):
    """The functions written so far. Inside `with library.writing():`, calling a kernel adds it."""

    machine: Machine  # whatever all the kernels are specialised for
    definitions: list[str] = field(default_factory=list)
    symbols: dict[object, tuple[str, Type | None]] = field(default_factory=dict)

    @contextmanager
    def writing(self) -> Iterator[None]:
        token = LIBRARY.set(self)
        try:
            yield
        finally:
            LIBRARY.reset(token)

    def define(
        self, function: Callable[..., Value | None], arguments: Sequence[object]
    ) -> tuple[str, Type | None]:
        """The symbol and result type of `function`, specialised for those arguments that are not values."""
        key = (function, *(x.type if isinstance(x, Value) else x for x in arguments))
        if key not in self.symbols:
            body = Body()
            token = BODY.set(body)
            try:
                parameters = [new_value(x.type) if isinstance(x, Value) else x for x in arguments]
                result = function(*parameters)
                statement("llvm.return" if result is None else f"llvm.return {result} : {result.type}")
            finally:
                BODY.reset(token)
            symbol = f"{function.__name__.strip('_')}_{len(self.symbols)}"
            declared = ", ".join(f"{x}: {x.type}" for x in parameters if isinstance(x, Value))
            returns = "" if result is None else f" -> {result.type}"
            header = f"llvm.func internal @{symbol}({declared}){returns} attributes {{{_PRIVATE}}}"
            self.definitions.append(body.function(header))
            self.symbols[key] = symbol, None if result is None else result.type
        return self.symbols[key]


LIBRARY: ContextVar[Library] = ContextVar("library")


def kernel(function: Function) -> Function:
    """Make a function of its own in the module, once for each combination of constant arguments."""

    @functools.wraps(function)
    def call(*arguments: object) -> Value | None:
        symbol, result = LIBRARY.get().define(function, arguments)
        values = [x for x in arguments if isinstance(x, Value)]
        text = (
            f"llvm.call @{symbol}({', '.join(map(str, values))}) : ({', '.join(str(x.type) for x in values)})"
        )
        if result is not None:
            return operation(f"{text} -> {result}", result)
        statement(f"{text} -> ()")
        return None

    return cast(Function, call)


@contextmanager
def _region(opening: str) -> Iterator[None]:
    statement(opening + " {")
    BODY.get().depth += 1
    yield
    BODY.get().depth -= 1
    statement("}")


def loop(start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
    """`for i in loop(...)` runs at run time, where `for i in range(...)` unrolls."""
    index = new_value(I64)
    with _region(f"scf.for {index} = {as_value(start)} to {as_value(stop)} step {as_value(step)} : i64"):
        yield index


def in_groups(count: Value, least: int, most: int) -> Iterator[list[Value]]:
    """A loop up to `count`, unrolled: `most` at a time, and then `least`, which may run past the end."""
    wide = (count + least - 1) // most * most if most > least else constant(0)
    for start, stop, size in [(constant(0), wide, most)] * (most > least) + [(wide, count, least)]:
        for first in loop(start, stop, size):
            yield [first + index for index in range(size)]


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with _region(f"scf.if {condition}"):
        yield


@contextmanager
def while_(condition: Callable[[], Value]) -> Iterator[None]:
    with _region("scf.while : () -> ()"):
        statement(f"scf.condition({condition()})")
    with _region("do"):
        yield
        statement("scf.yield")


def opaque(pointer: Value) -> Value:
    """The same pointer. LLVM cannot derive it from another, nor tell what else writes there."""
    return operation(f'llvm.inline_asm "", "=r,0" {pointer} : ({POINTER}) -> {POINTER}', POINTER)


def stack_memory(size: int) -> Value:
    text = generic("llvm.alloca", [constant(size)], POINTER, "alignment = 64 : i64, elem_type = i8")
    return entry_operation(text, POINTER)


def constant_words(words: tuple[int, ...]) -> Value:
    """The address of a table of 32-bit words, which the module holds once."""
    library = LIBRARY.get()
    if words not in library.symbols:
        library.symbols[words] = (symbol := f"table_{len(library.symbols)}"), None
        content, type = f"dense<{list(words)}> : tensor<{len(words)}xi32>", f"!llvm.array<{len(words)} x i32>"
        library.definitions.append(f"llvm.mlir.global internal constant @{symbol}({content}) : {type}")
    return operation(f"llvm.mlir.addressof @{library.symbols[words][0]} : {POINTER}", POINTER)


class Variable:
    """A mutable value. LLVM keeps it in a register."""

    def __init__(self, initial: Value | int) -> None:
        initial = as_value(initial)
        self._type = initial.type
        self._place = entry_operation(
            generic("llvm.alloca", [constant(1)], POINTER, f"elem_type = {self._type}"), POINTER
        )
        self.value = initial

    @property
    def value(self) -> Value:
        return self._place.load(self._type)

    @value.setter
    def value(self, new: Value | float) -> None:
        self._place.store(as_value(new, self._type))


def atomic_load(place: Value) -> Value:
    return operation(generic("llvm.load", [place], I64, f"alignment = 8 : i64, ordering = {_ACQUIRE}"), I64)


def atomic_update(kind: str, place: Value, value: Value) -> None:
    operation(f"llvm.atomicrmw {kind} {place}, {value} acq_rel : {POINTER}, i64", I64)


def compare_and_swap(place: Value, expected: Value, new: Value) -> Value:
    """Whether the swap happened."""
    pair = Type("!llvm.struct<(i64, i1)>")
    result = operation(f"llvm.cmpxchg {place}, {expected}, {new} acq_rel acquire : {POINTER}, i64", pair)
    return operation(f"llvm.extractvalue {result}[1] : {pair}", I1)


def prefetch(place: Value, level: int = 2) -> None:
    """Start reading a line into the cache of that level. Any address is safe."""
    properties = f"cache = 1 : i32, hint = {4 - level} : i32, rw = 0 : i32"
    statement(generic("llvm.intr.prefetch", [place], "()", properties))


def prefetch_range(place: Value, size: Value | int) -> None:
    for at in loop(0, size, LINE):
        prefetch(place + at)
