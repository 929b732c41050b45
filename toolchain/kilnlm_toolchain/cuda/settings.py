"""The settings that a schedule can change for a projection, and their defaults. See docs/cuda.md."""

from typing import Literal, get_args

import msgspec

from kilnlm_toolchain.cuda import formats
from kilnlm_toolchain.cuda.gpu import THREADS, TYPICAL_BLOCKS, Gpu
from kilnlm_toolchain.schedule import Overrides, Rows, Schedule, Shape, resolve, shape_of
from kilnlm_toolchain.step import Op, Project, linears

Team = Literal[32, 64, 128, 256]
_STAGING_TILES = 1.5  # staging 8 rows takes about as long as so many tiles of weights


class Knobs(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    launch: Literal["persistent", "per_op"] = "persistent"  # one shape's "per_op" splits the whole step
    arithmetic: Literal["tensor", "f32"] = "tensor"
    team: Team = 256  # threads that sum one tile of a GEMV
    tile: Literal[16, 32, 64, 128] = 16  # rows of weights in a GEMV task
    prefetch: Literal[1, 2, 3, 4, 6, 8, 16] = 3  # pieces of weights under way to a block
    gemm: Literal["direct", "64", "128"] = "64"  # rows of input in a GEMM block; "direct" repeats the GEMV

    def shown(self, m: Rows) -> Overrides:
        """Those that matter for this many rows."""
        names = ("arithmetic", "gemm") if m == "9+" else ("launch", "arithmetic", "team", "tile", "prefetch")
        return {name: getattr(self, name) for name in names}


def choose(op: Op, m: Rows, gpu: Gpu, schedule: Schedule) -> Knobs:
    """The settings in effect: the schedule's, as far as the GPU and the op's formats allow them."""
    shape = shape_of(op, m)
    pairs = {formats.FORMATS[linear.matrix.type].pair for linear in linears(op)}
    only_f32 = not gpu.tensor_cores or len(pairs) > 1 or pairs == {"Float2"}
    knobs = resolve(schedule.cuda, shape, _default(op, shape, only_f32))
    arithmetic = "f32" if only_f32 else knobs.arithmetic
    return msgspec.structs.replace(
        knobs,
        arithmetic=arithmetic,
        tile=max(knobs.tile, formats.TILE * THREADS // knobs.team),  # a tile for each team
        gemm="64" if arithmetic == "f32" and knobs.gemm == "128" else knobs.gemm,
    )


def _default(op: Op, shape: Shape, only_f32: bool) -> Knobs:
    team = _team(op, shape)
    if only_f32:
        # An SGEMM's blocks take 128 rows of weights, so few of those would leave most of the GPU idle.
        narrow = shape.n < 128 or (shape.n <= 512 and shape.k >= 4096)
        return Knobs(arithmetic="f32", team=team, gemm="direct" if narrow else "64")
    return Knobs(team=team, gemm="128" if shape.n >= 4096 else "64")


def _team(op: Op, shape: Shape) -> Team:
    """Deep inputs of several rows do not fit in shared memory, and are staged again for every pass.

    Smaller teams take more tiles in a pass, but leave more blocks idle in the last one.
    """
    if shape.m != "2-8" or shape.k <= 4096:
        return 256
    tiles = formats.tiles(shape.n) // (2 if isinstance(op, Project) and op.gate else 1)

    def cost(team: Team) -> float:
        together = THREADS // team
        return -(-tiles // (together * TYPICAL_BLOCKS)) * (together + _STAGING_TILES)

    return min(reversed(get_args(Team)), key=cost)


def candidates(shape: Shape) -> list[Overrides]:
    if shape.m == "9+":
        return [{"gemm": "64"}, {"gemm": "128"}]
    return [{"team": 256}, {"team": 128}, {"team": 32, "tile": 128}, {"prefetch": 2}, {"prefetch": 6}]
