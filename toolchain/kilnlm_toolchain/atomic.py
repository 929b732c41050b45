"""Make a folder appear whole or not at all: fill a hidden sibling, then swap it into place."""

import ctypes
import fcntl
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from kilnlm_runtime.errors import ExportError
from kilnlm_runtime.manifest import MANIFEST_FILE

_PREFIX = ".kilnlm-staging-"
_CURRENT_FOLDER, _RENAME_EXCHANGE = -100, 2


@contextmanager
def _locked(folder: Path, flags: int = 0) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
        except OSError:
            if flags:  # otherwise, a file system without locks costs only the safety of parallel exports
                raise
        yield
    finally:
        os.close(descriptor)


@contextmanager
def staging_folder(parent: Path) -> Iterator[Path]:
    """A new folder in `parent`, removed afterwards. Those that killed processes left are removed first."""
    parent.mkdir(parents=True, exist_ok=True)
    folder = parent / f"{_PREFIX}{uuid.uuid4().hex}"
    with ExitStack() as held:
        with _locked(parent):
            for stale in parent.glob(_PREFIX + "*"):
                with suppress(OSError), _locked(stale, fcntl.LOCK_NB):
                    shutil.rmtree(stale)
            held.callback(shutil.rmtree, folder, ignore_errors=True)
            folder.mkdir()
            held.enter_context(_locked(folder))
        yield folder


@contextmanager
def staged_bundle(bundle: Path) -> Iterator[Path]:
    """The folder to fill. It replaces `bundle` if the block ends well, and keeps a user's own files there."""
    bundle = bundle.resolve()
    try:
        _foreign_files(bundle)  # refuse before the slow work
        with staging_folder(bundle.parent) as folder:
            yield folder
            with _locked(bundle.parent):
                for path in _foreign_files(bundle):
                    _keep(path, folder / path.name)
                _swap(folder, bundle)
    except OSError as error:
        raise ExportError(
            f"Cannot write the bundle {bundle}: {error.strerror or error}. "
            "Free some disk space or choose another folder. An earlier bundle there is unchanged."
        ) from None


def link_or_copy(source: str | Path, destination: str | Path) -> None:
    try:
        os.link(source, destination, follow_symlinks=False)
    except OSError:
        shutil.copy2(source, destination, follow_symlinks=False)


def _foreign_files(bundle: Path) -> list[Path]:
    """What a bundle's folder holds besides the bundle. Raises if it is something other than a bundle."""
    if not bundle.exists() or (bundle.is_dir() and not any(bundle.iterdir())):
        return []
    try:  # loosely, so that a bundle of any release can be replaced
        manifest = json.loads((bundle / MANIFEST_FILE).read_bytes())
        own = {MANIFEST_FILE, *manifest["files"]}
        is_bundle = "format_version" in manifest and "iree_version" in manifest
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        is_bundle = False
    if not is_bundle:
        raise ExportError(f"{bundle} exists and is not a bundle. Choose a new or empty folder, or remove it.")
    return [path for path in bundle.iterdir() if path.name not in own]


def _keep(path: Path, destination: Path) -> None:
    if destination.exists():
        raise ExportError(f"{path} is not part of the bundle, and would be overwritten. Move it away.")
    if path.is_dir() and not path.is_symlink():
        shutil.copytree(path, destination, symlinks=True, copy_function=link_or_copy)
    else:
        link_or_copy(path, destination)


def _swap(new: Path, place: Path) -> None:
    """Put `new` at `place`. What was there ends up at `new`."""
    if not place.exists():
        new.rename(place)
        return
    exchange = getattr(ctypes.CDLL(None), "renameat2", None)
    if (
        exchange
        and exchange(_CURRENT_FOLDER, bytes(new), _CURRENT_FOLDER, bytes(place), _RENAME_EXCHANGE) == 0
    ):
        return
    aside = place.with_name(f"{place.name}.previous-{uuid.uuid4().hex[:8]}")  # no atomic exchange here
    place.rename(aside)
    try:
        new.rename(place)
    except BaseException:
        aside.rename(place)
        raise
    aside.rename(new)
