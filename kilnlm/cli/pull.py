"""`kilnlm pull`."""

from pathlib import Path
from typing import Annotated

import typer

from kilnlm_runtime.cli.terminal import notice


def pull(
    model: Annotated[
        str, typer.Argument(metavar="[NAME=]MODEL", help="owner/repo, owner/repo:Q4_K_M, a file or a bundle.")
    ],
    target: Annotated[str | None, typer.Option(help="By default, the best device here.")] = None,
    mmproj: Annotated[
        str | None, typer.Option(help="A projector, for images. By default the model's own; `none` for none.")
    ] = None,
) -> None:
    """Download and export a model, and keep it under its name."""
    from rich.filesize import decimal

    from kilnlm_exporter.bundling import kept
    from kilnlm_runtime.bundle.folder import Bundle
    from kilnlm_runtime.pulled import bundle_named, default_name, split_name

    name, model = split_name(model)
    given = bundle_named(model) if Path(model).is_dir() else None
    name = name or default_name(model, Bundle(given) if given else None)
    bundle = Bundle(kept.pull(model, name, progress=True, target=target, mmproj=mmproj))
    notice(f"Pulled {name}: {decimal(bundle.size)}, for {', '.join(bundle.manifest.targets)}.")
