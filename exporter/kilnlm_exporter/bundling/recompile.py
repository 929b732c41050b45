"""Compile a bundle's modules again from its traced steps: for another release, or another schedule."""

import dataclasses
from collections.abc import Callable, Iterable
from pathlib import Path

import msgspec

from kilnlm_exporter.bundling.export import StrPath, new_bundle
from kilnlm_exporter.bundling.modules import ModuleMaker, backend_for
from kilnlm_exporter.bundling.progress import Stages
from kilnlm_exporter.cache import cache_key, mark_used
from kilnlm_runtime.bundle.folder import Bundle
from kilnlm_runtime.bundle.hashes import cache_folder
from kilnlm_runtime.bundle.manifest import FORMAT_VERSION, Module
from kilnlm_runtime.bundle.versions import Versioned
from kilnlm_runtime.errors import BundleError
from kilnlm_toolchain.backends.interface import MAX_CONTEXT, ModuleSpec, Packed
from kilnlm_toolchain.bundles.atomic import link_or_copy
from kilnlm_toolchain.bundles.stored import spec_of, tower_spec_of
from kilnlm_toolchain.ir.schedule import Schedule, read_schedule, schedule_document
from kilnlm_toolchain.ir.step import Step
from kilnlm_toolchain.module.compiler import compiler_version


def recompile(bundle: StrPath, *, schedule: StrPath | None = None, progress: bool = False) -> Path:
    """Needs no GGUF. A bundle of an earlier format comes out in today's."""
    opened, rules = Bundle(bundle), None if schedule is None else read_schedule(Path(schedule))
    _compile(opened, opened.manifest.targets, opened.path, link_or_copy, rules, progress)
    return opened.path


def recompiled(bundle: Bundle, target: str) -> Path:
    """A bundle in the user's cache, with a new module for one target and links to the other files."""
    copy = cache_folder() / "bundles" / cache_key(str(bundle.path.resolve()), bundle.manifest, target)
    bundle.check_hashes(*bundle.module(target).archives)  # so that any damage is the original's
    try:
        mark_used(Bundle(copy).path)
    except BundleError:
        _compile(bundle, [target], copy, lambda source, link: link.symlink_to(source.resolve()))
        mark_used(copy, new=True)
    return copy


def _compile(
    old: Bundle,
    targets: Iterable[str],
    destination: Path,
    link: Callable[[Path, Path], None],
    rules: Schedule | None = None,
    progress: bool = False,
) -> None:
    manifest, version = old.manifest, compiler_version()
    # Format 1 was compiled for the exported context alone.
    longest = max(manifest.model.max_context, min(manifest.model.config.get("context", 0), MAX_CONTEXT))
    specs = {name: spec_of(old, name, rules) for name in targets}
    maker = ModuleMaker(manifest.kernels, use_cache=True, stages=Stages(progress))
    with new_bundle(destination) as (folder, write_manifest):
        layouts: dict[str, tuple[Versioned[Packed], int, Step]] = {}

        def compiled(spec: ModuleSpec, before: Module) -> Module:
            layout = backend_for(spec.target, manifest.kernels).LAYOUT
            layouts.update({name: (layout, each.layout, spec.step) for name, each in before.archives.items()})
            return maker.compile(spec, before.archives, folder)

        modules = {}
        for name, spec in specs.items():
            step, before = msgspec.structs.replace(spec.step, context=longest), old.module(name)
            modules[name] = compiled(dataclasses.replace(spec, step=step), before)
            if (tower := tower_spec_of(old, name)) and before.tower:
                modules[name] = msgspec.structs.replace(modules[name], tower=compiled(tower, before.tower))
        kept = {name: file for name, file in manifest.files.items() if not (folder / name).exists()}
        old.check_hashes(*kept.keys() - {manifest.ngrams and manifest.ngrams.file})  # that would take minutes
        for name in kept:
            link(old.path / name, folder / name)
        for archive, (layout, stored, step) in layouts.items():
            if stored != layout.version:
                layout.upgrade(Packed(folder / archive, step), stored, f"The bundle {old.path}")
                del kept[archive]
        changed = msgspec.structs.replace(
            manifest,
            format_version=FORMAT_VERSION,
            iree_version=version,
            model=msgspec.structs.replace(manifest.model, max_context=longest),
            schedule=schedule_document(spec.schedule),
            targets=modules,
        )
        write_manifest(changed, kept)
