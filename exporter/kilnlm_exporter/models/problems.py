"""How a file's tensors fall short of those that its model calls for, and the refusal that says so."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import gguf
import numpy as np

from kilnlm_exporter.gguf.file import GGUFFile
from kilnlm_exporter.gguf.header import quoted
from kilnlm_exporter.models.weights import Shapes
from kilnlm_runtime.errors import UnsupportedModelError
from kilnlm_toolchain.ir.tensors import dequantize

_MOST_NAMES = 8  # in one reason


def refusal(model: str | Path, problems: list[str]) -> UnsupportedModelError:
    reasons = "".join(f"\n  - {problem}" for problem in problems)
    return UnsupportedModelError(f"{model} is not supported:{reasons}\nUse another model or file.")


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
