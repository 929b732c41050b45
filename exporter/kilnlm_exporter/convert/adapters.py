"""Merges LoRA adapters into a model's weights as they are read, a block of rows at a time."""

import dataclasses
import functools
import hashlib
import math
import os
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from kilnlm_exporter.convert import hub
from kilnlm_exporter.convert.adapter_files import (
    EMBEDDING,
    OUTPUT,
    PEFT_WEIGHTS,
    LowRank,
    Update,
    gguf_updates,
    peft_updates,
)
from kilnlm_exporter.convert.description import ADAPTER_FILE
from kilnlm_exporter.convert.hub_names import parse_address
from kilnlm_exporter.gguf.scales import ScaledWeights
from kilnlm_exporter.models.architectures import SourceModel, read_blueprint
from kilnlm_runtime.bundle.folder import Bundle
from kilnlm_runtime.bundle.manifest import MergedAdapter
from kilnlm_runtime.errors import ModelFileError, UnsupportedModelError, UsageError
from kilnlm_toolchain.ir.tensors import WeightSource, dequantize, quantize

_FLOAT_LIMITS = {"F32": 3e38, "BF16": 3e38, "F16": 65504}


class Adapter(NamedTuple):
    path: Path  # a GGUF file, or PEFT's folder
    scale: float

    def record(self) -> MergedAdapter:
        digest = hashlib.sha256()
        for path in (
            (self.path / ADAPTER_FILE, self.path / PEFT_WEIGHTS) if self.path.is_dir() else [self.path]
        ):
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
        return MergedAdapter(Path(os.path.abspath(self.path)).name, digest.hexdigest(), self.scale)  # noqa: PTH100


def resolve_adapters(given: Any) -> list[Adapter]:
    """Each is a (name, scale) pair, or a name alone, which may end in `:SCALE`."""
    is_one = isinstance(given, str | os.PathLike) or _is_pair(given)
    if not is_one and not isinstance(given, Iterable):
        raise UsageError(f"lora cannot be {given!r}. Give a list of (path, scale).")
    return [_adapter(each) for each in ([given] if is_one else given)]


def with_adapters(
    model: SourceModel, adapters: Sequence[Adapter], context: int | None = None, exact: bool = False
) -> SourceModel:
    """With `exact`, changed matrices are F32, for an export that converts every matrix anyway."""
    if not adapters:
        return model
    file, updates = model.file, []
    shapes = {OUTPUT: file.shapes[EMBEDDING]} | file.shapes
    for path, scale in adapters:
        problems: list[str] = []
        found = (peft_updates if path.is_dir() else gguf_updates)(path, model.config, shapes, problems)
        if problems or not found:
            listed = "".join(
                f"\n  - {each}" for each in list(dict.fromkeys(problems))[:8] or ["it changes nothing"]
            )
            raise UnsupportedModelError(
                f"Cannot merge {path} into {model.name}:{listed}\nExport the model that the adapter was "
                "trained on, or merge the two with the tool that trained it."
            )
        updates += [(update, scale) for update in found if scale]
    merged = MergedWeights(ScaledWeights(file), updates, exact)
    blueprint = read_blueprint(
        file.metadata, model.config.vocab, [], {*file.shapes, *merged.tensors}, context, model.config.variant
    )
    assert blueprint
    return dataclasses.replace(model, source=blueprint.survey.source(merged))


def find_adapters(bundle: Bundle, given: Any = ()) -> list[Adapter] | None:
    """The very adapters that a bundle was exported with: among `given`, beside the bundle, or here."""
    named, found = [adapter.path for adapter in resolve_adapters(given)], []
    if named and not bundle.manifest.source.adapters:
        raise UsageError(f"{bundle.path} was exported with no adapter. Leave out --lora.")
    for wanted in bundle.manifest.source.adapters:
        near = [folder / Path(wanted.name).name for folder in (bundle.path.resolve().parent, Path())]
        same = next((path for path in named + near if _has_hash(path, wanted.sha256)), None)
        if same is None and named:
            raise UsageError(
                f"No --lora is {wanted.name}, as the bundle was exported with it. Give that very one."
            )
        if same is None:
            return None
        found.append(Adapter(same, wanted.scale))
    return found


class MergedWeights:
    """A file's tensors, with the updates added.

    Most of a LoRA's changes are smaller than a quantised type's step, so such a matrix takes a finer type.
    """

    def __init__(
        self, file: WeightSource, updates: Iterable[tuple[Update, float]], exact: bool = False
    ) -> None:
        self._file, self.tensors = file, dict(file.tensors)
        self._updates: dict[str, list[tuple[Update, float]]] = {}
        for update, scale in updates:
            self._updates.setdefault(update.name, []).append((update, scale))
        if self._updates.keys() & {EMBEDDING, OUTPUT}:  # a change to one of two tied matrices parts them
            self.tensors.setdefault(OUTPUT, msgspec.structs.replace(file.tensors[EMBEDDING], name=OUTPUT))
        widened: Counter[str] = Counter()
        given = {tensor.type for tensor in file.tensors.values()}
        for tensor in [self.tensors[name] for name in self._updates]:
            type = "F32" if exact else _merged_type(tensor.type, given)
            self.tensors[tensor.name] = msgspec.structs.replace(tensor, type=type)
            if type != tensor.type:
                widened[f"{tensor.type} to {type}"] += 1
        if widened and not exact:
            types = ", ".join(f"{count} {change}" for change, count in widened.items())
            warnings.warn(f"To take the adapter, matrices widen: {types}.", stacklevel=1)
        self._factors = functools.lru_cache(8)(_factors)

    def read(self, name: str, start: int, stop: int) -> np.ndarray:
        origin = self._file.tensors.get(name) or self._file.tensors[EMBEDDING]
        raw, type = self._file.read(origin.name, start, stop), self.tensors[name].type
        if name not in self._updates or start == stop:
            return raw
        base = dequantize(raw, origin.type)
        with np.errstate(over="ignore", invalid="ignore"):
            values = base + sum(
                scale * self._change(each, base, start) for each, scale in self._updates[name]
            )
        if not np.abs(values).max() <= _FLOAT_LIMITS.get(type, _FLOAT_LIMITS["F16"]):
            raise ModelFileError(
                f"With the adapter, {name} has values that are not finite or too large for {type}. "
                "Check the adapter and its scale."
            )
        return quantize(values, type)

    def _change(self, update: Update, base: np.ndarray, start: int) -> np.ndarray:
        stop = start + len(base)
        if not isinstance(update, LowRank):
            return update.tensor.read(start, stop).astype(np.float32) - base
        a, b = self._factors(update)
        rows = b.shape[1]  # of one expert
        experts = range(start // rows, -(-stop // rows))
        return np.concatenate([b[e, max(start - e * rows, 0) : stop - e * rows] @ a[e] for e in experts])


def _merged_type(type: str, given: set[str]) -> str:
    """The smallest whose rounding adds under a tenth to the error of a model with the `given` types."""
    if type in _FLOAT_LIMITS:
        return type
    return "F16" if type == "Q8_0" or given <= {"Q6_K", "Q8_0", *_FLOAT_LIMITS} else "Q8_0"


def _factors(update: LowRank) -> tuple[np.ndarray, np.ndarray]:
    a, b = update.a(), update.b() * np.float32(update.scale)
    return a.reshape(-1, *a.shape[-2:]), b.reshape(-1, *b.shape[-2:])


def _is_pair(given: Any) -> bool:
    return isinstance(given, tuple | list) and len(given) == 2 and isinstance(given[1], int | float)


def _adapter(given: Any) -> Adapter:
    name, scale = given if _is_pair(given) else (given, None)
    if not isinstance(name, str | os.PathLike):
        raise UsageError(f"An adapter cannot be {given!r}. Give its path, or (path, scale).")
    name = name if isinstance(name, str) else Path(name)
    if scale is None and isinstance(name, str) and not os.path.lexists(name):
        if match := re.fullmatch(r"(.+):([-+]?[\d.]+(?:e[-+]?\d+)?|nan|inf)", name):
            name, scale = match[1], _number(match[2])
        elif os.path.lexists(name.rpartition(":")[0]):
            scale = math.nan
    if scale is not None and not math.isfinite(scale):
        raise UsageError(f"The scale in {given!r} is not a number. Write it as in adapter.gguf:0.5.")
    return Adapter(_local_path(name), 1.0 if scale is None else float(scale))


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _local_path(name: str | Path) -> Path:
    if address := parse_address(name):
        if address.path or address.tag or ADAPTER_FILE not in (files := hub.list_files(address)):
            return hub.download_gguf(address)
        return hub.download_files(address, [name for name in files if name in (ADAPTER_FILE, PEFT_WEIGHTS)])
    path = Path(name)
    if not path.exists():
        raise ModelFileError(f"The adapter {path} does not exist. Check the path.")
    return path.parent if path.name in (ADAPTER_FILE, PEFT_WEIGHTS) else path


def _has_hash(path: Path, sha256: str) -> bool:
    try:
        return Adapter(path, 1.0).record().sha256 == sha256
    except OSError:
        return False
