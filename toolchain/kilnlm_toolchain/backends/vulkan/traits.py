"""The Vulkan backend's `Traits`, with the sizes that are past what its shaders take."""

from collections.abc import Iterator, Sequence

from kilnlm_runtime.bundle.abi import MAX_DRAFT
from kilnlm_toolchain.backends.interface import FLOAT_TYPES, SUMMED_BITS, Rounding, Traits
from kilnlm_toolchain.backends.vulkan.formats import BLOCK, FORMATS, packed_size
from kilnlm_toolchain.backends.vulkan.slang import PACKAGE
from kilnlm_toolchain.ir.paging import Paging
from kilnlm_toolchain.ir.step import Attend, DeltaRule, Experts, Index, LookUp, Op, Scan, is_encoder


def _log_floats(keys: int, values: int) -> int:
    """The logs of shaders/recurrent.comp."""
    return -(-values // 32) * (4 + MAX_DRAFT * (keys + 33))


PAGING = Paging(64, head_multiple=16, rewind=MAX_DRAFT, log_floats=_log_floats)
# Each as in the coarser of gemv.comp and gemm.comp.
_ROUNDING = Rounding(
    lambda type: SUMMED_BITS if type == "F32" else 11 if type in FLOAT_TYPES else 8, 1.4, lambda type: BLOCK
)
MAX_HEADS = 256
_MAX_HEAD_SIZE = 512  # a thread holds two elements
_MAX_EXPERTS = 2048  # shared memory holds their scores
_MAX_USED_EXPERTS = 256  # a thread holds a choice


def _missing(ops: Sequence[Op]) -> Iterator[str]:
    for op in ops:
        if isinstance(op, Attend | Index) and (size := op.state_shape[-1]) > _MAX_HEAD_SIZE:
            yield f"heads of {size} elements (at most {_MAX_HEAD_SIZE})"
        if isinstance(op, Attend | Index) and op.heads > MAX_HEADS:
            yield f"{op.heads} heads (at most {MAX_HEADS})"
        if isinstance(op, Attend) and op.chosen and (op.window or op.ahead):
            yield "sparse attention with a window, or over later rows"
        if isinstance(op, Experts) and (op.count > _MAX_EXPERTS or op.used > _MAX_USED_EXPERTS):
            yield f"{op.used} of {op.count} experts (at most {_MAX_USED_EXPERTS} of {_MAX_EXPERTS})"
        if isinstance(op, Experts) and is_encoder(ops):
            yield "experts in an encoder"
        if isinstance(op, Index) and PAGING.page_positions % op.block:
            yield f"blocks of {op.block} positions (a divisor of {PAGING.page_positions})"
        if isinstance(op, DeltaRule | Scan) and op.state_shape[1] > _MAX_HEAD_SIZE:
            yield f"recurrent heads of {op.state_shape[1]} elements (at most {_MAX_HEAD_SIZE})"
    if sum(isinstance(op, LookUp) for op in ops) > 1:
        yield "second table of n-grams"


TRAITS = Traits(
    FORMATS.keys(),
    packed_size,
    PAGING,
    cache_types=("f16", "f32"),
    rounding=lambda features: _ROUNDING,
    missing_kernels=lambda ops: list(dict.fromkeys(_missing(ops))),
    compilers=(PACKAGE,),
    runs_stock_kernels=False,  # IREE compiles them for one GPU's subgroups and limits
)
