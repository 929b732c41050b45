"""What `kilnlm inspect` reports on a GGUF file. To be quick, it imports neither torch nor IREE."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from kilnlm_exporter.bundling.precision import (
    StoredSource,
    default_cache_type,
    is_table,
    is_vector,
    stored_type,
)
from kilnlm_exporter.gguf.file import GGUFFile
from kilnlm_exporter.models.architectures import Blueprint, examine, model_name
from kilnlm_exporter.models.problems import can_dequantize
from kilnlm_runtime import devices
from kilnlm_toolchain.backends.interface import SLOT_CONTEXT, Traits, traits_of
from kilnlm_toolchain.ir.tensors import Weight

_TRAITS = {device: traits_of(device) for device in devices.NAMES}


class TypeUse(msgspec.Struct):
    tensors: int
    bytes: int
    stored_as: dict[str, str] = {}  # by device, for a GGUF's types


class Memory(msgspec.Struct):
    """Bytes, for one sequence of `context` tokens."""

    context: int
    weights: int
    cache: int
    scratch: int = 0  # known only after an export
    on_disk: int = 0  # a table of n-grams, which takes no memory


class GGUFReport(msgspec.Struct, tag="gguf", tag_field="kind"):
    name: str
    architecture: str
    version: int
    files: list[str]
    bytes: int
    parameters: int
    tokenizer: str
    chat_template: bool
    config: dict[str, Any] | None
    types: dict[str, TypeUse]
    memory: dict[str, Memory]  # by device, for a default export
    exportable: bool
    problems: list[str]
    missing_kernels: dict[str, list[str]]  # for each device that cannot run it


def inspect_gguf(path: Path) -> GGUFReport:
    file = GGUFFile(path)
    blueprint, problems = examine(file)
    types = type_uses(file.tensors.values())
    for tensor in sorted(file.tensors.values(), key=lambda tensor: tensor.rows):  # a matrix has the last word
        if can_dequantize(tensor.type):
            types[tensor.type].stored_as = {
                device: stored_type(tensor, traits.native_types) for device, traits in _TRAITS.items()
            }
    missing = {
        device: lacking
        for device, traits in _TRAITS.items()
        if blueprint and (lacking := traits.missing_kernels(blueprint.ops + blueprint.draft))
    }
    tokenizer = [file.metadata.get(f"tokenizer.ggml.{key}") for key in ("model", "pre")]
    return GGUFReport(
        name=model_name(file),
        architecture=str(file.metadata.get("general.architecture", "unknown"))[:200],
        version=file.version,
        files=[path.name for path in file.paths],
        bytes=file.size,
        parameters=sum(tensor.rows * tensor.columns for tensor in file.tensors.values()),
        tokenizer=", ".join(part[:200] for part in tokenizer if isinstance(part, str)) or "none",
        chat_template="tokenizer.chat_template" in file.metadata,
        config=msgspec.to_builtins(blueprint.config) if blueprint else None,
        types=types,
        memory={
            device: _memory(file, blueprint, traits)
            for device, traits in _TRAITS.items()
            if blueprint and not problems and device not in missing
        },
        exportable=not problems,
        problems=problems,
        missing_kernels=missing,
    )


def _memory(file: GGUFFile, blueprint: Blueprint, traits: Traits) -> Memory:
    context = min(blueprint.config.context, SLOT_CONTEXT)
    tensors = StoredSource(blueprint.survey.source(file), traits.native_types).tensors
    state = traits.paging.state(blueprint.ops, default_cache_type(tensors))
    sizes = (
        each.size if is_vector(each) else traits.packed_bytes(each)
        for each in tensors.values()
        if not is_table(each)
    )
    cache = state.bytes(context) if blueprint.config.task == "generate" else 0
    return Memory(
        context, sum(sizes), cache, on_disk=sum(each.size for each in tensors.values() if is_table(each))
    )


def type_uses(tensors: Iterable[Weight]) -> dict[str, TypeUse]:
    sizes = defaultdict(list)
    for tensor in tensors:
        sizes[tensor.type].append(tensor.size)
    by_size = sorted(sizes.items(), key=lambda item: -sum(item[1]))
    return {type: TypeUse(len(each), sum(each)) for type, each in by_size}
