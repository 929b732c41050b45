"""Wraps a kernel as the dispatch `@kernels::@forward`, which `@workers` threads run together."""

from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path

from kilnlm_runtime.bundle import abi
from kilnlm_toolchain.backends.cpu.language import Library
from kilnlm_toolchain.backends.cpu.values import I64, Value
from kilnlm_toolchain.module.mlir_text import fill


def executable(
    library: Library,
    run: Callable[..., None],
    bindings: Sequence[str],
    written: Collection[str],
    constants: Sequence[str],
) -> str:
    """`run` takes the bindings, the constants, the worker and their count. It needs an `out`."""
    names = (*bindings, *constants, "worker", "workers")
    with library.writing():
        symbol, _ = library.define(run, [Value(name, I64) for name in names])
    buffers = (f"#hal.pipeline.binding<storage_buffer{', ReadOnly' * (b not in written)}>" for b in bindings)
    return fill(
        Path(__file__).with_suffix(".mlir"),
        kernels="\n".join(library.definitions),
        entry=_entry(bindings, constants),
        run=symbol,
        arguments=", ".join(f"%{name}" for name in names),
        parameters=", ".join(f"%{name}: i64" for name in names),
        types=", ".join(["i64"] * len(names)),
        layout=f"#hal.pipeline.layout<constants = {len(constants)}, bindings = [{', '.join(buffers)}]>",
        max_threads=abi.MAX_THREADS,
    )


def _entry(bindings: Iterable[str], constants: Iterable[str]) -> str:
    """The dispatch's body: name its bindings' addresses and its constants, all as i64."""
    lines = ["%c0 = arith.constant 0 : index"]
    for index, name in enumerate(bindings):
        place = f"layout(#layout) binding({index}) offset(%c0)"
        lines += [
            f"%{name}_memref = hal.interface.binding.subspan {place} : memref<1xi8>",
            f"%{name}_index = memref.extract_aligned_pointer_as_index %{name}_memref : memref<1xi8> -> index",
            f"%{name} = arith.index_cast %{name}_index : index to i64",
        ]
    for index, name in enumerate(constants):
        lines += [
            f"%{name}_i32 = hal.interface.constant.load layout(#layout) ordinal({index}) : i32",
            f"%{name} = arith.extsi %{name}_i32 : i32 to i64",
        ]
    for name, query in (("worker", "id"), ("workers", "count")):
        lines += [
            f"%{name}_index = hal.interface.workgroup.{query}[0] : index",
            f"%{name} = arith.index_cast %{name}_index : index to i64",
        ]
    return "\n      ".join(lines)
