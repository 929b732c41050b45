"""The stock backend, for any device. The archive holds each tensor as it is, under its GGUF name."""

import functools
from pathlib import Path
from string import Template

from kilnlm_runtime import abi
from kilnlm_runtime.manifest import Plan
from kilnlm_toolchain.backend import Emitted, ModuleSpec, Parameter
from kilnlm_toolchain.entry_points import ROWS, STATE, STOP, public_functions
from kilnlm_toolchain.schedule import Overrides, Shape
from kilnlm_toolchain.step import Step
from kilnlm_toolchain.tensors import Weight, WeightSource, row_blocks

ARCHIVE = "model.irpa"
NATIVE_TYPES = frozenset({"F32", "F16", "BF16"})
_CHUNK = 256
_VIEW = "!hal.buffer_view"
# Hoisting would widen every matrix to f32 at load, and keep both copies.
_FLAGS = ("--iree-input-type=torch", "--iree-opt-const-expr-hoisting=false")


def parameters(step: Step, source: WeightSource) -> list[Parameter]:
    def parameter(tensor: Weight) -> Parameter:
        blocks = (source.read(tensor.name, *rows) for rows in row_blocks(tensor))
        return Parameter(tensor.name, tensor.size, blocks)

    return [parameter(tensor) for tensor in step.tensors]


def candidates(shape: Shape) -> list[Overrides]:
    return []


def emit(spec: ModuleSpec) -> Emitted:
    step, chunk = spec.step, max(_CHUNK, spec.seq)
    traced, cache_type, entry_bytes = _traced(step)
    position_bytes = len(step.attentions) * entry_bytes
    logits = f"tensor<?x{step.vocab}xf32>"
    values = {
        "cache": cache_type,
        "entry_bytes": entry_bytes,
        "slot_bytes": step.context * position_bytes,
        "seq": spec.seq,
        "seq_bytes": spec.seq * position_bytes,
        "vocab": step.vocab,
        "width": step.width,
        "stop": STOP,
        "no_token": abi.NO_TOKEN,
        "step": f"({_VIEW}, index, {_VIEW}) -> ({_VIEW}, {_VIEW}, {_VIEW})",
        "step_on_tensors": f"({ROWS}, index, {STATE}) -> ({logits}, tensor<?xi32>, {STATE})",
        "carried": f"index, {_VIEW}, {_VIEW}, {_VIEW}",
    }
    parts = [
        traced,
        _template("step").substitute(values, name="one", count="1", all="", kept=""),
        _template("step").substitute(values, name="many", count="?", all="{%count}", kept="{%kept}"),
        _template("module").substitute(values),
    ]
    public, entry_points = public_functions(spec, chunk, ("prefill", "logits", "decode"))
    plan = Plan(
        entry_points,
        chunk,
        scratch_bytes=0,
        slot_bytes=step.context * position_bytes,
        dispatches_per_step=0,  # IREE decides
        tasks_per_step=0,
        choices={},
    )
    return Emitted("\n".join([*parts, public]), (*spec.target.flags, *_FLAGS), plan)


@functools.lru_cache(maxsize=1)  # the trace is the same for each target
def _traced(step: Step) -> tuple[str, str, int]:
    from kilnlm_exporter.build.stock.forward import Forward  # torch takes seconds to import

    forward = Forward(step)
    return forward.mlir(), str(forward.cache_type), forward.entry_bytes


def _template(name: str) -> Template:
    return Template(Path(__file__).with_name(f"{name}.mlir").read_text())
