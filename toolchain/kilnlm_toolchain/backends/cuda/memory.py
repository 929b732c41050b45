"""The layout of the state buffer. `kernels/state.cuh` describes its parts."""

from kilnlm_toolchain.backends.cuda.gpu import MAX_BLOCKS
from kilnlm_toolchain.backends.cuda.table import Table, activation_bytes
from kilnlm_toolchain.backends.cuda.traits import PAGING
from kilnlm_toolchain.backends.cuda.weights import aligned
from kilnlm_toolchain.ir.paging import scratch_start
from kilnlm_toolchain.ir.schedule import FEW_ROWS
from kilnlm_toolchain.ir.step import Activation, Attend, Experts, Step

BATCH = 64  # rows whose token one call chooses
GROUP_ROWS = 64  # in a task of an expert's GEMM
MAX_SGEMM_SCRATCH_BYTES = 64 << 20
MAX_ATTENTION_SPLITS = 16
_CONTROL_BYTES = 12 << 10
_GEMV_SPLIT_BYTES = 4096  # of a task


def grouped_rows(step: Step, chunk: int) -> int:
    """Room for a copy of each row for each of its experts, with padding and a last whole task."""
    return GROUP_ROWS + max(
        (chunk * op.used + 8 * op.count for op in step.ops if isinstance(op, Experts)), default=0
    )


class StateLayout:
    """Places are in bytes from the state's start."""

    def __init__(self, step: Step, table: Table, gemm_split_bytes: int, gemm_input_bytes: int) -> None:
        self.sequence = PAGING.state(step.ops, step.cache_type)
        self.padded_vocab = step.vocab + -step.vocab % 128
        # A split of attention leaves each head's padded values, and four more floats.
        mixed = max((op.heads * (op.head_size + 20) for op in step.ops if isinstance(op, Attend)), default=0)
        self.splits_bytes = max(FEW_ROWS * MAX_ATTENTION_SPLITS * mixed * 4, MAX_BLOCKS * _GEMV_SPLIT_BYTES)
        row_of_logits = 2 * self.padded_vocab * 4
        copies, experts = grouped_rows(step, table.chunk), [op for op in step.ops if isinstance(op, Experts)]
        hidden = Activation(-1, max((op.matrices()[0].rows for op in experts), default=0))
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
                "groups": copies * 8,
                "expert_hidden": activation_bytes(hidden, copies),
                "logits": BATCH * row_of_logits,
                "expert_outputs": max((activation_bytes(op.out, copies) for op in experts), default=0),
                "gemm_splits": gemm_split_bytes,
                "factors": max(table.chunk, copies) * 4,
                "gemm_input": gemm_input_bytes,
            }.items()
        }
        self.lean_end = self.places["logits"] + FEW_ROWS * row_of_logits

    def _reserve(self, size: int) -> int:
        start = self.end
        self.end += aligned(size)
        return start
