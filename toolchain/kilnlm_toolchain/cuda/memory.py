"""The layout of the state buffer. `kernels/state.cuh` describes its parts."""

from kilnlm_toolchain.caches import CUDA_PAGING, scratch_start
from kilnlm_toolchain.cuda.gpu import MAX_BLOCKS
from kilnlm_toolchain.cuda.table import Table
from kilnlm_toolchain.cuda.weights import aligned
from kilnlm_toolchain.schedule import FEW_ROWS
from kilnlm_toolchain.step import Step

BATCH = 64  # rows whose token one call chooses
MAX_HEAD_SIZE = 256  # a warp holds a head, 8 elements to a lane
MAX_HEADS_TOGETHER = 4
MAX_SGEMM_SCRATCH_BYTES = 64 << 20
_CONTROL_BYTES = 4096


class StateLayout:
    """Places are in bytes from the state's start."""

    def __init__(self, step: Step, table: Table, gemm_split_bytes: int, gemm_input_bytes: int) -> None:
        self.sequence = CUDA_PAGING.state(step.ops, step.cache_type)
        self.padded_vocab = step.vocab + -step.vocab % 128
        self.splits_bytes = MAX_BLOCKS * MAX_HEADS_TOGETHER * (MAX_HEAD_SIZE + 4) * 4
        row_of_logits = 2 * self.padded_vocab * 4
        self.end = scratch_start(self.sequence, step.context)
        self.places = {
            name: self._reserve(size)
            for name, size in {
                "control": _CONTROL_BYTES,
                "rows": 3 * table.chunk * 4,
                "segments": table.chunk * 16,
                "clocks": (len(step.ops) + 1) * 8,
                "winners": table.chunk * 8,
                "splits": self.splits_bytes,
                "activations": table.activation_bytes,
                "logits": BATCH * row_of_logits,
                "gemm_splits": gemm_split_bytes,
                "factors": table.chunk * 4,
                "gemm_input": gemm_input_bytes,
            }.items()
        }
        self.lean_end = self.places["logits"] + FEW_ROWS * row_of_logits

    def _reserve(self, size: int) -> int:
        start = self.end
        self.end += aligned(size)
        return start
