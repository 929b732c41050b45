"""Compile a bundle's modules again from its traced step: for another IREE release, or another schedule."""

from pathlib import Path

import msgspec

from kilnlm_exporter.build.export import StrPath, write_manifest
from kilnlm_exporter.build.modules import ModuleMaker
from kilnlm_exporter.build.progress import Stages
from kilnlm_runtime.bundle import Bundle
from kilnlm_toolchain.atomic import link_or_copy, staged_bundle
from kilnlm_toolchain.compiler import compiler_version
from kilnlm_toolchain.schedule import read_schedule
from kilnlm_toolchain.stored import spec_of


def recompile(bundle: StrPath, *, schedule: StrPath | None = None, progress: bool = False) -> Path:
    """Needs no GGUF, and leaves the weights as they are."""
    opened, version = Bundle(bundle), compiler_version()
    manifest = opened.manifest
    rules = None if schedule is None else read_schedule(Path(schedule))
    specs = {name: spec_of(opened, name, rules) for name in manifest.targets}
    maker = ModuleMaker(manifest.kernels, use_cache=True, stages=Stages(progress))
    with staged_bundle(opened.path) as folder:
        modules = {name: maker.compile(spec, folder) for name, spec in specs.items()}
        kept = {name: file for name, file in manifest.files.items() if not (folder / name).exists()}
        for name in kept:
            link_or_copy(opened.path / name, folder / name)
        used = manifest.schedule if rules is None else msgspec.to_builtins(rules)
        changed = msgspec.structs.replace(manifest, iree_version=version, schedule=used, targets=modules)
        write_manifest(folder, changed, kept)
    return opened.path
