"""The settings that a schedule can change for a projection, and their defaults. See docs/cuda.md."""

from typing import Literal, get_args

import msgspec

from kilnlm_toolchain.backends.cuda import formats
from kilnlm_toolchain.backends.cuda.gpu import THREADS, TYPICAL_BLOCKS, Gpu
from kilnlm_toolchain.ir.schedule import FEW_ROWS, Overrides, Rows, Schedule, Shape, resolve, shape_of
from kilnlm_toolchain.ir.step import Op, Project, linears

Team = Literal[32, 64, 128, 256]
Prefetch = Literal[1, 2, 3, 4, 6, 8, 16]
_STAGING_TILES = 1.5  # staging 8 rows takes about as long as so many tiles of weights
_SIXTEEN_BITS = ("F16", "BF16")


class Knobs(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    launch: Literal["persistent", "per_op"] = "persistent"  # one shape's "per_op" splits the whole step
    arithmetic: Literal["int8", "tensor", "f32"] = "tensor"  # "int8" is for quantised weights in a GEMM
    team: Team = 256  # threads that sum one tile of a GEMV
    tile: Literal[16, 32, 64, 128] = 16  # rows of weights in a GEMV task
    prefetch: Prefetch = 3  # pieces of weights under way to a block
    inputs: Literal["staged", "streamed"] = "staged"  # how a GEMV's rows reach the tensor cores
    splits: Literal[1, 2, 4] = 1  # tasks that share the columns of streamed inputs
    gemm: Literal["direct", "64", "128"] = "64"  # rows of input in a GEMM task; "direct" repeats the GEMV
    strips: Literal[1, 2] = 1  # of 128 rows of weights, in a GEMM task

    def shown(self, m: Rows) -> Overrides:
        """Those that matter for this many rows."""
        gemv = ("launch", "arithmetic", "team", "tile", "prefetch", "inputs", "splits")
        names = ("arithmetic", "gemm", "strips") if m == "9+" else gemv
        return {name: getattr(self, name) for name in names}


def choose(op: Op, m: Rows, gpu: Gpu, schedule: Schedule) -> Knobs:
    """The settings in effect: the schedule's, as far as the GPU and the op's formats allow them."""
    shape = shape_of(op, m)
    pairs = {formats.FORMATS[linear.matrix.type].pair for linear in linears(op)}
    only_f32 = not gpu.tensor_cores or not (pairs == {"Half2"} or (pairs == {"Brain2"} and gpu.async_copies))
    knobs = resolve(
        schedule.get("cuda", ()), shape, _f32_default(op, shape) if only_f32 else _default(shape, gpu)
    )
    if m == "2-8":  # these decide a row's bits, which are the same beside others as alone
        alone = choose(op, "1", gpu, schedule)
        knobs = msgspec.structs.replace(knobs, arithmetic=alone.arithmetic, team=alone.team)
    exact = only_f32 or knobs.arithmetic == "f32"
    streamed = not exact and (knobs.team, knobs.tile) == (THREADS, formats.TILE)
    strips = 1 if exact else max(knobs.strips, sides(op))
    quantised = all(linear.matrix.type not in _SIXTEEN_BITS for linear in linears(op))
    integers = knobs.arithmetic == "int8" and quantised and m == "9+" and not gpu.warpgroups
    # For the registers, or for shared memory.
    too_large = exact or not gpu.async_copies or (strips == 2 and not gpu.warpgroups)
    return msgspec.structs.replace(
        knobs,
        arithmetic="f32" if exact else "int8" if integers else "tensor",
        tile=max(knobs.tile, formats.TILE * THREADS // knobs.team),  # a tile for each team
        inputs=knobs.inputs if streamed else "staged",
        gemm="64" if too_large and knobs.gemm == "128" else knobs.gemm,
        strips=strips,
    )


def sides(op: Op) -> Literal[1, 2]:
    """The sums that make one output."""
    return 2 if isinstance(op, Project) and op.gate and len(op.linears) == 2 else 1


def _default(shape: Shape, gpu: Gpu) -> Knobs:
    large, sixteen_bits = shape.n >= 4096, shape.format in _SIXTEEN_BITS
    # Two large pieces under way nearly fill the memory's pipes. More delay the barriers, which one row feels.
    prefetch: Prefetch = 2 if shape.m == "1" and gpu.roomy else 3
    knobs = Knobs(
        arithmetic="int8" if gpu.prefers_integers else "tensor",
        prefetch=prefetch,
        inputs="streamed" if _is_deep(shape) else "staged",
        splits=1 if sixteen_bits or shape.k < 8192 else 4,
    )
    if gpu.warpgroups:
        return msgspec.structs.replace(
            knobs, gemm="128" if large or (shape.k >= 4096 and shape.n > 512) else "64"
        )
    return msgspec.structs.replace(knobs, strips=2 if large else 1)


def _is_deep(shape: Shape) -> bool:
    """Whether inputs are best streamed: mostly, if staged ones would take over 64 KiB, at 4 bytes each."""
    if shape.m == "1":  # as f16 they take half, and quantised weights are best taken as bare codes
        return shape.k > (16384 if shape.format == "BF16" else 32768)
    if shape.format not in _SIXTEEN_BITS:  # streamed, the inputs' totals serve all the tiles of a task
        return shape.k >= 2048
    return shape.k * FEW_ROWS > 16384


def _f32_default(op: Op, shape: Shape) -> Knobs:
    # An SGEMM's tasks take 128 rows of weights, so few of those would leave most of the GPU idle.
    narrow = shape.n <= 384 or (shape.n <= 512 and shape.k >= 4096)
    return Knobs(arithmetic="f32", team=_team(op, shape), gemm="direct" if narrow else "64")


def _team(op: Op, shape: Shape) -> Team:
    """Deep inputs of several rows do not fit in shared memory, and are staged again for every pass.

    Smaller teams take more tiles in a pass, but leave more blocks idle in the last one.
    """
    if shape.k <= 4096:
        return 256
    tiles = formats.tiles(shape.n) // sides(op)

    def cost(team: Team) -> float:
        together = THREADS // team
        return -(-tiles // (together * TYPICAL_BLOCKS)) * (together + _STAGING_TILES)

    return min(reversed(get_args(Team)), key=cost)


def candidates(shape: Shape) -> list[Overrides]:
    if shape.m == "9+":
        return [{"gemm": "64", "strips": 1}, {"gemm": "128", "strips": 1}, {"gemm": "128", "strips": 2}]
    usual: list[Overrides] = [{"team": 256}, {"team": 128}, {"team": 32, "tile": 128}]
    inputs: Overrides = {"inputs": "staged" if _is_deep(shape) else "streamed"}
    return [*usual[: None if shape.m == "1" else 1], {"prefetch": 1}, {"prefetch": 4}, inputs]
