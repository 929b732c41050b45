"""Hand-made steps in awkward shapes, for any backend. `handmade_checks` has what each must do."""

import itertools

import numpy as np

from kilnlm_exporter.models.recorder import Recorder
from kilnlm_runtime.bundle.ngrams import NGrams
from kilnlm_toolchain.ir import step as ir
from kilnlm_toolchain.ir.tensors import Weight
from tests.support.seeded import SeededSource

VOCAB, END, WIDTH, STREAMS = 77, 5, 44, 3
WIDE = WIDTH * STREAMS
CONTEXT, LONG_CONTEXT = 200, 700


class Source(SeededSource):
    def read(self, name, start, stop):
        fixed = {"axes": [0, 1, 2] * 3 + [0, 0], "bounds": [-0.5, 0.7]}.get(name.split(".")[-1])
        return np.array([fixed], np.float32).view(np.uint8) if fixed else super().read(name, start, stop)


class Maker(Recorder):
    def __init__(self, type="F32"):
        super().__init__()
        self._type = type
        self._names, self.layers = itertools.count(), itertools.count()

    def __call__(self, kind, **fields):
        outs = self.add(kind(**fields))
        return outs[0] if len(outs) == 1 else outs

    def vector(self, size, name="weight"):
        return Weight(f"{next(self._names)}.{name}", 1, size, "F32")

    def norm(self, size):
        return ir.Norm(self.vector(size, "norm"), 1e-5)

    def linear(self, rows, columns):
        return ir.Linear(Weight(f"{next(self._names)}.matrix", rows, columns, self._type))

    def project(self, x, *widths, **fields):
        return self(ir.Project, x=x, linears=tuple(self.linear(rows, x.width) for rows in widths), **fields)

    def embed(self, width, rows=VOCAB, **fields):
        return self(ir.Embed, table=self.linear(rows, width).matrix, scale=width**0.5, **fields)

    def rotation(self, pairs, **fields):
        return self(ir.Rotation, frequencies=self.vector(pairs, "frequencies"), magnitude=1.0, **fields)

    def convolve(self, x, taps, gate="identity", layer=None, **fields):
        layer = next(self.layers) if layer is None else layer
        weights = self.vector(taps * x.width, "norm")
        return self(ir.Convolve, x=x, weights=weights, gate=gate, layer=layer, **fields)

    def attend(self, q, k, v, size, layer=None, **fields):
        fields |= {"layer": next(self.layers) if layer is None else layer, "pairing": "halves"}
        return self(ir.Attend, q=q, k=k, v=v, head_size=size, scale=size**-0.5, **fields)

    def delta_rule(self, x, heads, key_heads, size):
        qkv, gates = self.project(x, (2 * key_heads + heads) * size, heads * size)
        decays, strengths = self.project(x, heads, heads)
        given = {
            "qkv": self.convolve(qkv, 4, "silu"),
            "decays": decays,
            "strengths": strengths,
            "gates": gates,
        }
        return self(ir.DeltaRule, **given, **self._fading(heads), norm=self.norm(size), gate="sigmoid")

    def scan(self, x, heads, key_heads, keys, values):
        width = heads * values
        qkv, gates, decays = self.project(x, width + 2 * key_heads * keys, width, heads)
        given = {"qkv": self.convolve(qkv, 4, "silu", bias=self.vector(qkv.width)), "decays": decays}
        own = {"skips": self.vector(heads), "norm": self.norm(width), "key_heads": key_heads}
        return self(ir.Scan, **given, gates=gates, **self._fading(heads), **own)

    def _fading(self, heads):
        return {
            "rates": self.vector(heads, "ssm_a"),
            "biases": self.vector(heads),
            "layer": next(self.layers),
        }

    def experts(self, x, count, used, hidden, **fields):
        out, scores = ir.unnumbered(2 * used), self.project(x, count)
        routes = self(ir.Route, out=out, scores=scores, sigmoid=True, **fields)
        linears = self.linear(count * hidden, x.width), self.linear(count * x.width, hidden)
        return self(
            ir.Experts, x=x, norm=None, routes=routes, linears=linears, gate="squared_relu", residual=None
        )

    def n_grams(self, type, columns):
        multipliers = 2**56 + 12345, 2**55 + 777, 2**54 + 99
        table = NGrams("ngrams", 400, columns, type, multipliers, (0, 97, 198, 301), (97, 101, 103, 89))
        return self(
            ir.LookUp, x=self(ir.Recent, out=ir.unnumbered(3), end=END, layer=next(self.layers)), table=table
        )

    def finish(self, x, linear=None, **fields):
        """The ops so far, and a head."""
        self(ir.Head, x=x, linear=linear or self.linear(VOCAB, x.width), **{"norm": None} | fields)
        done, self.ops = tuple(self.ops), []
        return done


def hybrid(table_type, columns):
    """Recurrent layers, several residual streams, n-grams, and a head that drafts."""
    m = Maker()

    def inject(x, stream, by=None):
        fields = {"by": by, "scale": 2.0, "norm": m.norm(WIDE), "count": STREAMS, "width": WIDE}
        return m(ir.Inject, x=x, residual=stream, **fields)

    def mixed(normed):
        by = m.project(m.project(normed, 19, gate="silu"), WIDE)
        return m(ir.Multiply, out=ir.unnumbered(WIDTH), x=normed, by=by, gate="sigmoid", folds=STREAMS)

    stream, normed = inject(m.embed(WIDTH), None)
    keys, values = m.project(m.n_grams(table_type, columns), WIDE, WIDTH)
    stream, normed = inject(values, stream, m(ir.Match, out=ir.unnumbered(STREAMS), x=keys, by=normed))
    stream, normed = inject(m.convolve(normed, 4, "silu", dilation=3), stream)
    for layer in (
        lambda x: m.delta_rule(x, 6, 2, 48),
        lambda x: m.experts(x, 37, 3, 21, normalise=True, biases=m.vector(37), scales=m.vector(37, "norm")),
        lambda x: m.scan(x, 6, 3, 20, 72),
        lambda x: m.experts(x, 5, 2, 40, normalise=False),
    ):
        stream, normed = inject(m.project(layer(mixed(normed)), WIDTH), stream, m.project(normed, STREAMS))
    hidden, table, output = mixed(normed), m.linear(VOCAB, WIDTH).matrix, m.linear(VOCAB, WIDTH)
    delayed, cached, own = next(m.layers), next(m.layers), next(m.layers)

    def head_input(x):
        earlier, token = m.convolve(x, 2, layer=delayed), m(ir.Embed, table=table, scale=3.0)
        return m(ir.Join, slices=(ir.Slice(token, 1, 43), ir.Slice(earlier, 7, 30)))

    k, v = m.project(head_input(hidden), 24, 24)
    m.attend(None, k, v, 24, cached, rotation=m.rotation(5))
    m.attend(None, v, k, 12, own, window=9)
    ops = m.finish(hidden, output, stream=stream)

    q, k, v = m.project(head_input(m(ir.Embed, table=table, scale=1.0)), 72, 24, 24)
    x = m.project(m.attend(q, k, v, 24, cached, rotation=m.rotation(5)), WIDTH)
    borrowed = {"rotation": m.rotation(3, anchored=True), "window": 9, "borrowed_heads": 2, "shared": True}
    x = m.project(m.attend(q, None, None, 12, own, **borrowed), WIDTH, residual=x)
    m.convolve(x, 2, layer=delayed)
    return ir.Step(ops, CONTEXT, "f32", draft=m.finish(x, output, norm=m.norm(WIDTH)))


def table(type):
    m = Maker()
    x = m.project(m.n_grams(type, 64), 8, residual=m.embed(8))
    m.attend(None, x, x, 8)
    return ir.Step(m.finish(x), CONTEXT, "f32")


def sparse(cache_type, heads, kv_heads, size, index_heads, index_size, block):
    """It chooses 135 blocks, so that lists and rankings take more than a page."""
    m = Maker()
    x, rotation = m.embed(40), m.rotation(9)
    q, k = m.project(x, index_heads * index_size, index_size)
    norms = {"q_norm": m.norm(index_size), "k_norm": m.norm(index_size)}
    rotations = {"rotation": rotation, "k_rotation": m.rotation(9)}
    chosen = m(ir.Index, q=q, k=k, **rotations, **norms, layer=next(m.layers), block=block, count=135)
    q, k, v = m.project(x, heads * size, kv_heads * size, kv_heads * size)
    mixed = m.attend(q, k, v, size, rotation=rotation, k_norm=m.norm(size), block=block, chosen=chosen)
    return ir.Step(m.finish(mixed), LONG_CONTEXT, cache_type)


def tower(pooling, type="F32"):
    m = Maker(type)
    x = m.project(m(ir.Given, out=ir.unnumbered(27), start=0), WIDTH)
    x, rotation = m.embed(WIDTH, 420, by="position", residual=x), m(ir.Given, out=ir.unnumbered(72), start=27)
    normed = m(ir.AddNorm, x=x, norm=m.norm(WIDTH), bias=m.vector(WIDTH), residual=None)
    q, k, v = m.project(m(ir.Clamp, x=normed, bounds=m.vector(2, "bounds")), 144, 144, 144)
    mixed = m.attend(q, k, v, 72, rotation=rotation, q_norm=m.norm(72), v_epsilon=1e-5, causal=False)
    x = m(ir.AddNorm, x=m.project(mixed, WIDTH), norm=m.norm(WIDTH), residual=x)
    m.project(m(ir.Pool, x=x, pooling=pooling, group=6), 50, gate="gelu")
    return ir.Step(tuple(m.ops), 420, "f32")


def seeing(cache_type):
    """A decoder that takes images."""
    m = Maker()
    x, rotation = m.embed(WIDTH, given=True), m.rotation(11, axes=m.vector(11, "axes"))
    for window in (0, 40):
        mixed = m.attend(*m.project(x, 120, 24, 24), 24, rotation=rotation, window=window, ahead=True)
        x = m.project(mixed, WIDTH, residual=x)
    return ir.Step(m.finish(x), LONG_CONTEXT, cache_type)


STEPS = {
    "hybrid-BF16": hybrid("BF16", 20),
    "hybrid-Q4_0": hybrid("Q4_0", 32),
    **{f"table-{type}": table(type) for type in ("F32", "F16", "Q8_0", "IQ4_NL")},
    "sparse-f32": sparse("f32", 7, 1, 100, 5, 42, 2),
    "sparse-f16": sparse("f16", 16, 2, 64, 4, 64, 4),
    "sparse-q8_0": sparse("q8_0", 6, 2, 40, 6, 24, 2),
    **{f"tower-{pooling}": tower(pooling) for pooling in ("join", "mean")},
    **{f"seeing-{cache_type}": seeing(cache_type) for cache_type in ("f32", "f16")},
}


def tensors_of(step):
    """With its table of n-grams."""
    return [*step.tensors, *(Weight(x.name, x.rows, x.columns, x.type) for x in [step.ngrams] if x)]
