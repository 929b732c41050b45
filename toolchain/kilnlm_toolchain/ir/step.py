"""A traced forward pass: the fused ops that backends implement, in order.

`kilnlm_exporter.models.ops` holds the torch definition of each. Every op works on a number of rows that is
known only at run time, and each row has a token, a cache slot and a position. Vectors (norm weights,
biases, RoPE frequencies) are always F32. A step is plain data, so it can be stored as JSON.

A decoder's step ends in a `Head`. Any other is an encoder's: a call holds whole texts, nothing is kept
between calls, and the last op gives the result. Its rows have a segment too. An image's tower is an encoder.

An op states the `widths` of its outputs and, if it keeps a part of a sequence's state, its `state_shape`.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

import msgspec

from kilnlm_runtime.bundle.manifest import Json, Strict
from kilnlm_runtime.bundle.ngrams import NGrams
from kilnlm_runtime.bundle.versions import Versioned
from kilnlm_toolchain.ir.tensors import Weight

# gelu is the tanh approximation. Only encoders have exact_gelu and tanh.
# "clamped" is `g * sigmoid(1.702 g) * (up + 1)`, with g below 7 and up within 7.
Gate = Literal["silu", "gelu", "sigmoid", "identity", "clamped", "exact_gelu", "tanh", "squared_relu"]
CLAMPED_SLOPE, CLAMPED_LIMIT = 1.702, 7.0
L2_EPSILON = 1e-6  # of the delta rule's queries and keys
MATCH_FLOOR = 1e-6  # see `Match`
MAX_SLICES = 4  # of a `Join`
Pairing = Literal["neighbours", "halves"]  # which two elements of a head RoPE rotates together
Pooling = Literal["mean", "cls", "last"]
Line = Literal["token", "position", "segment"]
CacheType = Literal["f16", "f32", "q8_0"]
# A bundle of version 1 is compiled again unasked, so it keeps its rounding, and with that its tokens.
STEP_FORMAT = Versioned[Json]("step", (lambda step: step | {"fine_rounding": True}, lambda step: step))


class Activation(Strict, frozen=True):
    """A float32 [rows, width] value, written by exactly one op."""

    id: int
    width: int


def unnumbered(width: int = 0) -> Activation:
    """Stands for an output until its op is recorded."""
    return Activation(-1, width)


class Norm(Strict, frozen=True):
    """RMS normalisation."""

    weight: Weight
    epsilon: float


class Linear(Strict, frozen=True):
    matrix: Weight
    bias: Weight | None = None


class LongRope(Strict, frozen=True):
    """Other frequencies, for every row of a text that is longer than `short_context`.

    A row before that position cannot know, so its caller says so by adding `mark`, the vocabulary's size, to
    its token.
    """

    frequencies: Weight
    short_context: int
    mark: int


class Growth(Strict, frozen=True):
    """The factor `1 + rate * log(1 + position // period)`."""

    rate: float
    period: int


class Embed(Strict, frozen=True, tag=True, kw_only=True):
    """`table[token] * scale`. The first starts the residual stream, and an encoder may add others to it."""

    out: Activation = unnumbered()
    table: Weight
    scale: float
    by: Line = "token"
    residual: Activation | None = None
    given: bool = False  # whether a row whose details name a row of floats takes that instead, unscaled

    @property
    def widths(self) -> tuple[int, ...]:
        return (self.table.columns,)


class Given(Strict, frozen=True, tag=True, kw_only=True):
    """Columns of the floats that an encoder's caller passes."""

    out: Activation
    start: int

    @property
    def widths(self) -> tuple[int, ...]:
        return (self.out.width,)


class Recent(Strict, frozen=True, tag=True, kw_only=True):
    """The row's last tokens, newest first. Any before the text or an earlier `end` count as `end`."""

    out: Activation
    end: int
    layer: int

    @property
    def widths(self) -> tuple[int, ...]:
        return (self.out.width,)

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.out.width - 1, 1


class LookUp(Strict, frozen=True, tag=True, kw_only=True):
    """The row of each of the table's heads, side by side, for the tokens of a `Recent`."""

    out: Activation = unnumbered()
    x: Activation
    table: NGrams

    @property
    def widths(self) -> tuple[int, ...]:
        return (len(self.table.sizes) * self.table.columns,)


class Rotation(Strict, frozen=True, tag=True, kw_only=True):
    """`magnitude * [cos | sin](position * frequencies)`."""

    out: Activation = unnumbered()
    frequencies: Weight
    magnitude: float
    long: LongRope | None = None
    axes: Weight | None = None  # for each frequency: which of the offsets in a row's details, 0 to 2, it adds
    anchored: bool = False  # in a draft, every row has the position of the first

    @property
    def widths(self) -> tuple[int, ...]:
        return (2 * self.frequencies.columns,)


class Project(Strict, frozen=True, tag=True, kw_only=True):
    """Up to three matrices, of any mix of types, applied to `norm(x)`.

    Plainly, each gives one output. With `gate` there are two, and one output: `gate(first) * second`.
    The second may be left out.
    With `residual` there is one, and its output is the next value of the residual stream.
    """

    outs: tuple[Activation, ...] = ()
    x: Activation
    norm: Norm | None = None
    linears: tuple[Linear, ...]
    gate: Gate | None = None
    residual: Activation | None = None

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(each.matrix.rows for each in self.linears[: 1 if self.gate else None])


class Index(Strict, frozen=True, tag=True, kw_only=True):
    """Chooses the blocks of positions that sparse attention sees. Heads are rotated in halves.

    The row at a block's last position stores its `k` as the block's key. A finished block's score is the sum
    over the heads of Q of `max(q . key, 0)`, and the lowest block wins a tie. The output has the numbers of
    the best, in ascending order. It is undefined until there are more to choose from than that.
    Without `q` it only stores.
    """

    out: Activation = unnumbered()
    q: Activation | None
    k: Activation
    rotation: Activation
    k_rotation: Activation
    q_norm: Norm | None
    k_norm: Norm
    layer: int
    block: int  # positions
    count: int  # of the blocks that are chosen

    @property
    def widths(self) -> tuple[int, ...]:
        return (self.count,) if self.q else ()

    @property
    def state_shape(self) -> tuple[int, ...]:
        """Of one block."""
        return (self.k.width,)

    @property
    def heads(self) -> int:
        return self.q.width // self.k.width if self.q else 0

    @property
    def dense_positions(self) -> int:
        return (self.count + 1) * self.block - 1


class Attend(Strict, frozen=True, tag=True, kw_only=True):
    """Normalise and rotate each head of Q and K, store K and V in the cache, and attend causally.

    Without `q` it only stores. In a draft it may lack `k` and `v`. Then it reads what the decoder has stored
    under `layer`, as the position before the draft's first row would.
    """

    out: Activation = unnumbered()
    q: Activation | None
    k: Activation | None
    v: Activation | None
    rotation: Activation | None = None  # turns the first `rotation.width` elements of each head
    pairing: Pairing
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    layer: int  # the number of its part of a sequence's state
    head_size: int
    scale: float
    window: int = 0  # positions that a row sees, its own included; 0 for all
    cap: float = 0.0  # unless 0, a score becomes `cap * tanh(score / cap)`
    sinks: Weight | None = None  # for each head, the score of a further position whose value is zero
    v_epsilon: float | None = None  # of a norm without weights on each head of V
    shared: bool = False  # an earlier op has stored these keys and values, under the same `layer`
    growth: Growth | None = None  # of the queries
    causal: bool = True  # in an encoder, a row may also see the rest of its text, or its window that way too
    ahead: bool = False  # whether a row also sees as many later rows as its details say
    borrowed_heads: int = 0  # the KV heads, if there is no `k`
    block: int = 0  # unless 0, the layer is sparse: a row sees its unfinished block, and the `chosen` ones
    chosen: Activation | None = None

    @property
    def widths(self) -> tuple[int, ...]:
        return (self.q.width,) if self.q else ()

    @property
    def dense_positions(self) -> int:
        """The rows before this see every block, and pass over `chosen`."""
        return (self.chosen.width + 1) * self.block - 1 if self.chosen else 1 << 30

    @property
    def state_shape(self) -> tuple[int, ...]:
        """Of one position."""
        return 2, self.kv_heads, self.head_size

    @property
    def heads(self) -> int:
        return self.q.width // self.head_size if self.q else self.kv_heads

    @property
    def kv_heads(self) -> int:
        return self.k.width // self.head_size if self.k else self.borrowed_heads


class AddNorm(Strict, frozen=True, tag=True, kw_only=True):
    """`(residual + norm(x)) * scale`, in `residual`'s place. A short norm applies to each run of its size."""

    out: Activation = unnumbered()
    x: Activation
    norm: Norm
    residual: Activation | None
    scale: Weight | None = None  # one number
    bias: Weight | None = None  # makes it an encoder's LayerNorm, which has no `residual` and no `scale`

    @property
    def widths(self) -> tuple[int, ...]:
        return (self.x.width,)


class Inject(Strict, frozen=True, tag=True, kw_only=True):
    """Adds to each of `count` residual streams, which lie side by side: `x * scale * sigmoid(by[stream])`.

    `x` is as wide as one stream, or as all. Without `by` it is added as it is. The first output is in
    `residual`'s place. With `norm`, a second has each stream normalised, times its part of the weight.
    """

    outs: tuple[Activation, ...] = ()
    x: Activation
    by: Activation | None = None
    scale: float = 1.0
    residual: Activation | None = None
    norm: Norm | None = None
    count: int
    width: int  # of all streams

    @property
    def widths(self) -> tuple[int, ...]:
        return (self.width,) * (2 if self.norm else 1)


class Match(Strict, frozen=True, tag=True, kw_only=True):
    """For each stream, `sign(d) * sqrt(max(|d|, MATCH_FLOOR))`, where d is `x . by / sqrt(its width)`."""

    out: Activation
    x: Activation
    by: Activation

    @property
    def widths(self) -> tuple[int, ...]:
        return (self.out.width,)


class Slice(Strict, frozen=True):
    x: Activation
    start: int
    width: int


class Join(Strict, frozen=True, tag=True, kw_only=True):
    """Up to MAX_SLICES, side by side."""

    out: Activation = unnumbered()
    slices: tuple[Slice, ...]

    @property
    def widths(self) -> tuple[int, ...]:
        return (sum(each.width for each in self.slices),)


class Clamp(Strict, frozen=True, tag=True, kw_only=True):
    """In an encoder, `x` within `bounds`: the least value, then the greatest."""

    out: Activation = unnumbered()
    x: Activation
    bounds: Weight

    @property
    def widths(self) -> tuple[int, ...]:
        return (self.x.width,)


class Multiply(Strict, frozen=True, tag=True, kw_only=True):
    """`x[start : start + out.width] * gate(by)`. A `by` of width 1 applies to the whole row.

    With `folds`, both are so many times as wide, and the runs of their product are added up.
    """

    out: Activation
    x: Activation
    start: int = 0
    by: Activation
    gate: Gate
    folds: int = 1

    @property
    def widths(self) -> tuple[int, ...]:
        return (self.out.width,)


class Route(Strict, frozen=True, tag=True, kw_only=True):
    """The experts with the highest scores, best first, as [their numbers | their shares of a softmax]."""

    out: Activation
    scores: Activation
    normalise: bool  # whether the shares of the chosen add up to 1
    scales: Weight | None = None  # a further factor for each expert
    sigmoid: bool = False  # in place of the softmax
    biases: Weight | None = None  # added to the sigmoids, for the choice alone

    @property
    def widths(self) -> tuple[int, ...]:
        return (self.out.width,)

    @property
    def used(self) -> int:
        return self.out.width // 2


class Experts(Strict, frozen=True, tag=True, kw_only=True):
    """`residual` plus the weighted sum of a row's experts, each a gated feed-forward layer on `norm(x)`.

    Each matrix holds the rows of one expert after those of another, and so does each bias.
    """

    out: Activation = unnumbered()
    x: Activation
    norm: Norm | None
    routes: Activation
    linears: tuple[Linear, ...]  # gate, up and down; the second may be left out
    gate: Gate
    residual: Activation | None

    @property
    def widths(self) -> tuple[int, ...]:
        return (self.x.width,)

    @property
    def count(self) -> int:
        return self.linears[-1].matrix.rows // self.out.width

    @property
    def used(self) -> int:
        return self.routes.width // 2

    def matrices(self, experts: int = 1) -> list[Weight]:
        """The shapes of so many experts."""
        whole = (linear.matrix for linear in self.linears)
        return [msgspec.structs.replace(each, rows=each.rows // self.count * experts) for each in whole]


class Convolve(Strict, frozen=True, tag=True, kw_only=True):
    """`gate` of each channel's weighted sum over the last positions. `weights` is [oldest first][channel]."""

    out: Activation = unnumbered()
    x: Activation
    weights: Weight
    gate: Gate
    layer: int
    bias: Weight | None = None
    dilation: int = 1  # positions from one tap to the next

    @property
    def widths(self) -> tuple[int, ...]:
        return (self.x.width,)

    @property
    def taps(self) -> int:
        return self.weights.columns // self.x.width

    @property
    def state_shape(self) -> tuple[int, ...]:
        return (self.taps - 1) * self.dilation, self.x.width


class DeltaRule(Strict, frozen=True, tag=True, kw_only=True):
    """Linear attention. Each head's matrix S fades, learns to map the row's key to its value, and is queried:

        S *= exp(rate * softplus(decay + bias));  S += k (v - S'k)' * sigmoid(strength)
        out = norm(S'q / sqrt(size)) * gate(gates)

    Q and K are first scaled to unit length. Head h has those of key head `h % key_heads`.
    """

    out: Activation = unnumbered()
    qkv: Activation
    decays: Activation
    strengths: Activation
    gates: Activation
    rates: Weight
    biases: Weight
    norm: Norm
    layer: int
    gate: Gate = "silu"

    @property
    def widths(self) -> tuple[int, ...]:
        return (self.gates.width,)

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.decays.width, self.norm.weight.columns, self.norm.weight.columns

    @property
    def key_heads(self) -> int:
        return (self.qkv.width - self.out.width) // (2 * self.norm.weight.columns)


class Scan(Strict, frozen=True, tag=True, kw_only=True):
    """Mamba-2, which is the delta rule without its correction. With `time = softplus(decay + bias)`:

        S *= exp(rate * time);  S += k v' * time;  out = norm((S'q + skip * v) * silu(gates))

    `qkv` is [values | keys | queries]. Neighbouring heads share a key head, and are normalised together, by
    their part of the norm's weight.
    """

    out: Activation = unnumbered()
    qkv: Activation
    decays: Activation
    gates: Activation
    rates: Weight
    biases: Weight
    skips: Weight
    norm: Norm
    layer: int
    key_heads: int

    @property
    def widths(self) -> tuple[int, ...]:
        return (self.gates.width,)

    @property
    def state_shape(self) -> tuple[int, ...]:
        """Heads, key elements, value elements."""
        heads, keys = self.decays.width, (self.qkv.width - self.gates.width) // 2
        return heads, keys // self.key_heads, self.gates.width // heads


class Pool(Strict, frozen=True, tag=True, kw_only=True):
    """One row for each of an encoder's texts. The ops after it work on those.

    With `group`, one for each run of so many rows: their mean, or all side by side. Texts have whole runs.
    """

    out: Activation = unnumbered()
    x: Activation
    pooling: Pooling | Literal["join"]
    group: int = 0

    @property
    def widths(self) -> tuple[int, ...]:
        return (self.x.width * (self.group if self.pooling == "join" else 1),)


class Head(Strict, frozen=True, tag=True, kw_only=True):
    """The last op: logits from `norm(x)`, or their argmax, where the lowest index wins a tie."""

    x: Activation
    norm: Norm | None
    linear: Linear
    cap: float = 0.0  # as in `Attend`
    stream: Activation | None = None  # the last value of the residual stream, if that is not `x`

    @property
    def widths(self) -> tuple[int, ...]:
        return ()


Recurrent = Convolve | Recent | DeltaRule | Scan
RowOp = Embed | Given | LookUp | Rotation | AddNorm | Inject | Match | Join | Clamp | Multiply | Route
Op = RowOp | Project | Index | Attend | Experts | Recurrent | Pool | Head


class Step(Strict, frozen=True):
    """Nothing reads a value of the residual stream after the next is made, so it can be updated in place."""

    ops: tuple[Op, ...]
    context: int  # the most positions of a sequence
    cache_type: CacheType
    version: int = STEP_FORMAT.version
    fine_rounding: bool = False  # an f16 cache holds floats, and at most 32 activations share a scale
    # The model's own head, which guesses a row's successor. It ends in a `Head` too. Its rows go through it
    # one after another, and `ops` keep its layers' state up to date.
    draft: tuple[Op, ...] = ()

    @property
    def all_ops(self) -> tuple[Op, ...]:
        return self.ops + self.draft

    @property
    def ngrams(self) -> NGrams | None:
        return next((op.table for op in self.ops if isinstance(op, LookUp)), None)

    @property
    def given_width(self) -> int:
        """Of a row of the caller's floats: an image's patch for an encoder, or its row for a decoder."""
        given = [op.start + op.out.width for op in self.ops if isinstance(op, Given)]
        return max(given + [op.out.width for op in self.ops if isinstance(op, Embed) and op.given], default=0)

    @property
    def group(self) -> int:
        """An encoder's rows for each row of its result, or 0 if that is a text's."""
        return next((op.group for op in self.ops if isinstance(op, Pool)), 0)

    @property
    def residual(self) -> Activation:
        """The last value of a decoder's residual stream."""
        return self.head.stream or self.head.x

    @property
    def head(self) -> Head:
        head = self.ops[-1]
        assert isinstance(head, Head)
        return head

    @property
    def encodes(self) -> bool:
        return is_encoder(self.ops)

    @property
    def vocab(self) -> int:
        return self.table_rows("token") if self.encodes else self.head.linear.matrix.rows

    @property
    def width(self) -> int:
        """Of an encoder's result, or of what a decoder's head takes."""
        return self.ops[-1].widths[0] if self.encodes else self.head.x.width

    def table_rows(self, by: Line) -> int:
        """0 if there is no such table."""
        return next((op.table.rows for op in self.ops if isinstance(op, Embed) and op.by == by), 0)

    @property
    def short_context(self) -> int:
        """That of its `LongRope`, or 0."""
        return next((op.long.short_context for op in self.ops if isinstance(op, Rotation) and op.long), 0)

    @property
    def token_ids(self) -> int:
        """How many a row may have, with the marked ones."""
        return self.vocab * (2 if self.short_context else 1)

    @property
    def attentions(self) -> list[Attend]:
        return [op for op in self.all_ops if isinstance(op, Attend)]

    @property
    def stream(self) -> list[int]:
        """The index of each op that gives a new value of the residual stream."""
        indices, value = [], self.residual
        for index, op in reversed(list(enumerate(self.ops))):
            if value in outputs(op):
                indices.append(index)
                value = residual_of(op) or value
        return indices[::-1]

    @property
    def tensors(self) -> list[Weight]:
        """Every weight once, in order of first use."""
        return list(dict.fromkeys(tensor for op in self.all_ops for tensor in parts(op, Weight)))


def decode_step(data: bytes, where: object) -> Step:
    document = msgspec.json.decode(data, type=Json)
    version = msgspec.convert(document.pop("version", 1), int)  # the first release wrote none
    return msgspec.convert(STEP_FORMAT.upgrade(document, version, where), Step)


def is_encoder(ops: Sequence[Op]) -> bool:
    return not isinstance(ops[-1], Head)


def parts(value: object, kind: type | tuple[type, ...]) -> Iterator:
    """Everything of type `kind` inside an op, in the order of its fields."""
    if isinstance(value, kind):
        yield value
    elif isinstance(value, msgspec.Struct | tuple):
        for field in value if isinstance(value, tuple) else msgspec.structs.astuple(value):
            yield from parts(field, kind)


def outputs(op: Op) -> tuple[Activation, ...]:
    if isinstance(op, Project | Inject):
        return op.outs
    return () if isinstance(op, Head) or not op.widths else (op.out,)


def inputs(op: Op) -> list[Activation]:
    return [value for value in parts(op, Activation) if value.id >= 0 and value not in outputs(op)]


def residual_of(op: Op) -> Activation | None:
    """The value that the op's first output replaces."""
    return op.residual if isinstance(op, Embed | Project | AddNorm | Inject | Experts) else None


def linears(op: Op) -> tuple[Linear, ...]:
    """Those of a projection, which a schedule can tune."""
    if isinstance(op, Project):
        return op.linears
    return (op.linear,) if isinstance(op, Head) else ()


def matrices_read(op: Op) -> list[Weight]:
    """The matrices that one row passes through. Of experts, that is only a part."""
    return op.matrices(op.used) if isinstance(op, Experts) else [linear.matrix for linear in linears(op)]


def stateful(ops: Iterable[Op]) -> list[Attend | Index | Recurrent]:
    """The ops that keep a part of a sequence's state, in the order of their `layer`."""
    return [
        op for op in ops if isinstance(op, Index | Recurrent) or (isinstance(op, Attend) and not op.shared)
    ]


def label(op: Op) -> str:
    """A name that the same op of every layer shares, for profiles."""
    name = type(op).__name__.lower()
    if not (matrices := matrices_read(op)):
        return name
    types = "+".join(dict.fromkeys(matrix.type for matrix in matrices))
    return f"{name} {sum(matrix.rows for matrix in matrices)}x{matrices[0].columns} {types}"
