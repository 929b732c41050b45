"""Compile a bundle's modules again from its traced step: for another IREE release, or another schedule."""

import dataclasses
from pathlib import Path

import msgspec

from kilnlm_exporter.bundling.export import StrPath, write_manifest
from kilnlm_exporter.bundling.modules import ModuleMaker, backend_for
from kilnlm_exporter.bundling.progress import Stages
from kilnlm_runtime.bundle.folder import Bundle
from kilnlm_runtime.bundle.manifest import FORMAT_VERSION
from kilnlm_toolchain.backends.interface import MAX_CONTEXT
from kilnlm_toolchain.bundles.atomic import atomic_bundle, link_or_copy
from kilnlm_toolchain.bundles.stored import spec_of
from kilnlm_toolchain.ir.schedule import read_schedule
from kilnlm_toolchain.module.compiler import compiler_version


def recompile(bundle: StrPath, *, schedule: StrPath | None = None, progress: bool = False) -> Path:
    """Needs no GGUF. A bundle of an earlier format comes out in today's."""
    opened, version = Bundle(bundle), compiler_version()
    manifest = opened.manifest
    rules = None if schedule is None else read_schedule(Path(schedule))
    # Format 1 was compiled for the exported context alone.
    longest = max(manifest.model.max_context, min(manifest.model.config.get("context", 0), MAX_CONTEXT))
    specs = {name: spec_of(opened, name, rules) for name in manifest.targets}
    maker = ModuleMaker(manifest.kernels, use_cache=True, stages=Stages(progress))
    with atomic_bundle(opened.path) as folder:
        modules, layouts = {}, {}
        for name, spec in specs.items():
            step, old = msgspec.structs.replace(spec.step, context=longest), manifest.targets[name]
            modules[name] = maker.compile(dataclasses.replace(spec, step=step), folder)
            layouts[old.archive] = backend_for(spec.target, manifest.kernels).LAYOUT, old.layout
        kept = {name: file for name, file in manifest.files.items() if not (folder / name).exists()}
        for name in kept:
            link_or_copy(opened.path / name, folder / name)
        for archive, (layout, stored) in layouts.items():
            if stored != layout.version:
                layout.upgrade(folder / archive, stored, f"The bundle {opened.path}")
                del kept[archive]
        changed = msgspec.structs.replace(
            manifest,
            format_version=FORMAT_VERSION,
            iree_version=version,
            model=msgspec.structs.replace(manifest.model, max_context=longest),
            schedule=msgspec.to_builtins(spec.schedule),
            targets=modules,
        )
        write_manifest(folder, changed, kept)
    return opened.path
