"""The CPU backend: every call is one dispatch, whose workers go through the whole step together."""

from pathlib import Path
from string import Template

import msgspec

from kilnlm_runtime import abi
from kilnlm_runtime.manifest import Plan
from kilnlm_toolchain.backend import Emitted, ModuleSpec, Parameter
from kilnlm_toolchain.cpu.formats import FORMATS, PANEL
from kilnlm_toolchain.cpu.isa import isa_of
from kilnlm_toolchain.cpu.kernels.forward import BINDINGS, CONSTANTS, PARAMETERS, Forward, projection_of
from kilnlm_toolchain.cpu.kernels.frame import Output
from kilnlm_toolchain.cpu.kernels.tasks import COUNTER_BYTES
from kilnlm_toolchain.cpu.language import Library
from kilnlm_toolchain.cpu.machine import Machine
from kilnlm_toolchain.cpu.settings import candidates, knobs_for
from kilnlm_toolchain.cpu.values import I64, Value
from kilnlm_toolchain.cpu.weights import PARAMETER, WeightLayout, padded
from kilnlm_toolchain.entry_points import STEP_FUNCTIONS, STOP, public_functions
from kilnlm_toolchain.schedule import ROWS, shape_of
from kilnlm_toolchain.step import Attend, Head, Op, Project, Step, linears
from kilnlm_toolchain.tensors import WeightSource

__all__ = ["ARCHIVE", "NATIVE_TYPES", "candidates", "emit", "parameters"]

ARCHIVE = "model.irpa"
NATIVE_TYPES = frozenset(FORMATS)
_READ_ONLY = ("weights", "rows", "stop", "records")


def parameters(step: Step, source: WeightSource) -> list[Parameter]:
    return [WeightLayout(step).parameter(source)]


def emit(spec: ModuleSpec) -> Emitted:
    step, rules = spec.step, spec.schedule.cpu
    weights = WeightLayout(step)
    machine = Machine(step, isa_of(spec.target), spec.seq)
    library = Library(machine)
    with library.writing():
        run = Forward(step, weights.offsets, rules).run
        symbol, _ = library.define(run, [Value(name, I64) for name in PARAMETERS])

    public, entry_points = public_functions(spec, machine.chunk, (*STEP_FUNCTIONS, "sample"))
    slot_bytes = padded(step.context) * machine.position_bytes
    module = Template(Path(__file__).with_name("module.mlir").read_text()).substitute(
        {output.name.lower(): output.value for output in Output},
        kernels="\n".join(library.definitions),
        entry=_entry(),
        run=symbol,
        arguments=", ".join(f"%{name}" for name in PARAMETERS),
        parameters=", ".join(f"%{name}: i64" for name in PARAMETERS),
        types=", ".join(["i64"] * len(PARAMETERS)),
        layout=_layout(),
        scope=abi.PARAMETER_SCOPE,
        parameter=PARAMETER,
        weights=f"tensor<{weights.size}xi8>",
        counters=f"tensor<{COUNTER_BYTES // 4}xi32>",
        stop=STOP,
        max_threads=abi.MAX_THREADS,
        max_batch=abi.MAX_BATCH,
        chunk=machine.chunk,
        shared_bytes=machine.shared_bytes,
        private_bytes=machine.private_bytes,
        slot_bytes=slot_bytes,
        capacity=padded(step.context),
        seq=spec.seq,
        seq_capacity=padded(spec.seq),
        seq_bytes=padded(spec.seq) * machine.position_bytes,
        vocab=step.vocab,
        width=step.width,
        ops=len(step.ops),
    )
    shapes = dict.fromkeys(shape_of(op, rows) for op in step.ops if linears(op) for rows in ROWS)
    plan = Plan(
        entry_points,
        machine.chunk,
        scratch_bytes=machine.shared_bytes + machine.private_bytes,
        slot_bytes=slot_bytes,
        dispatches_per_step=1,
        tasks_per_step=1 + sum(_decoding_tasks(op, spec) for op in step.ops),
        choices={
            str(shape): msgspec.structs.asdict(knobs_for(shape, machine.isa, rules)) for shape in shapes
        },
        options={"scratch_bytes_per_thread": machine.private_bytes},
    )
    return Emitted(module + public, spec.target.flags, plan)


def _decoding_tasks(op: Op, spec: ModuleSpec) -> int:
    if isinstance(op, Project | Head):
        projection = projection_of(op, isa_of(spec.target), spec.schedule.cpu)
        return -(-projection.panels * PANEL // projection.knobs[0].tile)
    return op.kv_heads if isinstance(op, Attend) else 1


def _layout() -> str:
    bindings = (f"#hal.pipeline.binding<storage_buffer{', ReadOnly' * (b in _READ_ONLY)}>" for b in BINDINGS)
    return f"#hal.pipeline.layout<constants = {len(CONSTANTS)}, bindings = [{', '.join(bindings)}]>"


def _entry() -> str:
    """The dispatch's body: name its bindings' addresses and its constants, all as i64."""
    lines = ["%c0 = arith.constant 0 : index"]
    for index, name in enumerate(BINDINGS):
        place = f"layout(#layout) binding({index}) offset(%c0)"
        lines += [
            f"%{name}_memref = hal.interface.binding.subspan {place} : memref<1xi8>",
            f"%{name}_index = memref.extract_aligned_pointer_as_index %{name}_memref : memref<1xi8> -> index",
            f"%{name} = arith.index_cast %{name}_index : index to i64",
        ]
    for index, name in enumerate(CONSTANTS):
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
