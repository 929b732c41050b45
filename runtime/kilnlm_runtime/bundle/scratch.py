"""Hidden folders for work in progress, and clearing away those whose process was killed."""

import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PARTIAL = ".kilnlm-partial-"
_GRACE_SECONDS = 60  # for a new folder to be locked


@contextmanager
def partial_path(parent: Path) -> Iterator[Path]:
    """An unused path in a private folder in `parent`, which is removed afterwards."""
    from filelock import FileLock

    sweep(parent)
    folder = Path(tempfile.mkdtemp(prefix=PARTIAL, dir=parent))
    lock = FileLock(folder / "lock")
    try:
        with suppress(OSError):  # a file system without locks costs only the sweeping
            lock.acquire()
            (folder / "locked").touch()
        yield folder / "new"
    finally:
        with suppress(OSError):
            (folder / "locked").unlink()
        lock.release()
        shutil.rmtree(folder, ignore_errors=True)


def sweep(parent: Path) -> None:
    """Remove what killed processes left in that folder."""
    with suppress(OSError):
        for folder in list(parent.glob(f"{PARTIAL}*/")):
            from filelock import FileLock  # only now, as every load comes here

            with suppress(OSError):
                is_old = time.time() - folder.stat().st_mtime > _GRACE_SECONDS
                if not folder.is_symlink() and (is_old or (folder / "locked").exists()):
                    with FileLock(folder / "lock", timeout=0):
                        pass
                    shutil.rmtree(folder)
