"""The Vulkan backend, as `kilnlm_toolchain.backends.interface.Backend`."""

import msgspec

from kilnlm_runtime.bundle import abi
from kilnlm_runtime.bundle.manifest import EncoderPlan, Plan
from kilnlm_runtime.bundle.versions import Versioned
from kilnlm_runtime.errors import ExportError, ScheduleError
from kilnlm_toolchain.backends.interface import Emitted, ModuleSpec, Packed, Parameter, require_kernels
from kilnlm_toolchain.backends.vulkan import module
from kilnlm_toolchain.backends.vulkan.formats import FORMATS
from kilnlm_toolchain.backends.vulkan.places import TURN
from kilnlm_toolchain.backends.vulkan.program import Program, Stage
from kilnlm_toolchain.backends.vulkan.weights import WeightLayout
from kilnlm_toolchain.ir.schedule import FEW_ROWS, Overrides, Shape
from kilnlm_toolchain.ir.step import Step
from kilnlm_toolchain.ir.tensors import WeightSource
from kilnlm_toolchain.module.compiler import compiler_version
from kilnlm_toolchain.module.entry_points import encoder_entry_functions, entry_functions

ARCHIVE = "model-vulkan.irpa"
LAYOUT = Versioned[Packed]("Vulkan weight layout")
NATIVE_TYPES = frozenset(FORMATS)
_ENCODER_ROWS = 4096  # in a call, for the best speed


def parameters(step: Step, source: WeightSource) -> list[Parameter]:
    return WeightLayout(step).parameters(source)


def candidates(shape: Shape) -> list[Overrides]:
    return []


def emit(spec: ModuleSpec) -> Emitted:
    require_kernels(spec.target, spec.step.all_ops)
    if tuple(map(int, (version := compiler_version()).split(".")[:2])) < (3, 14):
        raise ExportError(
            f"The vulkan target needs IREE 3.14, and {version} is installed. "
            'In kilnlm\'s folder, run: pip install ".[vulkan]"'
        )
    if spec.schedule.get("vulkan"):
        raise ScheduleError("The vulkan target has no settings. Remove its rules from the schedule.")
    program = Program(spec)
    if spec.step.encodes:
        public, plan = encoder_entry_functions(spec, program.chunk), _encoder_plan(program)
    else:
        public, names = entry_functions(spec, program.places.state, program.chunk, TURN)
        plan = _plan(program, tuple(name for name in names if name != "profile"))  # shaders have no clock
    return Emitted(
        "\n".join([public, module.functions(program), module.executables(program)]), spec.target.flags, plan
    )


def _plan(program: Program, names: tuple[str, ...]) -> Plan:
    spec, places = program.spec, program.places
    stages = {Stage.BEGIN, Stage.END, *range(2 * len(spec.step.ops))}
    one_row = [entry.launch for entry in program.entries if entry.modes & 1 and entry.stage in stages]
    return Plan(
        entry_points=names,
        chunk=program.chunk,
        scratch_bytes=program.scratch_at + program.chunk * places.row_bytes,
        slot_bytes=places.state.bytes(spec.slot_context, rows=spec.slot_context),
        dispatches_per_step=len(one_row),
        tasks_per_step=sum(launch.y * launch.z for launch in one_row),
        choices={},
        options={"largest_parameter": max(places.weights.sizes)},
        convention=abi.CONVENTION,
        batch=TURN,
        state=places.state,
        answer_rows=FEW_ROWS,
        details_at=program.details_at if spec.step.given_width else 0,
    )


def _encoder_plan(program: Program) -> Plan:
    step, row_bytes = program.spec.step, program.places.row_bytes
    return msgspec.structs.replace(
        _plan(program, abi.ENCODER_ENTRY_POINTS),
        scratch_bytes=_ENCODER_ROWS * row_bytes,
        dispatches_per_step=sum(entry.modes >> 3 & 1 for entry in program.entries),
        tasks_per_step=0,
        batch=program.chunk,
        answer_rows=0,
        encoder=EncoderPlan(len(step.ops), row_bytes, step.table_rows("segment") or 1, _ENCODER_ROWS),
    )
