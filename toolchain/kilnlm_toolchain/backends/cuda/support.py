"""The sizes that are past what the CUDA kernels take."""

from collections.abc import Iterator, Sequence

from kilnlm_runtime.errors import UnsupportedModelError
from kilnlm_toolchain.ir.step import Attend, DeltaRule, Experts, Op

REMEDY = "Export it for a CPU (--target cpu)."
MAX_HEAD_SIZE = 512  # a warp holds a head, 16 elements to a lane
_MAX_USED_EXPERTS = 32  # a lane holds a choice
_MAX_DELTA_SIZE = 256


def missing_kernels(ops: Sequence[Op]) -> list[str]:
    return list(dict.fromkeys(_missing(ops)))


def require_kernels(ops: Sequence[Op]) -> None:
    if missing := missing_kernels(ops):
        raise UnsupportedModelError(
            f"The CUDA backend has no kernel for this model's {', '.join(missing)}. {REMEDY}"
        )


def _missing(ops: Sequence[Op]) -> Iterator[str]:
    for op in ops:
        if isinstance(op, Attend) and op.head_size > MAX_HEAD_SIZE:
            yield f"heads of {op.head_size} elements (at most {MAX_HEAD_SIZE})"
        if isinstance(op, Experts) and op.used > _MAX_USED_EXPERTS:
            yield f"{op.used} experts for each token (at most {_MAX_USED_EXPERTS})"
        if isinstance(op, DeltaRule) and ((size := op.state_shape[1]) % 4 or size > _MAX_DELTA_SIZE):
            yield f"DeltaNet heads of {size} elements (a multiple of 4, up to {_MAX_DELTA_SIZE})"
