"""Rounds as a backend does, so that the reference can show how much error that gives on one model."""

import torch

from kilnlm_runtime.bundle.manifest import Module
from kilnlm_runtime.devices import device_name
from kilnlm_toolchain.backends.interface import FLOAT_TYPES, SUMMED_BITS, Rounding, traits_of


def rounding_of(kernels: str, module: Module) -> Rounding:
    """`tests/support/calibrate_verify.py` measures each one's slack."""
    if kernels == "stock":
        return Rounding(lambda type: SUMMED_BITS, 1.2)
    return traits_of(device_name(module.architecture)).rounding(module.features)


def round_inputs(rounding: Rounding, x: torch.Tensor, type: str) -> torch.Tensor:
    """Of a matrix of that type."""
    bits = rounding.bits(type)
    if rounding.block and type not in FLOAT_TYPES:
        blocks = x.unflatten(-1, (-1, rounding.block(type)))
        steps = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-30) / (2 ** (bits - 1) - 1)
        return ((blocks / steps).round() * steps).flatten(-2)
    fraction, exponent = torch.frexp(x)
    return torch.ldexp((fraction * 2**bits).round() / 2**bits, exponent)
