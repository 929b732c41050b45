"""Compile a folder of candidates: the bundle's module, each with one setting changed for one projection."""

import dataclasses
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from kilnlm_runtime.bundle.folder import Bundle
from kilnlm_runtime.bundle.hashes import describe_file
from kilnlm_runtime.bundle.manifest import File, FileName, Plan
from kilnlm_runtime.devices import host
from kilnlm_runtime.errors import ExportError, ScheduleError, UsageError
from kilnlm_toolchain.backends.interface import ModuleSpec, custom_backend
from kilnlm_toolchain.bundles.stored import spec_of
from kilnlm_toolchain.ir.schedule import Overrides, Rows, Rule, Schedule, Shape, shape_of
from kilnlm_toolchain.ir.step import linears
from kilnlm_toolchain.module.compiler import compile_module, compiler_version

INDEX_FILE = "candidates.json"
_MOST_COMPILERS = 8  # each takes some hundred MiB


class Candidate(msgspec.Struct, frozen=True):
    """`shapes` differ only in their count of rows. No step uses two of them, so one module serves all."""

    shapes: tuple[Shape, ...]
    settings: Overrides
    vmfb: FileName | None = None
    file: File | None = None
    plan: Plan | None = None
    problem: str | None = None  # why there is no module


class Index(msgspec.Struct, frozen=True):
    target: str
    baseline: File  # the module that the candidates vary
    candidates: tuple[Candidate, ...]


def rule_for(shape: Shape, settings: Overrides) -> Rule:
    return Rule(m=shape.m, n=shape.n, k=shape.k, format=shape.format, use=settings)


def with_rules(spec: ModuleSpec, rules: Sequence[Rule]) -> Schedule:
    """The spec's schedule, overridden by `rules`."""
    device = spec.target.device
    return {**spec.schedule, device: (*spec.schedule.get(device, ()), *rules)}


def build_candidates(
    bundle: Bundle,
    target: str,
    folder: Path,
    rows: Sequence[Rows],
    trials: Sequence[Overrides] = (),
    tell: Callable[[str], None] = lambda line: None,
) -> None:
    """`trials`, if there are any, take the place of the backend's own suggestions."""
    manifest = bundle.manifest
    if manifest.model.task != "generate":
        raise UsageError("Tuning times decoders only. For an encoder, compare schedules with `kilnlm bench`.")
    if manifest.kernels != "custom" or "kv" not in manifest.graphs:
        raise UsageError("Tuning times the custom kernels' KV graphs. Export with the default options.")
    if "profile" not in bundle.module(target).plan.entry_points:
        raise UsageError(f"The target {target} has no settings to tune. Name another with --target.")
    if compiler_version() != manifest.iree_version:
        raise UsageError(
            f"The bundle is for IREE {manifest.iree_version}. Run `kilnlm recompile` on it first."
        )
    spec = spec_of(bundle, target)
    backend = custom_backend(spec.target)
    if any(each.layout != backend.LAYOUT.version for each in bundle.module(target).archives.values()):
        raise UsageError("The bundle's weights have another layout. Run `kilnlm recompile` on it first.")
    groups: dict[bytes, Candidate] = {}
    for shape in dict.fromkeys(shape_of(op, m) for op in spec.step.ops if linears(op) for m in rows):
        for settings in trials or backend.candidates(shape):
            key = msgspec.json.encode([shape.n, shape.k, shape.format, settings])
            groups[key] = Candidate((*(groups[key].shapes if key in groups else ()), shape), settings)

    def build(number: int, candidate: Candidate) -> Candidate:
        schedule = with_rules(spec, [rule_for(shape, candidate.settings) for shape in candidate.shapes])
        vmfb = folder / f"{number}.vmfb"
        try:
            emitted = backend.emit(dataclasses.replace(spec, graphs=("kv",), schedule=schedule))
            compile_module(emitted.mlir, emitted.flags, vmfb)
        except (ScheduleError, ExportError) as error:
            return msgspec.structs.replace(candidate, problem=str(error))
        finally:
            tell(f"Candidate {number} of {len(groups)} is done")
        return msgspec.structs.replace(candidate, vmfb=vmfb.name, file=describe_file(vmfb), plan=emitted.plan)

    with ThreadPoolExecutor(min(host.default_threads(), _MOST_COMPILERS)) as pool:
        built = tuple(pool.map(build, range(1, len(groups) + 1), groups.values()))
    index = Index(target, manifest.files[bundle.module(target).vmfb], built)
    (folder / INDEX_FILE).write_bytes(msgspec.json.encode(index))


def read_index(folder: Path, bundle: Bundle) -> Index:
    remedy = "Build them with `kilnlm tune BUNDLE --build FOLDER`."
    try:
        index = msgspec.json.decode((folder / INDEX_FILE).read_bytes(), type=Index)
    except (OSError, msgspec.MsgspecError) as error:
        raise UsageError(f"Cannot read the candidates in {folder}: {error}. {remedy}") from None
    if index.baseline != bundle.manifest.files[bundle.module(index.target).vmfb]:
        raise UsageError(f"The candidates in {folder} were built for another module. {remedy}")
    return index
