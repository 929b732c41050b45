"""Run a bundle. Nothing here imports torch or the IREE compiler."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kilnlm_runtime.model import Model


def load(bundle: str | os.PathLike[str], target: str | None = None, threads: int | None = None) -> "Model":
    """Load a bundle. By default it runs on the best target that this machine can, with a thread a core."""
    from kilnlm_runtime.model import Model  # here, so that `--help` is quick

    return Model(bundle, target, threads)
