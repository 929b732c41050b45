"""Write the C++ that is particular to a model: constants, the table, and the step kernels."""

from dataclasses import dataclass

from kilnlm_runtime.bundle import abi
from kilnlm_runtime.bundle.state import HEADER_BYTES, UNIT
from kilnlm_toolchain.backends.cuda.gpu import KIB, MAX_BLOCKS, THREADS, WARPS
from kilnlm_toolchain.backends.cuda.kind import Constants, Kind
from kilnlm_toolchain.backends.cuda.memory import GROUP_ROWS, MAX_ATTENTION_SPLITS, grouped_rows
from kilnlm_toolchain.backends.cuda.program import Program
from kilnlm_toolchain.backends.cuda.weights import ALIGNMENT
from kilnlm_toolchain.ir.paging import ELEMENT_BYTES
from kilnlm_toolchain.ir.schedule import FEW_ROWS, ROWS, Rows
from kilnlm_toolchain.ir.step import CLAMPED_LIMIT, CLAMPED_SLOPE, L2_EPSILON, Attend, Multiply, Op, Recurrent
from kilnlm_toolchain.module.entry_points import Output


@dataclass(frozen=True)
class Kernel:
    name: str
    threads: int
    shared_bytes: int
    bindings: str  # a letter for each: r is read, and w written too
    constants: int


STEP_KERNELS: dict[Rows, str] = {"1": "step_one", "2-8": "step_few", "9+": "step_many"}
_LOAD_THREADS = 512
_PLACED_OP_BYTES = 88
_CONSTANT_MEMORY_BYTES = 64 * KIB
# Those of kernels/calls.cuh.
_CALL_KERNELS = [
    Kernel("clear_state", THREADS, 0, "w", 1),
    Kernel("count_multiprocessors", THREADS, 0, "w", 0),
    Kernel("load_call", _LOAD_THREADS, 0, "rrrww", 8),
    Kernel("report", THREADS, 0, "rrww", 1),
]


def kernels(program: Program) -> list[Kernel]:
    gpu = program.gpu
    steps = (
        Kernel(name, gpu.step_threads(m), gpu.shared_bytes, "rrrww", 5) for m, name in STEP_KERNELS.items()
    )
    return [*_CALL_KERNELS, *steps]


def constants_header(program: Program) -> str:
    step, state, gpu, head = program.spec.step, program.state, program.gpu, program.table.ops[-1]
    tokens = ("STOP_TOKENS", "NO_TOKEN", "NOT_FINITE", "TIMED_OUT", "BAD_ROW", "COLDEST", "ARITHMETIC_SHIFT")
    values: Constants = {
        **{name: getattr(abi, name) for name in tokens},
        **{output.name: output.value for output in Output},
        **{arithmetic.name: arithmetic.value for arithmetic in abi.Arithmetic},
        "SAMPLING_FIELDS": len(abi.SamplingField),
        "FEW_ROWS": FEW_ROWS,
        "WARPS": WARPS,
        "LOAD_THREADS": _LOAD_THREADS,
        "MAX_BLOCKS": MAX_BLOCKS,
        "MAX_ATTENTION_SPLITS": MAX_ATTENTION_SPLITS,
        "GPU_BLOCKS": gpu.blocks,
        "MAX_MULTIPROCESSOR_ID": 512,
        "WARPGROUPS": gpu.warpgroups,
        "SHARED_BYTES": gpu.shared_bytes,
        "INPUT_RING_BYTES": (96 if gpu.roomy else 32) * KIB,
        "ALIGNMENT": ALIGNMENT,
        "PLACED_OP_BYTES": _PLACED_OP_BYTES,
        "HEADER_BYTES": HEADER_BYTES,
        "UNIT": UNIT,
        "PAGE": state.sequence.page_positions,
        "CACHES": len(state.sequence.caches),
        "RECURRENT_CACHE": len(state.sequence.caches) - 1 if state.sequence.recurrent else -1,
        "CACHE_BYTES": ELEMENT_BYTES[step.cache_type],
        "CONTEXT": step.context,
        "CHUNK": program.table.chunk,
        "SEGMENT_ROWS": program.segment_rows,
        "GROUP_ROWS": GROUP_ROWS,
        "GROUPED_ROWS": grouped_rows(step, program.table.chunk),
        "CLAMPED_SLOPE": CLAMPED_SLOPE,
        "CLAMPED_LIMIT": CLAMPED_LIMIT,
        "L2_EPSILON": L2_EPSILON,
        "OPS": len(step.ops),
        "VOCAB": step.vocab,
        "TOKEN_IDS": step.token_ids,
        "PADDED_VOCAB": state.padded_vocab,
        "WIDTH": step.width,
        "STREAM": _offset(head.reads[0], state.places["activations"]),
        "HEAD_NORM": _offset(head.vectors[0]),
        "HEAD_EPSILON": float(step.head.norm.epsilon),
        "SPLITS_BYTES": state.splits_bytes,
        **{f"{name.upper()}_AT": f"{place}ull" for name, place in state.places.items()},
    }
    units = "".join(f"{state.sequence.page_units(cache)}, " for cache in state.sequence.caches)
    lines = [_definition(name, value) for name, value in values.items()]
    return "\n".join(["#pragma once", *lines, f"__device__ const unsigned PAGE_UNITS[] = {{{units}0}};", ""])


def main_source(program: Program) -> str:
    # Constant memory is faster, but too small for a very deep model's table.
    fits = len(program.kind_of) * _PLACED_OP_BYTES <= _CONSTANT_MEMORY_BYTES
    table = (
        f"{'__constant__' if fits else '__device__ const'} PlacedOp TABLE[] = {{\n{_table_lines(program)}}};"
    )
    steps = (_step_kernel(program, m) for m in ROWS)
    return "\n".join(['#include "calls.cuh"', '#include "step.cuh"', table, *steps])


def _definition(name: str, value: int | float | str | Constants) -> str:
    if isinstance(value, dict):
        return f"struct {name} {{ {' '.join(_definition(*item) for item in value.items())} }};"
    if not name.isupper():
        return f"using {name} = {value};"
    text = (
        f"{value!r}f"
        if isinstance(value, float)
        else str(value).lower()
        if isinstance(value, bool)
        else value
    )
    return f"static constexpr auto {name} = {text};"


def _offset(place: int | None, base: int = 0) -> str:
    return "ABSENT" if place is None else str((base + place) // ALIGNMENT)


def _table_lines(program: Program) -> str:
    def offsets(places: tuple[int | None, ...], base: int = 0) -> str:
        return "{" + ", ".join(_offset(place, base) for place in places) + "}"

    lines, first_task, base = [], 0, program.state.places["activations"]
    for index, placed in enumerate(program.table.ops):
        places = [offsets(placed.reads, base), offsets(placed.writes, base)]
        places += map(offsets, (placed.matrices, placed.biases, placed.vectors))
        lines.append(
            [
                program.kind_of[index],
                int(placed.waits),
                first_task,
                *places,
                *_last_fields(program, placed.op),
            ]
        )
        first_task += program.kind(index, "1").tasks
    lines.append([program.kind_of[-1], 1, first_task])  # the choice
    return "".join(f"  {{{', '.join(map(str, line))}}},\n" for line in lines)


def _last_fields(program: Program, op: Op) -> list[int]:
    if not isinstance(op, Attend | Recurrent):
        return [0, op.start] if isinstance(op, Multiply) else []
    sequence = program.state.sequence
    cache, before = sequence.locate(op.layer)
    if not isinstance(op, Attend):
        return [cache, 0, sequence.page_units(sequence.caches[cache]), before]
    return [cache, op.window, sequence.page_units(sequence.caches[cache]), before * sequence.page_positions]


def _step_kernel(program: Program, m: Rows) -> str:
    def stages(kind: Kind, op: str) -> str:
        named = (each.partition(".") for each in kind.stages)
        types = (
            f"{stage}<{op}{'::' * bool(inner)}{inner}>" if kind.constants else stage
            for stage, _, inner in named
        )
        return f"Stages<{', '.join(types)}>"

    name, rows = STEP_KERNELS[m], {"1": "1", "2-8": "FEW_ROWS", "9+": "CHUNK"}[m]
    ops = {f"{name}_op{number}": kinds[m] for number, kinds in enumerate(program.kinds)}
    structs = "".join(f"{_definition(op, kind.constants)}\n" for op, kind in ops.items())
    kinds = ", ".join(stages(kind, op) for op, kind in ops.items())
    return f"{structs}STEP_KERNEL({name}, {program.gpu.step_threads(m)}, {rows}, {kinds})\n"
