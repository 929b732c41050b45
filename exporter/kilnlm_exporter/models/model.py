"""A family's forward pass as a torch graph. Export reads its step from that, and the reference runs it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx

from kilnlm_exporter.models.architectures import family_of, split_passes
from kilnlm_exporter.models.config import ModelConfig
from kilnlm_exporter.models.layers import Run
from kilnlm_exporter.models.ops import Call
from kilnlm_exporter.models.recorder import Recorder
from kilnlm_exporter.models.weights import Weights
from kilnlm_toolchain.ir.step import Activation, Head, Op, inputs, outputs
from kilnlm_toolchain.ir.tensors import Weight


class Fused(torch.nn.Module):
    """One op, which a trace keeps whole."""

    def __init__(self, op: Op) -> None:
        super().__init__()
        self.op = op

    def forward(self, call: Call, *operands: Tensor) -> list[Tensor]:
        return call.run(self.op, dict(zip(inputs(self.op), operands, strict=True)))


class Transformer(torch.nn.Module):
    """With `draft`, it is the model's head for drafts."""

    def __init__(self, config: ModelConfig, weights: Mapping[str, Weight], draft: bool = False) -> None:
        super().__init__()
        recorder = Recorder()
        run = Run(recorder, Weights(weights), config.vocab, config.variant.images)
        self.stream = family_of(config).forward(run)
        self.layers: Any = torch.nn.ModuleList(map(Fused, split_passes(recorder.ops)[draft]))

    def forward(self, call: Call, rows: Any) -> tuple[list[Tensor], Tensor]:
        """The chosen `rows` of each value of the residual stream; and logits, or an encoder's result."""
        *layers, last = self.layers
        values: dict[Activation, Tensor] = {}
        stream = []
        for layer in layers:
            results = layer(call, *(values[each] for each in inputs(layer.op)))
            values |= {out: results[index] for index, out in enumerate(outputs(layer.op))}
            stream += [values[out][rows] for out in outputs(layer.op) if out in self.stream]
        kept = rows if isinstance(last.op, Head) else slice(None)
        return stream, last(call, *(values[each][kept] for each in inputs(last.op)))[0]

    def traced(self) -> fx.GraphModule:
        """Unlike the module itself, its graph lets go of each value after the last use."""
        return fx.GraphModule(self, _Tracer().trace(self))


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module: torch.nn.Module, name: str) -> bool:
        return isinstance(module, Fused)
