"""Write the C++ that is particular to a model: constants, the table, and a kernel for each kind of op."""

from kilnlm_runtime import abi
from kilnlm_toolchain.cuda.gpu import MAX_BLOCKS, THREADS, WARPS
from kilnlm_toolchain.cuda.kinds import Constants, Kind, batch_rows
from kilnlm_toolchain.cuda.program import Kernel, Program
from kilnlm_toolchain.cuda.weights import ALIGNMENT
from kilnlm_toolchain.schedule import Rows
from kilnlm_toolchain.step import Attend

SUFFIXES: dict[Rows, str] = {"1": "one", "2-8": "few", "9+": "many"}
FLASH_THREADS, GEMM_THREADS, SAMPLE_THREADS = 128, 256, 1024
# Those of kernels/calls.cuh.
_CALL_KERNELS = [
    Kernel("open_state", THREADS, 0, "w", 3),
    Kernel("load_rows", THREADS, 0, "rw", 4),
    Kernel("load_stop", THREADS, 0, "rw", 0),
    Kernel("report_tokens", THREADS, 0, "rw", 3),
    *(Kernel(f"report_{name}", THREADS, 0, "rw", 0) for name in ("steps", "residual", "clocks")),
]


def constants_header(program: Program) -> str:
    step, state = program.spec.step, program.state
    values = {
        **{n: getattr(abi, n) for n in ("MAX_BATCH", "STOP_TOKENS", "NO_TOKEN", "NOT_FINITE", "TIMED_OUT")},
        "WARPS": WARPS,
        "SAMPLE_THREADS": SAMPLE_THREADS,
        "SAMPLING_FIELDS": len(abi.SamplingField),
        "VOCAB": step.vocab,
        "MAX_BLOCKS": MAX_BLOCKS,
        "MAX_MULTIPROCESSOR_ID": 512,
        "SHARED_BYTES": program.gpu.shared_bytes,
        "ALIGNMENT": ALIGNMENT,
        "CHUNK": program.table.chunk,
        "OPS": len(step.ops),
        "LAYERS": len(step.attentions),
        "WIDTH": step.width,
        "RESIDUAL": (state.activations_at + program.table.records[0].writes[0]) // ALIGNMENT,
        "CACHE_BYTES": state.cache_bytes,
    }
    places = (
        "rows_at",
        "clocks_at",
        "winners_at",
        "splits_at",
        "splits_bytes",
        "activations_at",
        "position_bytes",
        "scratch_bytes",
    )
    lines = [f"constexpr int {name} = {value};" for name, value in values.items()]
    lines += [f"constexpr long long {name.upper()} = {getattr(state, name)};" for name in places]
    return "\n".join(["#pragma once", *lines, f"constexpr float COLDEST = {abi.COLDEST}f;", ""])


def main_source(program: Program) -> str:
    parts = [f'#include "{name}.cuh"' for name in ("calls", "flash", "gemm", "sample", "step")]
    for number, kinds in enumerate(program.kinds):
        parts += [_struct(f"Op{number}_{SUFFIXES[m]}", kind.constants) for m, kind in kinds.items()]
    parts.append(f"__constant__ Record TABLE[] = {{\n{_records(program)}}};")
    return "\n".join(parts + [kernel.definition for kernel in kernels(program)]) + "\n"


def kernels(program: Program) -> list[Kernel]:
    found = [*_CALL_KERNELS, *_step_kernels(program, "1"), *_step_kernels(program, "2-8")]
    found.append(_sample_kernel(program))
    for number, kinds in enumerate(program.kinds):
        found += _many_row_kernels(number, kinds["9+"])
    return found


def _struct(name: str, constants: Constants) -> str:
    def member(name: str, value: int | float | str) -> str:
        if not name.isupper():
            return f"using {name} = {value};"
        text = (
            f"{value!r}f"
            if isinstance(value, float)
            else str(value).lower()
            if value is True or value is False
            else value
        )
        return f"static constexpr auto {name} = {text};"

    return f"struct {name} {{ {' '.join(member(*item) for item in constants.items())} }};"


def _records(program: Program) -> str:
    def offsets(values: tuple[int | None, ...], base: int = 0) -> str:
        return "{" + ", ".join("ABSENT" if v is None else str((base + v) // ALIGNMENT) for v in values) + "}"

    lines, first_task, base = [], 0, program.state.activations_at
    for index, record in enumerate(program.table.records):
        fields = [program.kind_of[index], int(record.waits), first_task]
        places = [offsets(record.reads, base), offsets(record.writes, base)]
        places += map(offsets, (record.matrices, record.biases, record.vectors))
        attention = [record.op.layer, record.op.window] if isinstance(record.op, Attend) else []
        lines.append(f"  {{{', '.join(map(str, [*fields, *places, *attention]))}}},\n")
        first_task += program.kind(index, "1").tasks
    return "".join(lines)


def _kernel(
    name: str, threads: int, shared_bytes: int, parameters: str, body: str, blocks: int = 1
) -> Kernel:
    """`parameters` come after the weights and the state."""
    declared = f"const u8* weights, u8* state, {parameters}"
    definition = f"KERNEL({threads}, {blocks}) {name}({declared}) {{\n  {body}\n}}"
    bindings = "".join("r" if "const " in each else "w" for each in declared.split(",") if "*" in each)
    return Kernel(name, threads, shared_bytes, bindings, parameters.count("int "), definition)


def _step_kernels(program: Program, m: Rows) -> list[Kernel]:
    suffix, rows, size = SUFFIXES[m], batch_rows(m), (program.gpu.step_threads, program.gpu.shared_bytes)
    instances = [
        f"{kind[m].template}<Op{number}_{suffix}{f', {rows}' * (kind[m].template in ('Gemv', 'Attend'))}>"
        for number, kind in enumerate(program.kinds)
    ]
    names = ["first_op", "end_op", "first_step", "steps", "last_only"]
    step = f"run_steps<Kinds<{', '.join(instances)}>>(weights, state, TABLE, {', '.join(names)});"
    found = [_kernel(f"step_{suffix}", *size, ", ".join(f"int {name}" for name in names), step)]
    if m == "2-8":
        logits = (
            f"run_logits<Op{program.kind_of[-1]}_few>(weights, state, logits, TABLE[OPS - 1], skip, step);"
        )
        found.append(_kernel("logits_few", *size, "float* logits, int skip, int step", logits))
    return found


def _sample_kernel(program: Program) -> Kernel:
    shared_bytes = 256 + program.spec.step.vocab // 16
    parameters = "float* logits, const int* records, int words, int steps, int step"
    check = f"static_assert(sizeof(Choice::Shared) <= {shared_bytes})"
    call = "sample_row(state, logits, records, words, steps, step)"
    return _kernel("sample", SAMPLE_THREADS, shared_bytes, parameters, f"{check}; {call};")


def _many_row_kernels(number: int, kind: Kind) -> list[Kernel]:
    """Each takes its op's index, and does nothing if the call ends before that op."""
    op = f"Op{number}_many"

    def kernel(name: str, threads: int, shared: int, call: str, extra: str = "", blocks: int = 1) -> Kernel:
        body = f"run_op(weights, state, index, [&](Memory memory) {{ {call}; }});"
        return _kernel(f"{name}_{number}", threads, shared, extra + "int index", body, blocks)

    def fitted(name: str, threads: int, template: str, call: str, extra: str = "", blocks: int = 1) -> Kernel:
        check = f"static_assert({template} <= {kind.shared_bytes})"
        return kernel(name, threads, kind.shared_bytes, f"{check}; {call}", extra, blocks)

    def gemm(name: str, skip: str, sink: str, extra: str = "") -> Kernel:
        call = f"Gemm<{op}>::run(memory, TABLE[index], {skip}, {sink})"
        return fitted(name, GEMM_THREADS, f"Gemm<{op}>::BYTES", call, extra, blocks=2)

    if kind.template == "Gemm":
        prepare = kernel("prepare", THREADS, 4 * WARPS, f"prepare_inputs<{op}>(memory, TABLE[index])")
        if not kind.constants["HEAD"]:
            return [prepare, gemm("gemm", "0", f"ToActivation<{op}>{{}}")]
        to_logits = f"ToLogits<{op}>{{logits, skip, memory.control().failed != 0}}"
        return [
            prepare,
            gemm("gemm", "0", "ToWinners{memory.winners(0)}"),
            gemm("logits", "skip", to_logits, "float* logits, int skip, "),
        ]
    if kind.template not in ("Flash", "Attend"):
        return []  # the step kernel takes any number of rows
    store = kernel("store", THREADS, 0, f"store_heads<{op}>(memory, TABLE[index])")
    if kind.template == "Flash":
        call = f"Flash<{op}>().run(memory, TABLE[index])"
        return [store, fitted("attend", FLASH_THREADS, f"Flash<{op}>::BYTES", call)]
    call = f"attend_stored<{op}>(memory, TABLE[index])"
    return [store, fitted("attend", THREADS, f"WORK_AREA_AT + Mixer<{op}>::WORK_BYTES", call)]
