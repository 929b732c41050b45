"""A matrix may have a `.scale` tensor, as NVFP4's do: one factor for all of it, or one for each expert."""

import math
import warnings

import msgspec
import numpy as np

from kilnlm_exporter.gguf.file import GGUFFile
from kilnlm_exporter.gguf.header import damaged, quoted
from kilnlm_toolchain.ir.tensors import dequantize, quantize, read_floats

# They say how to round activations, keys and values to 4 or 8 bits, which kilnlm does not do with them.
UNUSED_SCALES = (".input_scale", ".k_scale", ".v_scale")
_GEMMA4_WEIGHTS = (".ffn_gate_inp.scale", ".ffn_down_exps.scale")  # which its forward pass reads


def matrix_scales(file: GGUFFile) -> dict[str, str]:
    """From the name of each matrix that has a scale to the scale's."""
    own = _GEMMA4_WEIGHTS if file.metadata.get("general.architecture") == "gemma4" else ()
    return {
        matrix: name
        for name, shape in file.shapes.items()
        if name.endswith(".scale") and not name.endswith(own)
        if len(file.shapes.get(matrix := name.removesuffix("scale") + "weight", ())) > 1
        if math.prod(shape) in (1, math.prod(file.shapes[matrix][:-2]))
    }


class ScaledWeights:
    """A file's tensors, with each scale multiplied into its matrix."""

    def __init__(self, file: GGUFFile) -> None:
        self._file, self._scales, self.tensors = file, matrix_scales(file), dict(file.tensors)
        widened = [file.tensors[name] for name in self._scales if file.tensors[name].type != "F32"]
        self.tensors |= {tensor.name: msgspec.structs.replace(tensor, type="F16") for tensor in widened}
        if widened:
            types = ", ".join(sorted({tensor.type for tensor in widened}))
            warnings.warn(
                f"To take their scales, {len(widened)} {types} matrices widen to F16.", stacklevel=1
            )

    def read(self, name: str, start: int, stop: int) -> np.ndarray:
        raw, tensor = self._file.read(name, start, stop), self._file.tensors[name]
        if name not in self._scales:
            return raw
        scales = read_floats(self._file, self._scales[name]).ravel()
        factors = scales[np.arange(start, stop) * len(scales) // tensor.rows, None]
        with np.errstate(over="ignore", invalid="ignore"):
            scaled = quantize(dequantize(raw, tensor.type) * factors, self.tensors[name].type)
        if not np.isfinite(dequantize(scaled, self.tensors[name].type)).all():
            raise damaged(self._file.paths[0], f"with its scale, {quoted(name)} is too large or not a number")
        return scaled
