"""The CUDA backend's `Traits`, with the sizes that are past what its kernels take."""

from collections.abc import Iterator, Sequence

from kilnlm_toolchain.backends.cuda.formats import FORMATS, packed_size
from kilnlm_toolchain.backends.interface import FLOAT_TYPES, SUMMED_BITS, Rounding, Traits
from kilnlm_toolchain.ir.paging import Paging
from kilnlm_toolchain.ir.step import Attend, DeltaRule, Experts, Op, is_encoder

PAGING = Paging(64, head_multiple=16)
# As for many rows, which is the coarser.
_ROUNDING = Rounding(lambda type: {"F32": SUMMED_BITS, "BF16": 8}.get(type, 11), 1.4, exact_types=FLOAT_TYPES)
MAX_HEAD_SIZE = 512  # a warp holds a head, 16 elements to a lane
_MAX_USED_EXPERTS = 32  # a lane holds a choice
_MAX_DELTA_SIZE = 256


def _missing(ops: Sequence[Op]) -> Iterator[str]:
    if is_encoder(ops):
        yield "encoder step"
    for op in ops:
        if isinstance(op, Attend) and op.head_size > MAX_HEAD_SIZE:
            yield f"heads of {op.head_size} elements (at most {MAX_HEAD_SIZE})"
        if isinstance(op, Experts) and op.used > _MAX_USED_EXPERTS:
            yield f"{op.used} experts for each token (at most {_MAX_USED_EXPERTS})"
        if isinstance(op, DeltaRule) and ((size := op.state_shape[1]) % 4 or size > _MAX_DELTA_SIZE):
            yield f"DeltaNet heads of {size} elements (a multiple of 4, up to {_MAX_DELTA_SIZE})"


TRAITS = Traits(
    FORMATS.keys(),
    packed_size,
    PAGING,
    cache_types=("f16", "f32"),
    rounding=lambda features: _ROUNDING,
    missing_kernels=lambda ops: list(dict.fromkeys(_missing(ops))),
    compilers=("nvidia-cuda-nvrtc-cu12",),
)
