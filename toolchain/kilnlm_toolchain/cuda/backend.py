"""The CUDA backend, as `kilnlm_toolchain.backend.Backend`."""

from kilnlm_runtime.manifest import Plan
from kilnlm_toolchain import entry_points
from kilnlm_toolchain.backend import Emitted, ModuleSpec, Parameter
from kilnlm_toolchain.cuda import module, nvrtc, source
from kilnlm_toolchain.cuda.formats import FORMATS
from kilnlm_toolchain.cuda.program import Program
from kilnlm_toolchain.cuda.settings import candidates
from kilnlm_toolchain.cuda.weights import WeightLayout
from kilnlm_toolchain.schedule import ROWS, shape_of
from kilnlm_toolchain.step import Step
from kilnlm_toolchain.tensors import WeightSource

__all__ = ["ARCHIVE", "NATIVE_TYPES", "candidates", "emit", "parameters"]

ARCHIVE = "model-cuda.irpa"
NATIVE_TYPES = frozenset(FORMATS)
_FUNCTIONS = ("new_lean_state", *entry_points.STEP_FUNCTIONS)


def parameters(step: Step, source: WeightSource) -> list[Parameter]:
    return [WeightLayout(step).parameter(source)]


def emit(spec: ModuleSpec) -> Emitted:
    program = Program(spec)
    functions = (*_FUNCTIONS, *["sample"] * program.persistent)
    public, names = entry_points.public_functions(spec, program.table.chunk, functions)
    executable = module.executable(compile_kernels(program), source.kernels(program))
    mlir = "\n".join([public, module.functions(program), executable])
    return Emitted(mlir, spec.target.flags, _plan(program, names))


def compile_kernels(program: Program) -> str:
    headers = {"constants.h": source.constants_header(program)}
    return nvrtc.compile_to_ptx(source.main_source(program), headers, program.gpu)


def _plan(program: Program, names: tuple[str, ...]) -> Plan:
    step = program.spec.step
    return Plan(
        entry_points=names,
        chunk=program.table.chunk,
        scratch_bytes=program.state.scratch_bytes + program.gemm_scratch_bytes,
        slot_bytes=step.context * program.state.position_bytes,
        dispatches_per_step=1 if program.persistent else len(step.ops),
        tasks_per_step=sum(program.kind(index, "1").tasks for index in range(len(step.ops))),
        choices={
            str(shape_of(op, m)): knobs.shown(m)
            for m in ROWS
            for index, op in enumerate(step.ops)
            if (knobs := program.kind(index, m).knobs)
        },
        options={"shared_bytes": program.gpu.shared_bytes, "driver_version": program.gpu.driver_version},
    )
