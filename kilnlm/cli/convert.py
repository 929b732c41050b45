from pathlib import Path
from typing import Annotated

import typer

from kilnlm_runtime.cli.terminal import notice


def convert(
    hf_model: Annotated[str, typer.Argument(help="A Hugging Face model's name, or its folder.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The GGUF file to write.")],
    type: Annotated[
        str | None,
        typer.Option(help="bf16, f16, q8_0 or q4_0. By default f16 for an F16 checkpoint, and else bf16."),
    ] = None,
    mmproj: Annotated[bool, typer.Option("--mmproj", help="Convert its tower for images instead.")] = False,
) -> None:
    """Convert a Hugging Face checkpoint to a GGUF file."""
    from kilnlm_exporter.convert.to_gguf import checkpoint_folder, convert
    from kilnlm_exporter.convert.towers import convert_tower

    if mmproj:
        convert_tower(hf_model, checkpoint_folder(hf_model), output, type)
    else:
        convert(hf_model, output, type, progress=True)
    notice(f"Wrote {output} ({output.stat().st_size / 2**20:,.1f} MiB).")
