"""A traced forward pass: the fused ops that every backend implements, in order.

`kilnlm_exporter.models.ops` holds the torch definition of each. Every op works on a number of rows that is
known only at run time, and each row has a token, a cache slot and a position. Vectors (norm weights,
biases, RoPE frequencies) are always F32. A step is plain data, so it can be stored as JSON.
"""

from collections.abc import Iterator
from typing import Literal

import msgspec

from kilnlm_runtime.manifest import Json, Record
from kilnlm_runtime.versions import Versioned
from kilnlm_toolchain.tensors import Weight

Gate = Literal["silu", "gelu"]  # gelu is the tanh approximation
Pairing = Literal["neighbours", "halves"]  # which two elements of a head RoPE rotates together
CacheType = Literal["f16", "f32"]
STEP_FORMAT = Versioned[Json]("step")


class Activation(Record, frozen=True):
    """A float32 [rows, width] value, written by exactly one op."""

    id: int
    width: int


class Norm(Record, frozen=True):
    """RMS normalisation."""

    weight: Weight
    epsilon: float


class Linear(Record, frozen=True):
    matrix: Weight
    bias: Weight | None = None


class Embed(Record, frozen=True, tag=True):
    """Starts the residual stream: `table[token] * scale`."""

    out: Activation
    table: Weight
    scale: float


class Rotation(Record, frozen=True, tag=True):
    """`magnitude * [cos | sin](position * frequencies)`."""

    out: Activation
    frequencies: Weight
    magnitude: float


class Project(Record, frozen=True, tag=True):
    """Several matrices, of any mix of types, applied to `norm(x)`.

    Plainly, each gives one output. With `gate` there are two, and one output: `gate(first) * second`.
    With `residual` there is one, and its output is the next value of the residual stream.
    """

    outs: tuple[Activation, ...]
    x: Activation
    norm: Norm | None
    linears: tuple[Linear, ...]
    gate: Gate | None = None
    residual: Activation | None = None


class Attend(Record, frozen=True, tag=True):
    """Normalise and rotate each head of Q and K, store K and V in the cache, and attend causally."""

    out: Activation
    q: Activation
    k: Activation
    v: Activation
    rotation: Activation | None  # turns the first `rotation.width` elements of each head
    pairing: Pairing
    q_norm: Norm | None
    k_norm: Norm | None
    layer: int
    head_size: int
    scale: float
    window: int  # positions that a row sees, its own included; 0 for all

    @property
    def heads(self) -> int:
        return self.q.width // self.head_size

    @property
    def kv_heads(self) -> int:
        return self.k.width // self.head_size


class AddNorm(Record, frozen=True, tag=True):
    """The next value of the residual stream: `residual + norm(x)`."""

    out: Activation
    x: Activation
    norm: Norm
    residual: Activation


class Head(Record, frozen=True, tag=True):
    """The last op: logits from `norm(x)`, or their argmax, where the lowest index wins a tie."""

    x: Activation
    norm: Norm
    linear: Linear


Op = Embed | Rotation | Project | Attend | AddNorm | Head


class Step(Record, frozen=True):
    """Nothing reads a value of the residual stream after the next is made, so it can be updated in place."""

    ops: tuple[Op, ...]
    context: int  # the most positions of a sequence
    cache_type: CacheType
    version: int = STEP_FORMAT.version

    @property
    def head(self) -> Head:
        head = self.ops[-1]
        assert isinstance(head, Head)
        return head

    @property
    def vocab(self) -> int:
        return self.head.linear.matrix.rows

    @property
    def width(self) -> int:
        return self.head.x.width

    @property
    def attentions(self) -> list[Attend]:
        return [op for op in self.ops if isinstance(op, Attend)]

    @property
    def tensors(self) -> list[Weight]:
        """Every weight once, in order of first use."""
        return list(dict.fromkeys(tensor for op in self.ops for tensor in parts(op, Weight)))


def decode_step(data: bytes, where: object) -> Step:
    document = msgspec.json.decode(data, type=Json)
    version = msgspec.convert(document.pop("version", 1), int)  # the first release wrote none
    return msgspec.convert(STEP_FORMAT.upgrade(document, version, where), Step)


def parts(value: object, kind: type) -> Iterator:
    """Everything of type `kind` inside an op, in the order of its fields."""
    if isinstance(value, kind):
        yield value
    elif isinstance(value, msgspec.Struct | tuple):
        for field in value if isinstance(value, tuple) else msgspec.structs.astuple(value):
            yield from parts(field, kind)


def outputs(op: Op) -> tuple[Activation, ...]:
    if isinstance(op, Project):
        return op.outs
    return () if isinstance(op, Head) else (op.out,)


def inputs(op: Op) -> list[Activation]:
    return [value for value in parts(op, Activation) if value not in outputs(op)]


def residual_of(op: Op) -> Activation | None:
    """The value of the residual stream that the op updates."""
    return op.residual if isinstance(op, Project | AddNorm) else None


def linears(op: Op) -> tuple[Linear, ...]:
    if isinstance(op, Project):
        return op.linears
    return (op.linear,) if isinstance(op, Head) else ()


def label(op: Op) -> str:
    """A name that the same op of every layer shares, for profiles."""
    name = type(op).__name__.lower()
    if not (matrices := [linear.matrix for linear in linears(op)]):
        return name
    types = "+".join(dict.fromkeys(matrix.type for matrix in matrices))
    return f"{name} {sum(matrix.rows for matrix in matrices)}x{matrices[0].columns} {types}"
