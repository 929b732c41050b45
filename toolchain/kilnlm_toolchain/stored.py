"""Recover from a bundle what one of its modules was compiled from."""

import msgspec

from kilnlm_runtime.bundle import Bundle
from kilnlm_runtime.errors import BundleError, UsageError
from kilnlm_toolchain.backend import ModuleSpec
from kilnlm_toolchain.schedule import Schedule
from kilnlm_toolchain.step import Step
from kilnlm_toolchain.targets import Target


def spec_of(bundle: Bundle, target: str, schedule: Schedule | None = None) -> ModuleSpec:
    """With `schedule`, if one is given, in place of the bundle's."""
    manifest = bundle.manifest
    if schedule is not None and manifest.kernels == "stock":
        raise UsageError("A schedule tunes the custom kernels, and this bundle has none. Export it again.")
    module = bundle.module(target)
    bundle.check_hashes(module.step)
    try:
        step = msgspec.json.decode((bundle.path / module.step).read_bytes(), type=Step)
        schedule = schedule or msgspec.convert(manifest.schedule, Schedule)
    except msgspec.MsgspecError as error:
        raise BundleError(f"The bundle {bundle.path} is damaged: {error}. Export the model again.") from None
    machine = Target(target, module.architecture, module.features, android=target.startswith("android"))
    return ModuleSpec(step, machine, manifest.graphs, manifest.seq, schedule)
