"""A projector's file: llama.cpp's `mmproj`, or the part of one of Ollama's files that sees."""

import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from kilnlm_exporter.gguf.file import GGUFFile
from kilnlm_exporter.models.weights import Shapes
from kilnlm_toolchain.ir.tensors import Weight, read_floats

_SEEING = re.compile(r"v\.|mm\.(?!a\.)")  # the same file may hold a part that hears
_OLLAMAS_KINDS = {"gemma3": "gemma3", "gemma4": "gemma4v"} | dict.fromkeys(
    ("qwen35", "qwen35moe"), "qwen3vl_merger"
)
_OLLAMAS_NAMES = {
    r"^model\.vision_tower\.": "v.",
    r"^v\.patch_embed(ding)?\.": "v.patch_embd.",
    r"^v\.(position_embedding|pos_embed)\.": "v.position_embd.",
    r"^v\.(post_layernorm|merger\.norm)\.": "v.post_ln.",
    r"^v\.merger\.linear_fc1\.": "mm.0.",
    r"^v\.merger\.linear_fc2\.": "mm.2.",
    r"^mm\.mm_": "mm.",
    r"\.(?:layer_)?norm([12])\.": r".ln\1.",
    r"\.attn_output\.": ".attn_out.",
    r"\.mlp\.(linear_)?fc1\.": ".ffn_up.",
    r"\.mlp\.(linear_)?fc2\.": ".ffn_down.",
}
_SWAPPED = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}


class Projector:
    """Keys and names are today's llama.cpp's. As a source, it has the weights that have been asked for."""

    def __init__(self, path: Path) -> None:
        self.file = file = GGUFFile(path, whole=True)
        self.metadata: Mapping[str, Any] = file.metadata
        self._names = {name: name for name in file.shapes}  # from standard names to the file's
        if (architecture := file.metadata.get("general.architecture")) != "clip":
            self._take_ollamas(str(architecture))
        self._names = {name: own for name, own in self._names.items() if _SEEING.match(name)}
        self.kind = self.metadata.get("clip.vision.projector_type", self.metadata.get("clip.projector_type"))
        if self.has("v.blk.0.ffn_down.weight") and self.has("v.blk.0.ffn_up.weight"):
            self._unswap()
        self.required: Shapes = {}
        self.tensors: dict[str, Weight] = {}
        self._readers: dict[str, Callable[[int, int], np.ndarray]] = {}

    @property
    def shapes(self) -> Shapes:
        return {name: self.file.shapes[own] for name, own in self._names.items()}

    def has(self, name: str) -> bool:
        return name in self._names

    def shape(self, name: str) -> tuple[int, ...]:
        return self.file.shapes[self._names[name]] if self.has(name) else ()

    def need(self, name: str, *shape: int, part: str = "", rows: np.ndarray | None = None) -> Weight:
        """A tensor in its own type, or those `rows` of it as a `part`. A vector's rows are its elements."""
        self.required[name] = shape
        if len(shape) == 1:
            length, chosen = (shape[0], slice(None)) if rows is None else (len(rows), rows)
            return self.derive(name + part, (1, length), lambda: self.floats(name)[chosen])
        index = np.arange(math.prod(shape[:-1])) if rows is None else rows

        def read(start: int, stop: int) -> np.ndarray:
            first, last = int(index[start:stop].min()), int(index[start:stop].max())
            return self.file.read(self._names[name], first, last + 1)[index[start:stop] - first]

        stored = self.file.tensors.get(self._names.get(name, ""))
        return self._add(Weight(name + part, len(index), shape[-1], stored.type if stored else "F32"), read)

    def derive(self, name: str, shape: tuple[int, int], compute: Callable[[], np.ndarray]) -> Weight:
        """In F32. It is computed only when it is read, by when the file has passed its checks."""

        def read(start: int, stop: int) -> np.ndarray:
            return np.ascontiguousarray(np.reshape(compute(), shape)[start:stop], np.float32).view(np.uint8)

        return self._add(Weight(name, *shape, "F32"), read)

    def floats(self, name: str) -> np.ndarray:
        return read_floats(self.file, self._names[name]).reshape(self.required[name])

    def read(self, name: str, start: int, stop: int) -> np.ndarray:
        return self._readers[name](start, stop)

    def _add(self, weight: Weight, read: Callable[[int, int], np.ndarray]) -> Weight:
        self.tensors[weight.name], self._readers[weight.name] = weight, read
        return weight

    def _take_ollamas(self, architecture: str) -> None:
        prefix, given = f"{architecture}.vision.", self.file.metadata
        keys = {
            f"clip.vision.{key.removeprefix(prefix)}": given[key] for key in given if key.startswith(prefix)
        }
        self.metadata = keys and keys | {
            "clip.projector_type": _OLLAMAS_KINDS.get(architecture, architecture)
        }
        for pattern, replacement in _OLLAMAS_NAMES.items():
            self._names = {re.sub(pattern, replacement, name): own for name, own in self._names.items()}

    def _unswap(self) -> None:
        """Early files of SmolVLM and Gemma 3 have each name on the other matrix."""
        width = self.metadata.get("clip.vision.embedding_length")
        if self.shape("v.blk.0.ffn_down.weight")[-1:] == (width,) != self.shape("v.blk.0.ffn_up.weight")[-1:]:
            self._names = {
                re.sub("ffn_up|ffn_down", lambda found: _SWAPPED[found[0]], name): own
                for name, own in self._names.items()
            }
