"""The GEMV table of gpu_bench.py: a step made of bare BF16 projections, each of which waits for the last."""

import itertools

import numpy as np

from kilnlm_runtime.engine.engine import Engine, Row
from kilnlm_toolchain.ir.step import Activation, Embed, Head, Linear, Norm, Op, Project, Step
from kilnlm_toolchain.ir.tensors import Weight
from scripts.bench.gpu import torch_peer as gpu_torch

# (N, K) of Q, K and V together; the output; gate and up together, or OPT's first; and down.
SHAPES = {
    "Llama-3-8B": [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)],
    "Llama-3-70B": [(10240, 8192), (8192, 8192), (57344, 8192), (8192, 28672)],
    "Qwen2-7B": [(4608, 3584), (3584, 3584), (37888, 3584), (3584, 18944)],
    "OPT-1.3B": [(6144, 2048), (2048, 2048), (8192, 2048), (2048, 8192)],
}
COUNTS = (1, 2, 4, 8)
_VOCAB = 16


def copies(shape: tuple[int, int]) -> int:
    """Enough to hold 200 MB, which is several times L2."""
    return max(2, -(-200_000_000 // (2 * shape[0] * shape[1])))


def step() -> Step:
    ids = itertools.count()
    ops: list[Op] = []
    for n, k in itertools.chain(*SHAPES.values()):
        x = Activation(next(ids), k)
        ops.append(Embed(out=x, table=Weight(f"table {k}", _VOCAB, k, "BF16"), scale=1.0))
        for copy in range(copies((n, k))):  # their outputs share a place, which makes each wait
            linear = Linear(Weight(f"{n} {k} {copy}", n, k, "BF16"))
            ops.append(Project(outs=(Activation(next(ids), n),), x=x, linears=(linear,)))
    x = Activation(next(ids), 4096)
    table = Weight("table 4096", _VOCAB, x.width, "BF16")
    ops += [
        Embed(out=x, table=table, scale=1.0),
        Head(x=x, norm=Norm(Weight("norm", 1, x.width, "F32"), 1e-5), linear=Linear(table)),
    ]
    return Step(tuple(ops), 16, "f16")


def measure(step: Step, engine: Engine) -> None:
    engine.reserve(max(COUNTS))
    ours = [
        np.median([engine.profile([Row(slot, slot, 0) for slot in range(count)]) for _ in range(7)], 0) / 1000
        for count in COUNTS
    ]
    print("Microseconds, ours / F.linear")
    print("| Model | N x K | " + " | ".join(f"M = {count}" for count in COUNTS) + " |\n" + "|---" * 6 + "|")
    embedding, ratios = 0, []
    for model, shapes in SHAPES.items():
        for shape in shapes:
            # The first copy's weights were fetched during the embedding, so it does not count.
            ops = slice(embedding + 2, embedding + 1 + copies(shape))
            theirs = gpu_torch.linear_microseconds(shape, copies(shape), COUNTS)
            pairs = [(times[ops].mean(), peer) for times, peer in zip(ours, theirs, strict=True)]
            cells = " | ".join(f"{own:.1f} / {peer:.1f}" for own, peer in pairs)
            print(f"| {model} | {shape[0]} x {shape[1]} | {cells} |")
            ratios.append([peer / own for own, peer in pairs])
            embedding = ops.stop
    for name, values in (("Geometric mean", np.exp(np.log(ratios).mean(0))), ("Worst", np.min(ratios, 0))):
        print(f"| {name} | speed-up | " + " | ".join(f"{value:.2f}x" for value in values) + " |")
