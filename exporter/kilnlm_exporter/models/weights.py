"""The tensors that a config calls for, and how a file's tensors fall short of them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cache

import gguf
import numpy as np

from kilnlm_exporter.gguf.file import GGUFFile
from kilnlm_exporter.gguf.header import quoted
from kilnlm_exporter.models.config import ModelConfig
from kilnlm_toolchain.tensors import Weight, WeightSource, dequantize

Shapes = dict[str, tuple[int, ...]]

ROPE_DIVISORS = "rope_freqs.weight"
_MOST_NAMES = 8  # in one reason


def required_shapes(config: ModelConfig, extra_norms: Iterable[str]) -> Shapes:
    width, ffn_width = config.width, config.ffn_width
    q_width, kv_width = config.heads * config.head_size, config.kv_heads * config.head_size
    layer: Shapes = {
        "attn_norm": (width,),
        "attn_q": (q_width, width),
        "attn_k": (kv_width, width),
        "attn_v": (kv_width, width),
        "attn_output": (width, q_width),
        "ffn_norm": (width,),
        "ffn_gate": (ffn_width, width),
        "ffn_up": (ffn_width, width),
        "ffn_down": (width, ffn_width),
    }
    for name in extra_norms:
        layer[name] = (config.head_size if name in ("attn_q_norm", "attn_k_norm") else width,)
    shapes: Shapes = {"token_embd.weight": (config.vocab, width), "output_norm.weight": (width,)}
    for index in range(len(config.layers)):
        shapes |= {f"blk.{index}.{name}.weight": shape for name, shape in layer.items()}
    return shapes


def optional_shapes(required: Shapes, pairs: int) -> Shapes:
    """A separate output matrix, Llama 3's RoPE scaling, and a bias for any projection."""
    output: Shapes = {"output.weight": required["token_embd.weight"]}
    biases = {
        name.removesuffix("weight") + "bias": shape[:1]
        for name, shape in (required | output).items()
        if len(shape) == 2 and name != "token_embd.weight"
    }
    return output | biases | {ROPE_DIVISORS: (pairs,)}


def shape_problems(shapes: Shapes, required: Shapes, optional: Shapes) -> Iterator[str]:
    if missing := [name for name in required if name not in shapes]:
        yield f"tensors are missing: {_listed(missing)}"
    known = required | optional
    if unknown := [name for name in shapes if name not in known]:
        yield f"tensors that this architecture does not use: {_listed(unknown)}"
    misshapen = defaultdict(list)
    for name, shape in shapes.items():
        if name in known and _squeezed(shape) != _squeezed(known[name]):
            misshapen[shape, known[name]].append(name)
    for (shape, wanted), names in list(misshapen.items())[:_MOST_NAMES]:
        yield f"the shape of {_listed(names)} is {list(shape)}, but the metadata calls for {list(wanted)}"


def type_problems(file: GGUFFile) -> Iterator[str]:
    unreadable = defaultdict(list)
    for name, type_id in file.unknown_types.items():
        unreadable[f"number {type_id}"].append(name)
    for tensor in file.tensors.values():
        if not can_dequantize(tensor.type):
            unreadable[tensor.type].append(tensor.name)
    for type, names in list(unreadable.items())[:_MOST_NAMES]:
        yield f"the gguf package cannot dequantise the type {type}, used by {_listed(names)}"


@cache
def can_dequantize(type: str) -> bool:
    _, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type]]
    try:
        dequantize(np.zeros((1, block_bytes), np.uint8), type)
    except NotImplementedError:
        return False
    return True


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return _squeezed(shape[1:]) if shape[:1] == (1,) else shape


def _listed(names: list[str]) -> str:
    """Names, with those that differ only in their layer given once."""
    groups = defaultdict(list)
    for name in names:
        groups[re.sub(r"^blk\.\d+\.", "", name)].append(name)
    shown = [
        quoted(first) + (f" (and in {len(others)} more layers)" if others else "")
        for first, *others in groups.values()
    ]
    more = f" and {len(shown) - _MOST_NAMES} more" if len(shown) > _MOST_NAMES else ""
    return ", ".join(shown[:_MOST_NAMES]) + more


class WithVectors:
    """A tensor source, with some F32 vectors added or replaced."""

    def __init__(self, source: WeightSource, vectors: Mapping[str, np.ndarray], without: str = "") -> None:
        self._source = source
        self._vectors = {name: values.astype(np.float32) for name, values in vectors.items()}
        self.tensors = {name: tensor for name, tensor in source.tensors.items() if name != without}
        self.tensors |= {name: Weight(name, 1, len(values), "F32") for name, values in vectors.items()}

    def read(self, name: str, start: int, stop: int) -> np.ndarray:
        if name in self._vectors:
            return self._vectors[name].view(np.uint8)[None][start:stop].copy()
        return self._source.read(name, start, stop)
