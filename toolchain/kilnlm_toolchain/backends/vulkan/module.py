"""Write the MLIR: the shaders, the table of launches, and what the templates leave open."""

from pathlib import Path

from kilnlm_runtime.bundle import abi
from kilnlm_runtime.bundle.state import UNIT
from kilnlm_runtime.devices.vulkan import contract
from kilnlm_toolchain.backends.vulkan.launch import Base, source
from kilnlm_toolchain.backends.vulkan.program import DIRECT_ROWS, ENTRY, PUSHED, Call, Program, Stage
from kilnlm_toolchain.backends.vulkan.slang import compile_to_spirv
from kilnlm_toolchain.backends.vulkan.weights import piece_name
from kilnlm_toolchain.ir.step import LookUp, Step, matrices_read
from kilnlm_toolchain.module.entry_points import STOP, Output
from kilnlm_toolchain.module.mlir_text import Body, fill

_TEMPLATES = Path(__file__).with_name("mlir")
_SUBMITTED_PRODUCTS = 1 << 38  # half a second of a laptop's GPU
_BINDINGS = {"locate": 2, "begin": 6}  # the other shaders get every address as a constant


def functions(program: Program) -> str:
    step, places, table = program.spec.step, program.places, program.table()
    values: dict[str, object] = {
        **{f"call_{word.name.lower()}": word.value for word in Call},
        **{f"stage_{stage.name.lower()}": stage.value for stage in Stage},
        **{output.name.lower(): output.value for output in Output},
        "table": f'dense<"0x{table.hex()}"> : vector<{len(table)}xi8>',
        "entry_bytes": ENTRY.size,
        "shaders": len(program.variants),
        "shader_cases": "".join(map(_case, range(len(program.variants)))),
        "pushed": _pushed(),
        "constants": ", ".join(f"%low{at}, %high{at}" for at in range(PUSHED)),
        "parameters": _parameters(program),
        "bases_bytes": 8 * (Base.WEIGHTS + len(places.weights.sizes) + 1),
        "control_bytes": places.control_bytes,
        "mailbox_bytes": contract.mailbox_bytes(step.ngrams, program.chunk),
        "asking": next((2 * at for at, op in enumerate(step.all_ops) if isinstance(op, LookUp)), -1),
        "look_up": f"util.call @{contract.HOST}.look_up(%mailbox, %count) : (!hal.buffer, i32) -> ()"
        * bool(step.ngrams),
        "submitted_stages": _submitted_stages(step),
        "row_bytes": places.row_bytes,
        "scratch_end": program.scratch_at + program.chunk * places.row_bytes,
    }
    values |= {
        "ops": len(step.ops),
        "all_ops": len(step.all_ops),
        "width": step.width,
        "chunk": program.chunk,
    }
    values |= {
        "stop": STOP,
        "unit": UNIT,
        "direct_rows": DIRECT_ROWS,
        "has_floats": str(step.given_width > 0).lower(),
    }
    names = "opening", "record", "run", "encoder" if step.encodes else "decoder"
    imports = [f"util.func private @{contract.HOST}.look_up(!hal.buffer, i32)"] * bool(step.ngrams)
    return "\n".join([*imports, *(fill(_TEMPLATES / f"{name}.mlir", **values) for name in names)])


def executables(program: Program) -> str:
    found, settings = [], program.settings()
    for number, variant in enumerate(program.variants):
        shader = variant.rsplit('"', 2)[1]
        spirv = compile_to_spirv(shader, source(variant, settings))
        bindings = ["#hal.pipeline.binding<storage_buffer, Indirect>"] * _BINDINGS.get(Path(shader).stem, 0)
        code = f'dense<"0x{spirv.hex()}"> : vector<{len(spirv)}xi8>'
        layout = f"constants = {2 * PUSHED}, bindings = [{', '.join(bindings)}]"
        found.append(fill(_TEMPLATES / "shader.mlir", number=number, name=shader, code=code, layout=layout))
    return "".join(found)


def _submitted_stages(step: Step) -> int:
    """How many stages one submission takes, for a call of one row."""
    products = sum(matrix.rows * matrix.columns for op in step.ops for matrix in matrices_read(op))
    return min(2 * len(step.ops) * _SUBMITTED_PRODUCTS // max(products, 1), 1 << 30)


def _case(number: int) -> str:
    return fill(_TEMPLATES / "shader_case.mlir", number=number)


def _pushed() -> str:
    call = "util.call @pushed(%table, %at, %n{0}) : (!util.buffer, index, index) -> (i32, i32)"
    line = f"%n{{0}} = arith.constant {{0}} : index\n  %low{{0}}, %high{{0}} = {call}"
    return "\n  ".join(map(line.format, range(PUSHED)))


def _parameters(program: Program) -> str:
    """Statements that load and `@keep` each piece, and then the choice of matrices."""
    body, sizes = Body(), program.places.weights.sizes
    scope = body.define(f'util.buffer.constant : !util.buffer = "{abi.PARAMETER_SCOPE}"')
    for name, size in [
        *((piece_name(at), size) for at, size in enumerate(sizes)),
        (contract.MATRICES_PARAMETER, 16),
    ]:
        key = body.define(f'util.buffer.constant : !util.buffer = "{name}"')
        arguments = f"{scope}, {key}, {body.constant(size)}"
        body.statement(f"util.call @load({arguments}) : (!util.buffer, !util.buffer, index) -> ()")
    return "\n".join([*body.entry, *body.lines])
