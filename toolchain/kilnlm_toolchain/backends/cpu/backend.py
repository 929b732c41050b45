"""The CPU backend: every call is one dispatch, whose workers go through the whole step together."""

from pathlib import Path

import msgspec

from kilnlm_runtime.bundle import abi
from kilnlm_runtime.bundle.manifest import EncoderPlan, Plan
from kilnlm_runtime.bundle.state import SequenceState
from kilnlm_runtime.bundle.versions import Versioned
from kilnlm_toolchain.backends.cpu.executable import executable
from kilnlm_toolchain.backends.cpu.formats import FORMATS, PANEL
from kilnlm_toolchain.backends.cpu.isa import isa_of
from kilnlm_toolchain.backends.cpu.kernels import decode, encode
from kilnlm_toolchain.backends.cpu.kernels.forward import projection_of
from kilnlm_toolchain.backends.cpu.kernels.tasks import COUNTER_BYTES
from kilnlm_toolchain.backends.cpu.language import Library
from kilnlm_toolchain.backends.cpu.machine import BATCH, MAX_ROW_TILE, SPARE_ROWS, Machine
from kilnlm_toolchain.backends.cpu.migrations import pack_points
from kilnlm_toolchain.backends.cpu.settings import candidates, knobs_for
from kilnlm_toolchain.backends.cpu.weights import PARAMETER, WeightLayout
from kilnlm_toolchain.backends.interface import FLOAT_TYPES, Emitted, ModuleSpec, Packed, Parameter
from kilnlm_toolchain.ir.schedule import ROWS, Rule, shape_of
from kilnlm_toolchain.ir.step import Attend, DeltaRule, Head, Op, Project, Scan, Step, linears
from kilnlm_toolchain.ir.tensors import WeightSource
from kilnlm_toolchain.module.entry_points import STOP, encoder_entry_functions, entry_functions
from kilnlm_toolchain.module.mlir_text import fill

__all__ = ["ARCHIVE", "LAYOUT", "NATIVE_TYPES", "candidates", "emit", "parameters"]

ARCHIVE = "model.irpa"
LAYOUT = Versioned[Packed]("CPU weight layout", (pack_points,))
NATIVE_TYPES = frozenset(FORMATS)
# Nothing is worth hoisting, and the new globals make IREE walk the kernels many more times.
_NO_HOISTING = "--iree-opt-const-expr-hoisting=false"
_WRITTEN = ("counters", "state", "out", "taken")


def parameters(step: Step, source: WeightSource) -> list[Parameter]:
    return [WeightLayout(step).parameter(source)]


def emit(spec: ModuleSpec) -> Emitted:
    step, rules = spec.step, spec.schedule.get("cpu", ())
    weights = WeightLayout(step)
    machine = Machine(step, isa_of(spec.target), spec.seq)
    if step.encodes:
        return _emit_encoder(spec, weights, machine, rules)
    run, bindings = decode.Decode(step, weights.offsets, rules).run, decode.BINDINGS
    ngrams = dict.fromkeys(("ngrams_global", "load_ngrams", "ngrams", "ngrams_type"), "")
    if step.ngrams:
        bindings, table = ("ngrams", *bindings), f"tensor<{step.ngrams.size}xi8>"
        named = f'#flow.parameter.named<"{abi.PARAMETER_SCOPE}"::"{abi.NGRAM_PARAMETER}">'
        ngrams = {
            "ngrams_global": f"util.global private @ngrams = {named} : {table}",
            "load_ngrams": f"%ngrams = util.global.load @ngrams : {table}",
            "ngrams": "%ngrams, ",
            "ngrams_type": f"{table}, ",
        }
    kernels = executable(Library(machine), run, bindings, _WRITTEN, decode.CONSTANTS)
    public, entry_points = entry_functions(spec, machine.state, machine.chunk, BATCH)
    shared_end = machine.scratch_start + machine.shared_bytes
    module = _filled("module.mlir", weights, machine, stop=STOP, shared_end=shared_end, **ngrams)
    plan = Plan(
        entry_points,
        machine.chunk,
        scratch_bytes=machine.scratch_start + machine.shared_bytes + machine.private_bytes,
        slot_bytes=machine.state.bytes(spec.slot_context, rows=spec.slot_context),
        dispatches_per_step=1,
        tasks_per_step=1 + sum(_decoding_tasks(op, machine, rules) for op in step.ops),
        choices=_choices(step, machine, rules),
        options={"scratch_bytes_per_thread": machine.private_bytes},
        convention=abi.CONVENTION,
        batch=BATCH,
        state=machine.state,
        details_at=machine.details if step.given_width else 0,
    )
    return Emitted("\n".join([kernels, module, public]), (*spec.target.flags, _NO_HOISTING), plan)


def _emit_encoder(
    spec: ModuleSpec, weights: WeightLayout, machine: Machine, rules: tuple[Rule, ...]
) -> Emitted:
    step, row_bytes = spec.step, machine.shared_bytes
    # Weights that are rounded for each tile need tall ones.
    rounded = [type for type in FLOAT_TYPES if machine.form(type) == "halves"]
    rules = (*(Rule(format=type, use={"row_tile": MAX_ROW_TILE}) for type in rounded), *rules)
    run = encode.Encode(step, weights.offsets, rules).run
    kernels = executable(Library(machine), run, encode.BINDINGS, _WRITTEN, encode.CONSTANTS)
    sizes = {"width": step.width, "spare_rows": SPARE_ROWS, "row_bytes": row_bytes}
    module = _filled("encoder.mlir", weights, machine, **sizes)
    plan = Plan(
        abi.ENCODER_ENTRY_POINTS,
        machine.chunk,
        scratch_bytes=machine.private_bytes + (abi.ENCODER_ROWS + SPARE_ROWS) * row_bytes,
        slot_bytes=0,
        dispatches_per_step=1,
        tasks_per_step=0,
        choices=_choices(step, machine, rules),
        options={"scratch_bytes_per_thread": machine.private_bytes},
        convention=abi.CONVENTION,
        batch=machine.chunk,
        state=SequenceState(1, ()),
        encoder=EncoderPlan(len(step.ops), row_bytes, max(step.table_rows("segment"), 1)),
    )
    text = "\n".join([kernels, module, encoder_entry_functions(spec, machine.chunk)])
    return Emitted(text, (*spec.target.flags, _NO_HOISTING), plan)


def _filled(template: str, weights: WeightLayout, machine: Machine, **values: object) -> str:
    return fill(
        Path(__file__).with_name(template),
        scope=abi.PARAMETER_SCOPE,
        parameter=PARAMETER,
        weights=f"tensor<{weights.size}xi8>",
        counters=f"tensor<{COUNTER_BYTES // 4}xi32>",
        private_bytes=machine.private_bytes,
        **values,
    )


def _choices(step: Step, machine: Machine, rules: tuple[Rule, ...]) -> dict[str, dict[str, int | str]]:
    shapes = dict.fromkeys(shape_of(op, rows) for op in step.all_ops if linears(op) for rows in ROWS)
    return {str(shape): msgspec.structs.asdict(knobs_for(shape, machine.isa, rules)) for shape in shapes}


def _decoding_tasks(op: Op, machine: Machine, rules: tuple[Rule, ...]) -> int:
    if isinstance(op, Project | Head):
        projection = projection_of(op, machine, rules)
        return -(-projection.panels * PANEL // projection.knobs[0].tile)
    if isinstance(op, DeltaRule | Scan):
        return op.decays.width
    return op.kv_heads if isinstance(op, Attend) else 1
