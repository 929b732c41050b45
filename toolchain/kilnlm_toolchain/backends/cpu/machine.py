"""What every kernel is specialised for: the instruction set, and the layout of the state.

    scratch: [details of the rows, if it takes images][shared][private scratch of each worker]
    page:    [layer][KV head][keys, values]

An encoder has no pages, and its scratch has the private parts first.

`kernels/cached_keys.py` and `cached_values.py` give their layouts, and `attend_sparse.py` a sparse layer's.

An activation is float32 [row][width, padded to 32]. What the padding holds is undefined.
"""

from dataclasses import replace
from typing import Literal

from kilnlm_runtime.bundle.abi import DRAFT_ROWS
from kilnlm_runtime.bundle.state import DETAILED_ROWS
from kilnlm_runtime.errors import UnsupportedModelError
from kilnlm_toolchain.backends.cpu.formats import FORMATS, PANEL, SLICE, WIDE_BLOCK, QuantFormat
from kilnlm_toolchain.backends.cpu.isa import X86, Isa
from kilnlm_toolchain.backends.cpu.language import LIBRARY, LINE
from kilnlm_toolchain.backends.cpu.traits import PAGING
from kilnlm_toolchain.backends.cpu.weights import padded
from kilnlm_toolchain.backends.interface import FLOAT_TYPES
from kilnlm_toolchain.ir.activations import place_activations
from kilnlm_toolchain.ir.paging import details_bytes, scratch_start
from kilnlm_toolchain.ir.step import DeltaRule, Embed, Experts, Index, Scan, Step, matrices_read
from kilnlm_toolchain.ir.tensors import Weight

CHUNK = 256  # rows in a prefill call
BATCH = 64  # rows whose token one call chooses
PAGE = PAGING.page_positions
MAX_ROW_TILE = 128  # rows that a projection multiplies at a time
EXPERT_TILE = 64  # and an expert
DELTA_ROWS = 64  # and a head of the delta rule
INDEX_ROWS = 16  # and an indexer
QUERY_BLOCK = 48  # queries that go through a page while it is in the CPU's caches
ENCODER_CHUNK = 8192  # rows in an encoder's call, unless one text may have more
KEY_BLOCK = 192  # keys that an encoder weighs at a time: whole tiles, whose scores fit the first-level cache
SPARE_ROWS = 12  # after each of an encoder's activations, as a tile of keys may run past the last row

# The forms of activations that weights multiply, with the bytes of a slice or block. See operands.py.
Form = Literal["floats", "pairs", "halves", "bytes", "short_sums", "nibbles", "blocks"]
OPERAND_BYTES: dict[Form, int] = {
    "floats": 4 * SLICE,
    "pairs": 2 * SLICE,
    "halves": 2 * WIDE_BLOCK + LINE,
    "bytes": SLICE + 16,
    "short_sums": SLICE + 32,
    "nibbles": 2 * SLICE + 16,
    "blocks": WIDE_BLOCK + 96,
}


def operand_columns(form: Form) -> int:
    return WIDE_BLOCK if form in ("blocks", "halves") else SLICE


def operand_count(form: Form, width: int) -> int:
    return -(-width // operand_columns(form))


def form_for(isa: Isa, type: str, by_slice: bool = False) -> Form:
    """`by_slice` is for activations that are made a slice at a time."""
    format = FORMATS[type]
    if not isinstance(format, QuantFormat):
        return "pairs" if type == "BF16" and isa.multiplies_bf16 else "floats"
    if format.steps and isinstance(isa, X86) and not by_slice:
        return "blocks"
    if not isa.sums_short:
        return "bytes"
    return "nibbles" if isa.takes_nibbles(format.bits) else "short_sums"


def row_bytes(width: int) -> int:
    """Rows that lie whole pages apart would all meet in the same few sets of a cache."""
    size = 4 * padded(width)
    return size if size % 2048 else size + 2 * LINE


def delta_row_bytes(keys: int, values: int) -> int:
    return 4 * (2 * keys + values) + LINE


def _prepared(form: Form, width: int) -> int:
    return operand_count(form, width) * OPERAND_BYTES[form]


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
        self.cache_type, self.token_ids = step.cache_type, step.token_ids
        self.query_tile = 12 if isa.registers == 32 else 6  # queries that attend together, two registers each
        indexers = [op for op in step.all_ops if isinstance(op, Index)]
        sizes = [op.head_size for op in step.attentions] + [op.k.width for op in indexers]
        self.head_bytes, self.given_width = max(map(row_bytes, sizes)), step.given_width
        self.encodes, self._fine = step.encodes, step.fine_rounding
        # See kernels/operands.py. It saves one of the eleven instructions for each slice's product.
        types = {matrix.type for op in step.ops for matrix in matrices_read(op)}
        self.lifts = step.encodes and isa.vnni and types - set(FLOAT_TYPES) == {"Q8_0"}
        # See kernels/halves.py and text_softmax.py. A tower in F32 rounds nothing.
        self.in_halves = step.encodes and step.given_width > 0 and isinstance(isa, X86) and types != {"F32"}
        if step.encodes:
            self._place_encoder(step)
        else:
            self._place_decoder(step, seq, indexers)

    def _place_encoder(self, step: Step) -> None:
        """The places of activations count bytes for each row, as a call's scratch fits its own rows."""
        self.context, self.chunk = step.context, max(step.context, ENCODER_CHUNK)
        self.activations, self.spare = place_activations(step, lambda value: row_bytes(value.width))
        tables = [row_bytes(op.table.columns) for op in step.ops if isinstance(op, Embed)]
        self.shared_bytes = self.spare + max(tables, default=0)
        private = _Arena()
        self._place_projections(step, private)
        self.queries, self.running, self.mixed = (private.take(SLICE * self.head_bytes) for _ in range(3))
        self.scores = private.take(KEY_BLOCK * 4 * SLICE)
        if self.in_halves:
            rows = self.context + SPARE_ROWS
            self.keys, self.values = (private.take(rows * self.head_bytes // 2) for _ in range(2))
            self.key_scales, self.value_scales = private.take(4 * rows), private.take(self.head_bytes)
        self.positions, self.spans = private.take(4 * self.chunk), private.take(12 * self.chunk)
        self.stalls = private.take(8)
        self.private_bytes = private.size

    def _place_decoder(self, step: Step, seq: int, indexers: list[Index]) -> None:
        self.chunk = max(DETAILED_ROWS if step.given_width else CHUNK, seq)
        self.attends_in_pairs = isinstance(self.isa, X86) and step.cache_type != "f32" and not self._fine
        self.paging = PAGING if self.attends_in_pairs else replace(PAGING, f16_scale_bytes=0)
        self.state = self.paging.state(step.ops, step.cache_type)
        self.details = scratch_start(self.state, step.context)
        self.scratch_start = self.details + details_bytes(step)

        shared = _Arena()
        self.activations, size = place_activations(step, lambda value: self.chunk * row_bytes(value.width))
        shared.take(size)
        self.best = shared.take(8 * self.chunk)  # the argmax so far, for each row
        self.partial_bytes = self.head_bytes + LINE
        heads = max(op.heads for op in step.attentions)
        self.partial_pages = max(self.state.pages(self.context), 512)  # of all rows together
        self.partials = shared.take(self.partial_pages * heads * self.partial_bytes)
        self.logits = shared.take(BATCH * row_bytes(step.vocab))  # for sampling
        if mixtures := [op for op in step.all_ops if isinstance(op, Experts)]:
            self._place_experts(mixtures, shared)
        if indexers:
            self._place_rankings(indexers, shared)
        if step.draft:  # see kernels/decode.py
            self.guesses, self.verdicts = shared.take(4 * DRAFT_ROWS), shared.take(self.context)
        self.shared_bytes = shared.size

        private = _Arena()
        self._place_projections(step, private)
        self.queries = private.take((QUERY_BLOCK + 1) * self.head_bytes)
        self.running = private.take(QUERY_BLOCK * self.partial_bytes)
        self.mixed = private.take(self.query_tile * self.partial_bytes)
        # The odd line keeps the rows in different sets of the first-level cache.
        self.score_bytes = row_bytes(PAGE) + LINE
        self.scores = private.take(self.query_tile * self.score_bytes)
        self.sampling = private.take(row_bytes(step.vocab))
        self.raw_logits = private.take(row_bytes(step.vocab))
        self.lone_rows, self.spans = (private.take(8 * self.chunk) for _ in range(2))  # of attention
        if shapes := [op.state_shape for op in step.all_ops if isinstance(op, DeltaRule | Scan)]:
            _, keys, values = map(max, zip(*shapes, strict=True))
            self.delta_rows = private.take(DELTA_ROWS * delta_row_bytes(keys, values))
            self.guessed_strip = private.take(keys * 4 * SLICE)
        self.stalls = private.take(8)  # see kernels/tasks.py
        self.private_bytes = private.size

    def _place_projections(self, step: Step, private: _Arena) -> None:
        matrices = [matrix for op in step.all_ops for matrix in matrices_read(op)]
        widest = max(matrix.columns for matrix in matrices)
        rows = MAX_ROW_TILE + 1  # rows go in pairs
        forms = {self.form(matrix.type) for matrix in matrices}
        self.operands = {form: private.take(rows * _prepared(form, widest)) for form in sorted(forms)}
        self.sums = [private.take(rows * PANEL * 4) for _ in range(2)]

    def _place_rankings(self, ops: list[Index], shared: _Arena) -> None:
        """See kernels/indexer.py."""
        if odd := [op.block for op in ops if PAGE % op.block]:
            raise UnsupportedModelError(
                f"This model's sparse attention has blocks of {odd[0]} positions, and the CPU's kernels take "
                f"only a power of two up to {PAGE}. Use another model."
            )
        self.ranking_bytes = row_bytes(self.context // min(op.block for op in ops) + 1)
        self.rankings = shared.take(INDEX_ROWS * self.ranking_bytes)

    def _place_experts(self, ops: list[Experts], shared: _Arena) -> None:
        """See kernels/experts.py."""

        def prepared(matrix: Weight, by_slice: bool = False) -> int:
            return _prepared(self.form(matrix.type, by_slice), matrix.columns)

        firsts = [matrix for op in ops for matrix in op.matrices()[:-1]]
        size, forms = self.chunk * max(map(prepared, firsts)), {self.form(matrix.type) for matrix in firsts}
        self.expert_inputs = {form: shared.take(size) for form in sorted(forms)}
        pairs = self.chunk * max(op.used for op in ops)
        self.expert_pairs = shared.take(8 * pairs)
        self.expert_groups = shared.take(16 * (1 + max(op.count for op in ops)))
        self.expert_hidden = shared.take((pairs + 1) * max(prepared(op.matrices()[-1], True) for op in ops))

    def form(self, type: str, by_slice: bool = False) -> Form:
        form = form_for(self.isa, type, by_slice or self._fine)
        return "halves" if self.in_halves and form == "floats" and type != "F32" else form


def machine() -> Machine:
    """That of the library being written."""
    return LIBRARY.get().machine
