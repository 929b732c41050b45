"""Where each backend rounds, so that the reference can show how much error that gives on one model."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch

from kilnlm_runtime.bundle.manifest import Module

_FLOATS = ("F32", "F16", "BF16")
_CPU_BLOCK = 32


@dataclass(frozen=True)
class Rounding:
    """`slack` is how many times the rounding reference's error a correct module may have.

    `tests/support/calibrate_verify.py` measures it, and docs/verify.md has the figures.
    """

    inputs: Callable[[torch.Tensor, str], torch.Tensor]  # of a matrix of the given type
    slack: float
    exact_types: Collection[str] | None = None  # if not all; the rest are multiplied as F16


def rounding_of(kernels: str, module: Module) -> Rounding:
    if kernels == "stock":
        return Rounding(lambda x, _: _as_summed(x), 1.2)
    if module.architecture == "cuda":
        return Rounding(_on_cuda, 1.4, _FLOATS)
    if any(feature.endswith("bf16") for feature in module.features):
        return Rounding(lambda x, type: _to_bits(x, 8) if type == "BF16" else _on_cpu(x, type), 1.2)
    return Rounding(_on_cpu, 1.2)


def _on_cpu(x: torch.Tensor, type: str) -> torch.Tensor:
    if type in _FLOATS:
        return _as_summed(x)
    blocks = x.unflatten(-1, (-1, _CPU_BLOCK))
    steps = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return ((blocks / steps).round() * steps).flatten(-2)


def _on_cuda(x: torch.Tensor, type: str) -> torch.Tensor:
    """As for many rows, which is the coarser."""
    return _as_summed(x) if type == "F32" else _to_bits(x, 8 if type == "BF16" else 11)


def _as_summed(x: torch.Tensor) -> torch.Tensor:
    """Stands for float32 sums in another order, and for approximations of exp, sin and cos."""
    return _to_bits(x, 17)


def _to_bits(x: torch.Tensor, bits: int) -> torch.Tensor:
    fraction, exponent = torch.frexp(x)
    return torch.ldexp((fraction * 2**bits).round() / 2**bits, exponent)
