"""The layout of the state buffer. `kernels/state.cuh` describes its parts."""

from kilnlm_runtime import abi
from kilnlm_toolchain.cuda import formats
from kilnlm_toolchain.cuda.gpu import MAX_BLOCKS
from kilnlm_toolchain.cuda.table import Table
from kilnlm_toolchain.cuda.weights import aligned
from kilnlm_toolchain.step import Step

CONTROL_BYTES = 4096
MAX_HEAD_SIZE = 256  # a warp holds a head, 8 elements to a lane
MAX_HEADS_TOGETHER = 4
MAX_SGEMM_SCRATCH_BYTES = 64 << 20


def padded_head(size: int) -> int:
    return size + -size % 16


def gemm_scratch_bytes(rows: int, columns: int, arithmetic: str) -> int:
    """What `prepare_inputs` writes: a factor for each row, and the rows."""
    return rows * (4 + formats.spans(columns) * formats.SPAN * (4 if arithmetic == "f32" else 2))


class StateLayout:
    def __init__(self, step: Step, table: Table) -> None:
        self.scratch_bytes = CONTROL_BYTES
        self.splits_bytes = MAX_BLOCKS * MAX_HEADS_TOGETHER * (MAX_HEAD_SIZE + 4) * 4
        self.rows_at = self._reserve(3 * table.chunk * 4)
        self.clocks_at = self._reserve((len(step.ops) + 1) * 8)
        self.winners_at = self._reserve(max(table.chunk, step.context * abi.MAX_BATCH) * 8)
        self.splits_at = self._reserve(self.splits_bytes)
        self.activations_at = self._reserve(table.activation_bytes)

        self.cache_bytes = 2 if step.cache_type == "f16" else 4  # of one element
        elements = sum(2 * op.kv_heads * padded_head(op.head_size) for op in step.attentions)
        self.position_bytes = elements * self.cache_bytes

    def _reserve(self, size: int) -> int:
        start = self.scratch_bytes
        self.scratch_bytes += aligned(size)
        return start
