"""The layers that families share: each fused op, joined to the weights that it takes.

Nothing here imports torch. The same code runs on tensors, to compute or to be traced, and on descriptions of
them, which is how `kilnlm inspect` learns a model's shapes in a moment.
"""

from collections.abc import Iterable, MutableMapping
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from kilnlm_exporter.models.hyperparameters import Hyperparameters
from kilnlm_exporter.models.rope import Rope
from kilnlm_exporter.models.weights import Derived, Weights
from kilnlm_runtime.errors import ModelFileError
from kilnlm_toolchain.step import Activation, Gate, Pairing

if TYPE_CHECKING:
    from torch import Tensor

MAX_HEAD_SIZE = 4096


@dataclass(frozen=True)
class Heads:
    count: int
    kv_count: int
    size: int


def read_heads(keys: Hyperparameters, width: int, depth: int) -> list[Heads]:
    """Each layer's."""
    counts = keys.integers("attention.head_count", [None] * depth)
    kv_counts = keys.integers("attention.head_count_kv", [*counts])
    derived = max(width // counts[0], 1) if keys.complete else 2
    size = keys.integer("attention.key_length", derived, most=MAX_HEAD_SIZE)
    if keys.complete:
        for key in ("value_length", "key_length_swa", "value_length_swa"):
            keys.expect(f"attention.{key}", size)
        if len(set(kv_counts)) > 1:
            keys.refuse("its layers have different numbers of KV heads")
        for count, kv_count in zip(counts, kv_counts, strict=True):
            if count % kv_count:
                keys.refuse(f"{count} heads cannot share {kv_count} KV heads evenly")
    return [Heads(*each, size) for each in zip(counts, kv_counts, strict=True)]


def read_rotated(keys: Hyperparameters, size: int) -> int:
    """How many elements of a head RoPE rotates."""
    rotated = keys.integer("rope.dimension_count", size)
    if keys.complete:
        keys.expect("rope.dimension_count_swa", rotated)
        if rotated % 2 or rotated > size:
            keys.refuse(f"RoPE cannot rotate {rotated} elements of a head of {size}")
    return min(rotated, size)


@dataclass
class Run:
    """One forward pass. `ops` is the module of that name, or a stand-in for it."""

    ops: Any
    weights: Weights
    vocab: int
    tokens: Any = None
    slots: Any = None
    positions: Any = None
    caches: MutableMapping[int, Any] = field(default_factory=dict)  # each is replaced by its update
    attentions: int = 0  # so far
    rotations: dict[Rope, "Tensor"] = field(default_factory=dict)

    def rotate(self, ropes: Iterable[Rope | None]) -> None:
        """Work out each RoPE's angles once, for all the layers that use it."""
        for rope in dict.fromkeys(filter(None, ropes)):
            pairs, divide = len(rope.frequencies), partial(_divided, rope)
            vector = self.weights.derive(
                Derived(rope.name, pairs, rope.divisors, divide, rope.needs_divisors)
            )
            self.rotations[rope] = self.ops.rotation(self.positions, vector, rope.magnitude)


@dataclass(frozen=True)
class Block:
    """One layer's part of a run. Tensors are named without `blk.N.` and `.weight`."""

    run: Run
    index: int
    epsilon: float

    def project(
        self,
        x: "Tensor",
        rows: dict[str, int],
        norm: str | None = None,
        gate: Gate | None = None,
        residual: "Tensor | None" = None,
        fused: str | None = None,
    ) -> list["Tensor"]:
        """`rows` gives each matrix's name and height. Any may have a bias. `fused` may hold them all."""
        weights, columns = self.run.weights, _width(x)
        matrices = {self._name(name): (count, columns) for name, count in rows.items()}
        biases = {self._name(name, "bias"): (count,) for name, count in rows.items()}
        if fused:
            weights.allow_fused(self._name(fused), {**matrices})
            weights.allow_fused(self._name(fused, "bias"), {**biases})
        return self.run.ops.project(
            x,
            self._norm(norm, columns),
            self.epsilon,
            [weights.need(name, *shape) for name, shape in matrices.items()],
            [weights.find(name, *shape) for name, shape in biases.items()],
            gate,
            residual,
        )

    def attention(
        self,
        x: "Tensor",
        heads: Heads,
        rope: Rope | None,
        pairing: Pairing,
        window: int = 0,
        scale: float | None = None,
        norms: tuple[str, str] | None = None,
    ) -> "Tensor":
        """From the stream to the heads' mixed values. `norms` are for each head of Q and of K."""
        run, size, cache = self.run, heads.size, self.run.attentions
        rows = {"attn_q": heads.count * size} | dict.fromkeys(["attn_k", "attn_v"], heads.kv_count * size)
        mixed, run.caches[cache] = run.ops.attend(
            *self.project(x, rows, norm="attn_norm", fused="attn_qkv"),
            run.slots,
            run.positions,
            run.caches.get(cache),
            size,
            run.rotations[rope] if rope else None,
            pairing,
            *(self._norm(name, size) for name in norms or (None, None)),
            self.epsilon,
            scale or size**-0.5,
            window,
        )
        run.attentions += 1
        return mixed

    def gated(self, x: "Tensor", width: int, gate: Gate, fused: str | None = None) -> "Tensor":
        """From the stream to the hidden values of a feed-forward layer."""
        return self.project(x, {"ffn_gate": width, "ffn_up": width}, "ffn_norm", gate, fused=fused)[0]

    def add(self, x: "Tensor", branch: "Tensor", matrix: str, norm: str | None = None) -> "Tensor":
        """The next value of the stream: `x + norm(matrix(branch))`."""
        rows = {matrix: _width(x)}
        if norm is None:
            return self.project(branch, rows, residual=x)[0]
        return self.run.ops.add_norm(
            self.project(branch, rows)[0], self._norm(norm, _width(x)), self.epsilon, x
        )

    def _norm(self, name: str | None, size: int) -> "Tensor | None":
        return None if name is None else self.run.weights.need(self._name(name), size)

    def _name(self, name: str, kind: str = "weight") -> str:
        return f"blk.{self.index}.{name}.{kind}"


def _width(x: "Tensor | Activation") -> int:
    return x.width if isinstance(x, Activation) else x.shape[-1]


def _divided(rope: Rope, divisors: np.ndarray | None) -> np.ndarray:
    if divisors is None:
        return rope.frequencies
    if not (divisors > 0).all():
        raise ModelFileError(f"{rope.divisors} is not all positive. Convert the model again.")
    return rope.frequencies / divisors
