"""The CPU backend's `Traits`."""

from collections.abc import Sequence

from kilnlm_runtime.bundle.abi import MAX_DRAFT
from kilnlm_toolchain.backends.cpu.formats import FORMATS, SLICE, WIDE_BLOCK, packed_bytes
from kilnlm_toolchain.backends.interface import FLOAT_TYPES, SUMMED_BITS, Rounding, Traits
from kilnlm_toolchain.ir.paging import Paging

REWIND = MAX_DRAFT


def log_floats(keys: int, values: int) -> int:
    """Of a head's guesses, in whole cache lines. See kernels/recurrent.py."""
    guesses = REWIND * (keys + values + 1)
    return 16 + guesses + -guesses % 16


PAGING = Paging(256, head_multiple=32, f16_scale_bytes=4, rewind=REWIND, log_floats=log_floats)


def _rounding(features: Sequence[str]) -> Rounding:
    whole = ("F32", "F16") if any(feature.endswith("bf16") for feature in features) else FLOAT_TYPES

    def block(type: str) -> int:
        return WIDE_BLOCK if "ssse3" in features and getattr(FORMATS[type], "steps", None) else SLICE

    return Rounding(lambda type: SUMMED_BITS if type in whole else 8, 1.2, block)


TRAITS = Traits(FORMATS.keys(), packed_bytes, PAGING, ("f16", "f32", "q8_0"), _rounding)
