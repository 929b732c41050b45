"""The layers that families share: each fused op, joined to the weights that it takes.

Nothing here imports torch, which is how `kilnlm inspect` learns a model's shapes in a moment.
"""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from kilnlm_exporter.models.hyperparameters import Hyperparameters
from kilnlm_exporter.models.recorder import Recorder
from kilnlm_exporter.models.rope import Rope
from kilnlm_exporter.models.weights import Derived, Shapes, Weights, constant
from kilnlm_runtime.errors import ModelFileError
from kilnlm_toolchain.ir.step import (
    MAX_SLICES,
    Activation,
    AddNorm,
    Attend,
    Convolve,
    Gate,
    Join,
    Linear,
    LongRope,
    Multiply,
    Norm,
    Op,
    Pairing,
    Project,
    Rotation,
    Slice,
    unnumbered,
)
from kilnlm_toolchain.ir.tensors import Weight

MAX_HEAD_SIZE = 4096
MAX_TAPS = 16  # of a convolution


@dataclass(frozen=True)
class Heads:
    count: int
    kv_count: int
    size: int

    @property
    def rows(self) -> dict[str, int]:
        """Of the three matrices."""
        return {"attn_q": self.count * self.size} | dict.fromkeys(
            ["attn_k", "attn_v"], self.kv_count * self.size
        )


def read_heads(
    keys: Hyperparameters, width: int, depth: int, suffix: str = "", least_kv: int = 1
) -> list[Heads]:
    """Each layer's. The keys for the sliding layers' size have the `suffix` "_swa"."""
    counts = keys.integers("attention.head_count", [None] * depth)
    kv_counts = keys.integers("attention.head_count_kv", [*counts], least_kv)
    derived = max(width // counts[0], 1) if keys.complete else 2
    size = keys.integer(f"attention.key_length{suffix}", derived, most=MAX_HEAD_SIZE)
    if keys.complete:
        keys.expect(f"attention.value_length{suffix}", size)
        for count, kv_count in zip(counts, kv_counts, strict=True):
            if count % max(kv_count, 1):
                keys.refuse(f"{count} heads cannot share {kv_count} KV heads evenly")
    return [Heads(*each, size) for each in zip(counts, kv_counts, strict=True)]


def read_rotated(keys: Hyperparameters, size: int, suffix: str = "") -> int:
    """How many elements of a head RoPE rotates."""
    rotated = keys.integer(f"rope.dimension_count{suffix}", size)
    if keys.complete and (rotated % 2 or rotated > size):
        keys.refuse(f"RoPE cannot rotate {rotated} elements of a head of {size}")
    return min(rotated, size)


def periodic(depth: int, period: int) -> list[bool]:
    """Whether each layer slides, if every `period`th sees the whole context."""
    return [not period or number % period > 0 for number in range(1, depth + 1)]


def read_windows(keys: Hyperparameters, depth: int, period: int, default: int = 0) -> list[int]:
    key, window = (
        "attention.sliding_window_pattern",
        keys.integer("attention.sliding_window", default, least=0),
    )
    if not window:
        return [0] * depth
    return [
        window * each
        for each in keys.flags(key, depth) or periodic(depth, keys.integer(key, period, least=0))
    ]


@dataclass
class Run:
    """One forward pass."""

    recorder: Recorder
    weights: Weights
    vocab: int
    images: bool = False  # whether a row may be an image's
    states: dict[Hashable, int] = field(default_factory=dict)
    notes: dict[Any, Any] = field(default_factory=dict)  # what a layer leaves for later ones

    def apply(self, op: Op) -> Activation:
        """For an op with one output."""
        (out,) = self.recorder.add(op)
        return out

    def rotate(self, ropes: Iterable[Rope | None], anchored: bool = False) -> None:
        """Work out each RoPE's angles once, for all the layers that use it."""
        for rope in dict.fromkeys(filter(None, ropes)):
            long = (
                LongRope(self._frequencies(rope.long), rope.short_context, self.vocab) if rope.long else None
            )
            axes = None
            if self.images and rope.axes is not None:
                axes = self.weights.derive(constant("rope.axes", rope.axes))
            frequencies = self._frequencies(rope)
            op = Rotation(
                frequencies=frequencies, magnitude=rope.magnitude, long=long, axes=axes, anchored=anchored
            )
            self.notes[rope] = self.apply(op)

    def _frequencies(self, rope: Rope) -> Weight:
        ones, divide = np.ones_like(rope.frequencies), partial(_divided, rope)
        vector = Derived(rope.name, ones.shape, rope.divisors, divide, not rope.needs_divisors, ones)
        return self.weights.derive(vector)

    def state(self, key: Hashable) -> int:
        """The number of a part of a sequence's state. A draft comes back to those that the decoder keeps."""
        return self.states.setdefault(key, len(self.states))

    def next_state(self) -> int:
        return self.state(object())

    def filtered(self, x: Activation, name: str, taps: list[float], key: Hashable = None) -> Activation:
        """The sum of `x`'s last values times `taps`, oldest first. `name` and `key` tell its state."""
        weights = self.weights.derive(constant(f"{name}.taps", np.repeat(taps, x.width)))
        return self.apply(Convolve(x=x, weights=weights, gate="identity", layer=self.state((name, key))))

    def normed(self, x: Activation, norm: Norm) -> Activation:
        return self.apply(AddNorm(x=x, norm=norm, residual=None))

    def join(self, *parts: Activation | Slice) -> Activation:
        slices = tuple(each if isinstance(each, Slice) else Slice(each, 0, each.width) for each in parts)
        if len(slices) > MAX_SLICES:
            return self.join(self.join(*slices[:MAX_SLICES]), *slices[MAX_SLICES:])
        return self.apply(Join(slices=slices))


@dataclass(frozen=True)
class Block:
    """One layer's part of a run. Tensors are named without `blk.N.` and `.weight`."""

    run: Run
    index: int
    epsilon: float
    prefix: str = ""  # of the tensors of another model than the main one

    def name(self, name: str, kind: str = "weight") -> str:
        return f"{self.prefix}blk.{self.index}.{name}.{kind}"

    def has(self, name: str) -> bool:
        return self.run.weights.has(self.name(name))

    def weight(self, name: str, *shape: int) -> Weight:
        return self.run.weights.need(self.name(name), *shape)

    def norm(self, name: str, size: int) -> Norm:
        return Norm(self.weight(name, size), self.epsilon)

    def fuse(
        self, name: str, rows: dict[str, int], columns: int, groups: int = 1, always: bool = False
    ) -> None:
        """See `Weights.allow_fused`. It holds for the matrices' biases too."""
        matrices: Shapes = {self.name(part): (count, columns) for part, count in rows.items()}
        biases: Shapes = {self.name(part, "bias"): (count,) for part, count in rows.items()}
        self.run.weights.allow_fused(self.name(name), matrices, groups, always)
        self.run.weights.allow_fused(self.name(name, "bias"), biases, groups)

    def project(
        self,
        x: Activation,
        rows: dict[str, int],
        norm: str | None = None,
        gate: Gate | None = None,
        residual: Activation | None = None,
    ) -> list[Activation]:
        """`rows` gives each matrix's name and height. Any may have a bias."""
        own_norm = self.norm(norm, x.width) if norm else None
        linears = tuple(
            Linear(self.weight(name, count, x.width), self.run.weights.find(self.name(name, "bias"), count))
            for name, count in rows.items()
        )
        return self.run.recorder.add(
            Project(x=x, norm=own_norm, linears=linears, gate=gate, residual=residual)
        )

    def attention(self, x: Activation, heads: Heads, *arguments: Any, **options: Any) -> Activation:
        """From the stream to the heads' mixed values. The rest is for `attend_op`."""
        self.fuse("attn_qkv", heads.rows, x.width)
        q, k, v = self.project(x, heads.rows, "attn_norm")
        return self.attend(q, (k, v), heads, *arguments, **options)

    def attend(self, q: Activation, *arguments: Any, **options: Any) -> Activation:
        return self.run.apply(self.attend_op(q, *arguments, **options))

    def attend_op(
        self,
        q: Activation | None,
        entries: tuple[Activation, Activation] | int,
        heads: Heads,
        rope: Rope | None,
        pairing: Pairing,
        window: int = 0,
        *,
        scale: float | None = None,
        norms: tuple[str, str] | None = None,
        v_norm: bool = False,
        **scoring: Any,
    ) -> Attend:
        """`entries` are K and V, or the earlier layer whose own are read. `norms` are for Q and K.

        `scoring` has further fields of `Attend`, such as `cap`.
        """
        run, size = self.run, heads.size
        if not isinstance(entries, int):
            run.notes[self.index] = *entries, norms and self.norm(norms[1], size), run.state(self.name("kv"))
        k, v, k_norm, layer = run.notes[entries if isinstance(entries, int) else self.index]
        return Attend(
            q=q,
            k=k,
            v=v,
            rotation=run.notes[rope] if rope else None,
            pairing=pairing,
            q_norm=self.norm(norms[0], size) if q and norms else None,
            k_norm=k_norm,
            layer=layer,
            head_size=size,
            scale=scale or size**-0.5,
            window=window,
            v_epsilon=self.epsilon if v_norm else None,
            shared=isinstance(entries, int),
            **scoring,
        )

    def convolve(
        self, x: Activation, name: str, taps: int, gate: Gate = "identity", **more: Any
    ) -> Activation:
        """`more` has further fields of `Convolve`."""
        run = self.run
        by_tap = Derived(self.name(name, "by_tap"), (x.width, taps), self.name(name), np.transpose)
        weights = run.weights.derive(by_tap)
        return run.apply(Convolve(x=x, weights=weights, gate=gate, layer=run.next_state(), **more))

    def gated(self, x: Activation, width: int, gate: Gate, norm: str | None = "ffn_norm") -> Activation:
        """From the stream to the hidden values of a feed-forward layer."""
        return self.project(x, {"ffn_gate": width, "ffn_up": width}, norm, gate)[0]

    def multiply(self, x: Activation, by: Activation, gate: Gate = "identity") -> Activation:
        return self.run.apply(Multiply(out=unnumbered(x.width), x=x, by=by, gate=gate))

    def add(self, x: Activation, branch: Activation, matrix: str, norm: str | None = None) -> Activation:
        """The next value of the stream: `x + norm(matrix(branch))`."""
        (result,) = self.project(branch, {matrix: x.width}, residual=None if norm else x)
        return self.add_norm(result, norm, x) if norm else result

    def add_norm(
        self, branch: Activation, norm: str, x: Activation | None = None, scale: Weight | None = None
    ) -> Activation:
        return self.run.apply(AddNorm(x=branch, norm=self.norm(norm, branch.width), residual=x, scale=scale))


def _divided(rope: Rope, divisors: np.ndarray) -> np.ndarray:
    if not (divisors > 0).all():
        raise ModelFileError(f"{rope.divisors} is not all positive. Convert the model again.")
    return rope.frequencies / divisors
