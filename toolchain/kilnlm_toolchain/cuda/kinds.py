"""The compile-time constants of each op. Ops with equal constants are of one kind, and share their code."""

from dataclasses import dataclass, replace

import msgspec

from kilnlm_runtime.errors import UnsupportedModelError
from kilnlm_toolchain.cuda import formats, memory
from kilnlm_toolchain.cuda.gpu import KIB, THREADS, TYPICAL_BLOCKS, WARPS, Gpu
from kilnlm_toolchain.cuda.settings import Knobs, choose, sides
from kilnlm_toolchain.schedule import FEW_ROWS, ROWS, Rows, Schedule
from kilnlm_toolchain.step import (
    AddNorm,
    Attend,
    Convolve,
    Embed,
    Head,
    Multiply,
    Op,
    Project,
    Rotation,
    Step,
    linears,
)

Constants = dict[str, int | float | str]  # a name in capitals is a value; any other is a type
_GEMV_ROWS: dict[Rows, int] = {"1": 1, "2-8": FEW_ROWS}
_MOST_SPLIT_TILES = 8
_TASK_START_TILES = 0.5  # starting a streamed task takes about as long as so many tiles of weights


@dataclass(frozen=True)
class Kind:
    stages: tuple[str, ...]  # templates in kernels/
    constants: Constants
    tasks: int = 1  # for one row
    knobs: Knobs | None = None
    input_bytes: int = 0  # a GEMM's scratch for its inputs,
    split_bytes: int = 0  # and for one block's sums
    segment_rows: int = 0  # the most that a task of tiled attention takes


CHOICE = Kind(("Choose",), {})


def describe(op: Op, step: Step, chunk: int, gpu: Gpu, schedule: Schedule) -> dict[Rows, Kind]:
    match op:
        case Embed():
            constants: Constants = {"Format": op.table.type, "VOCAB": op.table.rows, "SCALE": float(op.scale)}
            kind = Kind(("Embed",), constants | {"WIDTH": op.out.width})
        case Rotation():
            kind = Kind(("Rotation",), {"WIDTH": op.out.width, "MAGNITUDE": float(op.magnitude)})
        case AddNorm():
            kind = Kind(("AddNorm",), {"WIDTH": op.out.width, "EPSILON": float(op.norm.epsilon)})
        case Multiply():
            widths: Constants = {"WIDTH": op.out.width, "X_WIDTH": op.x.width, "BY_WIDTH": op.by.width}
            kind = Kind(("Multiply",), widths | {"START": op.start, "GATE": op.gate.upper()})
        case Convolve():
            constants = {"WIDTH": op.x.width, "TAPS": op.taps, "GATE": op.gate.upper()}
            kind = Kind(("Convolve",), constants, -(-op.x.width // THREADS))
        case Attend():
            few = {m: _few_rows_attention(op, rows) for m, rows in _GEMV_ROWS.items()}
            return few | {"9+": _many_rows_attention(op, step, gpu)}
        case _:
            assert isinstance(op, Project | Head)  # see `support`
            few = {
                m: _gemv(op, choose(op, m, gpu, schedule), rows, step, gpu) for m, rows in _GEMV_ROWS.items()
            }
            # The sums of splits have room for one group of rows.
            direct = _gemv(
                op, msgspec.structs.replace(choose(op, "2-8", gpu, schedule), splits=1), FEW_ROWS, step, gpu
            )
            return few | {"9+": _gemm(op, choose(op, "9+", gpu, schedule), direct, chunk, gpu)}
    return dict.fromkeys(ROWS, kind)


def _heads(op: Attend) -> Constants:
    if op.head_size > memory.MAX_HEAD_SIZE:
        raise UnsupportedModelError(
            f"The model's heads have {op.head_size} elements, and the CUDA kernels take at most "
            f"{memory.MAX_HEAD_SIZE}. Export with --kernels stock, or for the CPU."
        )
    constants: Constants = {
        "HEADS": op.heads,
        "KV_HEADS": op.kv_heads,
        "HEAD_SIZE": op.head_size,
        "ROTATED": op.rotation.width if op.rotation else 0,
        "HALVES": op.pairing == "halves",
        "SCALE": float(op.scale),
    }
    for name, norm in (("Q", op.q_norm), ("K", op.k_norm)):
        constants |= {f"{name}_NORM": bool(norm), f"{name}_EPSILON": float(norm.epsilon if norm else 0)}
    return constants


def _bundle_sizes(op: Attend, most: int) -> list[int]:
    """How many heads a task can take together, so that they read the cache once."""
    return [n for n in range(1, most + 1) if op.heads // op.kv_heads % n == 0]


def _few_rows_attention(op: Attend, rows: int) -> Kind:
    sizes = _bundle_sizes(op, memory.MAX_HEADS_TOGETHER)
    together = next((n for n in sizes if rows * op.heads // n <= TYPICAL_BLOCKS), sizes[-1])  # one wave
    return Kind(("Attend",), _heads(op) | {"TOGETHER": together, "ROWS": rows}, op.heads // together)


def _many_rows_attention(op: Attend, step: Step, gpu: Gpu) -> Kind:
    if not gpu.tensor_cores or step.cache_type != "f16":
        together = _bundle_sizes(op, memory.MAX_HEADS_TOGETHER)[-1]
        return Kind(("StoreHeads", "AttendStored"), _heads(op) | {"TOGETHER": together})
    together, shares = _bundle_sizes(op, 16)[-1], 2 if op.head_size > 128 else 1
    positions = (64 if gpu.roomy else 32) // shares
    constants = _heads(op) | {"TOGETHER": together, "SHARES": shares, "POSITIONS": positions}
    return Kind(("StoreHeads", "Flash"), constants, segment_rows=16 * WARPS // (together * shares))


def _outputs(op: Project | Head) -> list[int]:
    return [op.linear.matrix.rows] if isinstance(op, Head) else [out.width for out in op.outs]


def _tasks(op: Project | Head, tiles: int) -> int:
    return sum(-(-formats.tiles(rows) // tiles) for rows in _outputs(op))


def _projection(op: Project | Head, knobs: Knobs, gpu: Gpu) -> Constants:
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
        "WARP_PIECE_BYTES": (36 if gpu.roomy else 20) * KIB // WARPS,
        "PREFETCH": knobs.prefetch,
    }


def _gemv(op: Project | Head, knobs: Knobs, rows: int, step: Step, gpu: Gpu) -> Kind:
    if knobs.inputs == "streamed":
        return _streamed_gemv(op, knobs, gpu)
    constants = _projection(op, knobs, gpu)
    span_bytes = rows * formats.SPAN * (2 if constants["Pair"] == "Half2" else 4)
    # A panel that is too short is staged again for every tile. That is costly only for the matrices that
    # read the residual stream, which have many tiles; but the ring gets only what the panel leaves.
    stream_bytes = formats.spans(step.width) * span_bytes
    panel_bytes = min(max(stream_bytes, 64 * KIB), 128 * KIB) if gpu.roomy else 32 * KIB
    spans, tiles = formats.spans(op.x.width), knobs.tile // formats.TILE
    panels = -(-spans * span_bytes // panel_bytes)
    panel = spans if panels == 1 else -(-spans // (panels * WARPS)) * WARPS
    constants |= {"ROWS": rows, "TEAM": knobs.team // 32, "TASK_TILES": tiles, "PANEL": panel}
    return Kind(("Gemv",), constants, _tasks(op, tiles), knobs)


def _streamed_gemv(op: Project | Head, knobs: Knobs, gpu: Gpu) -> Kind:
    def cost(tiles: int) -> float:
        return -(-_tasks(op, tiles) * splits // TYPICAL_BLOCKS) * (tiles + _TASK_START_TILES)

    depth, most_tiles = (3, 14) if gpu.roomy else (2, 8)  # their sums take the inputs' place
    splits: int = 1 if op.norm or sides(op) > 1 else knobs.splits
    while splits > 1 and (
        _tasks(op, _MOST_SPLIT_TILES) * splits > TYPICAL_BLOCKS or formats.spans(op.x.width) < splits * WARPS
    ):
        splits //= 2
    tiles = min(range(1, (most_tiles // sides(op) if splits == 1 else _MOST_SPLIT_TILES) + 1), key=cost)
    constants = _projection(op, knobs, gpu) | {"TASK_TILES": tiles, "DEPTH": depth, "SPLITS": splits}
    return Kind(
        ("StreamedGemv",),
        constants,
        _tasks(op, tiles) * splits,
        msgspec.structs.replace(knobs, splits=splits),
    )


def _gemm(op: Project | Head, knobs: Knobs, direct: Kind, chunk: int, gpu: Gpu) -> Kind:
    exact = knobs.arithmetic == "f32"
    input_bytes = chunk * formats.spans(op.x.width) * formats.SPAN * (4 if exact else 2)
    if knobs.gemm == "direct" or (exact and input_bytes >= memory.MAX_SGEMM_SCRATCH_BYTES):
        return replace(direct, knobs=msgspec.structs.replace(knobs, gemm="direct"))
    constants, rows = _projection(op, knobs, gpu), int(knobs.gemm)
    if exact:
        return Kind(("Prepare", "FloatGemm"), constants, knobs=knobs, input_bytes=input_bytes)
    constants |= {"GEMM_ROWS": rows, "STRIPS": knobs.strips}
    split_bytes = THREADS * knobs.strips * rows // 2 * 4
    return Kind(("Prepare", "Gemm"), constants, knobs=knobs, input_bytes=input_bytes, split_bytes=split_bytes)
