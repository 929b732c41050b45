"""Open a bundle, check it, and choose the module that suits this machine."""

import hashlib
import os
from numbers import Integral
from pathlib import Path

import msgspec

from kilnlm_runtime.bundle import abi
from kilnlm_runtime.bundle.manifest import MANIFEST_FILE, REMEDY, File, Manifest, Module, Plan, parse_manifest
from kilnlm_runtime.bundle.replacement import read_whole
from kilnlm_runtime.devices import cuda, host
from kilnlm_runtime.devices.module import LoadedModule, runtime_version
from kilnlm_runtime.engine.engine import Engine
from kilnlm_runtime.errors import BundleError, DeviceError, UsageError

_MAX_MANIFEST_BYTES = 16 << 20


def describe_file(path: Path) -> File:
    with path.open("rb") as file:
        return File(path.stat().st_size, hashlib.file_digest(file, "sha256").hexdigest())


class Bundle:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.manifest = read_whole(self.path, self._read)

    def _read(self) -> Manifest:
        try:
            with (self.path / MANIFEST_FILE).open("rb") as file:
                data = file.read(_MAX_MANIFEST_BYTES)
        except PermissionError:
            raise BundleError(
                f"Cannot read {self.path / MANIFEST_FILE}. Ask its owner for permission."
            ) from None
        except OSError as error:
            raise BundleError(
                f"{self.path} is not a bundle: cannot read its {MANIFEST_FILE} ({error.strerror}). "
                "Make one with `kilnlm export MODEL -o BUNDLE`."
            ) from None
        manifest = parse_manifest(data, self.path)
        for name, listed in manifest.files.items():
            if not (self.path / name).is_file():
                raise BundleError(f"The bundle {self.path} is damaged: {name} is missing. {REMEDY}")
            if (size := (self.path / name).stat().st_size) != listed.size:
                raise BundleError(
                    f"The bundle {self.path} is damaged: {name} has {size} bytes, not {listed.size}. "
                    + REMEDY
                )
        return manifest

    def check_hashes(self, *names: str) -> None:
        """Check the named files, or all of them."""
        for name in names or self.manifest.files:
            try:
                if describe_file(self.path / name) == self.manifest.files[name]:
                    continue
                problem = "does not match its hash in the manifest"
            except OSError as error:
                problem = f"cannot be read ({error.strerror})"
            if Bundle(self.path).manifest != self.manifest:
                raise BundleError(f"The bundle {self.path} was replaced after it was opened. Load it again.")
            raise BundleError(f"The bundle {self.path} is damaged: {name} {problem}. {REMEDY}")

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
        self,
        target: str | None = None,
        threads: int | None = None,
        context: int | None = None,
        variant: tuple[Path, Plan] | None = None,
    ) -> Engine:
        """`variant` is another module to run over the target's archive, as tuning needs."""
        manifest = self.manifest
        if manifest.iree_version != runtime_version():
            raise BundleError(
                f"The bundle was compiled for IREE {manifest.iree_version}, but {runtime_version()} is "
                f"installed. Compile it again with `kilnlm recompile {self.path}`, which needs no GGUF, "
                f"or run `pip install iree-base-runtime=={manifest.iree_version}`."
            )
        context = self._context(context)
        module = manifest.targets[self.choose_target(target)]
        if module.plan.convention > abi.CONVENTION:
            raise BundleError(
                f"The bundle {self.path} has calling convention {module.plan.convention}, and the latest "
                f"that this kilnlm calls is {abi.CONVENTION}. Upgrade kilnlm, or export the model again."
            )
        if manifest.format_version == 1:
            self._check_against_step(module)
        self.check_hashes(module.vmfb)  # damaged code would crash; the archive is left to `kilnlm verify`
        device = "cuda" if module.architecture == "cuda" else "cpu"
        vmfb, plan = variant or (self.path / module.vmfb, module.plan)
        loaded = LoadedModule(vmfb, self.path / module.archive, device, threads)
        engine = Engine(loaded, plan, manifest.model.vocab, context, manifest.seq)
        if device == "cuda" and "kv" in manifest.graphs:
            engine.reserve(1)  # before other programs can take the memory
        return engine

    def _context(self, wanted: int | None) -> int:
        model = self.manifest.model
        if wanted is None:
            return model.default_context
        if isinstance(wanted, bool) or not isinstance(wanted, Integral) or wanted < 2:
            raise UsageError(f"The context cannot be {wanted!r}. Give a whole number of at least 2.")
        if wanted > model.max_context:
            remedy = "Choose a smaller one"
            if self.manifest.format_version == 1 and wanted <= model.config.get("context", 0):
                remedy += f", or lift the limit with `kilnlm recompile {self.path}`"
            raise UsageError(
                f"This bundle takes a context of at most {model.max_context}, not {wanted}. {remedy}."
            )
        return int(wanted)

    def _check_against_step(self, module: Module) -> None:
        """Format 1 has no checksum, and its modules trust the positions that they are given."""
        self.check_hashes(module.step)
        compiled_for = msgspec.json.decode((self.path / module.step).read_bytes())["context"]
        if compiled_for != self.manifest.model.context:
            raise BundleError(
                f"The manifest of {self.path} is damaged: its modules are for a context of {compiled_for}, "
                f"not {self.manifest.model.context}. {REMEDY}"
            )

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
