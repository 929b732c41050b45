"""The stock backend, for any device. The archive holds each tensor as it is, under its GGUF name."""

import functools
from pathlib import Path

import msgspec

from kilnlm_runtime.bundle import abi
from kilnlm_runtime.bundle.manifest import Plan
from kilnlm_runtime.bundle.state import SequenceState
from kilnlm_runtime.bundle.versions import Versioned
from kilnlm_runtime.errors import UnsupportedModelError
from kilnlm_toolchain.backends.interface import Emitted, ModuleSpec, Packed, Parameter
from kilnlm_toolchain.ir.paging import Paging, scratch_start
from kilnlm_toolchain.ir.schedule import Overrides, Shape
from kilnlm_toolchain.ir.step import Index, LookUp, Recurrent, Scan, Step
from kilnlm_toolchain.ir.tensors import Weight, WeightSource, row_blocks
from kilnlm_toolchain.module.entry_points import ROWS, STATE, STOP, entry_functions
from kilnlm_toolchain.module.mlir_text import fill

ARCHIVE = "model.irpa"
LAYOUT = Versioned[Packed]("stock weight layout")
NATIVE_TYPES = frozenset({"F32", "F16", "BF16"})
_CHUNK, _BATCH = 256, 64
_PAGING = Paging(256)
_HERE = Path(__file__).parent
_VIEW = "!hal.buffer_view"
_UNTRACEABLE = {Index: "sparse attention", LookUp: "hashed n-grams", Scan: "Mamba-2"}
# Hoisting would widen every matrix to f32 at load, and keep both copies.
_FLAGS = ("--iree-input-type=torch", "--iree-opt-const-expr-hoisting=false")


def parameters(step: Step, source: WeightSource) -> list[Parameter]:
    _require_definitions(step)

    def parameter(tensor: Weight) -> Parameter:
        blocks = (source.read(tensor.name, *rows) for rows in row_blocks(tensor))
        return Parameter(tensor.name, tensor.size, blocks)

    return [parameter(tensor) for tensor in step.tensors]


def _require_definitions(step: Step) -> None:
    lacking = [words for kind, words in _UNTRACEABLE.items() if any(isinstance(op, kind) for op in step.ops)]
    lacking += ["images"] * bool(step.given_width) + ["a head for drafts"] * bool(step.draft)
    if lacking:
        raise UnsupportedModelError(f"The stock kernels lack {', '.join(lacking)}. Drop --kernels stock.")


def candidates(shape: Shape) -> list[Overrides]:
    return []


def emit(spec: ModuleSpec) -> Emitted:
    step, chunk = spec.step, max(_CHUNK, spec.seq)
    if any(isinstance(op, Recurrent) for op in step.ops):
        # The whole state is seen as one type. Each row of a call holds a copy of its slot's recurrent state.
        step, chunk = msgspec.structs.replace(step, cache_type="f32"), max(_BATCH, spec.seq)
    state = _PAGING.state(step.ops, step.cache_type)
    traced, cache_type, granule = _traced(step, state, max(step.context, spec.seq), chunk)
    paging_bytes = scratch_start(state, step.context)
    logits = f"tensor<?x{step.vocab}xf32>"
    values = {
        "cache": cache_type,
        "granule": granule,
        "paging_bytes": paging_bytes,
        "paging": f"tensor<{paging_bytes // 4}xi32>",
        "bad_row": abi.BAD_ROW,
        "vocab": step.vocab,
        "width": step.width,
        "stop": STOP,
        "no_token": abi.NO_TOKEN,
        "views": f"{_VIEW}, {_VIEW}, {_VIEW}, {_VIEW}",
        "step": f"({_VIEW}, index, {_VIEW}) -> ({_VIEW}, {_VIEW}, {_VIEW}, {_VIEW})",
        "step_on_tensors": f"({ROWS}, index, {STATE}) -> ({logits}, tensor<?xi32>, {STATE})",
        "carried": f"index, {_VIEW}, {_VIEW}, {_VIEW}",
    }
    parts = [
        traced,
        fill(_HERE / "step.mlir", **values, name="one", count="1", all="", kept=""),
        fill(_HERE / "step.mlir", **values, name="many", count="?", all="{%count}", kept="{%kept}"),
        fill(_HERE / "module.mlir", **values),
    ]
    public, entry_points = entry_functions(
        spec, state, chunk, _BATCH, ("prefill", "logits", "hidden", "decode")
    )
    plan = Plan(
        entry_points,
        chunk,
        scratch_bytes=paging_bytes,
        slot_bytes=state.bytes(spec.slot_context, rows=spec.slot_context),
        dispatches_per_step=0,  # IREE decides
        tasks_per_step=0,
        choices={},
        convention=abi.CONVENTION,
        batch=_BATCH,
        state=state,
    )
    return Emitted("\n".join([*parts, public]), (*spec.target.flags, *_FLAGS), plan)


@functools.lru_cache(maxsize=1)  # the trace is the same for each target
def _traced(step: Step, state: SequenceState, context: int, chunk: int) -> tuple[str, str, int]:
    from kilnlm_exporter.bundling.stock.forward import Forward  # torch takes seconds to import

    forward = Forward(step, state, context, chunk)
    return forward.mlir(), str(forward.cache_type), forward.granule
