"""What every kernel is specialised for: the instruction set, and the layout of the state.

    scratch: [shared][private scratch of each worker]
    page:    [layer][KV head][keys, values]
    keys:    [position / 32][element][position % 32]
    values:  [element / 32][position][element % 32]

In a q8_0 cache, 32 positions' keys are a panel of a Q8_0 matrix, and each 32 elements' values end in
an f16 scale for each position.

An activation is float32 [row][width, padded to 32]. What the padding holds is undefined.
"""

from typing import Literal

from kilnlm_runtime.bundle.abi import MAX_THREADS
from kilnlm_toolchain.backends.cpu.formats import FORMATS, PANEL, SLICE, QuantFormat
from kilnlm_toolchain.backends.cpu.isa import Isa
from kilnlm_toolchain.backends.cpu.language import LIBRARY, LINE
from kilnlm_toolchain.backends.cpu.traits import PAGING
from kilnlm_toolchain.backends.cpu.weights import padded
from kilnlm_toolchain.ir.activations import place_activations
from kilnlm_toolchain.ir.paging import scratch_start
from kilnlm_toolchain.ir.schedule import FEW_ROWS
from kilnlm_toolchain.ir.step import Experts, Step, matrices_read
from kilnlm_toolchain.ir.tensors import Weight

CHUNK = 256  # rows in a prefill call
BATCH = 64  # rows whose token one call chooses
PAGE = PAGING.page_positions
MAX_ROW_TILE = 128  # rows that a projection multiplies at a time
EXPERT_TILE = 64  # and an expert
FAR_TILE, FAR_QUERIES, FAR_BLOCK = 48, 192, 64  # far attention's queries in a tile and a task, and positions

# The forms of activations that weights multiply, with the bytes of a slice. See kernels/operands.py.
Form = Literal["floats", "pairs", "bytes", "short_sums", "nibbles"]
SLICE_BYTES: dict[Form, int] = {
    "floats": 4 * SLICE,
    "pairs": 2 * SLICE,
    "bytes": SLICE + 16,
    "short_sums": SLICE + 32,
    "nibbles": 2 * SLICE + 16,
}


def form_for(isa: Isa, type: str) -> Form:
    format = FORMATS[type]
    if not isinstance(format, QuantFormat):
        return "pairs" if type == "BF16" and isa.multiplies_bf16 else "floats"
    if not isa.sums_short:
        return "bytes"
    return "nibbles" if isa.takes_nibbles(format.bits) else "short_sums"


def row_bytes(width: int) -> int:
    return 4 * padded(width)


class _Arena:
    def __init__(self) -> None:
        self.size = 0

    def take(self, size: int) -> int:
        start = self.size
        self.size += size + -size % LINE
        return start


class Machine:
    def __init__(self, step: Step, isa: Isa, seq: int) -> None:
        self.isa, self.vocab, self.context = isa, step.vocab, max(step.context, seq)
        self.chunk = max(CHUNK, seq)
        self.cache_type, self.token_ids = step.cache_type, step.token_ids
        self.query_tile = 12 if isa.registers == 32 else 6  # queries that attend together, two registers each
        self.head_bytes = max(row_bytes(op.head_size) for op in step.attentions)
        self.state = PAGING.state(step.ops, step.cache_type)
        self.scratch_start = scratch_start(self.state, step.context)

        shared = _Arena()
        self.activations, size = place_activations(step, lambda value: self.chunk * row_bytes(value.width))
        shared.take(size)
        self.best = shared.take(8 * self.chunk)  # the argmax so far, for each row
        self.partial_bytes = self.head_bytes + LINE
        heads = max(op.heads for op in step.attentions)
        self.partial_rows = max(FEW_ROWS * MAX_THREADS, self.chunk)  # times their stretches
        self.partials = shared.take(self.partial_rows * heads * self.partial_bytes)
        self.logits = shared.take(BATCH * row_bytes(step.vocab))  # for sampling
        if mixtures := [op for op in step.ops if isinstance(op, Experts)]:
            self._place_experts(mixtures, shared)
        self.shared_bytes = shared.size

        private = _Arena()
        matrices = [matrix for op in step.ops for matrix in matrices_read(op)]
        slices = max(padded(matrix.columns) for matrix in matrices) // SLICE
        rows = MAX_ROW_TILE + 1  # rows go in pairs
        forms = {self.form(matrix.type) for matrix in matrices}
        self.operands = {form: private.take(rows * slices * SLICE_BYTES[form]) for form in sorted(forms)}
        self.sums = [private.take(rows * PANEL * 4) for _ in range(2)]
        self.queries = private.take(self.query_tile * self.head_bytes)
        self.mixed = private.take(self.query_tile * self.head_bytes)
        # The odd line keeps the rows in different sets of the first-level cache.
        self.score_bytes = row_bytes(PAGE) + LINE
        self.scores = private.take(self.query_tile * self.score_bytes)
        self.scaled_scores = private.take(
            self.query_tile * self.score_bytes
        )  # these two are for a q8_0 cache
        self.query_operands = private.take((self.query_tile + 1) * self.head_bytes)
        self.attends_far = "avx512vnni" in isa.features and step.cache_type != "f32"
        if self.attends_far:
            self._place_far_attention(private)
        self.sampling = private.take(row_bytes(step.vocab))
        self.raw_logits = private.take(row_bytes(step.vocab))
        self.lone_rows, self.spans = (private.take(8 * self.chunk) for _ in range(2))  # of attention
        self.row_factors = private.take(16 * self.chunk)  # of the delta rule
        self.stalls = private.take(8)  # see kernels/tasks.py
        self.private_bytes = private.size

    def _place_far_attention(self, private: _Arena) -> None:
        """See kernels/far_attention.py."""
        self.far_queries = private.take(FAR_QUERIES * self.head_bytes // 2)
        self.far_mixed = private.take(FAR_QUERIES * self.head_bytes)
        self.far_totals = private.take(12 * FAR_QUERIES)
        self.far_keys, self.far_values = (private.take(FAR_BLOCK * self.head_bytes // 2) for _ in range(2))
        self.far_key_scales, self.far_value_scales = (
            private.take(4 * FAR_BLOCK),
            private.take(self.head_bytes),
        )
        self.far_scores = private.take(4 * FAR_BLOCK * FAR_TILE)

    def _place_experts(self, ops: list[Experts], shared: _Arena) -> None:
        """See kernels/experts.py."""

        def prepared(matrix: Weight) -> int:
            return padded(matrix.columns) // SLICE * SLICE_BYTES[self.form(matrix.type)]

        firsts = [matrix for op in ops for matrix in op.matrices()[:2]]
        size, forms = self.chunk * max(map(prepared, firsts)), {self.form(matrix.type) for matrix in firsts}
        self.expert_inputs = {form: shared.take(size) for form in sorted(forms)}
        pairs = self.chunk * max(op.used for op in ops)
        self.expert_pairs = shared.take(8 * pairs)
        self.expert_groups = shared.take(16 * (1 + max(op.count for op in ops)))
        self.expert_hidden = shared.take((pairs + 1) * max(prepared(op.matrices()[2]) for op in ops))

    def form(self, type: str) -> Form:
        return form_for(self.isa, type)


def machine() -> Machine:
    """That of the library being written."""
    return LIBRARY.get().machine
