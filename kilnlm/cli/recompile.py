"""`kilnlm recompile`."""

from pathlib import Path
from typing import Annotated

import typer

import kilnlm
from kilnlm_runtime.cli.terminal import notice


def recompile(
    bundle: Annotated[Path, typer.Argument(help="The bundle to update in place.")],
    schedule: Annotated[Path | None, typer.Option(help="A schedule file to use from now on.")] = None,
) -> None:
    """Compile a bundle again, for the installed IREE or a new schedule. It needs no GGUF."""
    kilnlm.recompile(bundle, schedule=schedule, progress=True)
    notice(f"Recompiled {bundle}")
