"""`kilnlm export`."""

from pathlib import Path
from typing import Annotated

import typer

import kilnlm
from kilnlm_runtime.cli.terminal import notice


def export(
    model: Annotated[
        str, typer.Argument(help="A GGUF file, hf://owner/repo/file.gguf, or a Hugging Face model.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The bundle: a folder to make or replace.")],
    target: Annotated[
        list[str] | None, typer.Option(help="cpu (the default), cuda, android-arm64 and more. Repeatable.")
    ] = None,
    graph: Annotated[
        list[str] | None, typer.Option(help="redecode or kv. Repeatable; both by default.")
    ] = None,
    seq: Annotated[int, typer.Option(help="Positions in the redecode graph.")] = 64,
    context: Annotated[
        int | None, typer.Option(help="Fix the context that loading defaults to. By default, it may grow.")
    ] = None,
    weights: Annotated[str, typer.Option(help="native keeps each tensor's type; bf16 converts.")] = "native",
    kernels: Annotated[str, typer.Option(help="custom, or stock for IREE's own code generator.")] = "custom",
    schedule: Annotated[Path | None, typer.Option(help="A schedule file, as `kilnlm tune` writes.")] = None,
    cache_type: Annotated[
        str | None,
        typer.Option(help="f16, f32 or q8_0, for the KV cache. By default f16 where that is safe."),
    ] = None,
    lora: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FILE[:SCALE]", help="Merge a GGUF or PEFT adapter into the weights. Repeatable."
        ),
    ] = None,
    draft: Annotated[
        str | None,
        typer.Option(metavar="HEAD", help="An mtp-*.gguf or a Gemma 4 assistant, to draft with. Or none."),
    ] = None,
    mmproj: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="A projector for images, in place of the model's own. Or none."),
    ] = None,
    no_cache: Annotated[
        bool, typer.Option("--no-cache", help="Neither reuse nor keep compiled modules.")
    ] = False,
) -> None:
    """Export a model as a bundle of MLIR, parameters and compiled modules."""
    kilnlm.export(
        model,
        output,
        target or ["cpu"],
        graphs=graph or ["redecode", "kv"],
        seq=seq,
        context=context,
        weights=weights,
        kernels=kernels,
        schedule=schedule,
        cache=not no_cache,
        cache_type=cache_type,
        lora=lora or (),
        draft=draft,
        mmproj=mmproj,
        progress=True,
    )
    notice(f"Wrote {output}")
