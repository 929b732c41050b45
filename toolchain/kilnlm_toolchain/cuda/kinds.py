"""The compile-time constants of each op. Ops with equal constants are of one kind, and share their code."""

from dataclasses import dataclass

import msgspec

from kilnlm_runtime import abi
from kilnlm_runtime.errors import UnsupportedModelError
from kilnlm_toolchain.cuda import formats, memory
from kilnlm_toolchain.cuda.gpu import THREADS, TYPICAL_BLOCKS, WARPS, Gpu
from kilnlm_toolchain.cuda.settings import Knobs, choose
from kilnlm_toolchain.schedule import Rows, Schedule
from kilnlm_toolchain.step import AddNorm, Attend, Embed, Head, Op, Project, Rotation, Step, linears

Constants = dict[str, int | float | str]  # a name in capitals is a value; any other is a type
GEMM_TILES = 8
_KIB = 1024
_RING_BARRIER_BYTES = 256  # before the work area


@dataclass(frozen=True)
class Kind:
    template: str  # in kernels/
    constants: Constants
    tasks: int = 1  # for one row; for a GEMM, its blocks along N
    shared_bytes: int = 0  # of the kernel for many rows
    knobs: Knobs | None = None
    scratch_bytes: int = 0  # of a GEMM


def describe(op: Op, m: Rows, step: Step, chunk: int, gpu: Gpu, schedule: Schedule) -> Kind:
    match op:
        case Embed():
            table = op.table
            constants: Constants = {"Format": table.type, "VOCAB": table.rows, "SCALE": float(op.scale)}
            return Kind("Embed", constants | {"WIDTH": op.out.width})
        case Rotation():
            return Kind("Rotation", {"WIDTH": op.out.width, "MAGNITUDE": float(op.magnitude)})
        case AddNorm():
            return Kind("AddNorm", {"WIDTH": op.out.width, "EPSILON": float(op.norm.epsilon)})
        case Attend():
            return _attention(op, m, step, gpu)
    knobs = choose(op, m, gpu, schedule)
    return _gemm(op, knobs, chunk) if m == "9+" else _gemv(op, knobs, batch_rows(m), step, gpu)


def batch_rows(m: Rows) -> int:
    return 1 if m == "1" else abi.MAX_BATCH


def _attention(op: Attend, m: Rows, step: Step, gpu: Gpu) -> Kind:
    if op.head_size > memory.MAX_HEAD_SIZE:
        raise UnsupportedModelError(
            f"The model's heads have {op.head_size} elements, and the CUDA kernels take at most "
            f"{memory.MAX_HEAD_SIZE}. Export with --kernels stock, or for the CPU."
        )
    # Heads that go together read the cache once, but make fewer tasks: take just enough for one wave.
    options = [n for n in range(1, memory.MAX_HEADS_TOGETHER + 1) if op.heads // op.kv_heads % n == 0]
    one_wave = (n for n in options if m != "9+" and batch_rows(m) * op.heads // n <= TYPICAL_BLOCKS)
    together = next(one_wave, options[-1])
    constants: Constants = {
        "HEADS": op.heads,
        "KV_HEADS": op.kv_heads,
        "HEAD_SIZE": op.head_size,
        "TOGETHER": together,
        "ROTATED": op.rotation.width if op.rotation else 0,
        "HALVES": op.pairing == "halves",
        "SCALE": float(op.scale),
    }
    for name, norm in (("Q", op.q_norm), ("K", op.k_norm)):
        constants |= {f"{name}_NORM": bool(norm), f"{name}_EPSILON": float(norm.epsilon if norm else 0)}
    padded = memory.padded_head(op.head_size)
    if m == "9+" and gpu.tensor_cores and step.cache_type == "f16":
        return Kind("Flash", constants, op.heads, 8 * (32 if padded > 128 else 64) * (padded + 8))
    return Kind(
        "Attend",
        constants,
        op.heads // together,
        _RING_BARRIER_BYTES + 4 * together * (padded + WARPS * (padded + 4)),
    )


def _outputs(op: Project | Head) -> list[int]:
    return [op.linear.matrix.rows] if isinstance(op, Head) else [out.width for out in op.outs]


def _projection(op: Project | Head, knobs: Knobs) -> Constants:
    types = [linear.matrix.type for linear in linears(op)]
    gate, residual = (None, None) if isinstance(op, Head) else (op.gate, op.residual)
    return {
        **{f"Format{index}": type for index, type in enumerate((types + types[:1] * 2)[:3])},
        "Pair": "Float2" if knobs.arithmetic == "f32" else formats.FORMATS[types[0]].pair,
        **{f"N{index}": rows for index, rows in enumerate([*_outputs(op), 0, 0][:3])},
        "K": op.x.width,
        "NORM": bool(op.norm),
        "EPSILON": float(op.norm.epsilon if op.norm else 0),
        "BIAS": any(linear.bias for linear in linears(op)),
        "GATE": (gate or "ungated").upper(),
        "RESIDUAL": bool(residual),
        "HEAD": isinstance(op, Head),
    }


def _gemv(op: Project | Head, knobs: Knobs, rows: int, step: Step, gpu: Gpu) -> Kind:
    constants = _projection(op, knobs)
    roomy = gpu.shared_bytes > 200 * _KIB
    span_bytes = rows * formats.SPAN * (2 if constants["Pair"] == "Half2" else 4)
    # A panel that is too short is staged again for every tile. That is costly only for the matrices that
    # read the residual stream, which have many tiles; but the ring gets only what the panel leaves.
    stream_bytes = formats.spans(step.width) * span_bytes
    panel_bytes = min(max(stream_bytes, 64 * _KIB), 128 * _KIB) if roomy else 32 * _KIB
    spans = formats.spans(op.x.width)
    panels = -(-spans * span_bytes // panel_bytes)
    constants |= {
        "TEAM": knobs.team // 32,
        "TASK_TILES": knobs.tile // formats.TILE,
        "PANEL": spans if panels == 1 else -(-spans // (panels * WARPS)) * WARPS,
        "WARP_PIECE_BYTES": (36 * _KIB if roomy else 20 * _KIB) * 32 // THREADS,
        "PREFETCH": knobs.prefetch,
    }
    return Kind("Gemv", constants, sum(-(-rows // knobs.tile) for rows in _outputs(op)), knobs=knobs)


def _gemm(op: Project | Head, knobs: Knobs, chunk: int) -> Kind:
    scratch = memory.gemm_scratch_bytes(chunk, op.x.width, knobs.arithmetic)
    if knobs.gemm == "direct" or (knobs.arithmetic == "f32" and scratch > memory.MAX_SGEMM_SCRATCH_BYTES):
        return Kind("Gemv", {}, knobs=msgspec.structs.replace(knobs, gemm="direct"))
    rows, sides = int(knobs.gemm), len(linears(op)) // len(_outputs(op))
    blocks = sum(-(-formats.tiles(n) * sides // GEMM_TILES) for n in _outputs(op))
    constants = _projection(op, knobs) | {"GEMM_ROWS": rows}
    if knobs.arithmetic == "f32":
        shared = (GEMM_TILES * formats.TILE + rows) * (formats.SPAN + 4) * 4
        return Kind("Gemm", constants, blocks, shared, knobs, scratch)
    widest = max(formats.FORMATS[linear.matrix.type].span_bytes for linear in linears(op))
    stage_bytes = GEMM_TILES * widest + rows * formats.SPAN * 2
    stages = min(4, 99 * _KIB // stage_bytes)
    return Kind("Gemm", constants | {"STAGES": stages}, blocks, stages * stage_bytes, knobs, scratch)
