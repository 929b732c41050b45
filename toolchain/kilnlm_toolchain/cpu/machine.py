"""What every kernel is specialised for: the instruction set, and the layout of the state.

    state:   [shared scratch][private scratch of each worker][cache slot 0][cache slot 1]...
    slot:    [layer][KV head][keys, values]
    keys:    [position / 32][element][position % 32]
    values:  [element / 32][position][element % 32]

An activation is float32 [row][width, padded to 32]. What the padding holds is undefined.
"""

from typing import Literal

from kilnlm_runtime.abi import MAX_BATCH, MAX_THREADS
from kilnlm_toolchain.cpu.formats import FORMATS, PANEL, SLICE, QuantFormat
from kilnlm_toolchain.cpu.isa import Isa
from kilnlm_toolchain.cpu.language import LIBRARY, LINE
from kilnlm_toolchain.cpu.weights import padded
from kilnlm_toolchain.step import Activation, AddNorm, Project, Step, inputs, linears, outputs

CHUNK = 256  # rows in a prefill call
MAX_ROW_TILE = 128  # rows that a projection multiplies at a time

# The forms of activations that weights multiply, with the bytes of a slice. See kernels/operands.py.
Form = Literal["floats", "bytes", "nibbles"]
SLICE_BYTES: dict[Form, int] = {"floats": 4 * SLICE, "bytes": SLICE + 16, "nibbles": 2 * SLICE + 16}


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
        self.isa, self.vocab = isa, step.vocab
        self.chunk = max(CHUNK, seq)
        self.cache_element = 2 if step.cache_type == "f16" else 4
        self.query_tile = 12 if isa.registers == 32 else 6  # queries that attend together, two registers each
        attention = step.attentions[0]
        self.head_bytes = row_bytes(attention.head_size)
        self.position_bytes = (  # of one slot
            len(step.attentions) * attention.kv_heads * 2 * padded(attention.head_size) * self.cache_element
        )

        shared = _Arena()
        self.activations = self._place_activations(step, shared)
        self.best = shared.take(8 * self.chunk)  # the argmax so far, for each row
        self.partial_bytes = self.head_bytes + LINE
        self.partials = shared.take(MAX_BATCH * attention.heads * MAX_THREADS * self.partial_bytes)
        self.logits = shared.take(MAX_BATCH * row_bytes(step.vocab))  # for sampling
        self.shared_bytes = shared.size

        private = _Arena()
        slices = max(padded(value.width) for op in step.ops for value in inputs(op)) // SLICE
        rows = MAX_ROW_TILE + 1  # rows go in pairs
        forms = {self.form(linear.matrix.type) for op in step.ops for linear in linears(op)}
        self.operands = {form: private.take(rows * slices * SLICE_BYTES[form]) for form in sorted(forms)}
        self.sums = [private.take(rows * PANEL * 4) for _ in range(2)]
        self.queries = private.take(self.query_tile * self.head_bytes)
        self.mixed = private.take(self.query_tile * self.head_bytes)
        # The odd line keeps the rows in different sets of the first-level cache.
        self.score_bytes = row_bytes(max(step.context, seq)) + LINE
        self.scores = private.take(self.query_tile * self.score_bytes)
        self.sampling = private.take(row_bytes(step.vocab))
        self.private_bytes = private.size

    def form(self, type: str) -> Form:
        format = FORMATS[type]
        if not isinstance(format, QuantFormat):
            return "floats"
        return "nibbles" if self.isa.takes_nibbles(format.bits) else "bytes"

    def _place_activations(self, step: Step, arena: _Arena) -> dict[Activation, int]:
        last_use = {value: index for index, op in enumerate(step.ops) for value in inputs(op)}
        places: dict[Activation, int] = {}
        free: dict[int, list[int]] = {}
        for index, op in enumerate(step.ops):
            residual = op.residual if isinstance(op, Project | AddNorm) else None
            for value in outputs(op):
                if residual is not None:
                    places[value] = places[residual]
                elif free.get(value.width):
                    places[value] = free[value.width].pop()
                else:
                    places[value] = arena.take(self.chunk * row_bytes(value.width))
            for value in inputs(op):
                if last_use[value] == index and value != residual:
                    free.setdefault(value.width, []).append(places[value])
        return places


def machine() -> Machine:
    """That of the library being written."""
    return LIBRARY.get().machine
