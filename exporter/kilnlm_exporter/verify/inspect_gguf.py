"""What `kilnlm inspect` reports on a GGUF file. To be quick, it imports neither torch nor IREE."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from kilnlm_exporter.bundling.precision import default_cache_type, is_vector, stored_source, stored_type
from kilnlm_exporter.gguf.file import GGUFFile
from kilnlm_exporter.models.architectures import Blueprint, examine, model_name
from kilnlm_exporter.models.problems import can_dequantize
from kilnlm_toolchain.backends.cpu import formats as cpu_formats
from kilnlm_toolchain.backends.cuda import formats as cuda_formats
from kilnlm_toolchain.backends.cuda.support import missing_kernels
from kilnlm_toolchain.backends.interface import SLOT_CONTEXT
from kilnlm_toolchain.ir.paging import CPU_PAGING, CUDA_PAGING
from kilnlm_toolchain.ir.tensors import Weight

# The backends' NATIVE_TYPES, without the time that importing their kernels takes.
_NATIVE_TYPES = {"cpu": cpu_formats.FORMATS.keys(), "cuda": cuda_formats.FORMATS.keys()}
_PAGING = {"cpu": CPU_PAGING, "cuda": CUDA_PAGING}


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
                device: stored_type(tensor, kept) for device, kept in _NATIVE_TYPES.items()
            }
    missing = {"cuda": lacking} if blueprint and (lacking := missing_kernels(blueprint.ops)) else {}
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
            device: _memory(file, blueprint, device)
            for device in _PAGING
            if blueprint and not problems and device not in missing
        },
        exportable=not problems,
        problems=problems,
        missing_kernels=missing,
    )


def _memory(file: GGUFFile, blueprint: Blueprint, device: str) -> Memory:
    context = min(blueprint.config.context, SLOT_CONTEXT)
    tensors = stored_source(blueprint.survey.source(file), _NATIVE_TYPES[device]).tensors
    state = _PAGING[device].state(blueprint.ops, default_cache_type(tensors))
    packed = cpu_formats.packed_bytes if device == "cpu" else cuda_formats.packed_size
    sizes = (each.size if is_vector(each) else packed(each) for each in tensors.values())
    return Memory(context, sum(sizes), state.bytes(context))


def type_uses(tensors: Iterable[Weight]) -> dict[str, TypeUse]:
    sizes = defaultdict(list)
    for tensor in tensors:
        sizes[tensor.type].append(tensor.size)
    by_size = sorted(sizes.items(), key=lambda item: -sum(item[1]))
    return {type: TypeUse(len(each), sum(each)) for type, each in by_size}
