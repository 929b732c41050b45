"""A step whose table is too long for constant memory, and whose layers differ in heads and windows."""

import itertools

from kilnlm_toolchain.ir.step import Activation, Attend, Embed, Head, Linear, Norm, Project, Rotation, Step
from kilnlm_toolchain.ir.tensors import Weight

WIDTH, VOCAB, LAYERS = 64, 100, 393
_SHAPES = [(4, 2, 16, 0), (2, 1, 48, 70), (3, 3, 16, 70)]  # heads, KV heads, head size, window


def step():
    ids = itertools.count()

    def value(width):
        return Activation(next(ids), width)

    def linear(name, rows, columns):
        return Linear(Weight(name, rows, columns, "F16"))

    x, angles, norm = value(WIDTH), value(16), Norm(Weight("norm", 1, WIDTH, "F32"), 1e-5)
    table = linear("table", VOCAB, WIDTH)
    ops = [
        Embed(out=x, table=table.matrix, scale=8.0),
        Rotation(out=angles, frequencies=Weight("frequencies", 1, 8, "F32"), magnitude=1.0),
    ]
    for layer, (heads, kv_heads, size, window) in zip(range(LAYERS), itertools.cycle(_SHAPES)):
        q, k, v, mixed = (value(count * size) for count in (heads, kv_heads, kv_heads, heads))
        parts = tuple(linear(f"{layer}.{n}", each.width, WIDTH) for n, each in enumerate((q, k, v)))
        ops += [
            Project(outs=(q, k, v), x=x, norm=norm, linears=parts),
            Attend(
                out=mixed,
                q=q,
                k=k,
                v=v,
                rotation=angles,
                pairing="halves",
                layer=layer,
                head_size=size,
                scale=size**-0.5,
                window=window,
            ),
            Project(
                outs=(y := value(WIDTH),),
                x=mixed,
                linears=(linear(f"{layer}.out", WIDTH, q.width),),
                residual=x,
            ),
        ]
        x = y
    return Step((*ops, Head(x=x, norm=norm, linear=table)), 256, "f16")
