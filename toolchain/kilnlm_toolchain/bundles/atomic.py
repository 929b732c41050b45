"""Make a file, a folder or a bundle appear whole or not at all.

Each function yields a hidden path to fill, and puts that in place if the block ends well. What it replaces
keeps its permissions, and is refused if they protect it. An OSError in the block becomes an ExportError.
"""

import errno
import json
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from kilnlm_runtime.bundle.manifest import MANIFEST_FILE
from kilnlm_runtime.bundle.replacement import INCOMING, move_incoming, read_whole
from kilnlm_runtime.bundle.scratch import PARTIAL, partial_path, sweep
from kilnlm_runtime.errors import ExportError, UsageError
from kilnlm_toolchain.backends.targets import TARGET_NAMES

# How a bundle's files are known when its manifest cannot say.
_STEP_FILES = "model*.step.json"
_USUAL_FILES = (_STEP_FILES, "model*.irpa", "tokenizer.json", "token_scores.json", "chat_template.jinja")
_MODULE_ENDINGS = (".mlir", ".vmfb", "-tower.mlir", "-tower.vmfb")


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    with _explained(path):
        place = Path(os.path.realpath(path))
        if place.exists() and not place.is_file():
            raise ExportError(f"{path} is a folder or a device. Name a file.")
        _refuse_protected(place)
        with _partial(place.parent) as partial:
            yield partial
            _inherit_mode(place, partial)
            partial.replace(place)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """`path` must be new or empty."""

    def refuse_occupied(place: Path, names: set[str]) -> set[str]:
        if place.is_file() or _contents(place):
            raise UsageError(f"{path} exists already. Choose a new or empty folder.")
        return set()

    yield from _fill_folder(path, refuse_occupied)


@contextmanager
def atomic_bundle(path: Path) -> Iterator[Path]:
    """`path` may hold an earlier bundle. A user's own files there are kept."""
    yield from _fill_folder(path, _replaced_files)


def link_or_copy(source: Path, destination: Path) -> None:
    try:
        os.link(source, destination, follow_symlinks=False)
    except OSError:
        shutil.copy2(source, destination, follow_symlinks=False)


def _fill_folder(path: Path, replaced: Callable[[Path, set[str]], set[str]]) -> Iterator[Path]:
    """`replaced` names the files that must give way to those of the given names, or raises."""
    with _explained(path):
        place = Path(os.path.realpath(path))
        read_whole(place, lambda: replaced(place, set()))  # refuse before the slow work
        _refuse_protected(place)
        sweep(place.parent)
        with _partial(place if place.exists() else place.parent) as partial:
            partial.mkdir()
            yield partial
            if not place.exists():
                with suppress(OSError):  # another process has just made it
                    partial.rename(place)
                    return
            names = _contents(partial)
            for name in names:
                _prepare(partial / name, place)
            while True:
                obsolete = read_whole(place, lambda: replaced(place, names)) - names
                try:
                    partial.rename(place / INCOMING)  # the commit; see `kilnlm_runtime.bundle.replacement`
                    break
                except OSError as error:
                    if error.errno not in (errno.EEXIST, errno.ENOTEMPTY):
                        raise
                    with suppress(OSError):
                        (place / INCOMING).rmdir()  # Windows renames over no folder, even an empty one
            try:
                for name in obsolete:
                    (place / name).unlink(missing_ok=True)
            finally:
                move_incoming(place)


def _prepare(new: Path, place: Path) -> None:
    old = place / new.name
    if old.exists() and old.samefile(new):
        new.unlink()  # renaming a file over a link to itself does nothing
    elif not new.is_symlink():
        _inherit_mode(old, new)


def _partial(parent: Path) -> AbstractContextManager[Path]:
    parent.mkdir(parents=True, exist_ok=True)
    return partial_path(parent)


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            remedy = "Free some disk space, or choose another disk"
        elif error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
            remedy = "Choose a folder that you may write to"
        elif error.errno in (errno.ENOTDIR, errno.EEXIST):
            remedy = "Part of that path is a file: choose another path"
        elif error.errno == errno.EFBIG:
            remedy = "Choose a disk that takes larger files (FAT32 ends at 4 GB)"
        else:
            remedy = "Choose another path"
        raise ExportError(f"Cannot write {path}: {error.strerror or error}. {remedy}.") from None


def _refuse_protected(path: Path) -> None:
    """By its mode, since neither renaming over a file nor root heeds that."""
    if path.exists() and not path.stat().st_mode & stat.S_IWUSR:
        raise ExportError(f"{path} is write-protected. Choose another path, or allow it with `chmod -R u+w`.")


def _inherit_mode(old: Path, new: Path) -> None:
    with suppress(OSError):  # there is no old one, or the file system has no modes
        shutil.copymode(old, new)


def _contents(folder: Path) -> set[str]:
    names = {path.name for path in folder.iterdir()} if folder.is_dir() else set()
    return {name for name in names if not name.startswith((PARTIAL, INCOMING))}


def _replaced_files(bundle: Path, new: set[str]) -> set[str]:
    present = _contents(bundle)
    own = _bundle_files(bundle) & present
    if bundle.is_file() or (present and not own):
        raise ExportError(f"{bundle} exists and is not a bundle. Choose a new or empty folder, or remove it.")
    if clashes := sorted(new & present - own):
        raise ExportError(
            f"{bundle / clashes[0]} is not part of the bundle, and would be overwritten. Move it away."
        )
    _refuse_protected(bundle / MANIFEST_FILE)
    return own


def _bundle_files(folder: Path) -> set[str]:
    """Of a bundle of any release, even a damaged one. Empty if the folder holds none."""
    named: set[str] = set()
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        manifest = json.loads((folder / MANIFEST_FILE).read_bytes())
        if "format_version" in manifest and "iree_version" in manifest:
            named = {MANIFEST_FILE, *manifest["files"]}
    if any(folder.glob(_STEP_FILES)) and not (named and named <= _contents(folder)):
        named |= {MANIFEST_FILE, *(name + ending for name in TARGET_NAMES for ending in _MODULE_ENDINGS)}
        named |= {path.name for pattern in _USUAL_FILES for path in folder.glob(pattern)}
    return named
