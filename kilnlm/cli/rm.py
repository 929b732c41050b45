"""`kilnlm rm`."""

from typing import Annotated

import typer

from kilnlm_runtime.cli.terminal import notice
from kilnlm_runtime.errors import UsageError


def rm(
    names: Annotated[list[str], typer.Argument(metavar="NAME...", help="As `kilnlm list` shows it.")],
) -> None:
    """Remove models that were pulled."""
    from rich.filesize import decimal

    from kilnlm_runtime.bundle.scratch import partial_path
    from kilnlm_runtime.pulled import matching, pulled

    models, found = pulled(), {}
    for given in names:
        if (name := matching(given, models)) is None:
            raise UsageError(f"No model was pulled as {given!r}. `kilnlm list` shows the names.")
        found[name] = models[name]
    for name, folder in found.items():
        size = sum(file.lstat().st_size for file in folder.iterdir())
        with partial_path(folder.parent) as hidden:  # so that half of it is never listed
            folder.rename(hidden)
        notice(f"Removed {name}: {decimal(size)}.")
