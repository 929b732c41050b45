"""Default exports that kilnlm keeps itself: in the cache until room is needed, or by name until removed."""

import warnings
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from kilnlm_exporter.cache import cache_key, mark_used
from kilnlm_exporter.convert.sources import NO_PROJECTOR, Origin, locate
from kilnlm_runtime import devices
from kilnlm_runtime.bundle.folder import Bundle
from kilnlm_runtime.bundle.hashes import cache_folder
from kilnlm_runtime.bundle.manifest import MANIFEST_FILE
from kilnlm_runtime.engine.loading import choose_target
from kilnlm_runtime.errors import BundleError, DeviceError, UnsupportedModelError, UsageError
from kilnlm_runtime.pulled import bundle_named, folder_for
from kilnlm_toolchain.backends.interface import traits_of
from kilnlm_toolchain.backends.targets import resolve_target
from kilnlm_toolchain.bundles.atomic import atomic_bundle, link_or_copy

_STAMP = "origin.key"  # in a bundle: what it was exported from, and by which code


def cached_bundle(model: str | Path, progress: bool = False, target: str | None = None) -> Path:
    origin = locate(model)
    bundle = _place_in_cache(origin, target)
    mark_used(bundle, new=_refresh(bundle, origin, target, progress))
    return bundle


def pull(
    model: str, name: str, progress: bool = False, target: str | None = None, mmproj: str | None = None
) -> Path:
    """A bundle is taken as it is, and its files are linked where that is possible."""
    folder = folder_for(name)
    if Path(model).is_dir() and (given := bundle_named(model)):
        if mmproj:
            raise UsageError("A bundle is pulled as it is. Drop --mmproj, or name the model's GGUF file.")
        with atomic_bundle(folder) as new:
            for file in [*Bundle(given).manifest.files, MANIFEST_FILE]:
                link_or_copy((given / file).resolve(), new / file)
        (folder / _STAMP).unlink(missing_ok=True)
        return folder
    origin = locate(model)
    with suppress(OSError):  # it has not been exported before, or has been pulled
        folder.parent.mkdir(parents=True, exist_ok=True)
        _place_in_cache(origin, target).rename(folder)
    _refresh(folder, origin, target, progress, mmproj)
    return folder


def best_target() -> str:
    """A GPU that is there, and whose compiler is installed, or else the CPU."""
    for name in devices.NAMES:
        if (device := devices.device_named(name)).is_gpu:
            with suppress(DeviceError, UsageError):
                found = device.describe()
                resolve_target(name)
                if all(any(metadata.distributions(name=each)) for each in traits_of(name).compilers):
                    return name
                warnings.warn(f"To use the {found}, install kilnlm's extra `{name}`.", stacklevel=2)
    return "cpu"


def _place_in_cache(origin: Origin, target: str | None) -> Path:
    """One folder for each model, so that an upgrade or a changed file replaces the old bundle."""
    return cache_folder() / "bundles" / cache_key(origin.identity, target, code=False)


def _refresh(
    bundle: Path, origin: Origin, target: str | None, progress: bool, mmproj: str | None = None
) -> bool:
    """Returns whether it had to export."""
    chosen = target or best_target()
    named = mmproj and (projector := origin.projector(mmproj, progress)) and Origin(projector).stamps()
    key = cache_key(origin.stamps(), origin.identity, resolve_target(chosen), bool(mmproj), named)
    with suppress(OSError, BundleError):
        if (Bundle(bundle).path / _STAMP).read_text() == key:
            return False
    from kilnlm_exporter.bundling.export import export  # which takes seconds

    with origin.briefly(progress) as gguf:
        seeing = origin.projector(mmproj, progress) or NO_PROJECTOR
        try:
            export(gguf, bundle, [chosen], progress=progress, mmproj=seeing)
            if not target:
                choose_target(Bundle(bundle))
        except (DeviceError, UnsupportedModelError) as error:
            if target or chosen == "cpu":
                raise
            warnings.warn(f"{error} So the model is exported for the CPU.", stacklevel=2)
            export(gguf, bundle, ["cpu"], progress=progress, mmproj=seeing)
    (bundle / _STAMP).write_text(key)
    return True
