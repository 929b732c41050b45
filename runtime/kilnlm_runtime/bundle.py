"""Open a bundle, check it, and choose the module that suits this machine."""

import hashlib
import os
from pathlib import Path

import msgspec

from kilnlm_runtime import cuda, host
from kilnlm_runtime.device import LoadedModule, runtime_version
from kilnlm_runtime.engine import Engine
from kilnlm_runtime.errors import BundleError, DeviceError, UsageError
from kilnlm_runtime.manifest import FORMAT_VERSION, MANIFEST_FILE, File, Manifest, Module, Plan

_MAX_MANIFEST_BYTES = 16 << 20
_REMEDY = "Copy the bundle again, or export the model again."


def describe_file(path: Path) -> File:
    with path.open("rb") as file:
        return File(path.stat().st_size, hashlib.file_digest(file, "sha256").hexdigest())


def parse_manifest(data: bytes, where: object) -> Manifest:
    class Versioned(msgspec.Struct):
        format_version: int

    try:
        version = msgspec.json.decode(data, type=Versioned).format_version
        if version != FORMAT_VERSION:
            raise BundleError(
                f"The bundle {where} has format version {version}, and this kilnlm reads {FORMAT_VERSION}. "
                "Upgrade kilnlm, or export the model again."
            )
        manifest = msgspec.json.decode(data, type=Manifest)
        named = {name for m in manifest.targets.values() for name in (m.mlir, m.vmfb, m.archive, m.step)}
        if not manifest.targets or not named <= manifest.files.keys():
            raise ValueError("it does not list every target's files")
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise BundleError(f"The manifest of {where} is damaged: {error}. {_REMEDY}") from None
    return manifest


class Bundle:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        try:
            with (self.path / MANIFEST_FILE).open("rb") as file:
                data = file.read(_MAX_MANIFEST_BYTES)
        except OSError as error:
            raise BundleError(
                f"{self.path} is not a bundle: cannot read its {MANIFEST_FILE} ({error.strerror}). "
                "Make one with `kilnlm export MODEL -o BUNDLE`."
            ) from None
        self.manifest = parse_manifest(data, self.path)
        for name, listed in self.manifest.files.items():
            if not (self.path / name).is_file():
                raise BundleError(f"The bundle {self.path} is damaged: {name} is missing. {_REMEDY}")
            if (size := (self.path / name).stat().st_size) != listed.size:
                raise BundleError(
                    f"The bundle {self.path} is damaged: {name} has {size} bytes, not {listed.size}. "
                    + _REMEDY
                )

    def check_hashes(self, *names: str) -> None:
        """Check the named files, or all of them."""
        for name in names or self.manifest.files:
            try:
                if describe_file(self.path / name) == self.manifest.files[name]:
                    continue
                problem = "does not match its hash in the manifest"
            except OSError as error:
                problem = f"cannot be read ({error.strerror})"
            raise BundleError(f"The bundle {self.path} is damaged: {name} {problem}. {_REMEDY}")

    def module(self, target: str) -> Module:
        if target not in self.manifest.targets:
            names = ", ".join(self.manifest.targets)
            raise UsageError(f"The bundle has no target {target!r}. Choose from {names}, or export for it.")
        return self.manifest.targets[target]

    def choose_target(self, target: str | None = None) -> str:
        """The named target if it can run here, or else the best that can."""
        targets = self.manifest.targets
        reasons = []
        for name in [target] if target else sorted(targets, key=lambda n: _rank(targets[n]), reverse=True):
            try:
                self._check_runnable(self.module(name))
                return name
            except DeviceError as error:
                reasons.append(f"Target {name}: {error}")
        raise DeviceError("This machine cannot run the bundle. " + " ".join(reasons))

    def engine(
        self, target: str | None = None, threads: int | None = None, variant: tuple[Path, Plan] | None = None
    ) -> Engine:
        """`variant` is another module to run over the target's archive, as tuning needs."""
        manifest = self.manifest
        if manifest.iree_version != runtime_version():
            raise BundleError(
                f"The bundle was compiled for IREE {manifest.iree_version}, but {runtime_version()} is "
                f"installed. Compile it again with `kilnlm recompile {self.path}`, which needs no GGUF."
            )
        module = manifest.targets[self.choose_target(target)]
        self.check_hashes(module.vmfb)  # damaged code would crash; the archive is left to `kilnlm verify`
        device = "cuda" if module.architecture == "cuda" else "cpu"
        vmfb, plan = variant or (self.path / module.vmfb, module.plan)
        loaded = LoadedModule(vmfb, self.path / module.archive, device, threads)
        engine = Engine(loaded, plan, manifest.model.vocab, manifest.model.context, manifest.seq)
        if device == "cuda" and "kv" in manifest.graphs:
            engine.reserve(1)  # before other programs can take the memory
        return engine

    def _check_runnable(self, module: Module) -> None:
        if module.architecture == "cuda":
            return cuda.check(module, self.manifest.files[module.archive].size)
        remedy = "Export the model again on this machine, with --target cpu."
        if module.architecture != host.architecture():
            raise DeviceError(f"It needs {module.architecture}, and this is {host.architecture()}. {remedy}")
        if missing := sorted(set(module.features) - host.cpu_features()):
            raise DeviceError(f"This CPU lacks {', '.join(missing)}. {remedy}")


def _rank(module: Module) -> tuple[bool, int, int]:
    """A GPU first, and the newest that fits; then the CPU module that uses the most features."""
    return module.architecture == "cuda", len(module.features), cuda.required_level(module)
