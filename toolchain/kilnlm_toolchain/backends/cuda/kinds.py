"""Choose the kind of each op, for each class of rows."""

from kilnlm_toolchain.backends.cuda.gpu import THREADS, TYPICAL_BLOCKS, WARPS, Gpu
from kilnlm_toolchain.backends.cuda.kind import Constants, Kind
from kilnlm_toolchain.backends.cuda.projection_kinds import GEMV_ROWS, expert_kinds, projection_kinds
from kilnlm_toolchain.ir.schedule import ROWS, Rows, Schedule
from kilnlm_toolchain.ir.step import (
    AddNorm,
    Attend,
    Convolve,
    DeltaRule,
    Embed,
    Experts,
    Head,
    Multiply,
    Op,
    Pool,
    Project,
    Recurrent,
    Rotation,
    Route,
    Step,
)

CHOICE = Kind(("Choose",), {})
_LONG_POSITIONS = 1280
_USUAL_HEAD_SIZE = 256  # up to which a lane holds 8 elements of a head,
_MAX_HEADS_TOGETHER = 4  # and a task so many heads


def describe(op: Op, step: Step, chunk: int, gpu: Gpu, schedule: Schedule) -> dict[Rows, Kind]:
    match op:
        case Project() | Head():
            return projection_kinds(op, step, chunk, gpu, schedule)
        case Experts():
            return expert_kinds(op, step, chunk, gpu, schedule)
        case Attend():
            few = {m: _few_rows_attention(op, rows, step.context) for m, rows in GEMV_ROWS.items()}
            return few | {"9+": _many_rows_attention(op, step, gpu)}
        case Convolve() | DeltaRule():
            return {m: _recurrent(op, GEMV_ROWS.get(m, chunk)) for m in ROWS}
    assert not isinstance(op, Pool)  # the traits refuse encoders
    return dict.fromkeys(ROWS, Kind((type(op).__name__,), _row_constants(op)))


def _row_constants(op: Embed | Rotation | AddNorm | Multiply | Route) -> Constants:
    width: Constants = {"WIDTH": op.out.width}
    match op:
        case Embed():
            return width | {"Format": op.table.type, "VOCAB": op.table.rows, "SCALE": float(op.scale)}
        case Rotation():
            return width | {
                "MAGNITUDE": float(op.magnitude),
                "SHORT_CONTEXT": op.long.short_context if op.long else 0,
            }
        case AddNorm():
            width |= {"RUN": op.norm.weight.columns, "EPSILON": float(op.norm.epsilon)}
            return width | {"RESIDUAL": bool(op.residual), "SCALED": bool(op.scale)}
        case Multiply():
            return width | {"X_WIDTH": op.x.width, "BY_WIDTH": op.by.width, "GATE": op.gate.upper()}
    return {"COUNT": op.scores.width, "USED": op.used, "NORMALISE": op.normalise, "SCALED": bool(op.scales)}


def _recurrent(op: Recurrent, rows: int) -> Kind:
    if isinstance(op, Convolve):
        constants: Constants = {"WIDTH": op.x.width, "TAPS": op.taps, "GATE": op.gate.upper(), "ROWS": rows}
        return Kind(("Convolve",), constants, -(-op.x.width // THREADS))
    heads, size, _ = op.state_shape
    constants = {"HEADS": heads, "KEY_HEADS": op.key_heads, "SIZE": size, "ROWS": rows}
    return Kind(
        ("DeltaRule", "GateHeads"), constants | {"EPSILON": float(op.norm.epsilon)}, heads * -(-size // 32)
    )


def _heads(op: Attend) -> Constants:
    constants: Constants = {
        "HEADS": op.heads,
        "KV_HEADS": op.kv_heads,
        "HEAD_SIZE": op.head_size,
        "ROTATED": op.rotation.width if op.rotation else 0,
        "HALVES": op.pairing == "halves",
        "SCALE": float(op.scale),
        "CAP": float(op.cap),
        "SINKS": bool(op.sinks),
        "GROWTH": float(op.growth.rate if op.growth else 0),
        "GROWTH_PERIOD": op.growth.period if op.growth else 1,
        "V_NORM": op.v_epsilon is not None,
        "V_EPSILON": float(op.v_epsilon or 0),
    }
    for name, norm in (("Q", op.q_norm), ("K", op.k_norm)):
        constants |= {f"{name}_NORM": bool(norm), f"{name}_EPSILON": float(norm.epsilon if norm else 0)}
    return constants


def _bundle_sizes(op: Attend, most: int) -> list[int]:
    """How many heads a task can take together, so that they read the cache once."""
    return [n for n in range(1, most + 1) if op.heads // op.kv_heads % n == 0]


def _is_wide(op: Attend) -> bool:
    """Whether a head takes twice the registers, which is too many for the tensor cores."""
    return op.head_size > _USUAL_HEAD_SIZE


def _f32_bundle_sizes(op: Attend) -> list[int]:
    return _bundle_sizes(op, _MAX_HEADS_TOGETHER >> _is_wide(op))


def _few_rows_attention(op: Attend, rows: int, context: int) -> Kind:
    sizes = _f32_bundle_sizes(op)

    def in_one_wave(rows: int) -> int:
        return next((n for n in sizes if rows * op.heads // n <= TYPICAL_BLOCKS), sizes[-1])

    # One row's bundles decide the splits of any row. In a long text they are larger, but more would spill.
    short = long = in_one_wave(1)
    if min(op.window or context, context) > _LONG_POSITIONS:
        long = next((n for n in sizes if n > short), short)
    constants = _heads(op) | {
        "ROWS": rows,
        "TOGETHER": in_one_wave(rows),
        "SHORT_BUNDLES": op.heads // short,
        "LONG_BUNDLES": op.heads // long,
        "LONG_FROM": _LONG_POSITIONS if long > short else context,
    }
    together, later = in_one_wave(rows), long if rows == 1 or long == short else sizes[-1]
    if later <= together:
        return Kind(("Attend",), constants, op.heads // together)
    both: Constants = {"Short": constants, "Long": constants | {"TOGETHER": later}}
    return Kind(("AttendByLength",), both, op.heads // together)


def _many_rows_attention(op: Attend, step: Step, gpu: Gpu) -> Kind:
    if not gpu.tensor_cores or step.cache_type != "f16" or _is_wide(op):
        together = _f32_bundle_sizes(op)[-1]
        return Kind(("StoreHeads", "AttendStored"), _heads(op) | {"TOGETHER": together})
    together, shares = _bundle_sizes(op, 16)[-1], 2 if op.head_size > 128 else 1
    positions = (64 if gpu.roomy else 32) // shares
    constants = _heads(op) | {"TOGETHER": together, "SHARES": shares, "POSITIONS": positions}
    return Kind(("StoreHeads", "Flash"), constants, segment_rows=16 * WARPS // (together * shares))
