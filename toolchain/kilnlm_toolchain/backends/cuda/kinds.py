"""Choose the kind of each op, for each class of rows."""

from itertools import accumulate

from kilnlm_runtime.bundle import abi
from kilnlm_toolchain.backends.cuda import formats
from kilnlm_toolchain.backends.cuda.attention_kinds import attention_kinds, index_kinds
from kilnlm_toolchain.backends.cuda.gpu import THREADS, WARPS, Gpu
from kilnlm_toolchain.backends.cuda.kind import Constants, Kind, in_stages
from kilnlm_toolchain.backends.cuda.projection_kinds import GEMV_ROWS, expert_kinds, projection_kinds
from kilnlm_toolchain.backends.cuda.traits import PAGING
from kilnlm_toolchain.ir import step as ir
from kilnlm_toolchain.ir.schedule import FEW_ROWS, ROWS, Rows, Schedule

DRAFT_CHOICE = Kind(("ChooseDraft",), {})
_LINES = {"token": "TOKEN_LINE", "position": "POSITIONS", "segment": "MARKS"}
_MOST_HELD = 32  # elements of a run in a thread's registers


def choice_kinds(step: ir.Step) -> dict[Rows, Kind]:
    plain = Kind(("Choose",), {"CHECKS": False})
    checked = in_stages(Kind(("Choose",), {"CHECKS": True}), Kind(("Accept",), {}))
    return {m: checked if step.draft and m == "2-8" else plain for m in ROWS}


def describe(op: ir.Op, step: ir.Step, chunk: int, gpu: Gpu, schedule: Schedule) -> dict[Rows, Kind]:
    match op:
        case ir.Project() | ir.Head():
            return projection_kinds(op, step, chunk, gpu, schedule)
        case ir.Experts():
            return expert_kinds(op, step, chunk, gpu, schedule)
        case ir.Attend():
            return attention_kinds(op, step, gpu)
        case ir.Index():
            return index_kinds(op, chunk)
    return {m: _small_op(op, GEMV_ROWS.get(m, chunk), chunk) for m in ROWS}


def _small_op(op: ir.RowOp | ir.Recurrent | ir.Pool, rows: int, chunk: int) -> Kind:
    stage, width = (type(op).__name__,), op.widths[0]
    constants: Constants = {"WIDTH": width}
    match op:
        case ir.Embed():
            constants |= {"Format": op.table.type, "VOCAB": op.table.rows, "SCALE": float(op.scale)}
            constants |= {"LINE": _LINES[op.by], "RESIDUAL": bool(op.residual), "GIVEN": op.given}
            return Kind(stage, constants, -(-formats.spans(width) // WARPS))
        case ir.Rotation():
            constants |= {"MAGNITUDE": float(op.magnitude), "AXES": bool(op.axes), "ANCHORED": op.anchored}
            return Kind(stage, constants | {"SHORT_CONTEXT": op.long.short_context if op.long else 0})
        case ir.Route():
            constants = {"COUNT": op.scores.width, "USED": op.used, "NORMALISE": op.normalise}
            constants |= {"SCALED": bool(op.scales), "SIGMOIDS": op.sigmoid, "BIASED": bool(op.biases)}
            return Kind(stage, constants)
        case ir.Recent():
            return Kind(("Recent", "Ask"), constants | {"END": op.end})
        case ir.LookUp(table=table):
            constants |= {"Format": f"stored::{table.type}", "ROW_BYTES": len(table.sizes) * table.row_bytes}
            return Kind(stage, constants | {"ROWS_AT": abi.mailbox_rows_at(chunk, op.x.width)})
        case ir.Convolve():
            constants |= {"TAPS": op.taps, "DILATION": op.dilation, "BIAS": bool(op.bias), "ROWS": rows}
            return Kind(stage, constants | {"GATE": op.gate.upper()}, -(-width // THREADS))
        case ir.DeltaRule() | ir.Scan():
            return _delta_rule(op, rows)
        case ir.AddNorm():
            constants = {"RESIDUAL": bool(op.residual), "SCALED": bool(op.scale), "CENTRED": bool(op.bias)}
            return _runs(stage[0], width, op.norm.weight.columns, rows, op.norm, constants)
        case ir.Inject():
            constants = {"X_WIDTH": op.x.width, "WEIGHED": bool(op.by), "SCALE": float(op.scale)}
            constants |= {"RESIDUAL": bool(op.residual), "NORM": bool(op.norm)}
            return _runs(stage[0], width, width // op.count, rows, op.norm, constants)
        case ir.Match():
            return _runs(stage[0], op.x.width, op.x.width // width, rows, None, {})
    # More for each thread hide the latency of many rows. For a few, more blocks do.
    each = 4 if rows > FEW_ROWS or not (isinstance(op, ir.Multiply) and op.folds > 1) else 1
    return Kind(stage, constants | {"EACH": each} | _elementwise(op), -(-width // (each * THREADS)))


def _elementwise(op: ir.Multiply | ir.Join | ir.Pool | ir.Given | ir.Clamp) -> Constants:
    match op:
        case ir.Multiply():
            widths: Constants = {"X_WIDTH": op.x.width, "BY_WIDTH": op.by.width}
            return widths | {"GATE": op.gate.upper(), "FOLDS": op.folds}
        case ir.Pool():
            return {"X_WIDTH": op.x.width, "MEAN": op.pooling == "mean", "LAST": op.pooling == "last"}
        case ir.Join():
            slices = (op.slices * ir.MAX_SLICES)[: ir.MAX_SLICES]  # those past the end are never read
            constants: Constants = {}
            for n, (own, end) in enumerate(zip(slices, accumulate(s.width for s in slices), strict=True)):
                constants |= {f"X{n}": own.x.width, f"END{n}": end, f"SHIFT{n}": own.start + own.width - end}
            return constants
    return {}


def _runs(stage: str, width: int, run: int, rows: int, norm: ir.Norm | None, more: Constants) -> Kind:
    team = next((n for n in (32, 64, 128) if rows > FEW_ROWS and run <= n * _MOST_HELD), THREADS)
    constants: Constants = {"WIDTH": width, "RUN": run, "TEAM": team}
    return Kind((stage,), constants | {"EPSILON": float(norm.epsilon if norm else 0)} | more, width // run)


def _delta_rule(op: ir.DeltaRule | ir.Scan, rows: int) -> Kind:
    heads, keys, size = op.state_shape
    shape: Constants = {"HEADS": heads, "SIZE": size}
    constants = shape | {"KEY_HEADS": op.key_heads, "KEY_SIZE": keys, "SCANS": isinstance(op, ir.Scan)}
    constants |= {"ROWS": rows, "LOG_FLOATS": PAGING.log_floats(keys, size)}
    if isinstance(op, ir.Scan):
        gating = _runs("GateGroups", op.out.width, op.out.width // op.key_heads, rows, op.norm, {})
    else:
        gating = Kind(("GateHeads",), shape | {"EPSILON": float(op.norm.epsilon), "GATE": op.gate.upper()})
    return in_stages(Kind(("DeltaRule",), constants, heads * -(-size // 32)), gating)
