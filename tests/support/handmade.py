"""Hand-made steps in awkward shapes: making them, calling them, and their torch definitions in float64."""

import itertools

import iree.runtime as rt
import numpy as np
import torch

from kilnlm_exporter.models import ops
from kilnlm_exporter.models.recorder import Recorder
from kilnlm_runtime.bundle import abi
from kilnlm_runtime.bundle.ngrams import NGrams
from kilnlm_runtime.bundle.state import DETAIL_WORDS, GIVEN_ROWS_AT
from kilnlm_runtime.devices.lifetime import Held
from kilnlm_runtime.devices.module import LoadedModule
from kilnlm_toolchain.ir import step as ir
from kilnlm_toolchain.ir.tensors import Weight
from tests.support.plain_steps import source_weights

VOCAB, END = 77, 5
NO_STOP = np.array(abi.stop_list([]))


class Maker(Recorder):
    def __init__(self):
        super().__init__()
        self._names, self.layers = itertools.count(), itertools.count()

    def __call__(self, kind, **fields):
        outs = self.add(kind(**fields))
        return outs[0] if len(outs) == 1 else outs

    def vector(self, size, name="weight"):
        return Weight(f"{next(self._names)}.{name}", 1, size, "F32")

    def norm(self, size):
        return ir.Norm(self.vector(size, "norm"), 1e-5)

    def linear(self, rows, columns):
        return ir.Linear(Weight(f"{next(self._names)}.matrix", rows, columns, "F32"))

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


class Oracle:
    def __init__(self, compiled, slots=1):
        step = compiled.step
        self._weight = source_weights(compiled.source)
        self.states = (
            {} if step.encodes else ops.new_states(step.ops, slots, step.context, *[torch.float64] * 2)
        )

    def run(self, steps_ops, rows, **extras):
        """The last op's result. `extras` are attributes of the `Call`."""
        call, values = ops.Call(torch.tensor(np.array(rows)).T, self._weight, self.states), {}
        vars(call).update(extras)
        for op in steps_ops:
            results = call.run(op, values)
            values |= zip(ir.outputs(op), results, strict=False)
        return results[0].numpy()


class Calls:
    """A module's entry points, on a state with a few slots and with nothing in between."""

    def __init__(self, compiled, threads=2):
        self._plan, folder = compiled.emitted.plan, compiled.folder
        self.module = LoadedModule(folder / "module.vmfb", folder / "model.irpa", threads=threads)
        self._state = None if compiled.step.encodes else self.module.call("new_state", 3)

    def __call__(self, name, rows, *arguments):
        given = [
            x if isinstance(x, int) else self.module.upload(x) for x in (np.array(rows).T.copy(), *arguments)
        ]
        result, *_, self._state = self.module.call(name, *given, self._state)
        return self.module.download(result)

    def logits(self, rows):
        size = self._plan.chunk
        return np.concatenate([self("logits", rows[at : at + size], 0) for at in range(0, len(rows), size)])

    def describe(self, details, given):
        state = self.module.download(self._state)
        lines = np.vstack([[len(details), *[0] * (DETAIL_WORDS - 1)], details]).astype(np.int32)
        for at, values in ((0, lines), (GIVEN_ROWS_AT, given.astype(np.float32))):
            state[self._plan.details_at + at :][: values.nbytes] = values.view(np.int8).ravel()
        self._state = self.upload(state, rt.HalElementType.INT_8)

    def upload(self, array, type):
        owner, kinds = self.module.device.owner, (rt.MemoryType.DEVICE_LOCAL, rt.BufferUsage.DEFAULT)
        return Held(owner.hal.allocator.allocate_buffer_copy(*kinds, owner.hal, array, type), owner)
