"""Decide the type in which each tensor is stored, and convert those that change."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping

import msgspec
import numpy as np

from kilnlm_runtime.bundle.abi import NGRAM_PARAMETER
from kilnlm_runtime.bundle.ngrams import NGRAM_TYPES
from kilnlm_runtime.errors import ExportError
from kilnlm_toolchain.ir.step import CacheType
from kilnlm_toolchain.ir.tensors import Weight, WeightSource, dequantize

# Its 11 bits are far finer than any quantised type, at half the size of F32.
WIDENED_TYPE = "F16"


def is_vector(tensor: Weight) -> bool:
    return tensor.rows == 1


def is_table(tensor: Weight) -> bool:
    """Of n-grams. It stays on disk, and is the same for every target."""
    return tensor.name == NGRAM_PARAMETER


def stored_type(tensor: Weight, native_types: Collection[str], weights: str = "native") -> str:
    if is_table(tensor):
        return tensor.type if tensor.type in NGRAM_TYPES else WIDENED_TYPE
    if is_vector(tensor):
        return "F32"
    if weights == "bf16":
        return "BF16"
    return tensor.type if tensor.type in native_types else WIDENED_TYPE


class StoredSource:
    """A source's tensors, in the types that a backend will store."""

    def __init__(
        self,
        source: WeightSource,
        native_types: Collection[str],
        weights: str = "native",
        expand: Callable[[np.ndarray, str], np.ndarray] = dequantize,
    ) -> None:
        self._source, self._expand = source, expand
        self.tensors: Mapping[str, Weight] = {
            name: msgspec.structs.replace(tensor, type=stored_type(tensor, native_types, weights))
            for name, tensor in source.tensors.items()
        }
        # How many matrices of each type have no kernel.
        self.widened = Counter(
            tensor.type
            for name, tensor in source.tensors.items()
            if weights == "native" and self.tensors[name].type != tensor.type
            if not is_vector(tensor) and not is_table(tensor)
        )

    def read(self, name: str, start: int, stop: int) -> np.ndarray:
        raw = self._source.read(name, start, stop)
        given, wanted = self._source.tensors[name].type, self.tensors[name].type
        if given == wanted:
            return raw
        import ml_dtypes  # slow to import, and `inspect` never gets here

        floats = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
        values = self._expand(raw, given)
        try:
            with np.errstate(over="raise"):
                return values.astype(floats[wanted], copy=False).view(np.uint8)
        except FloatingPointError:
            raise ExportError(
                f"The tensor {name!r} has values too large for {wanted}. Export with --weights bf16."
            ) from None


def default_cache_type(tensors: Mapping[str, Weight]) -> CacheType:
    """f16 halves the cache's traffic. It is too coarse beside F32 weights, or under a large key bias."""
    exact = all(tensor.type == "F32" for tensor in tensors.values())
    return "f32" if exact or any(name.endswith("attn_k.bias") for name in tensors) else "f16"
