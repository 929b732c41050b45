"""`manifest.json`: the only contract between the exporter and the runtime."""

from typing import Annotated, Any, Literal

import msgspec

FORMAT_VERSION = 1
MANIFEST_FILE = "manifest.json"

Processor = Literal["x86_64", "aarch64", "cuda"]
Graph = Literal["redecode", "kv"]
Positive = Annotated[int, msgspec.Meta(gt=0, lt=1 << 31)]
Bytes = Annotated[int, msgspec.Meta(ge=0, lt=1 << 48)]
# A bare name, so that no path in a manifest leads out of the bundle.
FileName = Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,99}\Z")]


class File(msgspec.Struct, frozen=True):
    size: Bytes
    sha256: str


class Source(msgspec.Struct, frozen=True):
    name: str  # of the GGUF file, without its folder
    sha256: str  # of its shards, joined in order


class ModelSummary(msgspec.Struct, frozen=True):
    name: str
    architecture: str
    vocab: Positive
    context: Positive  # as exported
    parameters: Bytes
    config: dict[str, Any]  # the exporter's whole record, for display


class Plan(msgspec.Struct, frozen=True):
    """What a backend decided for a module."""

    entry_points: tuple[str, ...]
    chunk: Positive  # the most rows in one call
    scratch_bytes: Bytes
    slot_bytes: Bytes
    dispatches_per_step: int  # of one-row decoding
    tasks_per_step: int
    choices: dict[str, dict[str, int | str]]  # the settings for each projection shape
    options: dict[str, int | str] = {}  # what only this backend's loader reads


class Module(msgspec.Struct, frozen=True):
    """One target's files."""

    architecture: Processor
    features: tuple[str, ...]
    mlir: FileName
    vmfb: FileName
    archive: FileName
    step: FileName  # the traced step, from which the module can be compiled again
    plan: Plan


class Manifest(msgspec.Struct, frozen=True):
    format_version: int
    iree_version: str
    source: Source
    model: ModelSummary
    graphs: tuple[Graph, ...]
    seq: Positive
    weights: Literal["native", "bf16"]
    kernels: Literal["custom", "stock"]
    schedule: dict[str, Any]
    tokenizer: dict[str, Any]  # what tokenizer.json cannot hold; `kilnlm_runtime.tokenizer` reads it
    targets: dict[FileName, Module]
    files: dict[FileName, File]
