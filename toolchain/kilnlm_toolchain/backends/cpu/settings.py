"""What a schedule can set for a projection on a CPU, and the defaults."""

from typing import Annotated, Literal

import msgspec

from kilnlm_toolchain.backends.cpu.formats import PANEL
from kilnlm_toolchain.backends.cpu.isa import Isa
from kilnlm_toolchain.backends.cpu.machine import MAX_ROW_TILE, form_for
from kilnlm_toolchain.ir.schedule import Overrides, Rule, Shape, resolve

Variant = Literal["gemv", "gemm"]


class Knobs(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    variant: Variant
    tile: Annotated[int, msgspec.Meta(ge=PANEL, le=1 << 16, multiple_of=PANEL)]  # outputs in a task
    row_tile: Annotated[int, msgspec.Meta(ge=1, le=MAX_ROW_TILE)]  # rows in a task
    prefetch: Annotated[int, msgspec.Meta(ge=0, le=1 << 20)]  # bytes ahead


def knobs_for(shape: Shape, isa: Isa, rules: tuple[Rule, ...] = ()) -> Knobs:
    variant, tile = _default_variant_and_tile(shape)
    # Wide blocks are unpacked once for a tile, but each worker rounds it, and it must stay in the cache.
    tall = form_for(isa, shape.format) == "blocks" and _suits_tall_tiles(shape)
    return resolve(rules, shape, Knobs(variant, tile, 128 if tall else 64, isa.prefetch_bytes))


def _suits_tall_tiles(shape: Shape) -> bool:
    return shape.k <= 2048 and shape.n >= 4096


def _default_variant_and_tile(shape: Shape) -> tuple[Variant, int]:
    # Small tasks balance best. Only a vocabulary has so many that claiming them would show.
    return "gemv" if shape.m == "1" else "gemm", 4 * PANEL if shape.n > 32768 else PANEL


def candidates(shape: Shape) -> list[Overrides]:
    options: dict[str, tuple[int | str, ...]] = {"tile": (32, 128)}
    if shape.m == "9+":
        options["row_tile"] = (32, 96 if _suits_tall_tiles(shape) else 128)  # no default of any CPU
    else:
        options |= {"variant": ("gemv", "gemm"), "prefetch": (768, 2048, 6144)}
    default = dict(zip(("variant", "tile"), _default_variant_and_tile(shape), strict=True))
    return [{name: x} for name, values in options.items() for x in values if x != default.get(name)]
