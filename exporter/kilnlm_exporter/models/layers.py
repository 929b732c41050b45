"""The layers that families share: each fused op, joined to the weights that it takes.

Nothing here imports torch. The same code runs on tensors, to compute or to be traced, and on descriptions of
them, which is how `kilnlm inspect` learns a model's shapes in a moment.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from kilnlm_exporter.models.hyperparameters import Hyperparameters
from kilnlm_exporter.models.rope import Rope
from kilnlm_exporter.models.weights import Derived, Shapes, Weights
from kilnlm_runtime.errors import ModelFileError
from kilnlm_toolchain.ir.step import Activation, Gate, Pairing

if TYPE_CHECKING:
    from torch import Tensor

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
    """One forward pass. `ops` is the module of that name, or a stand-in for it."""

    ops: Any
    weights: Weights
    vocab: int
    tokens: Any = None
    slots: Any = None
    positions: Any = None
    states: dict[int, Any] = field(default_factory=dict)  # in order of use; each is replaced by its update
    states_used: int = 0
    notes: dict[Any, Any] = field(default_factory=dict)  # what a layer leaves for later ones

    def rotate(self, ropes: Iterable[Rope | None]) -> None:
        """Work out each RoPE's angles once, for all the layers that use it."""
        for rope in dict.fromkeys(filter(None, ropes)):
            ones, divide = np.ones_like(rope.frequencies), partial(_divided, rope)
            vector = Derived(rope.name, ones.shape, rope.divisors, divide, not rope.needs_divisors, ones)
            self.notes[rope] = self.ops.rotation(self.positions, self.weights.derive(vector), rope.magnitude)

    def next_state(self) -> int:
        self.states_used += 1
        return self.states_used - 1


@dataclass(frozen=True)
class Block:
    """One layer's part of a run. Tensors are named without `blk.N.` and `.weight`."""

    run: Run
    index: int
    epsilon: float

    def name(self, name: str, kind: str = "weight") -> str:
        return f"blk.{self.index}.{name}.{kind}"

    def has(self, name: str) -> bool:
        return self.run.weights.has(self.name(name))

    def weight(self, name: str | None, *shape: int) -> "Tensor | None":
        return None if name is None else self.run.weights.need(self.name(name), *shape)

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
        x: "Tensor",
        rows: dict[str, int],
        norm: str | None = None,
        gate: Gate | None = None,
        residual: "Tensor | None" = None,
    ) -> list["Tensor"]:
        """`rows` gives each matrix's name and height. Any may have a bias."""
        return self.run.ops.project(
            x,
            self.weight(norm, width_of(x)),
            self.epsilon,
            [self.weight(name, count, width_of(x)) for name, count in rows.items()],
            [self.run.weights.find(self.name(name, "bias"), count) for name, count in rows.items()],
            gate,
            residual,
        )

    def attention(self, x: "Tensor", heads: Heads, *arguments: Any, **options: Any) -> "Tensor":
        """From the stream to the heads' mixed values. The rest is for `attend`."""
        self.fuse("attn_qkv", heads.rows, width_of(x))
        q, k, v = self.project(x, heads.rows, "attn_norm")
        return self.attend(q, (k, v), heads, *arguments, **options)

    def attend(
        self,
        q: "Tensor",
        entries: "tuple[Tensor, Tensor] | int",
        heads: Heads,
        rope: Rope | None,
        pairing: Pairing,
        window: int = 0,
        *,
        scale: float | None = None,
        norms: tuple[str | None, str | None] = (None, None),
        v_norm: bool = False,
        cap: float = 0.0,
        sinks: "Tensor | None" = None,
    ) -> "Tensor":
        """`entries` are K and V, or the earlier layer whose own are read. `norms` are for Q and K."""
        run, size = self.run, heads.size
        if not isinstance(entries, int):
            run.notes[self.index] = *entries, self.weight(norms[1], size), run.next_state()
        k, v, k_norm, state = run.notes[entries if isinstance(entries, int) else self.index]
        kept = run.slots, run.positions, run.states.get(state)
        placing = (
            size,
            run.notes[rope] if rope else None,
            pairing,
            self.weight(norms[0], size),
            k_norm,
            self.epsilon,
        )
        scoring = scale or size**-0.5, window, cap, sinks, v_norm
        mixed, run.states[state] = run.ops.attend(q, k, v, *kept, *placing, *scoring)
        return mixed

    def recur(self, op: Callable, *arguments: Any) -> "Tensor":
        """Call a recurrent op, with a state of its own."""
        run, state = self.run, self.run.next_state()
        result, run.states[state] = op(*arguments, run.slots, run.positions, run.states.get(state))
        return result

    def convolve(self, x: "Tensor", name: str, taps: int, gate: Gate = "identity") -> "Tensor":
        by_tap = Derived(self.name(name, "by_tap"), (width_of(x), taps), self.name(name), np.transpose)
        return self.recur(self.run.ops.convolve, x, self.run.weights.derive(by_tap), gate)

    def gated(self, x: "Tensor", width: int, gate: Gate, norm: str = "ffn_norm") -> "Tensor":
        """From the stream to the hidden values of a feed-forward layer."""
        return self.project(x, {"ffn_gate": width, "ffn_up": width}, norm, gate)[0]

    def multiply(self, x: "Tensor", by: "Tensor", gate: Gate = "identity") -> "Tensor":
        return self.run.ops.multiply(x, 0, width_of(x), by, gate)

    def add(self, x: "Tensor", branch: "Tensor", matrix: str, norm: str | None = None) -> "Tensor":
        """The next value of the stream: `x + norm(matrix(branch))`."""
        (result,) = self.project(branch, {matrix: width_of(x)}, residual=None if norm else x)
        return self.add_norm(result, norm, x) if norm else result

    def add_norm(
        self, branch: "Tensor", norm: str, x: "Tensor | None" = None, scale: "Tensor | None" = None
    ) -> "Tensor":
        return self.run.ops.add_norm(branch, self.weight(norm, width_of(branch)), self.epsilon, x, scale)


def width_of(x: "Tensor | Activation") -> int:
    return x.width if isinstance(x, Activation) else x.shape[-1]


def _divided(rope: Rope, divisors: np.ndarray) -> np.ndarray:
    if not (divisors > 0).all():
        raise ModelFileError(f"{rope.divisors} is not all positive. Convert the model again.")
    return rope.frequencies / divisors
