"""What a schedule can set for a projection on a CPU, and the defaults."""

from typing import Annotated, Literal

import msgspec

from kilnlm_toolchain.cpu.formats import PANEL
from kilnlm_toolchain.cpu.machine import MAX_ROW_TILE
from kilnlm_toolchain.schedule import Rule, Settings, Shape, resolve


class Knobs(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    variant: Literal["gemv", "gemm"]
    tile: Annotated[int, msgspec.Meta(ge=PANEL, le=1 << 16, multiple_of=PANEL)]  # outputs in a task
    row_tile: Annotated[int, msgspec.Meta(ge=1, le=MAX_ROW_TILE)]  # rows in a task
    prefetch: Annotated[int, msgspec.Meta(ge=0, le=1 << 20)]  # bytes ahead


def knobs_for(shape: Shape, rules: tuple[Rule, ...] = ()) -> Knobs:
    # Small tasks balance best. Only a vocabulary has so many that claiming them would show.
    tile = 4 * PANEL if shape.n > 32768 else PANEL
    return resolve(
        rules, shape, Knobs("gemv" if shape.m == "1" else "gemm", tile, row_tile=64, prefetch=6144)
    )


def candidates(shape: Shape) -> list[Settings]:
    default = msgspec.structs.asdict(knobs_for(shape))
    options: dict[str, tuple[int | str, ...]] = {"tile": (32, 128), "prefetch": (0, 1024, 2048, 8192)}
    if shape.m == "9+":
        options |= {"prefetch": (1024,), "row_tile": (32, 64, 128)}
    else:
        options["variant"] = ("gemv", "gemm")
    return [{name: value} for name, values in options.items() for value in values if value != default[name]]
