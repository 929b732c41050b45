"""Recover from a bundle what one of its modules was compiled from."""

import msgspec

from kilnlm_runtime.bundle.folder import Bundle
from kilnlm_runtime.errors import BundleError, UsageError
from kilnlm_toolchain.backends.interface import ModuleSpec
from kilnlm_toolchain.backends.targets import Target
from kilnlm_toolchain.ir.schedule import Schedule, decode_schedule
from kilnlm_toolchain.ir.step import decode_step


def spec_of(bundle: Bundle, target: str, schedule: Schedule | None = None) -> ModuleSpec:
    """With `schedule`, if one is given, in place of the bundle's."""
    manifest = bundle.manifest
    if schedule is not None and manifest.kernels == "stock":
        raise UsageError("A schedule tunes the custom kernels, and this bundle has none. Export it again.")
    module, where = bundle.module(target), f"The bundle {bundle.path}"
    bundle.check_hashes(module.step)
    try:
        step = decode_step((bundle.path / module.step).read_bytes(), where)
        schedule = schedule or decode_schedule(manifest.schedule, where)
    except msgspec.MsgspecError as error:
        raise BundleError(f"{where} is damaged: {error}. Export the model again.") from None
    machine = Target(target, module.architecture, module.features, android=target.startswith("android"))
    fixed = manifest.model.context if manifest.model.fixed_context else None
    return ModuleSpec(step, machine, manifest.graphs, manifest.seq, schedule, fixed)
