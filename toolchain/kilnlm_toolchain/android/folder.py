"""The folder that runs on a phone: what it holds, and how it gets there."""

import hashlib
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from kilnlm_runtime.bundle.folder import Bundle
from kilnlm_runtime.bundle.manifest import Module
from kilnlm_runtime.errors import DeviceError, UsageError
from kilnlm_toolchain.android import cores
from kilnlm_toolchain.android.adb import Phone, disk_full
from kilnlm_toolchain.android.runner import Contents, loader_name, runner_files
from kilnlm_toolchain.bundles.atomic import atomic_folder

REMOTE = "/data/local/tmp/kilnlm"
_CHECKSUMS = "SHA256SUMS"  # pushed last, so that it lists only files that arrived whole


def android_modules(bundle: Bundle, target: str | None = None) -> dict[str, Module]:
    """The named target's module, or all that are for Android. The most demanding comes first."""
    if bundle.manifest.ngrams:
        raise UsageError(
            "This model has a table of n-grams, which the phone's runner would load whole into its memory. "
            "Use a model without one."
        )
    targets = {target: bundle.module(target)} if target else bundle.manifest.targets
    names = [name for name in targets if name.startswith("android")]
    if not names:
        subject = f"{target} is no" if target else "The bundle has no"
        raise UsageError(f"{subject} Android target. Export the model with --target android-arm64.")
    return {name: targets[name] for name in sorted(names, key=lambda name: -len(targets[name].features))}


def best_target(modules: dict[str, Module], phone: Phone) -> str:
    architecture, features = phone.architecture(), cores.features(phone)
    reasons = []
    for name, module in modules.items():
        lacking = set(module.features) - features if module.architecture == architecture else None
        if lacking == set():
            return name
        reasons.append(f"{name} needs {', '.join(sorted(lacking or [module.architecture]))}")
    baseline = "android-arm64" if architecture == "aarch64" else "android-x86-64"
    raise DeviceError(
        f"The CPU of {phone.serial} cannot run the bundle: {'; '.join(reasons)}. "
        f"Export the model with --target {baseline}."
    )


class Folder:
    """The runner, the archive, and those of `modules` that are for the first one's architecture."""

    def __init__(self, bundle: Bundle, modules: Sequence[Module], wheels: Path) -> None:
        first, manifest = modules[0], bundle.manifest
        self._bundle, self._loader = bundle, loader_name(first.architecture)
        self._contents: Contents = runner_files(
            first.architecture, manifest.iree_version, first.archive, wheels
        )
        self._hashes = {
            name: hashlib.sha256(_read(data)).hexdigest() for name, data in self._contents.items()
        }
        self._own = [
            first.archive,
            *(each.vmfb for each in modules if each.architecture == first.architecture),
        ]
        for name in self._own:
            self._contents[name], self._hashes[name] = bundle.path / name, manifest.files[name].sha256
        self._contents[_CHECKSUMS] = "".join(f"{self._line(name)}\n" for name in self._hashes).encode()

    def write(self, place: Path) -> None:
        """Make `place`, whole or not at all."""
        with atomic_folder(place) as partial:
            self._bundle.check_hashes(*self._own)
            for name, data in self._contents.items():
                if isinstance(data, Path):
                    shutil.copyfile(data, partial / name)
                else:
                    (partial / name).write_bytes(data)
            (partial / self._loader).chmod(0o755)

    def push(self, phone: Phone, tell: Callable[[str], object] = lambda text: None) -> None:
        """Bring the phone's copy up to date. It replaces the model that was pushed before."""
        survey = f"mkdir -p {REMOTE} && cd {REMOTE} && ls && (cat {_CHECKSUMS} 2>/dev/null || true)"
        there = set(phone.shell(survey, f"make {REMOTE}").splitlines())
        changed = [name for name in self._hashes if not {name, self._line(name)} <= there]
        if not changed:
            return
        if own := [name for name in changed if name in self._own]:
            self._bundle.check_hashes(*own)
        phone.shell(f"cd {REMOTE} && rm -f {_CHECKSUMS} {' '.join(changed)}", "remove the old files")
        with tempfile.TemporaryDirectory() as temporary:
            *files, checksums = (self._as_file(name, Path(temporary)) for name in (*changed, _CHECKSUMS))
            size, free = sum(path.stat().st_size for path in files), phone.free_bytes(REMOTE)
            if free is not None and free < size:
                raise disk_full(f"the files take {size / 2**20:.1f} MiB, and {free / 2**20:.1f} MiB is free")
            tell(f"Pushing {size / 2**20:.1f} MiB to {REMOTE}")
            phone.push(files, REMOTE)
            phone.shell(f"chmod 755 {REMOTE}/{self._loader}", "make the runner executable")
            phone.push([checksums], REMOTE)

    def _line(self, name: str) -> str:
        return f"{self._hashes[name]}  {name}"

    def _as_file(self, name: str, temporary: Path) -> Path:
        """A plain file of that name. A library is often a link."""
        data = self._contents[name]
        if isinstance(data, Path) and name in self._own:
            return data
        (temporary / name).write_bytes(_read(data))
        return temporary / name


def _read(data: Path | bytes) -> bytes:
    return data.read_bytes() if isinstance(data, Path) else data
