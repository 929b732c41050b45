"""Recover from a bundle what one of its modules was compiled from."""

import msgspec

from kilnlm_runtime.bundle.folder import Bundle
from kilnlm_runtime.bundle.manifest import DECODER, ENCODER, REMEDY, TOWER
from kilnlm_runtime.devices import device_name
from kilnlm_runtime.errors import BundleError, UsageError
from kilnlm_toolchain.backends.interface import ModuleSpec
from kilnlm_toolchain.backends.target import Target
from kilnlm_toolchain.backends.targets import target_class
from kilnlm_toolchain.ir.schedule import EMPTY, Schedule, decode_schedule
from kilnlm_toolchain.ir.step import Step, decode_step


def target_of(bundle: Bundle, name: str) -> Target:
    module = bundle.module(name)
    kind = target_class(device_name(module.architecture))
    return kind(name, module.architecture, module.features, android=name.startswith("android"))


def spec_of(bundle: Bundle, target: str, schedule: Schedule | None = None) -> ModuleSpec:
    """With `schedule`, if one is given, in place of the bundle's."""
    manifest = bundle.manifest
    if schedule is not None and manifest.kernels == "stock":
        raise UsageError("A schedule tunes the custom kernels, and this bundle has none. Export it again.")
    module, where = bundle.module(target), f"The bundle {bundle.path}"
    step = _step(bundle, module.step(ENCODER if module.plan.encoder else DECODER).file)
    try:
        schedule = decode_schedule(manifest.schedule, where) if schedule is None else schedule
    except msgspec.MsgspecError as error:
        raise BundleError(f"{where} is damaged: {error}. Export the model again.") from None
    if manifest.format_version == 1 and step.context != manifest.model.context:  # it has no checksum
        raise BundleError(
            f"The manifest of {bundle.path} is damaged: its modules are for a context of {step.context}, "
            f"not {manifest.model.context}. {REMEDY}"
        )
    fixed = manifest.model.context if manifest.model.fixed_context else None
    return ModuleSpec(step, target_of(bundle, target), manifest.graphs, manifest.seq, schedule, fixed)


def tower_spec(step: Step, target: Target) -> ModuleSpec:
    """It has no graphs, and a schedule is for the decoder's shapes."""
    return ModuleSpec(step, target, (), step.context, EMPTY)


def tower_spec_of(bundle: Bundle, target: str) -> ModuleSpec | None:
    tower = bundle.module(target).tower
    return tower_spec(_step(bundle, tower.step(TOWER).file), target_of(bundle, target)) if tower else None


def _step(bundle: Bundle, file: str) -> Step:
    bundle.check_hashes(file)
    try:
        return decode_step((bundle.path / file).read_bytes(), f"The bundle {bundle.path}")
    except msgspec.MsgspecError as error:
        raise BundleError(f"The bundle {bundle.path} is damaged: {error}. Export the model again.") from None
