"""How a projector's file becomes a tower for a decoder, or a refusal."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from kilnlm_exporter.gguf.file import GGUFFile
from kilnlm_exporter.gguf.header import quoted
from kilnlm_exporter.models.architectures import SourceModel
from kilnlm_exporter.models.hyperparameters import Hyperparameters
from kilnlm_exporter.models.problems import refusal, shape_problems, type_problems
from kilnlm_exporter.vision.kinds import KINDS
from kilnlm_exporter.vision.projector import Projector
from kilnlm_runtime.images.settings import MARKS, ImageSettings
from kilnlm_toolchain.ir.step import Attend, Op, Step
from kilnlm_toolchain.ir.tensors import Weight, WeightSource


@dataclass(frozen=True)
class SourceTower:
    file: GGUFFile
    source: WeightSource
    ops: tuple[Op, ...]  # with the file's types
    images: ImageSettings

    @property
    def settings(self) -> dict[str, Any]:
        """For the manifest."""
        return msgspec.json.decode(msgspec.json.encode(self.images))

    def step(self, tensors: Mapping[str, Weight]) -> Step:
        """With the types that `tensors` have."""
        return Step(_retyped(self.ops, tensors), self.images.most_rows * self.images.merge**2, "f32")


def open_tower(path: Path, model: SourceModel) -> SourceTower:
    """For a model that was opened to take images."""
    sees_ahead = any(isinstance(op, Attend) and op.ahead for op in model.ops)
    return read_tower(path, model.file, sees_ahead)


def read_tower(path: Path, decoder: GGUFFile, sees_ahead: bool = False) -> SourceTower:
    file, problems = Projector(path), list[str]()
    if not file.shapes or file.kind is None:
        raise refusal(path, ["it is not a projector for images: those have names like mmproj-F16.gguf"])
    if file.kind not in list(KINDS):
        raise refusal(path, [f"its projector type {quoted(file.kind)} is not one of {', '.join(KINDS)}"])
    kind, architecture = KINDS[file.kind], str(decoder.metadata.get("general.architecture"))
    model, width = decoder.paths[0].name, decoder.metadata.get(f"{architecture}.embedding_length")
    if not architecture.startswith(kind.decoders):
        reason = (
            f"a {file.kind} projector is for {' and '.join(kind.decoders)}, and {model} is {architecture}"
        )
        raise refusal(path, [reason])
    shape = file.shape(kind.output)
    if len(shape) == 2 and (made := shape[file.kind == "gemma3"]) != width:
        raise refusal(path, [f"it makes rows of {made} floats, and {model} takes {width}"])
    marks, tokens = MARKS[file.kind], decoder.metadata.get("tokenizer.ggml.tokens")
    if lacking := [mark for mark in dict.fromkeys(marks) if mark not in (tokens or ())]:
        raise refusal(path, [f"the vocabulary of {model} lacks {' and '.join(lacking)}"])
    if file.metadata.get("clip.use_silu"):
        problems.append("its activation is SiLU, not GELU")
    keys = Hyperparameters(file.metadata, "clip.vision", problems)
    tower, colours = kind(file, keys, int(width or 0)), _colours(file, keys)
    ops = [] if problems else tower.forward()
    if problems := problems or [*shape_problems(file.shapes, file.required, {}), *type_problems(file.file)]:
        raise refusal(path, problems)
    own = {
        "kind": file.kind,
        "placeholder": list(tokens or ()).index(marks.placeholder),
        "sees_ahead": sees_ahead,
    }
    return SourceTower(file.file, file, tuple(ops), ImageSettings(**tower.settings, **colours, **own))


def _colours(file: Projector, keys: Hyperparameters) -> dict[str, Any]:
    """Gemma 4's tower goes on to map 0 and 1 to -1 and 1."""
    maps, found = file.kind == "gemma4v", []
    for key, default, least in (("image_mean", 0.5 - maps / 2, -math.inf), ("image_std", 0.5 + maps / 2, 0)):
        values = file.metadata.get(f"clip.vision.{key}", [default] * 3)
        if not (isinstance(values, list) and len(values) == 3) or not all(
            type(value) in (int, float) and least < value < math.inf for value in values
        ):
            keys.refuse(f"clip.vision.{key} is {quoted(values)}, not a number for each colour")
            return {}
        found.append(values)
    mean = tuple(mean + maps * deviation / 2 for mean, deviation in zip(*found, strict=True))
    return {"mean": mean, "deviation": tuple(each / (1 + maps) for each in found[1])}


def _retyped(value: Any, tensors: Mapping[str, Weight]) -> Any:
    if isinstance(value, Weight):
        return tensors[value.name]
    if isinstance(value, msgspec.Struct):
        fields = msgspec.structs.asdict(value)
        return type(value)(**{name: _retyped(each, tensors) for name, each in fields.items()})
    return tuple(_retyped(each, tensors) for each in value) if isinstance(value, tuple) else value
