"""Hand-made steps, compiled, and an oracle for them: float64 numpy over `gguf.dequantize`."""

import itertools

import ml_dtypes
import numpy as np
import pytest

from kilnlm_runtime.bundle.abi import NGRAM_PARAMETER
from kilnlm_runtime.devices.module import LoadedModule
from kilnlm_runtime.engine.engine import Engine
from kilnlm_toolchain.backends.cpu import backend
from kilnlm_toolchain.backends.interface import ModuleSpec, Parameter
from kilnlm_toolchain.backends.targets import resolve_target
from kilnlm_toolchain.ir.schedule import EMPTY
from kilnlm_toolchain.ir.step import (
    Activation,
    AddNorm,
    Attend,
    Embed,
    Head,
    Linear,
    Norm,
    Project,
    Rotation,
    Step,
)
from kilnlm_toolchain.ir.tensors import Weight, read_floats
from kilnlm_toolchain.module.compiler import compile_module
from kilnlm_toolchain.weights.archive import write_archive
from tests.support.handmade import tensors_of
from tests.support.seeded import SeededSource

FLOATS = ("F32", "F16", "BF16")


class Builder:
    """Every piece ends by adding to the residual stream, which the module can show after any op."""

    def __init__(self, vocab, width):
        self.vocab, self.width, self.ops, self.ids = vocab, width, [], itertools.count()
        self.stream = self.embed("F32")

    def tensor(self, rows, columns, type="F32", name="weight"):
        return Weight(f"{next(self.ids)}.{name}", rows, columns, type)

    def value(self, width):
        return Activation(next(self.ids), width)

    def norm(self, width):
        return Norm(self.tensor(1, width, name="norm"), 1e-5)

    def linear(self, rows, columns, type, bias):
        return Linear(self.tensor(rows, columns, type), self.tensor(1, rows) if bias else None)

    def embed(self, type):
        self.ops.append(
            Embed(
                out=self.value(self.width),
                table=self.tensor(self.vocab, self.width, type),
                scale=self.width**0.5,
            )
        )
        return self.ops[-1].out

    def rotation(self, pairs):
        self.ops.append(
            Rotation(
                out=self.value(2 * pairs),
                frequencies=self.tensor(1, pairs, name="frequencies"),
                magnitude=1.25,
            )
        )
        return self.ops[-1].out

    def project(self, x, matrices, norm=False, bias=False, gate=None, residual=None):
        linears = tuple(self.linear(rows, x.width, type, bias) for rows, type in matrices)
        outs = tuple(self.value(rows) for rows, _ in (matrices[:1] if gate else matrices))
        self.ops.append(
            Project(
                outs=outs,
                x=x,
                norm=self.norm(x.width) if norm else None,
                linears=linears,
                gate=gate,
                residual=residual,
            )
        )
        return outs

    def add(self, x, type="F32"):
        (self.stream,) = self.project(x, [(self.width, type)], residual=self.stream)

    def add_norm(self, x):
        self.ops.append(
            AddNorm(out=self.value(self.width), x=x, norm=self.norm(self.width), residual=self.stream)
        )
        self.stream = self.ops[-1].out

    def finish(self, context, cache_type="f32"):
        head = Head(
            x=self.stream, norm=self.norm(self.width), linear=self.linear(self.vocab, self.width, "F32", True)
        )
        return Step((*self.ops, head), context, cache_type)


class Compiled:
    def __init__(self, step, folder, target="cpu", schedule=EMPTY, source=SeededSource):
        target = resolve_target(target)
        if not target.runs_here():
            pytest.skip(f"this CPU cannot run {target.name}")
        self.step, self.folder, self.source = step, folder, source(tensors_of(step))
        self.rounds_to_bf16 = target.features[-1].endswith("bf16")
        self.on_x86 = target.architecture == "x86_64"
        self.emitted = backend.emit(ModuleSpec(step, target, ("kv",), 8, schedule))
        self.plan = self.emitted.plan
        compile_module(self.emitted.mlir, self.emitted.flags, folder / "module.vmfb")
        end_tokens = Parameter("end_tokens", 64, [np.full(16, -1, np.int32)])
        ngrams = [
            Parameter(NGRAM_PARAMETER, x.size, [self.source.read(x.name, 0, x.rows)])
            for x in [step.ngrams]
            if x
        ]
        write_archive(folder / "model.irpa", [*backend.parameters(step, self.source), end_tokens, *ngrams])

    def module(self, threads=2):
        return LoadedModule(self.folder / "module.vmfb", self.folder / "model.irpa", threads=threads)

    def engine(self, threads=2):
        return Engine(self.module(threads), self.plan, self.step.vocab, self.step.context, 8)

    def weight(self, tensor):
        values = read_floats(self.source, tensor.name).astype(np.float64)
        return values[0] if tensor.rows == 1 else values

    def expected(self, ops, tokens, values):
        """The last result of `ops` on one sequence. They read from `values`, and add to it."""
        for op in ops:
            results = getattr(self, f"_{type(op).__name__.lower()}")(op, values, tokens)
            outs = op.outs if isinstance(op, Project) else [getattr(op, "out", None)]
            values |= zip(outs, results, strict=True)
        return results[-1]

    def _normed(self, x, norm):
        if norm is None:
            return x
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + norm.epsilon) * self.weight(norm.weight)

    def _linear(self, x, linear, by_slice=False):
        wide = self.on_x86 and linear.matrix.type in ("Q4_K", "Q5_K", "Q6_K") and not by_slice
        x = x if linear.matrix.type in FLOATS else rounded_to_8_bits(x, 256 if wide else 32)
        if linear.matrix.type == "BF16" and self.rounds_to_bf16:
            x = x.astype(ml_dtypes.bfloat16).astype(np.float64)
        return x @ self.weight(linear.matrix).T + (self.weight(linear.bias) if linear.bias else 0)

    def _embed(self, op, values, tokens):
        return [self.weight(op.table)[tokens] * op.scale]

    def _rotation(self, op, values, tokens):
        angles = np.outer(np.arange(len(tokens)), self.weight(op.frequencies))
        return [op.magnitude * np.hstack([np.cos(angles), np.sin(angles)])]

    def _project(self, op, values, tokens):
        outs = [self._linear(self._normed(values[op.x], op.norm), linear) for linear in op.linears]
        if op.gate:
            x, up = outs
            gelu = x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
            return [up * (x / (1 + np.exp(-x)) if op.gate == "silu" else gelu)]
        return [outs[0] + values[op.residual]] if op.residual else outs

    def _route(self, op, values, tokens):
        scores = values[op.scores]
        chosen = np.argsort(-scores)[:, : op.used]
        shares = np.exp(np.take_along_axis(scores, chosen, 1))
        shares /= (shares if op.normalise else np.exp(scores)).sum(1, keepdims=True)
        return [np.hstack([chosen, shares * (self.weight(op.scales)[chosen] if op.scales else 1)])]

    def _experts(self, op, values, tokens):
        x, out, routes = self._normed(values[op.x], op.norm), values[op.residual].copy(), values[op.routes]

        def linear(x, which, expert):
            return self._linear(x, op.linears[which], which == 2).reshape(len(x), op.count, -1)[:, expert]

        for expert in range(op.count):
            gate, up = linear(x, 0, expert), linear(x, 1, expert)
            if op.gate == "clamped":
                gate, up = np.minimum(gate, 7), np.clip(up, -7, 7) + 1
            hidden = up * gate / (1 + np.exp(-gate * (1.702 if op.gate == "clamped" else 1)))
            shares = (routes[:, op.used :] * (routes[:, : op.used] == expert)).sum(1, keepdims=True)
            out += shares * linear(hidden, 2, expert)
        return [out]

    def _addnorm(self, op, values, tokens):
        return [values[op.residual] + self._normed(values[op.x], op.norm)]

    def _head(self, op, values, tokens):
        return [self._linear(self._normed(values[op.x], op.norm), op.linear)]

    def _attend(self, op: Attend, values, tokens):
        def heads(value, norm=None, turned=True):
            x = self._normed(values[value].reshape(len(tokens), -1, op.head_size), norm).copy()
            if op.rotation and turned:
                pairs = op.rotation.width // 2
                first = np.arange(pairs) * (1 if op.pairing == "halves" else 2)
                second = first + (pairs if op.pairing == "halves" else 1)
                table = values[op.rotation][:, None]
                z = (x[..., first] + 1j * x[..., second]) * (table[..., :pairs] + 1j * table[..., pairs:])
                x[..., first], x[..., second] = z.real, z.imag
            return x.transpose(1, 0, 2)

        stored = np.float16 if self.step.cache_type == "f16" else np.float64
        q, k, v = heads(op.q, op.q_norm), heads(op.k, op.k_norm), heads(op.v, None, False)
        if self.step.cache_type == "q8_0":  # its blocks are of rotated halves, so the pairing must be that
            q, k, v = (
                rounded_heads(x, type) for x, type in ((q, np.float64), (k, np.float16), (v, np.float16))
            )
        k, v = (x.astype(stored).repeat(op.heads // op.kv_heads, 0) for x in (k, v))
        age = np.subtract.outer(np.arange(len(tokens)), np.arange(len(tokens)))
        scores = q @ k.mT * op.scale
        scores = op.cap * np.tanh(scores / op.cap) if op.cap else scores
        scores = np.where((age >= 0) & (age < (op.window or len(tokens))), scores, -np.inf)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return [(weights / weights.sum(-1, keepdims=True) @ v).transpose(1, 0, 2).reshape(len(tokens), -1)]


def rounded_to_8_bits(x, block):
    """What quantised matrices multiply: each block of values, as integers up to 127 and a scale."""
    slices = x.reshape(len(x), -1, block)
    largest = np.abs(slices).max(-1, keepdims=True)
    return (np.rint(slices * (np.float32(127) / largest.astype(np.float32))) * largest / 127).reshape(x.shape)


def rounded_heads(x, scale_type):
    padded = np.pad(x, [(0, 0), (0, 0), (0, -x.shape[2] % 32)])
    slices = padded.reshape(-1, 32)
    steps = np.abs(slices).max(1, keepdims=True) / 127
    return (np.rint(slices / steps) * steps.astype(scale_type)).reshape(padded.shape)[..., : x.shape[2]]


def row_errors(actual, expected):
    return np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
