"""Trace torch functions with iree-turbine, each distinct one once, and write MLIR that calls them."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from iree.compiler.ir import StringAttr
from iree.turbine import aot

from kilnlm_toolchain.module.mlir_text import Body

_DTYPES = {"i32": torch.int32, "f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
# What stands for each dynamic size in a trace. They differ, so that no two are taken for one.
_EXAMPLE_SIZES = {"rows": 5, "places": 7, "granules": 11}


@dataclass(frozen=True)
class Type:
    element: str
    shape: tuple[int | str, ...]  # a dynamic size has a name

    def __str__(self) -> str:
        return f"tensor<{'x'.join(self._sizes)}x{self.element}>"

    @property
    def torch(self) -> str:
        element = "si32" if self.element == "i32" else self.element
        return f"!torch.vtensor<[{','.join(self._sizes)}],{element}>"

    @property
    def _sizes(self) -> list[str]:
        return ["?" if isinstance(size, str) else str(size) for size in self.shape]


@dataclass(frozen=True)
class Value:
    name: str
    type: Type


@dataclass
class Tracer:
    """Layers that are alike share their functions, so tracing takes as long for 80 layers as for one."""

    functions: list[str] = field(default_factory=list)
    body: Body = field(default_factory=Body)  # of the function being written
    _symbols: dict[object, str] = field(default_factory=dict)

    def define(self, text: str, type: Type) -> Value:
        return Value(self.body.define(text), type)

    def call(
        self,
        function: Callable,
        arguments: Sequence[Value | None],
        results: list[Type],
        name: str = "",
        **constants: object,
    ) -> list[Value]:
        types = tuple(argument.type if argument else None for argument in arguments)
        key = (function, types, tuple(constants.items()))
        if key not in self._symbols:
            self._symbols[key] = f"{name or function.__name__}_{len(self._symbols)}"
            self.functions.append(_trace(self._symbols[key], function, types, constants))
        given = [
            self.define(f"torch_c.from_builtin_tensor {x.name} : {x.type} -> {x.type.torch}", x.type)
            for x in arguments
            if x
        ]
        signature = f"({', '.join(x.type.torch for x in given)}) -> ({', '.join(t.torch for t in results)})"
        call = f"func.call @{self._symbols[key]}({', '.join(x.name for x in given)}) : {signature}"
        return [
            self.define(f"torch_c.to_builtin_tensor {name} : {type.torch} -> {type}", type)
            for name, type in zip(self.body.define_all(call, len(results)), results, strict=True)
        ]

    def finish(self, name: str, arguments: list[Value], results: list[Value]) -> None:
        """Make the lines so far the body of a function."""
        given, made = ({value.name: value.type for value in values} for values in (arguments, results))
        self.functions.append(self.body.private_function(name, given, made))
        self.body = Body()


def _trace(symbol: str, function: Callable, types: tuple[Type | None, ...], constants: dict) -> str:
    def traced(_: torch.nn.Module, tensors: list[torch.Tensor]) -> object:
        remaining = iter(tensors)
        return function(*(type and next(remaining) for type in types), **constants)

    present, sizes = (
        [type for type in types if type],
        {name: torch.export.Dim(name) for name in _EXAMPLE_SIZES},
    )
    examples = [
        torch.empty(
            [_EXAMPLE_SIZES[size] if isinstance(size, str) else size for size in type.shape],
            dtype=_DTYPES[type.element],
            device="meta",
        )
        for type in present
    ]
    dynamic = [
        {axis: sizes[size] for axis, size in enumerate(t.shape) if isinstance(size, str)} for t in present
    ]
    programs = aot.FxProgramsBuilder(torch.nn.Module())
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # torch's, about its own code
        programs.export_program(traced, name=symbol, args=(examples,), dynamic_shapes=[dynamic], strict=False)
        # The ranges that torch would state for dynamic sizes leave out 1.
        exported = aot.export(programs, import_symbolic_shape_expressions=False)
    (imported,) = exported.mlir_module.regions[0].blocks[0]
    imported.attributes["sym_visibility"] = StringAttr.get("private", imported.context)
    return imported.operation.get_asm(use_local_scope=True)
