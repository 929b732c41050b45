"""Open a bundle, and check its files."""

import os
from pathlib import Path

from kilnlm_runtime.bundle import hashes
from kilnlm_runtime.bundle.manifest import MANIFEST_FILE, REMEDY, Manifest, Module, parse_manifest
from kilnlm_runtime.bundle.replacement import read_whole
from kilnlm_runtime.bundle.scratch import sweep
from kilnlm_runtime.errors import BundleError, UsageError

_MAX_MANIFEST_BYTES = 16 << 20


class Bundle:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.manifest = read_whole(self.path, self._read)
        sweep(self.path)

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
        """Of the named files, where they are new or have changed. With no names, every file is read."""
        for name in names or self.manifest.files:
            try:
                if hashes.matches(self.path / name, self.manifest.files[name], afresh=not names):
                    continue
                problem = "does not match its hash in the manifest"
            except PermissionError:
                raise BundleError(f"Cannot read {self.path / name}. Ask its owner for permission.") from None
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

    @property
    def size(self) -> int:
        return sum(file.size for file in self.manifest.files.values())

    def weight_bytes(self, target: str) -> int:
        """That loading takes. A tower comes later, and a table of n-grams never."""
        return self.archive_bytes(self.module(target))

    def archive_bytes(self, module: Module) -> int:
        return sum(self.manifest.files[name].size for name in module.archives)
