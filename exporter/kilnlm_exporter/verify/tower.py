"""Holds a tower's module to the float reference. As for a decoder, the limit follows the model's rounding."""

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from kilnlm_exporter.bundling.precision import StoredSource
from kilnlm_exporter.convert.sources import find_source
from kilnlm_exporter.gguf.file import GGUFFile
from kilnlm_exporter.models.ops import Call
from kilnlm_exporter.verify.report import Report
from kilnlm_exporter.verify.rounding import round_inputs, rounding_of
from kilnlm_exporter.vision.tower import read_tower
from kilnlm_runtime.bundle.folder import Bundle
from kilnlm_runtime.engine.loading import open_tower
from kilnlm_runtime.errors import UsageError
from kilnlm_runtime.images.album import span_of
from kilnlm_runtime.images.settings import ImageSettings
from kilnlm_runtime.images.spans import Span
from kilnlm_toolchain.bundles.stored import tower_spec_of
from kilnlm_toolchain.ir.step import Activation, Linear, Op, inputs, outputs
from kilnlm_toolchain.ir.tensors import Weight, WeightSource, read_floats

_SQUARES = 7, 5  # of the test image, each of which makes a row. The reference would take minutes for more


def check_tower(
    bundle: Bundle, report: Report, threads: int | None, gguf: Path, mmproj: Path | None = None
) -> None:
    """Adds nothing for a bundle that reads only text."""
    vision, spec = bundle.manifest.vision, tower_spec_of(bundle, report.target)
    if not (vision and spec):
        return
    if not (path := mmproj or projector_of(bundle, gguf)):
        detail = f"nothing was compared: {vision.source.name} was not found. Give it with --mmproj."
        return report.add("tower", False, detail)
    tower, step = read_tower(path, GGUFFile(gguf)), spec.step
    if [op.widths for op in tower.ops] != [op.widths for op in step.ops]:
        raise UsageError(f"{path} has other shapes than the bundle's tower. Give {vision.source.name}.")
    rounding = rounding_of("custom", bundle.module(report.target))
    types = {tensor.type for tensor in step.tensors if tensor.rows > 1}
    if bundle.module(report.target).architecture == "x86_64" and types != {"F32"}:
        own = rounding.bits  # there a tower multiplies 16-bit integers, in attention too
        rounding = dataclasses.replace(rounding, bits=lambda type: min(own(type), 10))
    stored = StoredSource(tower.source, types, bundle.manifest.weights)
    span = sample_span(tower.images)
    wanted = reference_rows(tower.ops, tower.source, span)
    noise = _size(reference_rows(step.ops, stored, span, partial(round_inputs, rounding)) - wanted)
    module = open_tower(bundle, report.target, threads)
    assert module
    with closing(module):
        found = _size(module.encode(span) - wanted)
    limit = 1.5 * rounding.slack * noise + 2e-6 * _size(wanted)
    detail = f"error {found:.2g} (limit {limit:.2g}) in values of about {_size(wanted):.2g}"
    report.add("tower", bool(found <= limit), f"{span.patches} patches: {detail}")


def projector_of(bundle: Bundle, gguf: Path) -> Path | None:
    """The very file, if it is beside the model's or wherever that would be looked for."""
    assert bundle.manifest.vision
    return find_source(bundle, bundle.manifest.vision.source, gguf.parent)


def sample_span(settings: ImageSettings) -> Span:
    """Waves with some noise."""
    most, unit = (
        max(min(settings.side // settings.merge, int(settings.most_rows**0.5)), 1),
        settings.patch * settings.merge,
    )
    y, x, colour = np.indices((*(min(side, most) * unit for side in _SQUARES), 3))
    waves = np.sin(x / (5 + 3 * colour) + np.cos(y / 11) * 4) + np.random.default_rng(0).normal(
        0, 0.2, x.shape
    )
    return span_of((128 + 90 * waves).clip(0, 255).astype(np.uint8), settings)


def reference_rows(
    ops: Sequence[Op],
    source: WeightSource,
    span: Span,
    round_input: Callable[[Tensor, str], Tensor] = lambda x, type: x,
) -> np.ndarray:
    call, values = _Call(source, span, round_input), dict[Activation, Tensor]()
    for index, op in enumerate(ops):
        values |= zip(outputs(op), results := call.run(op, values), strict=True)
        values = {
            each: values[each] for later in ops[index + 1 :] for each in inputs(later) if each in values
        }
    return results[0].numpy()


class _Call(Call):
    def __init__(
        self, source: WeightSource, span: Span, round_input: Callable[[Tensor, str], Tensor]
    ) -> None:
        def weight(tensor: Weight) -> Tensor:
            return torch.tensor(read_floats(source, tensor.name)).squeeze(0)

        (tokens, segments), floats = span.inputs()
        super().__init__(
            torch.tensor(np.stack([tokens, 0 * tokens, np.arange(len(floats)), segments])), weight, {}
        )
        self.given, self._round_input = torch.tensor(floats), round_input

    def products(self, x: Tensor, linears: Sequence[Linear]) -> list[Tensor]:
        for type in sorted({each.matrix.type for each in linears}):
            x = self._round_input(x, type)
        return super().products(x, linears)


def _size(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values, dtype=np.float64))))
